// States that the public API would take weeks, or much luck, to reach.

#include <barrier>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/comm/arguments.h"
#include "thread_comms.h"

namespace accl::test::members {
namespace {

using runtime::CommImpl;
using runtime::MemoryType;

TEST_CASE("a signal that billions of calls have not used does not seem given") {
  run_comms("aa", [](CommImpl& comm) {
    runtime::ExecContext& group = comm.state().context();
    // As if the calls in between had all been barriers, which use only the first signal.
    for (std::uint64_t calls = 1U << 29; calls <= std::uint64_t{9} << 29; calls += 1U << 29) {
      comm.worker()->engine().run(
          [&] { group.calls.history(MemoryType::kHost).number = calls - 1; });
      comm.run(runtime::Call{}, {});
      comm.run(runtime::Call{}, {});  // Odd and even calls must still take turns.
      for (const runtime::SeqFlag& signal :
           group.segment.flags(group.members.rank(), MemoryType::kHost).signals) {
        CHECK_FALSE(signal.reached(calls + 2, 1));
      }
    }
    CHECK(comm.all_gather()(group.members.rank() + 5) == std::vector{5, 6});
  });
}

bool can_borrow_pool(const CommImpl& comm) {
  bool can = false;
  runtime::SlotPool& pool = comm.state().context().pool;
  comm.worker()->engine().run([&] {
    can = pool.borrow();
    if (can) pool.give_back();
  });
  return can;
}

bool comes_true(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 10'000 && !condition(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return condition();
}

TEST_CASE(
    "a failed call's large slots serve no other while a frozen neighbour could wake in them") {
  std::barrier frozen(2);
  run_comms("aa", [&](CommImpl& comm) {
    runtime::Worker& worker = *comm.worker();
    comm.set_rules({{.knobs = {.slice_bytes = kMiB}}});
    if (comm.members().rank() == 1) {
      worker.engine().run([&] {
        frozen.arrive_and_wait();
        frozen.arrive_and_wait();
      });
      CHECK(comes_true([&] { return comm.status().failed(); }));
      return;
    }
    frozen.arrive_and_wait();
    std::vector<std::int32_t> values(kMiB);
    runtime::CallBuilder call(Collective::kAllReduce, 0, 2);
    call.set_input(buffer_of(values));
    call.set_output(buffer_of(values));
    comm.run(std::move(call.finish()), {.async = true});
    CHECK(comes_true([&] { return !can_borrow_pool(comm); }));
    comm.state().abort("", true);
    comm.close({});
    std::this_thread::sleep_for(3 * runtime::ProgressEngine::kTick);
    CHECK_FALSE(can_borrow_pool(comm));
    frozen.arrive_and_wait();
    CHECK(comes_true([&] { return can_borrow_pool(comm); }));
  });
}

}  // namespace
}  // namespace accl::test::members
