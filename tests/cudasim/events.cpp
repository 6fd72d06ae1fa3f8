// An event is the future time at which its stream reaches the point where it was recorded.
#include <chrono>
#include <future>
#include <memory>

#include "sim.h"

using Clock = std::chrono::steady_clock;

// What a cudaEvent_t points to. A waiter copies the future, so recording the event again does not affect it.
struct CUevent_st {
  std::shared_future<Clock::time_point> reached;

  bool recorded() const { return reached.valid(); }
  bool pending() const { return recorded() && reached.wait_for(Clock::duration(0)) != std::future_status::ready; }
};

extern "C" {

cudaError_t cudaEventCreate(cudaEvent_t* out) {
  *out = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  auto promise = std::make_shared<std::promise<Clock::time_point>>();
  event->reached = promise->get_future();
  auto reach = [promise] { promise->set_value(Clock::now()); };
  auto* stream = sim::stream_of(handle);
  if (sim::idle(stream)) {
    reach();
  } else {
    sim::enqueue(stream, reach);
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return event->pending() ? cudaErrorNotReady : cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  sim::count_sync();
  auto reached = event->reached;
  if (reached.valid()) {
    reached.wait();
  }
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* out, cudaEvent_t start, cudaEvent_t end) {
  if (!start->recorded() || !end->recorded()) {
    return cudaErrorInvalidResourceHandle;
  }
  if (start->pending() || end->pending()) {
    return cudaErrorNotReady;
  }
  *out = std::chrono::duration<float, std::milli>(end->reached.get() - start->reached.get()).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  if (event->pending()) {
    sim::enqueue(sim::stream_of(handle), [reached = event->reached] { reached.wait(); });
  }
  return cudaSuccess;
}

}  // extern "C"
