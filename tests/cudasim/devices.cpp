// The devices that a process sees, their properties and contexts, and each thread's current device and last error.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <sstream>

#include "sim.h"

namespace {

constexpr size_t CONTEXT_BYTES = 64 << 20;  // a real one takes 300 to 600 MiB; the cards here are small

auto& contexts_mutex = *new std::mutex;
auto& devices_with_context = *new std::set<int>;
thread_local int thread_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::vector<int> read_visible_cards() {
  std::vector<int> cards;
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) {
    for (int card = 0; card < sim::card_count(); card++) {
      cards.push_back(card);
    }
    return cards;
  }
  std::istringstream words(listed);
  std::string word;
  while (std::getline(words, word, ',')) {
    for (int card = 0; card < sim::card_count(); card++) {
      if (word == std::to_string(card) || word == sim::uuid(card)) {
        cards.push_back(card);
      }
    }
  }
  return cards;
}

// Read once, as the driver does.
const std::vector<int>& visible_cards() {
  static auto& cards = *new std::vector<int>(read_visible_cards());
  return cards;
}

}  // namespace

namespace sim {

int current_device() { return thread_device; }

int card_of(int device) { return visible_cards()[device]; }

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

// A process's first use of a device costs it a context, which it keeps until it ends.
cudaError_t ensure_context(int device) {
  std::lock_guard lock(contexts_mutex);
  if (device < 0 || device >= int(visible_cards().size())) {
    return fail(cudaErrorInvalidDevice);
  }
  if (!devices_with_context.contains(device) && !take(card_of(device), CONTEXT_BYTES)) {
    return fail(cudaErrorMemoryAllocation);
  }
  devices_with_context.insert(device);
  return cudaSuccess;
}

}  // namespace sim

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetDeviceCount(int* out) {
  *out = visible_cards().size();
  return *out ? cudaSuccess : sim::fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* out) {
  *out = thread_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (cudaError_t error = sim::ensure_context(device)) {
    return error;
  }
  thread_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* out, int, int) {
  *out = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr, int) {
  *out = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
  snprintf(out, size, "0000:%02x:00.0", sim::card_of(device));
  return cudaSuccess;
}

// The figures are an A100's, so that libraries allow bfloat16.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  int card = sim::card_of(device);
  *out = {};
  strcpy(out->name, sim::CARD_NAME);
  out->uuid.bytes[15] = card;  // agrees with sim::uuid
  out->pciBusID = card;
  out->totalGlobalMem = sim::card_bytes(card);
  out->major = 8;
  out->multiProcessorCount = 108;
  out->warpSize = 32;
  out->maxThreadsPerBlock = 1024;
  out->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* out, int index) {
  *out = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute, CUdevice) {
  *out = 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  std::lock_guard lock(contexts_mutex);
  *active = devices_with_context.contains(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* out) {
  *out = reinterpret_cast<CUcontext>(1);  // callers only check that there is one
  return CUDA_SUCCESS;
}

}  // extern "C"
