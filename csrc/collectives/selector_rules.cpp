// The part of the selector that lets rules overrule the cost model.

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "collectives/selector.h"

namespace accl::collectives {
namespace {

bool rule_covers(const Rule& rule, const plan::Shape& shape, std::size_t block_bytes) {
  const auto size_class = std::bit_width(block_bytes);
  return rule.collective == shape.collective && rule.on_device == shape.on_device &&
         std::bit_width(rule.min_bytes) <= size_class &&
         size_class <= std::bit_width(rule.max_bytes);
}

}  // namespace

std::string algorithm_name(const Choice& choice, const plan::Shape& shape,
                           const plan::Topology& topology) {
  std::string name(choice.flat ? "flat" : family(choice, shape, topology));
  if (choice.inner == Inner::kPackets) return name + "+packets";
  if (choice.flat || name == "hybrid") {
    name += concat(":", kNetworkNames[static_cast<int>(choice.network)]);
  }
  if (choice.inner != Inner::kHost && !topology.is_one_island()) {
    name += choice.inner == Inner::kTrees ? "+trees" : "+peer";
  }
  if (adds_in_turn(choice, topology)) name += "+in_turn";
  return choice.one_shot ? name + "+one_shot" : name;
}

bool is_algorithm_name(std::string_view name) {
  for (const std::string_view ending : {"+one_shot", "+trees", "+peer"}) {
    if (name.ends_with(ending)) name.remove_suffix(ending.size());
  }
  if (name.starts_with("flat:") || name.starts_with("hybrid:")) {
    return std::ranges::count(kNetworkNames, name.substr(name.find(':') + 1)) != 0;
  }
  return name == "direct" || name == "direct+in_turn" || name == "cpu_reduce" || name == "ntrees" ||
         name == "ring" || name == "direct+packets";
}

void Selector::set_rules(std::vector<Rule> rules) {
  rules_ = std::move(rules);
  by_size_class_.clear();
  latest_ = nullptr;
}

void Selector::set_slowdowns(std::map<Inner, double> slowdowns) {
  policy_.slowdowns = std::move(slowdowns);
  by_size_class_.clear();
  latest_ = nullptr;
}

const Selector::Selection& Selector::select(const Demand& demand, std::size_t block_bytes) {
  // One choice serves each doubling of the size, which bounds the cache.
  const auto size_class = static_cast<int>(std::bit_width(block_bytes));
  if (latest_ == nullptr || latest_->first.second != size_class || latest_->first.first != demand) {
    latest_ = &*by_size_class_.try_emplace({demand, size_class}).first;
  }
  Selection& selected = latest_->second;
  if (selected.first != nullptr) return selected;

  const plan::Shape& shape = demand.shape;
  const std::size_t typical = std::bit_floor(block_bytes);
  Choice choice = collect_bids(demand, topology_, typical, policy_).front().choice;
  const Rule* followed = nullptr;
  for (const Rule& rule : rules_) {
    if (!rule_covers(rule, shape, typical)) continue;
    if (!rule.algorithm.empty()) {
      const std::vector<Bid> bids = list_bids(demand, typical);
      const auto named = std::ranges::find(bids, rule.algorithm, [&](const Bid& bid) {
        return algorithm_name(bid.choice, shape, topology_);
      });
      if (named == bids.end()) continue;
      choice = named->choice;
    }
    followed = &rule;
    break;
  }
  if (rank_ == 0 && logs_info()) {
    std::string text = concat(name_of(shape.collective), " from ", typical, " bytes uses ",
                              describe(choice, shape, topology_));
    if (followed != nullptr) text += concat(", by rule ", followed - rules_.data());
    log_info(text);
  }
  selected = {&plan_for(shape, choice), followed != nullptr ? followed->knobs : Knobs{}};
  return selected;
}

}  // namespace accl::collectives
