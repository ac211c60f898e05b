// The part of CommImpl that lists a call's candidates and keeps the group's rules.

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "runtime/comm/comm_impl.h"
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

std::vector<Candidate> list_candidates(const ShmSegment& segment, collectives::Selector& selector,
                                       const KernelCalls* kernels,
                                       const collectives::Demand& demand, std::size_t block_bytes,
                                       std::size_t ring_bytes) {
  Call call{.signature = {.collective = demand.shape.collective},
            .block_bytes = block_bytes,
            .device = demand.shape.on_device ? 0 : kHostMemory,
            .ring_bytes = ring_bytes};
  std::vector<Candidate> found;
  for (const collectives::Bid& bid : selector.list_bids(demand, block_bytes)) {
    call.plan = &selector.plan_for(demand.shape, bid.choice);
    Candidate& candidate = found.emplace_back(
        Candidate{.algorithm = algorithm_name(bid.choice, demand.shape, selector.topology()),
                  .seconds = bid.seconds,
                  .uses_tcp = uses_tcp(segment.members())});
    if (call.plan->in_packets) {
      candidate.in_kernel = true;
      candidate.slice_bytes = block_bytes;
      candidate.channels = candidate.most_channels = 1;
      continue;
    }
    if (call.plan->in_kernel && kernels != nullptr) {
      candidate.in_kernel = true;
      candidate.slice_bytes = kernels->slicing_for(call).slice_bytes;
      candidate.channels = kernels->blocks_for(call);
      candidate.most_channels = kernels->access().most_blocks;
      continue;
    }
    const Layout layout(segment, call, preferred_staging(segment.members().topology(), call));
    candidate.slice_bytes = layout.slicing().slice_bytes;
    candidate.channels = layout.slicing().depth;
    candidate.most_channels = kMostSlicesInFlight;
  }
  return found;
}

}  // namespace

std::vector<Candidate> CommImpl::candidates(const collectives::Demand& demand,
                                            std::size_t block_bytes) {
  const bool on_device = demand.shape.on_device;
  if (on_device && !attached_) {
    fail(ErrorCode::kInvalidArgument, members().place("candidates"),
         ": those for CUDA calls are known only after attach_device, or a CUDA collective");
  }
  if (on_device) {
    return device_calls_->with_plans(
        [&](collectives::Selector* selector, const KernelCalls* kernels) {
          return list_candidates(state_->context().segment, *selector, kernels, demand, block_bytes,
                                 device_calls_->ring_bytes());
        });
  }
  const std::scoped_lock lock(mutex_);
  return list_candidates(state_->context().segment, *selector_, nullptr, demand, block_bytes, 0);
}

std::vector<Rule> CommImpl::rules() {
  const std::scoped_lock lock(mutex_);
  return rules_;
}

void CommImpl::set_rules(std::vector<Rule> rules) {
  const std::vector<std::uint64_t> digests =
      all_gather(Signature::kSetRules)(digest_of_rules(rules));
  std::vector<int> others;
  for (int rank = 0; rank < members().size(); ++rank) {
    if (digests[rank] != digests.front()) others.push_back(rank);
  }
  if (!others.empty()) {
    fail(ErrorCode::kMismatch, members().place("set_rules"), ": ",
         others.size() == 1 ? members().describe(others.front()) : members().name(others),
         " passed other rules than ", members().name(0), ", so the old ones stay");
  }
  const std::scoped_lock attaching(attach_mutex_);
  if (std::ranges::any_of(this->rules(), sets_socket_buffer) &&
      std::ranges::none_of(rules, sets_socket_buffer)) {
    worker_->engine().run([&] {
      transport::Network& network = state_->context().network;
      network.tune({.connections = network.tuning().connections});
    });
  }
  adopt_rules(std::move(rules));
}

// Plans stay in their selector, and a call holds a copy of its knobs, so no pending one is touched.
void CommImpl::adopt_rules(std::vector<Rule> rules) {
  device_calls_->with_plans([&](collectives::Selector* selector, const KernelCalls* /*kernels*/) {
    if (selector != nullptr) selector->set_rules(rules);
  });
  const std::scoped_lock lock(mutex_);
  selector_->set_rules(rules);
  rules_ = std::move(rules);
}

void CommImpl::adopt_device_rules() {
  std::vector<Rule> all = rules();
  if (profile_->may_have_device_rules()) {
    const std::vector<Rule> more = profile_->device_rules(attached_shape());
    all.insert(all.end(), more.begin(), more.end());
  }
  adopt_rules(std::move(all));
}

ClusterShape CommImpl::attached_shape() {
  return device_calls_->with_plans(
      [&](collectives::Selector* selector, const KernelCalls* /*kernels*/) {
        return device_shape(members(), selector->topology(), device_calls_->gpus());
      });
}

ClusterShape CommImpl::shape(int device) {
  if (device == kHostMemory) return host_shape(members());
  attach(device);
  return attached_shape();
}

}  // namespace accl::runtime
