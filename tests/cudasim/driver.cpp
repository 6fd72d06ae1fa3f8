// What a library asks of the driver itself: versions, entry points, and loading kernels. Launching one is an error.
#include <cuda.h>
#include <dlfcn.h>

#include <cstdio>

#include "sim.h"

namespace {

CUresult unsupported_entry_point() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t refuse_launch() {
  fputs("cudasim: a CUDA kernel was launched, and none can run here\n", stderr);
  return sim::fail(cudaErrorNotSupported);
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* out) {
  *out = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* out) { return cudaDriverGetVersion(out); }

CUresult cuGetErrorString(CUresult, const char** out) {
  *out = "simulated driver error";
  return CUDA_SUCCESS;
}

// torch looks up all its entry points at once, so one that is missing must fail only when it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *out = found ? found : reinterpret_cast<void*>(unsupported_entry_point);
  *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Libraries register their kernels as they load. The real runtime would look for a driver at each of these calls.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

// `kernel<<<...>>>()` calls this first, and skips the launch unless it returns zero.
unsigned __cudaPushCallConfiguration() { return refuse_launch(); }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse_launch(); }

}  // extern "C"
