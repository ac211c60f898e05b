#include "scheduler.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>
#include <utility>

#include "machine.h"
#include "memory.h"

namespace sim {
namespace {

using std::chrono::microseconds;

// Kernels and waits poll memory that other threads and processes write, and those need the cores.
constexpr microseconds kShortestSleep(20);
constexpr microseconds kLongestSleep(2000);
// Now and then all GPUs stand still for up to this long, so that CPUs and other processes lead.
constexpr unsigned kLongestPauseMicroseconds = 2000;

}  // namespace

Scheduler& Scheduler::get() {
  static auto& scheduler = *new Scheduler;
  return scheduler;
}

Scheduler::Scheduler() {
  std::seed_seq seeds{Machine::get().seed, static_cast<unsigned>(Context::current().gpu)};
  random_.seed(seeds);
  std::thread([this] { run(); }).detach();
}

std::shared_ptr<Op> Scheduler::submit(HardwareQueue& queue, Command command,
                                      std::vector<std::shared_ptr<Op>> after) {
  std::erase(after, nullptr);
  ++unfinished_;
  submitted_.notify_one();
  return queue.ops.emplace_back(std::make_shared<Op>(Op{std::move(command), std::move(after)}));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): its owner may let go of it meanwhile.
void Scheduler::await(std::shared_ptr<Op> op) {
  finished_.wait(driver_lock(), [&] { return op == nullptr || op->done; });
}

void Scheduler::synchronize(const Context& context) {
  std::vector<std::shared_ptr<Op>> pending;
  for (const HardwareQueue& queue : context.queues) {
    pending.insert(pending.end(), queue.ops.begin(), queue.ops.end());
  }
  for (const Resident& resident : residents_) {
    if (&resident.context == &context) pending.push_back(resident.op);
  }
  for (const std::shared_ptr<Op>& op : pending) await(op);
}

void Scheduler::call_back(std::function<void()> function) {
  callbacks_.push_back(std::move(function));
  submitted_.notify_one();
}

void Scheduler::run() {
  sigset_t signals;
  sigfillset(&signals);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // A fiber's stack has no room for a handler.
  open_device_memory_to_this_thread();
  std::unique_lock lock(driver_lock());
  for (microseconds sleep = kShortestSleep;;) {
    submitted_.wait(lock, [&] { return unfinished_ != 0 || !callbacks_.empty(); });
    if (sweep(false) || sweep(true)) {
      sleep = kShortestSleep;
    } else {
      submitted_.wait_for(lock, sleep);
      sleep = std::min(sleep * 3 / 2, kLongestSleep);
    }
    const std::vector<std::function<void()>> due = std::exchange(callbacks_, {});
    lock.unlock();
    for (const std::function<void()>& function : due) function();
    if (one_in(200)) {
      std::this_thread::sleep_for(microseconds(random_() % kLongestPauseMicroseconds));
    }
    lock.lock();
  }
}

// Gives a turn to the queues that lag and their blocks, or to the others.
bool Scheduler::sweep(bool lagging) {
  bool progressed = false;
  for (Context& context : Context::all()) {
    for (HardwareQueue& queue : context.queues) {
      if (queue.lags != lagging || queue.ops.empty() || !advance(context, queue)) continue;
      progressed = true;
      if (one_in(4)) queue.lags = one_in(3);
    }
  }
  for (Resident& resident : residents_) {
    if (resident.queue.lags != lagging) continue;
    do {
      if (!advance(resident)) break;
      progressed = true;
    } while (resident.block && !lagging && !one_in(3));
  }
  residents_.remove_if([](const Resident& resident) { return !resident.block; });
  return progressed;
}

bool Scheduler::advance(Context& context, HardwareQueue& queue) {
  const std::shared_ptr<Op> op = queue.ops.front();
  const Command& command = op->command;
  if (context.error != CUDA_SUCCESS) {
    finish(*op);
  } else if (!std::ranges::all_of(op->after, [](const auto& other) { return other->done; })) {
    return false;
  } else if (command.launch) {
    if (context.free_multiprocessors == 0) return false;
    --context.free_multiprocessors;
    residents_.push_back(
        {context, queue, op, std::make_unique<Block>(context, command.launch, op->blocks_started)});
    if (++op->blocks_started < command.launch->blocks) return true;
  } else {
    if (command.attempt && !command.attempt(context)) return false;
    finish(*op);
  }
  queue.ops.pop_front();
  return true;
}

bool Scheduler::advance(Resident& resident) {
  Op& op = *resident.op;
  if (resident.context.error != CUDA_SUCCESS) {
    finish(op);
  } else {
    const bool progressed = resident.block->step(random_);
    if (!resident.block->has_ended()) return progressed;
    if (++op.blocks_ended == op.command.launch->blocks) finish(op);
  }
  resident.block.reset();
  ++resident.context.free_multiprocessors;
  return true;
}

void Scheduler::finish(Op& op) {
  if (op.done) return;
  op = {.done = true};
  --unfinished_;
  finished_.notify_all();
}

}  // namespace sim
