// States that the public API would take weeks, or much luck, to reach.

#include <barrier>
#include <functional>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/arguments.h"
#include "thread_members.h"

namespace accl::test::members {
namespace {

using runtime::Lane;
using runtime::Member;

TEST_CASE("a signal that billions of calls have not used does not seem given") {
  run_members("aa", [](Member& member) {
    runtime::Group& group = member.group();
    // As if the calls in between had all been barriers, which use only the first signal.
    for (std::uint64_t calls = 1U << 29; calls <= std::uint64_t{9} << 29; calls += 1U << 29) {
      member.endpoint()->run([&] { group.history(Lane::kHost).number = calls - 1; });
      member.run(runtime::Call{}, {});
      member.run(runtime::Call{}, {});  // Odd and even calls must still take turns.
      for (const runtime::Mark& signal : group.marks(group.rank(), Lane::kHost).signals) {
        CHECK_FALSE(signal.reached(calls + 2, 1));
      }
    }
    CHECK(member.exchange(group.rank() + 5) == std::vector{5, 6});
  });
}

bool can_borrow_pool(runtime::Endpoint& endpoint) {
  bool can = false;
  endpoint.run([&] {
    can = endpoint.borrow_pool();
    if (can) endpoint.return_pool();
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
  run_members("aa", [&](Member& member) {
    runtime::Endpoint& endpoint = *member.endpoint();
    member.set_rules({{.knobs = {.slice_bytes = kMiB}}});
    if (member.group().rank() == 1) {
      endpoint.run([&] {
        frozen.arrive_and_wait();
        frozen.arrive_and_wait();
      });
      CHECK(comes_true([&] { return member.group().failed(); }));
      return;
    }
    frozen.arrive_and_wait();
    std::vector<std::int32_t> values(kMiB);
    runtime::CallBuilder call(Collective::kAllReduce, 0, 2);
    call.set_input(buffer_of(values));
    call.set_output(buffer_of(values));
    member.run(std::move(call.finish()), {.async = true});
    CHECK(comes_true([&] { return !can_borrow_pool(endpoint); }));
    member.group().abort("");
    member.close({});
    std::this_thread::sleep_for(3 * runtime::Engine::kTick);
    CHECK_FALSE(can_borrow_pool(endpoint));
    frozen.arrive_and_wait();
    CHECK(comes_true([&] { return can_borrow_pool(endpoint); }));
  });
}

}  // namespace
}  // namespace accl::test::members
