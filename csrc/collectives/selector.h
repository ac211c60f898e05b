#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "accl/tuning.h"
#include "collectives/algorithms.h"

namespace accl::collectives {

// By Network.
inline constexpr std::array<std::string_view, 4> kNetworkNames{"direct", "ring", "halving", "tree"};

// What the settings allow. It is the same on all ranks.
struct Policy {
  std::string algorithm = "auto";  // A value of ACCL_ALGO.
  bool deterministic = false;
  // Where they have been timed: how many times longer than modelled each way takes for its bytes.
  std::map<Inner, double> slowdowns;
};

// A call, as far as the choice of a plan goes.
struct Demand {
  plan::Shape shape;
  bool rounds_each_hop = false;
  // An integer average: only a step that sees every rank's input can add it without overflow.
  bool needs_one_sum = false;
  // A reduction of a type, or with an op, that kernels lack.
  bool needs_cpu = false;

  static Demand of(Collective collective, DataType type, ReduceOp op, int root, bool on_device);
  auto operator<=>(const Demand&) const = default;
};

struct Bid {
  Choice choice;
  double seconds = 0;
  plan::Load load;
};

// Every choice that can serve the call and that the policy allows, cheapest first.
std::vector<Bid> collect_bids(const Demand& demand, const plan::Topology& topology,
                              std::size_t block_bytes, const Policy& policy);

plan::Plan write_plan(const plan::Shape& shape, const plan::Topology& topology, int rank,
                      const Choice& choice);

// The value of ACCL_ALGO that asks for this choice.
std::string_view family(const Choice& choice, const plan::Shape& shape,
                        const plan::Topology& topology);

// As "hybrid (ring between hosts)".
std::string describe(const Choice& choice, const plan::Shape& shape,
                     const plan::Topology& topology);

// What a Rule calls the choice. It differs between any two that may serve a call.
std::string algorithm_name(const Choice& choice, const plan::Shape& shape,
                           const plan::Topology& topology);
bool is_algorithm_name(std::string_view name);

// One rank's plans, each written on first use and kept for the selector's life.
class Selector {
 public:
  Selector(plan::Topology topology, int rank, Policy policy);

  using Selection = std::pair<const plan::Plan*, Knobs>;

  const Selection& select(const Demand& demand, std::size_t block_bytes);
  // Of the rules, only those for the memory of the calls that it is asked about count.
  void set_rules(std::vector<Rule> rules);
  void set_slowdowns(std::map<Inner, double> slowdowns);
  // All that a rule may ask for: the choice under no rule, and then the rest, cheapest first.
  std::vector<Bid> list_bids(const Demand& demand, std::size_t block_bytes) const;
  const plan::Plan& plan_for(const plan::Shape& shape, const Choice& choice);
  // What to run in place of a kernel's plan if all ranks' buffers are registered, or null.
  const plan::Plan* select_registered(const Demand& demand);

  const plan::Topology& topology() const { return topology_; }

 private:
  plan::Topology topology_;
  int rank_;
  Policy policy_;
  std::vector<Rule> rules_;
  std::map<std::pair<plan::Shape, Choice>, plan::Plan> plans_;
  std::map<std::pair<Demand, int>, Selection> by_size_class_;
  std::pair<const std::pair<Demand, int>, Selection>* latest_ = nullptr;  // An entry of that.
};

}  // namespace accl::collectives
