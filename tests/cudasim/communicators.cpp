// NCCL's communicators: making them, passing bytes between their ranks, and what happens when a rank fails.
// For each call a rank writes one file in CUDASIM_DIR, with a line that describes the call and then its bytes.
#include "communicators.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <random>

#include "sim.h"

namespace {

constexpr int TURN_PAUSE_US = 200;
constexpr int FIRST_PAUSE_US = 50;
constexpr int LONGEST_PAUSE_US = 5000;

std::string message_path(const ncclComm* comm, long call, int rank) {
  return comm->prefix + "." + std::to_string(call) + "." + std::to_string(rank);
}

bool has_posted(const ncclComm* comm, long call, int rank) {
  return access(message_path(comm, call, rank).c_str(), F_OK) == 0;
}

// The rename keeps readers from seeing half a file.
void post(const ncclComm* comm, long call, const std::string& description, const void* data, size_t size) {
  auto path = message_path(comm, call, comm->rank);
  auto draft = path + "~";
  std::ofstream file(draft);
  file << description << '\n';
  file.write(static_cast<const char*>(data), size);
  file.close();
  rename(draft.c_str(), path.c_str());
}

// A peer that did its part and then ended is no error. Death is checked first, as the peer may post in between.
bool lost_a_peer(const ncclComm* comm, long call) {
  for (int rank = 0; rank < int(comm->pids.size()); rank++) {
    if (!sim::alive(comm->pids[rank]) && !has_posted(comm, call, rank)) {
      return true;
    }
  }
  return false;
}

// A communicator's calls run in order, whatever their streams. False after an abort.
bool wait_for_turn(const ncclComm* comm, long call) {
  while (comm->calls_finished < call) {
    usleep(TURN_PAUSE_US);
    if (comm->aborted) {
      return false;
    }
  }
  return true;
}

// False after an abort, which is the only way out if the rank never posts: reporting a dead peer ends no wait.
bool wait_for_rank(ncclComm* comm, long call, int rank) {
  bool reports_dead_peers = sim::setting("CUDASIM_PEER_ERRORS", 0);
  int pause = FIRST_PAUSE_US;
  while (!has_posted(comm, call, rank)) {
    usleep(pause);
    pause = std::min(LONGEST_PAUSE_US, pause * 2);
    if (comm->aborted) {
      return false;
    }
    if (reports_dead_peers && lost_a_peer(comm, call)) {
      comm->error = ncclRemoteError;
    }
  }
  return true;
}

// Exchanges one value on the caller's thread, without a stream.
template <class Value>
std::vector<Value> exchange_value(ncclComm* comm, long call, const char* description, Value mine) {
  std::vector<Value> values;
  for (auto& bytes : sim::exchange(comm, call, description, &mine, sizeof mine)) {
    memcpy(&values.emplace_back(), bytes.data(), sizeof mine);
  }
  return values;
}

struct SplitRequest {
  int color;
  int key;
  int pid;
};

}  // namespace

sim::Contributions sim::exchange(ncclComm* comm, long call, const std::string& description, const void* data,
                                 size_t size) {
  if (!wait_for_turn(comm, call)) {
    return {};
  }
  post(comm, call, description, data, size);
  Contributions contributions;
  for (int rank = 0; rank < comm->ranks; rank++) {
    if (!wait_for_rank(comm, call, rank)) {
      return {};
    }
    std::ifstream file(message_path(comm, call, rank));
    std::string theirs;
    std::getline(file, theirs);
    if (theirs != description) {  // on a card this would corrupt memory or hang
      fprintf(stderr, "cudasim: rank %d calls %s while rank %d calls %s\n", comm->rank, description.c_str(), rank,
              theirs.c_str());
      comm->error = ncclInvalidUsage;
      return {};
    }
    auto& bytes = contributions.emplace_back(size, 0);
    file.read(bytes.data(), size);
  }
  // Every rank has reached this call, so none still needs the previous one's file.
  unlink(message_path(comm, call - 1, comm->rank).c_str());
  comm->calls_finished++;
  return contributions;
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* out) {
  *out = {};
  snprintf(out->internal, sizeof out->internal, "%08x", std::random_device()());
  return ncclSuccess;
}

// Returns once every rank has called it.
ncclResult_t ncclCommInitRank(ncclComm_t* out, int ranks, ncclUniqueId id, int rank) {
  auto* comm = new ncclComm{sim::folder() + "/nccl-" + id.internal, ranks, rank, sim::current_device()};
  *out = comm;
  comm->pids = exchange_value<int>(comm, comm->calls_issued++, "init", getpid());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(out, ranks, id, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t* out, int ranks, const int* devices) {
  auto prefix = sim::folder() + "/nccl-" + std::to_string(std::random_device()());
  for (int rank = 0; rank < ranks; rank++) {
    out[rank] = new ncclComm{prefix, ranks, rank, devices ? devices[rank] : rank};
  }
  return ncclSuccess;
}

// The ranks that give the same color form a new communicator, ordered by key and then by their old rank.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  sim::drain_device(parent->device);
  long call = parent->calls_issued++;
  auto requests = exchange_value(parent, call, "split", SplitRequest{color, key, getpid()});
  if (color == NCCL_SPLIT_NOCOLOR) {
    *out = nullptr;
    return ncclSuccess;
  }
  std::vector<int> members;  // by their old ranks
  for (int old_rank = 0; old_rank < int(requests.size()); old_rank++) {
    if (requests[old_rank].color == color) {
      members.push_back(old_rank);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int old_rank) { return requests[old_rank].key; });
  int rank = std::ranges::find(members, parent->rank) - members.begin();
  auto prefix = parent->prefix + "-" + std::to_string(call) + "-" + std::to_string(color);
  auto* comm = new ncclComm{prefix, int(members.size()), rank, parent->device};
  for (int old_rank : members) {
    comm->pids.push_back(requests[old_rank].pid);
  }
  *out = comm;
  return ncclSuccess;
}

// Collectives that wait give up without writing their results, and the kernels behind them run on what is there.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  sim::drain_device(comm->device);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) {
  *out = comm->error;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* out) {
  *out = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* out) {
  *out = comm->rank;
  return ncclSuccess;
}

}  // extern "C"
