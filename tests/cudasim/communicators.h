// A communicator, and the one operation that every collective is built on.
#pragma once

// nccl.h includes the headers of CUDA's small floats without using them, and they need a package that torch does not
// install (nvidia-cuda-cccl). Defining their include guards skips them.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#define __CUDA_FP4_H__
#include <nccl.h>

#include <atomic>
#include <string>
#include <vector>

// What an ncclComm_t points to. It is never freed, since queued work may still use it.
struct ncclComm {
  std::string prefix;  // of the paths of its files; the same on every rank
  int ranks;
  int rank;
  int device;
  std::vector<int> pids;  // by rank; empty if all the ranks are in this process
  long calls_issued = 0;
  std::atomic<long> calls_finished{0};
  std::atomic<bool> aborted{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::vector<double> factors;  // of the pre-multiplied sums, whose operators count up from ncclNumOps
};

namespace sim {

using Contributions = std::vector<std::string>;  // each rank's bytes

// Gives `data` to every rank and waits for theirs. The result is empty after an abort, or if the ranks' descriptions
// of this call differ.
Contributions exchange(ncclComm* comm, long call, const std::string& description, const void* data, size_t size);

}  // namespace sim
