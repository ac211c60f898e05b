// Whether one copy through the kernel beats two through shared slots, between two ranks.
//
//     c++ -std=c++20 -O3 -march=native benchmarks/single_copy.cpp -o single_copy && ./single_copy
//
// It times a step of a program: rewrite the input, all-gather, read the output. A copy that is
// quick by itself may leave cache lines where the step's other parts must fetch them from.

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

namespace {

constexpr std::size_t kSlots = 4;
constexpr std::size_t kSlotBytes = 64 << 10;  // As ACCL's slices on one host.
constexpr std::size_t kMostBytes = 16 << 20;
constexpr int kRounds = 9;

enum class Way : std::uint8_t { kSlots, kRead, kWrite };

struct Shared {
  alignas(128) std::atomic<std::size_t> arrived;
  alignas(128) std::atomic<std::size_t> filled;
  alignas(128) std::atomic<std::size_t> taken;
  alignas(128) std::atomic<std::uint64_t> sum;
  alignas(4096) std::array<std::array<char, kSlotBytes>, kSlots> slots;
};

struct Rank {
  void barrier() const {
    const std::size_t number = ++own.arrived;
    while (other.arrived < number) {
    }
  }

  void through_slots(std::size_t bytes) const {
    for (std::size_t sent = 0, received = 0; sent < bytes || received < bytes;) {
      if (sent < bytes && own.filled - other.taken < kSlots) {
        std::memcpy(own.slots[own.filled % kSlots].data(), input + sent, kSlotBytes);
        ++own.filled;
        std::memcpy(output + (rank * bytes) + sent, input + sent, kSlotBytes);
        sent += kSlotBytes;
      }
      if (received < bytes && other.filled > own.taken) {
        std::memcpy(output + ((1 - rank) * bytes) + received,
                    other.slots[own.taken % kSlots].data(), kSlotBytes);
        ++own.taken;
        received += kSlotBytes;
      }
    }
  }

  // Both ranks have their buffers at the same addresses.
  void through_kernel(Way way, std::size_t bytes) const {
    barrier();
    std::memcpy(output + (rank * bytes), input, bytes);
    const iovec from{input, bytes};
    const iovec to{output + ((way == Way::kRead ? 1 - rank : rank) * bytes), bytes};
    const ssize_t moved = way == Way::kRead ? process_vm_readv(peer, &to, 1, &from, 1, 0)
                                            : process_vm_writev(peer, &from, 1, &to, 1, 0);
    if (moved != static_cast<ssize_t>(bytes)) end("cross-memory attach");
    barrier();
  }

  double step(Way way, std::size_t bytes) const {
    barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::uint64_t& word : std::span(reinterpret_cast<std::uint64_t*>(input), bytes / 8)) {
      word += 1 + rank;
    }
    way == Way::kSlots ? through_slots(bytes) : through_kernel(way, bytes);
    const std::span words(reinterpret_cast<std::uint64_t*>(output), bytes / 4);
    own.sum = std::reduce(words.begin(), words.end());
    barrier();
    if (own.sum != other.sum) end("the ranks' outputs differ");
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  // The first step of a way inherits the caches of the last.
  double seconds(Way way, std::size_t bytes) const {
    step(way, bytes);
    return step(way, bytes);
  }

  [[noreturn]] void end(const char* what) const {
    std::perror(what);
    kill(peer, SIGKILL);
    std::_Exit(EXIT_FAILURE);
  }

  std::size_t rank;
  pid_t peer;
  Shared& own;
  Shared& other;
  char* input = nullptr;
  char* output = nullptr;
};

void* map(std::size_t bytes, int flags) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
}

// Takes the nth of the cores that the process may use.
void take_core(const Rank& me) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  if (CPU_COUNT(&cores) < 2) me.end("it needs two cores");
  for (std::size_t core = 0, place = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && place++ != me.rank) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof cores, &cores);
}

}  // namespace

int main() {
  auto* shared = static_cast<Shared*>(map(2 * sizeof(Shared), MAP_SHARED));
  const std::array memory{map(3 * kMostBytes, MAP_PRIVATE), map(3 * kMostBytes, MAP_PRIVATE)};
  const pid_t parent = getpid();
  const pid_t child = fork();
  const std::size_t rank = child == 0 ? 1 : 0;
  Rank me{rank, child == 0 ? parent : child, shared[rank], shared[1 - rank]};
  prctl(PR_SET_PTRACER, me.peer);  // For Yama.
  take_core(me);

  if (rank == 0) std::puts("Slots' time over the single copy's. Above 1, the single copy wins.");
  for (const bool huge : {false, true}) {
    me.input = static_cast<char*>(memory[huge ? 1 : 0]);
    me.output = me.input + kMostBytes;
    madvise(me.input, 3 * kMostBytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    std::memset(me.input, 1, 3 * kMostBytes);
    for (const Way way : {Way::kRead, Way::kWrite}) {
      if (rank == 0) {
        std::printf("%-5s pages, %-5s", huge ? "huge" : "small",
                    way == Way::kRead ? "read" : "write");
      }
      for (std::size_t bytes = kSlotBytes; bytes <= kMostBytes; bytes *= 4) {
        std::vector<double> ratios;
        for (int round = 0; round < kRounds; ++round) {
          const double slots = me.seconds(Way::kSlots, bytes);
          ratios.push_back(slots / me.seconds(way, bytes));
        }
        std::ranges::sort(ratios);
        if (rank == 0) std::printf("  %zu KiB: %.2f", bytes >> 10, ratios[kRounds / 2]);
      }
      if (rank == 0) std::puts("");
    }
  }
  me.barrier();
  if (rank == 0) wait(nullptr);
}
