// Who holds how much of each card. Processes share this through files in CUDASIM_DIR:
//   card<N>-<pid>  a sparse file whose size is the bytes that the process holds on card N
//   size<N>        the card's size in bytes, if cudasim_leave_room has set one
//   lock           held while a holding changes
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "sim.h"

namespace sim {
namespace {

std::string size_path(int card) { return folder() + "/size" + std::to_string(card); }

bool change_holding(int card, long bytes) {
  int lock = open((folder() + "/lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  flock(lock, LOCK_EX);
  bool fits = bytes < 0 || used(card) + bytes <= card_bytes(card);
  if (fits) {
    auto path = folder() + "/card" + std::to_string(card) + "-" + std::to_string(getpid());
    int holding = open(path.c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    fits = ftruncate(holding, lseek(holding, 0, SEEK_END) + bytes) == 0;
    close(holding);
  }
  flock(lock, LOCK_UN);  // closing is not enough if another thread has forked meanwhile
  close(lock);
  return fits;
}

}  // namespace

long setting(const char* variable, long otherwise) {
  const char* text = getenv(variable);
  return text ? atol(text) : otherwise;
}

std::string folder() { return getenv("CUDASIM_DIR"); }

// A zombie counts as dead. Its state follows the command's name, which is in brackets and may contain some.
bool alive(int pid) {
  std::string status;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), status);
  return !status.empty() && status[status.rfind(')') + 2] != 'Z';
}

int card_count() { return setting("CUDASIM_CARDS", 1); }

std::string uuid(int card) { return "GPU-00000000-0000-0000-0000-00000000000" + std::to_string(card); }

size_t card_bytes(int card) {
  size_t bytes = setting("CUDASIM_MIB", 8192) << 20;
  std::ifstream(size_path(card)) >> bytes;  // changes nothing if there is no such file
  return bytes;
}

void resize(int card, size_t bytes) {
  auto draft = size_path(card) + "~" + std::to_string(getpid());
  std::ofstream(draft) << bytes;
  std::error_code already_sized;  // unlike a rename, a link never replaces a file
  std::filesystem::create_hard_link(draft, size_path(card), already_sized);
  unlink(draft.c_str());
}

// A killed process cannot give its memory back, so whoever looks next removes its holding.
std::vector<std::pair<int, size_t>> holders(int card) {
  std::vector<std::pair<int, size_t>> found;
  std::error_code ignored;
  for (auto& entry : std::filesystem::directory_iterator(folder(), ignored)) {
    int held_card;
    int pid;
    if (sscanf(entry.path().filename().c_str(), "card%d-%d", &held_card, &pid) != 2 || held_card != card) {
      continue;
    }
    if (alive(pid)) {
      found.emplace_back(pid, entry.file_size(ignored));
    } else {
      std::filesystem::remove(entry, ignored);
    }
  }
  return found;
}

size_t used(int card) {
  size_t sum = 0;
  for (auto [pid, bytes] : holders(card)) {
    sum += bytes;
  }
  return sum;
}

bool take(int card, size_t bytes) { return change_holding(card, bytes); }

void give_back(int card, size_t bytes) { change_holding(card, -long(bytes)); }

}  // namespace sim
