// A stream is a queue with a thread. Most work never enters it, and runs at once on the caller's thread.
// Collectives do, and so does the work behind one that is stuck: as on a card, the host then runs ahead.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "sim.h"

namespace sim {

struct Stream {
  int device;
  bool has_thread = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;           // the front is running
  std::chrono::steady_clock::time_point busy_since;  // when the front began
};

namespace {

constexpr auto PATIENCE = std::chrono::milliseconds(300);  // running ahead computes twice, so short waits are sat out
constexpr size_t QUEUE_LIMIT = 1024;                       // about where a real launch begins to block

auto& streams_mutex = *new std::mutex;
auto& all_streams = *new std::vector<Stream*>;
auto& default_streams = *new std::map<int, Stream*>;  // by device
std::atomic<long> sync_count;

void serve(Stream* stream) {
  std::unique_lock lock(stream->mutex);
  while (true) {
    stream->changed.wait(lock, [&] { return !stream->queue.empty(); });
    auto work = std::move(stream->queue.front());
    lock.unlock();
    work();
    work = nullptr;  // frees what it captured outside the lock, since a destructor may use the stream
    lock.lock();
    stream->queue.pop_front();
    stream->busy_since = std::chrono::steady_clock::now();
    stream->changed.notify_all();
  }
}

std::vector<Stream*> streams_so_far() {
  std::lock_guard lock(streams_mutex);
  return all_streams;
}

}  // namespace

Stream* new_stream(int device) {
  std::lock_guard lock(streams_mutex);
  return all_streams.emplace_back(new Stream{device});
}

// The handles null, cudaStreamLegacy (1) and cudaStreamPerThread (2) all mean the device's default stream.
Stream* stream_of(void* handle, int device) {
  if (handle > cudaStreamPerThread) {
    return static_cast<Stream*>(handle);
  }
  std::lock_guard lock(streams_mutex);
  Stream*& stream = default_streams[device];
  if (!stream) {
    stream = all_streams.emplace_back(new Stream{device});
  }
  return stream;
}

void enqueue(Stream* stream, std::function<void()> work) {
  std::unique_lock lock(stream->mutex);
  stream->changed.wait(lock, [&] { return stream->queue.size() < QUEUE_LIMIT; });
  if (stream->queue.empty()) {
    stream->busy_since = std::chrono::steady_clock::now();
  }
  stream->queue.push_back(std::move(work));
  if (!stream->has_thread) {
    stream->has_thread = true;
    std::thread(serve, stream).detach();
  }
  stream->changed.notify_all();
}

bool idle(Stream* stream) {
  std::lock_guard lock(stream->mutex);
  return stream->queue.empty();
}

bool stuck(Stream* stream) {
  std::unique_lock lock(stream->mutex);
  while (!stream->queue.empty() && std::chrono::steady_clock::now() < stream->busy_since + PATIENCE) {
    stream->changed.wait_until(lock, stream->busy_since + PATIENCE);
  }
  return !stream->queue.empty();
}

void drain(Stream* stream) {
  if (idle(stream)) {
    return;
  }
  auto reached = std::make_shared<std::promise<void>>();
  enqueue(stream, [reached] { reached->set_value(); });
  reached->get_future().wait();
}

void drain_device(int device) {
  for (Stream* stream : streams_so_far()) {
    if (stream->device == device) {
      drain(stream);
    }
  }
}

void count_sync() { sync_count++; }

}  // namespace sim

extern "C" {

// How many calls of this process would have made the host wait for a real card.
long cudasim_syncs() { return sim::sync_count; }

cudaError_t cudaStreamCreate(cudaStream_t* out) {
  *out = reinterpret_cast<cudaStream_t>(sim::new_stream(sim::current_device()));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) { return cudaStreamCreate(out); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return sim::idle(sim::stream_of(handle)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  sim::count_sync();
  sim::drain(sim::stream_of(handle));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  sim::count_sync();
  sim::drain_device(sim::current_device());
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
  sim::enqueue(sim::stream_of(handle), [=] { function(data); });
  return cudaSuccess;
}

// Priorities have no effect.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* out) {
  *out = 0;
  return cudaSuccess;
}

// No stream ever captures a graph.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* out) {
  *out = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* out, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, out);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

}  // extern "C"
