// What the parts of the simulator share. Device memory is host memory, so only the bookkeeping is simulated.
//
// A "card" is a physical index, the same in every process. A "device" is an index into CUDA_VISIBLE_DEVICES.
// State that streams use is made with `new` and never destroyed, because their threads outlive main().
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace sim {

// cards.cpp

inline constexpr char CARD_NAME[] = "Simulated GPU";

long setting(const char* variable, long otherwise);
std::string folder();  // CUDASIM_DIR
bool alive(int pid);
int card_count();
std::string uuid(int card);
size_t card_bytes(int card);
void resize(int card, size_t bytes);                    // only the first call for a card counts
std::vector<std::pair<int, size_t>> holders(int card);  // pid and bytes
size_t used(int card);
bool take(int card, size_t bytes);  // false if they do not fit
void give_back(int card, size_t bytes);

// devices.cpp

int current_device();
int card_of(int device);
cudaError_t ensure_context(int device);
cudaError_t fail(cudaError_t error);  // returns the error, and keeps it for cudaGetLastError

// streams.cpp

struct Stream;

Stream* new_stream(int device);
Stream* stream_of(void* handle, int device = current_device());  // the device matters for a default stream only
void enqueue(Stream* stream, std::function<void()> work);
bool idle(Stream* stream);
bool stuck(Stream* stream);  // waits a moment for the queue to empty, and says whether it did not
void drain(Stream* stream);  // waits for everything that is queued now
void drain_device(int device);
void count_sync();

}  // namespace sim
