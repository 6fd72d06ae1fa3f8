// Device, managed and pinned memory, and copies between them. All are host mappings; only the first costs a card room.
#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "sim.h"

namespace {

constexpr int PINNED = -1;  // in place of a device
constexpr size_t GRANULARITY = 2 << 20;

struct Block {
  size_t size;
  int device;
  bool managed = false;
};

auto& blocks_mutex = *new std::mutex;
auto& blocks = *new std::map<const char*, Block>;  // by first address

void remember(void* address, Block block) {
  std::lock_guard lock(blocks_mutex);
  blocks[static_cast<char*>(address)] = block;
}

Block forget(void* address) {
  std::lock_guard lock(blocks_mutex);
  return blocks.extract(static_cast<char*>(address)).mapped();
}

// Maps anywhere if `address` is null.
void* map_pages(void* address, size_t size, int protection, int sharing) {
  int flags = sharing | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap(address, size, protection, flags, -1, 0);
}

// A shared mapping counts neither towards RLIMIT_DATA nor as anonymous memory, so it does not pass for the host's.
void* map_block(Block block, void* address = nullptr) {
  void* mapped = map_pages(address, block.size, PROT_READ | PROT_WRITE, MAP_SHARED);
  remember(mapped, block);
  return mapped;
}

void* reserve_addresses(size_t size, void* address = nullptr) {
  return map_pages(address, size, PROT_NONE, MAP_PRIVATE);
}

bool take_from_device(int device, size_t size) {
  return sim::ensure_context(device) == cudaSuccess && sim::take(sim::card_of(device), size);
}

void run_in_stream_order(cudaStream_t handle, std::function<void()> work) {
  auto* stream = sim::stream_of(handle);
  if (sim::stuck(stream)) {
    sim::enqueue(stream, work);
  } else {
    work();
  }
}

}  // namespace

extern "C" {

// Shrinks a card to what it holds now and `room` bytes, for all processes and for good. Later calls change nothing.
void cudasim_leave_room(int device, size_t room) {
  sim::ensure_context(device);
  int card = sim::card_of(device);
  sim::resize(card, sim::used(card) + room);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (cudaError_t error = sim::ensure_context(sim::current_device())) {
    return error;
  }
  int card = sim::card_of(sim::current_device());
  *total = sim::card_bytes(card);
  *free = *total - sim::used(card);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** out, size_t size) {
  if (!take_from_device(sim::current_device(), size)) {
    return sim::fail(cudaErrorMemoryAllocation);
  }
  *out = size ? map_block({size, sim::current_device()}) : nullptr;
  return cudaSuccess;
}

// Managed memory takes nothing from the card, and is no slower here.
cudaError_t cudaMallocManaged(void** out, size_t size, unsigned) {
  *out = map_block({.size = size, .device = sim::current_device(), .managed = true});
  return cudaSuccess;
}

cudaError_t cudaMemAdvise(const void*, size_t, cudaMemoryAdvise, cudaMemLocation) { return cudaSuccess; }

// As on a card, freeing waits for the whole device, and freeing null is the way to make a context.
cudaError_t cudaFree(void* address) {
  if (!address) {
    return sim::ensure_context(sim::current_device());
  }
  Block block = forget(address);
  sim::count_sync();
  sim::drain_device(block.device);
  munmap(address, block.size);
  sim::give_back(sim::card_of(block.device), block.managed ? 0 : block.size);
  return cudaSuccess;
}

// Pinned memory.

cudaError_t cudaHostAlloc(void** out, size_t size, unsigned) {
  if (cudaError_t error = sim::ensure_context(sim::current_device())) {
    return error;
  }
  *out = map_block({size, PINNED});
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
  sim::drain_device(sim::current_device());
  munmap(address, forget(address).size);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  remember(address, {size, PINNED});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  forget(address);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  std::lock_guard lock(blocks_mutex);
  *out = {};  // ordinary host memory
  auto* address = static_cast<const char*>(pointer);
  auto next = blocks.upper_bound(address);
  if (next == blocks.begin()) {
    return cudaSuccess;
  }
  auto& [start, block] = *std::prev(next);
  if (address < start + block.size) {
    out->type = block.device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    out->device = std::max(0, block.device);
  }
  return cudaSuccess;
}

// Copies.

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  cudaStreamSynchronize(nullptr);
  memmove(to, from, size);
  return cudaSuccess;
}

// A copy to or from the host is never queued, since the caller may free the host's side once this returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice) {
    run_in_stream_order(stream, [=] { memmove(to, from, size); });
  } else {
    sim::drain(sim::stream_of(stream));
    memmove(to, from, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  run_in_stream_order(stream, [=] { memset(to, value, size); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// Expandable segments. A handle holds room on the card, and the pages come and go with its mapping.

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *out = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *out = reinterpret_cast<CUdeviceptr>(reserve_addresses(size));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  munmap(reinterpret_cast<void*>(address), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long) {
  int device = properties->location.id;
  if (!take_from_device(device, size)) {
    cudaGetLastError();  // a driver call leaves no error behind in the runtime
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  *out = reinterpret_cast<CUmemGenericAllocationHandle>(new Block{size, device});
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* block = reinterpret_cast<Block*>(handle);
  sim::give_back(sim::card_of(block->device), block->size);
  delete block;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t, CUmemGenericAllocationHandle handle, unsigned long long) {
  int device = reinterpret_cast<Block*>(handle)->device;
  map_block({size, device}, reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  forget(reinterpret_cast<void*>(address));
  reserve_addresses(size, reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

}  // extern "C"
