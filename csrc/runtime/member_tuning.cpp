// The part of Member that lists a call's candidates and keeps the group's rules.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "runtime/member.h"
#include "runtime/tuning/cluster_shape.h"

namespace accl::runtime {
namespace {

std::uint64_t digest_of_rules(const std::vector<Rule>& rules) {
  std::uint64_t digest = 0;
  for (const auto& [collective, on_device, min_bytes, max_bytes, algorithm, knobs] : rules) {
    digest =
        hash_of(digest, collective, on_device, min_bytes, max_bytes, hash_text(algorithm),
                knobs.slice_bytes, knobs.channels, knobs.connections, knobs.socket_buffer_bytes);
  }
  return digest;
}

bool sets_socket_buffer(const Rule& rule) { return rule.knobs.socket_buffer_bytes != 0; }

}  // namespace

std::vector<Candidate> Member::candidates(const collectives::Demand& demand,
                                          std::size_t block_bytes) {
  const bool on_device = demand.shape.on_device;
  if (on_device && !attached_) {
    fail(ErrorCode::kInvalidArgument, group_->place("candidates"),
         ": those for CUDA calls are known only after attach_device, or a CUDA collective");
  }
  const std::scoped_lock lock(on_device ? endpoint_->feeding().mutex : mutex_);
  collectives::Selector& selector = on_device ? *device_selector_ : *selector_;
  Call call{.signature = {.collective = demand.shape.collective},
            .block_bytes = block_bytes,
            .device = on_device ? 0 : kHostMemory};
  std::vector<Candidate> found;
  for (const collectives::Bid& bid : selector.list_bids(demand, block_bytes)) {
    call.plan = &selector.plan_for(demand.shape, bid.choice);
    Candidate& candidate = found.emplace_back(
        Candidate{.algorithm = algorithm_name(bid.choice, demand.shape, selector.topology()),
                  .seconds = bid.seconds,
                  .uses_tcp = uses_tcp(*group_)});
    if (call.plan->in_kernel && kernels_) {
      candidate.in_kernel = true;
      candidate.slice_bytes = kernels_->slicing_for(call).slice_bytes;
      candidate.channels = kernels_->blocks_for(call);
      candidate.most_channels = kernels_->access().most_blocks;
      continue;
    }
    const Layout layout(*group_, call, preferred_staging(group_->topology(), call));
    candidate.slice_bytes = layout.slicing().slice_bytes;
    candidate.channels = layout.slicing().depth;
    candidate.most_channels = kMostSlicesInFlight;
  }
  return found;
}

std::vector<Rule> Member::rules() {
  const std::scoped_lock lock(mutex_);
  return rules_;
}

void Member::set_rules(std::vector<Rule> rules) {
  const std::vector<std::uint64_t> digests = exchange(digest_of_rules(rules), Signature::kSetRules);
  std::vector<int> others;
  for (int rank = 0; rank < group_->size(); ++rank) {
    if (digests[rank] != digests.front()) others.push_back(rank);
  }
  if (!others.empty()) {
    fail(ErrorCode::kMismatch, group_->place("set_rules"), ": ",
         others.size() == 1 ? group_->describe(others.front()) : describe_ranks(others),
         " passed other rules than rank 0, so the old ones stay");
  }
  const std::scoped_lock attaching(attach_mutex_);
  profile_applies_ = false;
  if (std::ranges::any_of(this->rules(), sets_socket_buffer) &&
      std::ranges::none_of(rules, sets_socket_buffer)) {
    endpoint_->run([&] {
      transport::Network& network = endpoint_->network();
      network.tune({.connections = network.tuning().connections});
    });
  }
  adopt_rules(std::move(rules));
}

// Plans stay in their selector, and a call holds a copy of its knobs, so no pending one is touched.
void Member::adopt_rules(std::vector<Rule> rules) {
  if (device_selector_) {
    const std::scoped_lock feeding(endpoint_->feeding().mutex);
    device_selector_->set_rules(rules);
  }
  const std::scoped_lock lock(mutex_);
  selector_->set_rules(rules);
  rules_ = std::move(rules);
}

void Member::adopt_device_rules(int device) {
  std::vector<Rule> all = rules();
  if (profile_applies_ && profile_->may_have_device_rules()) {
    const std::vector<Rule> more =
        profile_->device_rules(device_shape(*this, device_selector_->topology(), device));
    all.insert(all.end(), more.begin(), more.end());
  }
  adopt_rules(std::move(all));
}

ClusterShape Member::shape(int device) {
  if (device == kHostMemory) return host_shape(*group_);
  attach(device);
  return device_shape(*this, device_selector_->topology(), device);
}

}  // namespace accl::runtime
