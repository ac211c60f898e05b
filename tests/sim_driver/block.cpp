#include "block.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <span>
#include <sstream>
#include <utility>

#include "memory.h"

// The linker gives these: the kernels' __shared__ variables, and this library's own image.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" __attribute__((visibility("hidden"))) std::byte __start_sim_shared[],
    __stop_sim_shared[], __ehdr_start[], _end[];
// NOLINTEND(bugprone-reserved-identifier)

namespace sim {
namespace {

Block* running = nullptr;
const Block* shared_memory_owner = nullptr;

std::vector<std::unique_ptr<Fiber>>& spare_fibers() {
  static auto& spare = *new std::vector<std::unique_ptr<Fiber>>;
  return spare;
}

bool lies_in(std::uintptr_t address, const std::byte* start, const std::byte* end) {
  return address >= reinterpret_cast<std::uintptr_t>(start) &&
         address < reinterpret_cast<std::uintptr_t>(end);
}

// Spares most accesses a search.
struct KnownRegion {
  const Region* region = nullptr;
  const Context* open_to = nullptr;
  std::uint64_t unmappings = 0;
};
std::array<KnownRegion, 1021> known_regions;

}  // namespace

Block::Block(Context& context, std::shared_ptr<const Launch> launch, unsigned index)
    : context_(context),
      launch_(std::move(launch)),
      index_(index),
      threads_(launch_->threads),
      warps_((launch_->threads + kLanes - 1) / kLanes),
      shared_memory_(&__stop_sim_shared[0] - &__start_sim_shared[0], std::byte{0xa5}),
      live_(launch_->threads) {
  for (thread_ = 0; thread_ < live_; ++thread_) warp().ready = warp().live |= lane();
}

// Fibers that a fault has left in the middle of a kernel go with it.
Block::~Block() {
  if (shared_memory_owner == this) shared_memory_owner = nullptr;
}

bool Block::step(Random& random) {
  if (shared_memory_owner != this) {
    if (shared_memory_owner != nullptr) {
      std::copy(&__start_sim_shared[0], &__stop_sim_shared[0], running->shared_memory_.begin());
    }
    std::ranges::copy(shared_memory_, &__start_sim_shared[0]);
  }
  shared_memory_owner = running = this;
  progressed_ = false;
  const unsigned shuffle = random();
  const bool stops_early = random() % 4 == 0;
  for (unsigned turn = 0; turn < kMostWarps && !(stops_early && progressed_); ++turn) {
    const unsigned number = turn ^ (shuffle % kMostWarps);
    if (number < warps_.size()) run_warp(number, shuffle / kMostWarps % kLanes);
  }
  const auto can_run = [](const Warp& warp) { return (warp.ready | warp.spinning) != 0; };
  if (live_ != 0 && context_.error == CUDA_SUCCESS && std::ranges::none_of(warps_, can_run)) {
    context_.fault(CUDA_ERROR_LAUNCH_FAILED,
                   std::string(launch_->kernel->name) + " waits at a barrier for ever");
  }
  return progressed_;
}

void Block::run_warp(unsigned number, unsigned shuffle) {
  Warp& warp = warps_[number];
  progressed_ |= warp.ready != 0;
  warp.ready |= std::exchange(warp.spinning, 0);
  while (warp.ready != 0 && context_.error == CUDA_SUCCESS) {
    const unsigned next = std::countr_zero(std::rotr(warp.ready, static_cast<int>(shuffle)));
    thread_ = (number * kLanes) + ((next + shuffle) % kLanes);
    warp.ready &= ~lane();
    std::unique_ptr<Fiber>& fiber = threads_[thread_].fiber;
    if (!fiber && spare_fibers().empty()) {
      fiber = std::make_unique<Fiber>(run_thread);
    } else if (!fiber) {
      fiber = std::move(spare_fibers().back());
      spare_fibers().pop_back();
    }
    fiber_ = fiber.get();
    fiber->resume();
    progressed_ |= (warp.spinning & lane()) == 0;
    if ((warp.live & lane()) == 0) spare_fibers().push_back(std::move(fiber));
  }
}

// Threads that have ended are not waited for.
void Block::run_thread() {
  running->launch_->kernel->run(running->launch_->arguments.data());
  Block& block = *running;
  Warp& warp = block.warp();
  warp.live &= ~block.lane();
  if (--block.live_ == block.barriers_[0].arrived) block.release(block.barriers_[0]);
  if (warp.synced == warp.live) release(warp);
}

void Block::release(Barrier& barrier) {
  for (std::size_t number = 0; number < warps_.size(); ++number) {
    if (barrier.waiting[number] == 0) continue;
    warps_[number].ready |= barrier.waiting[number];
    warps_[number].outcome = barrier.vote;
  }
  barrier = {};
}

void Block::release(Warp& warp) {
  warp.ready |= std::exchange(warp.synced, 0);
  warp.outcome = std::exchange(warp.vote, true);
}

bool Block::sync_threads(unsigned barrier, unsigned count, bool vote) {
  Barrier& state = barriers_.at(barrier);
  threads_[thread_].polled = nullptr;
  state.waiting[thread_ / kLanes] |= lane();
  state.vote &= vote;
  if (++state.arrived == (count != 0 ? count : live_)) release(state);
  fiber_->suspend();
  return warp().outcome;
}

bool Block::sync_warp(bool vote) {
  warp().synced |= lane();
  warp().vote &= vote;
  if (warp().synced == warp().live) release(warp());
  fiber_->suspend();
  return warp().outcome;
}

void Block::spin() {
  warp().spinning |= lane();
  fiber_->suspend();
}

void Block::poll(const void* word) {
  if (std::exchange(threads_[thread_].polled, word) == word) spin();
}

void Block::fault(CUresult result, const std::string& what) {
  context_.fault(result, "thread " + std::to_string(thread_) + " of block " +
                             std::to_string(index_) + " of " + std::string(launch_->kernel->name) +
                             " " + what);
  fiber_->suspend();
  std::abort();  // It is never resumed.
}

inline void Block::check_access(Access access, std::uintptr_t address, std::size_t bytes,
                                std::size_t alignment) {
  if (fiber_->holds(address) || lies_in(address, &__ehdr_start[0], &_end[0])) return;
  check_global_access(access, address, bytes, alignment);
}

void Block::check_global_access(Access access, std::uintptr_t address, std::size_t bytes,
                                std::size_t alignment) {
  const std::span arguments(launch_->arguments);
  if (lies_in(address, arguments.data(), arguments.data() + arguments.size())) return;
  progressed_ |= access == Access::kWrite;
  const bool is_aligned = (address & (alignment - 1)) == 0;
  KnownRegion& known = known_regions[(address >> 12) % known_regions.size()];
  if (known.open_to == &context_ && known.unmappings == unmappings() &&
      known.region->holds(address, bytes) && is_aligned) {
    return;
  }
  const Region* region = Region::at(address);
  const bool is_known = region != nullptr && region->holds(address, bytes);
  const bool is_open = is_known && region->is_open_to_kernels_of(context_);
  if (is_open && is_aligned) {
    known = {region, &context_, unmappings()};
    return;
  }
  std::ostringstream what;
  what << (access == Access::kRead ? "reads " : "writes ") << bytes << " bytes at "
       << reinterpret_cast<void*>(address);
  if (is_open) fault(CUDA_ERROR_MISALIGNED_ADDRESS, what.str() + ", which is misaligned");
  if (is_known) {
    what << ", on GPU " << region->gpu << ", without peer access";
  } else {
    what << ", outside any allocation or pinned memory";
  }
  fault(CUDA_ERROR_ILLEGAL_ADDRESS, what.str());
}

Position position() { return running->position(); }

bool sync_threads(unsigned barrier, unsigned count, bool vote) {
  return running->sync_threads(barrier, count, vote);
}

bool sync_warp(bool vote) { return running->sync_warp(vote); }
void spin() { running->spin(); }
void poll(const void* word) { running->poll(word); }

std::uint64_t clock_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
void trap() { running->fault(CUDA_ERROR_LAUNCH_FAILED, "traps"); }

void check_access(Access access, const void* address, std::size_t bytes, std::size_t alignment) {
  running->check_access(access, reinterpret_cast<std::uintptr_t>(address), bytes, alignment);
}

}  // namespace sim
