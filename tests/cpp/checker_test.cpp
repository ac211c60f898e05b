// Each case spoils a sound plan in one way, and expects the checker to name that fault.

#include <doctest/doctest.h>

#include "collectives/builder.h"
#include "plan_cases.h"

namespace accl::testing {
namespace {

using collectives::Network;
using doctest::Contains;
using plan::Action;
using plan::Division;
using plan::Engine;
using plan::Space;
using plan::Step;
using plan::Topology;

doctest::String fault(const Plans& plans) { return plans.fault().c_str(); }

std::vector<Step>::iterator find(plan::Plan& plan, Action action, int skip = 0) {
  const auto found = std::ranges::find_if(
      plan.steps, [&](const Step& step) { return step.action == action && skip-- == 0; });
  REQUIRE(found != plan.steps.end());
  return found;
}

void drop(plan::Plan& plan, Action action) { plan.steps.erase(find(plan, action)); }

plan::Ref& source(plan::Plan& plan, Action action, int index = 0) {
  return plan.sources[find(plan, action)->first_source + index];
}

TEST_CASE("the checker rejects a spoiled all_reduce inside a host") {
  Plans plans(Topology::uniform(1, 3), {});
  plan::Plan& plan = plans.of[1];
  REQUIRE(fault(plans) == "");
  const char* expected = nullptr;
  SUBCASE("a missing contribution") {
    --find(plan, Action::kReduce)->source_count;
    expected = "rank 1, step 5 (reduce) divides a sum of only ranks 0-1";
  }
  SUBCASE("a contribution added twice") {
    source(plan, Action::kReduce, 2) = source(plan, Action::kReduce, 0);
    expected = "adds rank 0 twice";
  }
  SUBCASE("no division") {
    find(plan, Action::kReduce)->division = Division::kNone;
    expected = "not fully divided";
  }
  SUBCASE("a late division with no early one") {
    find(plan, Action::kReduce)->division = Division::kLate;
    expected = "late without having divided early";
  }
  SUBCASE("the wrong cell") {
    source(plan, Action::kReduce).chunk = 2;
    expected = "does not match what is in cell 2 of rank 0";
  }
  SUBCASE("the wrong extent") {
    find(plan, Action::kCopy)->extent.first.chunk = 2;
    expected = "does not match chunk 0 of input block 0";
  }
  SUBCASE("an extent beyond the slice") {
    find(plan, Action::kCopy)->extent.chunks = 4;
    expected = "extent outside the message";
  }
  SUBCASE("a write to the input") {
    find(plan, Action::kReduce)->target.space = Space::kInput;
    expected = "writes to the input";
  }
  SUBCASE("no staging") {
    drop(plan, Action::kCopy);
    expected = "reads the unwritten cell 0 of rank 1";
  }
  SUBCASE("an output left out") {
    plan.steps.pop_back();
    expected = "rank 1 ends with chunk 0 of output block 0 unwritten";
  }
  SUBCASE("a cell beyond the slot") {
    find(plan, Action::kCopy)->target.chunk = plan.cells;
    expected = "outside the slot";
  }
  SUBCASE("another number of cells") {
    ++plan.cells;
    expected = "rank 1 disagrees with rank 0";
  }
  SUBCASE("a missing wait") {
    drop(plan, Action::kWait);
    expected = "races with";
  }
  SUBCASE("a wait that a short slice skips") {
    find(plan, Action::kWait)->extent = {{Space::kInput, 0, 2}, 1};
    expected = "races with";
  }
  SUBCASE("a missing signal") {
    drop(plan, Action::kSignal);
    expected = "signal that rank 1 never gives";
  }
  SUBCASE("a channel signalled twice") {
    find(plan, Action::kSignal, 1)->channel = 0;
    expected = "signals channel 0 again";
  }
  SUBCASE("waiting before signalling") {
    for (plan::Plan& each : plans.of) {
      std::iter_swap(find(each, Action::kSignal), find(each, Action::kWait));
    }
    expected = "deadlocks";
  }
  CHECK(fault(plans) == Contains(expected));
}

TEST_CASE("the checker rejects a spoiled all_reduce between hosts") {
  Plans plans(Topology::uniform(2, 2), {.guard_range = true}, {Network::kRing});
  plan::Plan& plan = plans.of[0];
  REQUIRE(fault(plans) == "");
  const char* expected = nullptr;
  SUBCASE("another host's slot") {
    source(plan, Action::kReduce, 1).index = 3;
    expected = "of rank 3, which is not on its host";
  }
  SUBCASE("a receive with no send") {
    drop(plan, Action::kSend);
    expected = "never sent by rank 0";
  }
  SUBCASE("a send with no receive") {
    drop(plan, Action::kReceive);
    expected = "never received by rank 0";
  }
  SUBCASE("one channel for two messages") {
    find(plan, Action::kSend, 1)->channel = 0;
    expected = "reuses the channel";
  }
  SUBCASE("unequal sizes") {
    ++find(plan, Action::kSend)->extent.chunks;
    expected = "differ in size";
  }
  SUBCASE("receiving before sending") {
    for (plan::Plan& each : plans.of) {
      std::iter_swap(find(each, Action::kSend), find(each, Action::kReceive));
    }
    expected = "deadlocks";
  }
  SUBCASE("a message that lands on a cell in use") {
    find(plan, Action::kReceive)->target = source(plan, Action::kSend);
    expected = "races with";
  }
  SUBCASE("a write to what a send still reads") {
    const Step host_sum = *find(plan, Action::kReduce);
    plan.steps.insert(find(plan, Action::kSend) + 1, host_sum);
    expected = "(send)";
  }
  SUBCASE("a partial sum that could overflow") {
    find(plan, Action::kReduce)->division = Division::kNone;
    expected = "could overflow";
  }
  SUBCASE("an early division twice") {
    find(plan, Action::kReduce, 1)->division = Division::kEarly;
    expected = "divides twice";
  }
  CHECK(fault(plans) == Contains(expected));
}

TEST_CASE("the checker rejects a spoiled message of several blocks") {
  Plans plans(Topology::uniform(4, 1), {Collective::kAllGather}, {Network::kHalving});
  plan::Plan& plan = plans.of[0];
  Step& receive = *find(plan, Action::kReceive, 1);
  REQUIRE(receive.extent.blocks == 2);
  REQUIRE(fault(plans) == "");
  const char* expected = nullptr;
  SUBCASE("fewer blocks at one end") {
    receive.extent.blocks = 1;
    expected = "differ in size";
  }
  SUBCASE("fewer blocks at both ends") {
    receive.extent.blocks = find(plans.of[2], Action::kSend, 1)->extent.blocks = 1;
    expected = "reads the unwritten cell 3 of rank 0";
  }
  SUBCASE("a last block outside the slot") {
    ++receive.target.chunk;
    expected = "runs outside the slot";
  }
  SUBCASE("blocks that land in the output") {
    receive.target = receive.extent.first;
    expected = "packs blocks that are not in a slot";
  }
  SUBCASE("a copy of several blocks") {
    find(plan, Action::kCopy)->extent.blocks = 2;
    expected = "only a message of equal blocks";
  }
  CHECK(fault(plans) == Contains(expected));
}

TEST_CASE("the checker rejects a spoiled premultiplied sum on a device") {
  Plans plans(Topology::uniform(1, 2), {.on_device = true, .premultiply = true},
              {.one_shot = true});
  plan::Plan& plan = plans.of[0];
  REQUIRE(fault(plans) == "");
  const char* expected = nullptr;
  SUBCASE("one rank's factor left out") {
    drop(plan, Action::kScale);
    expected = "not premultiplied or divided alike";
  }
  SUBCASE("all factors left out") {
    for (plan::Plan& each : plans.of) drop(each, Action::kScale);
    expected = "output block 0 not premultiplied";
  }
  SUBCASE("a factor applied twice") {
    const Step scale = *find(plan, Action::kScale);
    plan.steps.insert(find(plan, Action::kScale), scale);
    expected = "premultiplies what is not";
  }
  SUBCASE("the CPU reading the input") {
    plan.steps.front().engine = Engine::kCpu;
    expected = "touches device memory";
  }
  SUBCASE("a device copy among the other steps") {
    std::swap(plan.steps[0], plan.steps[1]);
    expected = "first or last batch";
  }
  SUBCASE("two copies of one batch to the same place") {
    const Step last = plan.steps.back();
    plan.steps.push_back(last);
    expected = "races with";
  }
  SUBCASE("ranks that add in different orders") {
    std::swap(source(plan, Action::kReduce, 0), source(plan, Action::kReduce, 1));
    expected = "summed as (0+1), not as (1+0)";
  }
  CHECK(fault(plans) == Contains(expected));
}

TEST_CASE("the checker rejects a plan that is sound only out of place") {
  Plans plans(Topology::uniform(2, 1), {Collective::kAllToAll});
  REQUIRE(fault(plans) == "");
  plans.shapes[1].in_place = true;
  CHECK(fault(plans) == Contains("in place: rank 1"));
  CHECK(fault(plans) == Contains("races with"));
}

TEST_CASE("the checker rejects a broadcast that claims to hear all hosts") {
  Plans plans(Topology::uniform(2, 2), {Collective::kBroadcast});
  for (plan::Plan& plan : plans.of) plan.hears_all_hosts = true;
  CHECK(fault(plans) == Contains("rank 0 claims to hear all hosts, but can end before host 1"));
}

TEST_CASE("the checker rejects a copy that overlaps itself") {
  Plans plans(Topology::uniform(1, 1), {Collective::kBroadcast});
  collectives::Builder builder(plans.shapes[0], 0, 2, 3, 0);
  const collectives::Region input = builder.input(0);
  builder.copy(input, input.in_cells(0, 0));
  builder.copy(input.in_cells(0, 0), input.in_cells(0, 1));
  builder.copy(input.in_cells(0, 1), builder.output(0));
  plans.of[0] = builder.finish(false);
  CHECK(fault(plans) == Contains("overlap at cell 1"));
}

}  // namespace
}  // namespace accl::testing
