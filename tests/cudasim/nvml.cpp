// NVML's view of the cards, for pynvml and torch. The types repeat those of nvml.h, which torch does not install.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "sim.h"

namespace nvml {

enum Status { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

using Handle = long;  // the card plus one, so that none is null

struct Memory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct MemoryV2 {
  unsigned version;
  unsigned long long total;
  unsigned long long reserved;
  unsigned long long free;
  unsigned long long used;
};

struct Process {
  unsigned pid;
  unsigned long long bytes;
};

struct ProcessV3 {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance = -1;  // no MIG
  unsigned compute_instance = -1;
};

constexpr int HOST_PID_SHIFT = 3000000;

static Handle handle_of(int card) { return card + 1; }

static int card_behind(Handle handle) { return handle - 1; }

static Memory memory_of(Handle handle) {
  size_t used = sim::used(card_behind(handle));
  size_t total = sim::card_bytes(card_behind(handle));
  return {total, total - used, used};
}

// `count` brings the room in `out`, and takes back the number of processes even if they do not fit.
template <class Entry>
static Status list_processes(Handle handle, unsigned* count, Entry* out) {
  auto found = sim::holders(card_behind(handle));
  unsigned room = std::exchange(*count, found.size());
  if (room < found.size()) {
    return INSUFFICIENT_SIZE;
  }
  // In a container, NVML gives the host's process ids.
  int shift = getenv("CUDASIM_HOST_PIDS") ? HOST_PID_SHIFT : 0;
  for (auto [pid, bytes] : found) {
    *out++ = Entry{unsigned(pid + shift), bytes};
  }
  return SUCCESS;
}

extern "C" {

Status nvmlInit() { return SUCCESS; }
Status nvmlInit_v2() { return SUCCESS; }
Status nvmlInitWithFlags(unsigned) { return SUCCESS; }
Status nvmlShutdown() { return SUCCESS; }
const char* nvmlErrorString(Status) { return "simulated NVML error"; }

Status nvmlSystemGetDriverVersion(char* out, unsigned size) {
  snprintf(out, size, "580.00");
  return SUCCESS;
}

Status nvmlSystemGetCudaDriverVersion_v2(int* out) {
  *out = 13000;
  return SUCCESS;
}

Status nvmlDeviceGetCount_v2(unsigned* out) {
  *out = sim::card_count();
  return SUCCESS;
}

Status nvmlDeviceGetHandleByIndex_v2(unsigned card, Handle* out) {
  *out = handle_of(card);
  return int(card) < sim::card_count() ? SUCCESS : INVALID_ARGUMENT;
}

// The id reads domain:bus:device.function, and a card's bus is its index.
Status nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle* out) {
  const char* bus = strchr(id, ':') + 1;
  *out = handle_of(strtol(bus, nullptr, 16));
  return SUCCESS;
}

Status nvmlDeviceGetHandleByUUID(const char* id, Handle* out) {
  for (int card = 0; card < sim::card_count(); card++) {
    if (sim::uuid(card) == id) {
      *out = handle_of(card);
      return SUCCESS;
    }
  }
  return NOT_FOUND;
}

Status nvmlDeviceGetIndex(Handle handle, unsigned* out) {
  *out = card_behind(handle);
  return SUCCESS;
}

Status nvmlDeviceGetUUID(Handle handle, char* out, unsigned size) {
  snprintf(out, size, "%s", sim::uuid(card_behind(handle)).c_str());
  return SUCCESS;
}

Status nvmlDeviceGetName(Handle, char* out, unsigned size) {
  snprintf(out, size, "%s", sim::CARD_NAME);
  return SUCCESS;
}

Status nvmlDeviceGetMemoryInfo(Handle handle, Memory* out) {
  *out = memory_of(handle);
  return SUCCESS;
}

Status nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2* out) {
  Memory memory = memory_of(handle);
  *out = {.version = out->version, .total = memory.total, .reserved = 0, .free = memory.free, .used = memory.used};
  return SUCCESS;
}

Status nvmlDeviceGetComputeRunningProcesses(Handle handle, unsigned* count, Process* out) {
  return list_processes(handle, count, out);
}

Status nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, ProcessV3* out) {
  return list_processes(handle, count, out);
}

Status nvmlDeviceGetUtilizationRates() { return NOT_SUPPORTED; }
Status nvmlDeviceGetMigMode() { return NOT_SUPPORTED; }
Status nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
Status nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
Status nvmlDeviceGetGpuFabricInfoV() { return SUCCESS; }  // and leaves the state as "not supported"

}  // extern "C"
}  // namespace nvml
