#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "block.h"
#include "context.h"

namespace sim {

// A piece of a stream's work, or a node of a graph. With neither member, it only orders others.
struct Command {
  // Holds up its hardware queue until it returns true.
  std::function<bool(Context&)> attempt;
  // Holds it up only until all its blocks are resident.
  std::shared_ptr<const Launch> launch;
};

// One run of a command.
struct Op {
  Command command;
  std::vector<std::shared_ptr<Op>> after;
  unsigned blocks_started = 0;
  unsigned blocks_ended = 0;
  bool done = false;
};

// The thread that plays all of a process's GPUs. It picks, by the seed, among all the orders that
// CUDA allows, and favours the unfair ones.
class Scheduler {
 public:
  static Scheduler& get();

  // Null entries of `after` are skipped.
  std::shared_ptr<Op> submit(HardwareQueue& queue, Command command,
                             std::vector<std::shared_ptr<Op>> after);
  // These two let go of the driver's lock meanwhile.
  void await(std::shared_ptr<Op> op);
  void synchronize(const Context& context);
  // Calls `function` soon, on the scheduler's thread.
  void call_back(std::function<void()> function);

 private:
  struct Resident {
    Context& context;
    const HardwareQueue& queue;
    std::shared_ptr<Op> op;
    std::unique_ptr<Block> block;
  };

  Scheduler();
  [[noreturn]] void run();
  bool sweep(bool lagging);
  bool advance(Context& context, HardwareQueue& queue);
  bool advance(Resident& resident);
  void finish(Op& op);
  bool one_in(unsigned count) { return random_() % count == 0; }

  Random random_;
  std::list<Resident> residents_;
  std::vector<std::function<void()>> callbacks_;
  std::size_t unfinished_ = 0;
  std::condition_variable_any submitted_;
  std::condition_variable_any finished_;
};

}  // namespace sim
