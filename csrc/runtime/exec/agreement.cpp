#include "runtime/exec/agreement.h"

#include <algorithm>
#include <utility>

#include "base/wire.h"
#include "runtime/exec/layout.h"

namespace accl::runtime {
namespace {

using State = transport::Request::State;

constexpr int kTallyChannel = -1;
// A flag compares cyclically, so a signal that no plan had used for 2^31 calls would seem given.
constexpr std::uint64_t kCallsPerRenewal = 1 << 16;

bool tallies_in_mesh(const plan::Topology& topology) {
  return topology.host_count() <= plan::kMostMeshHosts;
}

}  // namespace

std::uint64_t message_tag(const Call& call, std::uint64_t number, std::uint32_t slice, int channel,
                          std::size_t bytes) {
  return hash_of(call.signature.hash(), call.memory(), number, slice, channel, bytes);
}

bool passes_tally(const plan::Topology& topology, const Call& call) {
  return topology.host_count() > 1 &&
         (!call.plan->hears_all_hosts || call.block_bytes == 0 || wants_pool(topology, call));
}

std::vector<int> tally_hosts(const plan::Topology& topology, int host) {
  std::vector<int> hosts;
  if (tallies_in_mesh(topology)) {
    for (int other = 0; other < topology.host_count(); ++other) {
      if (other != host) hosts.push_back(other);
    }
    return hosts;
  }
  hosts.push_back(host < 2 ? 1 - host : (host / 2) - 1);
  for (const int child : {(2 * host) + 2, (2 * host) + 3}) {
    if (child < topology.host_count()) hosts.push_back(child);
  }
  return hosts;
}

bool Agreement::renews_signals(std::uint64_t number) { return number % kCallsPerRenewal == 0; }

Agreement::Agreement(ExecContext& context, Operation& operation, const Tally& own,
                     bool between_hosts)
    : context_(context),
      operation_(operation),
      call_(*operation.call()),
      number_(++context.calls.history(call_.memory()).number),
      between_hosts_(between_hosts),
      total_(own) {
  context.calls.history(call_.memory()).signature = call_.signature;
  operation.number = number_;
  if (renews_signals(number_)) {
    for (SeqFlag& signal : context.segment.flags(context.members.rank(), call_.memory()).signals)
      signal.set(number_, 0);
  }
  post(context.segment.flags(context.members.rank(), call_.memory()).headers);
  if (between_hosts && context.members.local_index() == 0) open_edges();
}

void Agreement::post(std::array<CallHeader, 2>& headers) {
  CallHeader& header = headers[number_ % 2];
  header.signature = call_.signature;
  header.tally = total_;
  header.blame.store(0, std::memory_order_relaxed);
  header.call.store(number_, std::memory_order_release);
}

void Agreement::read_headers() {
  const std::span<const int> local = context_.members.local_ranks();
  for (; std::cmp_less(next_local_, local.size()); ++next_local_) {
    if (local[next_local_] == context_.members.rank()) continue;
    const CallHeader& header =
        context_.segment.flags(local[next_local_], call_.memory()).headers[number_ % 2];
    if (header.call.load(std::memory_order_acquire) != number_) return;
    disagrees_ = header.signature != call_.signature;
    if (disagrees_) return;
    total_.add(header.tally);
  }
  if (!between_hosts_) {
    stage_ = Stage::kReached;
  } else {
    stage_ = edges_.empty() ? Stage::kFromAbove : Stage::kFromBelow;
  }
}

void Agreement::open_edges() {
  const plan::Topology& topology = context_.members.topology();
  const std::vector<int> hosts = tally_hosts(topology, topology.host_of(context_.members.rank()));
  edges_.resize(hosts.size());
  if (tallies_in_mesh(topology)) above_ = hosts.size();
  for (std::size_t index = 0; index < hosts.size(); ++index) {
    Edge& edge = edges_[index];
    edge.send = edge.receive =
        context_.control.request(topology.ranks_on(hosts[index]).front(), transport::Channel::kPlan,
                                 message_tag(call_, number_, 0, kTallyChannel, 0));
    edge.send.data = writable_bytes_of(edge.sent);
    edge.receive.data = writable_bytes_of(edge.received);
    context_.control.messenger().receive(edge.receive);
  }
}

void Agreement::send(Edge& edge) {
  edge.sent = total_;
  edge.send.label = context_.waits[call_.memory()].label();
  context_.control.messenger().send(edge.send);
}

void Agreement::climb() {
  const plan::Topology& topology = context_.members.topology();
  const std::span<Edge> above = std::span(edges_).first(above_);
  const std::span<Edge> children = std::span(edges_).subspan(above_);
  const auto has_come = [](const Edge& edge) { return edge.receive.state == State::kDone; };
  if (stage_ == Stage::kFromBelow && std::ranges::all_of(children, has_come)) {
    for (const Edge& child : children) total_.add(child.received);
    for (Edge& edge : above) send(edge);
    stage_ = Stage::kFromAbove;
  }
  if (stage_ == Stage::kFromAbove && std::ranges::all_of(above, has_come)) {
    // Below the tree's roots, a host hears the whole. The others hear what they lack.
    if (!tallies_in_mesh(topology) && topology.host_of(context_.members.rank()) >= 2) total_ = {};
    for (const Edge& edge : above) total_.add(edge.received);
    for (Edge& child : children) send(child);
    context_.waits[call_.memory()].settle();
    post(context_.segment.flags(context_.members.rank(), call_.memory()).totals);
    stage_ = Stage::kToBelow;
  }
  if (stage_ == Stage::kToBelow &&
      std::ranges::all_of(edges_, [](const Edge& e) { return e.send.state == State::kDone; })) {
    stage_ = Stage::kReached;
  }
}

void Agreement::read_total() {
  const CallHeader& totals =
      context_.segment.flags(context_.members.local_ranks().front(), call_.memory())
          .totals[number_ % 2];
  if (totals.call.load(std::memory_order_acquire) != number_) return;
  total_ = totals.tally;
  stage_ = Stage::kReached;
}

bool Agreement::advance() {
  const Stage before = stage_;
  if (stage_ == Stage::kReading) read_headers();
  if (stage_ != Stage::kReading && stage_ != Stage::kReached) {
    if (edges_.empty()) {
      read_total();
    } else {
      climb();
    }
  }
  if (disagrees_) operation_.dispute = Operation::Dispute::kSignature;
  if (reached() && !agreed()) operation_.dispute = Operation::Dispute::kCounts;
  return stage_ != before;
}

Awaited Agreement::awaited() const {
  if (stage_ == Stage::kReached) return {};
  if (stage_ == Stage::kReading)
    return {context_.members.local_ranks()[next_local_], nullptr, true};
  if (edges_.empty()) return {context_.members.local_ranks().front(), nullptr, true};
  for (const Edge& edge : std::span(edges_).subspan(stage_ == Stage::kFromBelow ? above_ : 0)) {
    if (edge.receive.state != State::kDone)
      return {*context_.members.rank_of(edge.send.peer), &edge.receive, true};
  }
  return {};
}

std::vector<int> Agreement::needed() const {
  std::vector<int> ranks;
  for (const Edge& edge : edges_) {
    if (edge.send.state == State::kPending || edge.receive.state == State::kPending) {
      ranks.push_back(*context_.members.rank_of(edge.send.peer));
    }
  }
  return ranks;
}

}  // namespace accl::runtime
