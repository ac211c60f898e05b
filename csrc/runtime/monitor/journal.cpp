#include "runtime/monitor/journal.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/monitor/ledger.h"
#include "runtime/monitor/monitor.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostQueuedListed = 16;
// In a larger group only three ranks list the members, or its files would grow as its square.
constexpr int kAllListMembers = 64;

// As nccl-tests counts them, but for gather and scatter, where it is this rank's block.
std::uint64_t recorded_bytes(const Call& call, int ranks) {
  const Collective collective = call.signature.collective;
  if (collective == Collective::kAllGather || collective == Collective::kReduceScatter) {
    return call.block_bytes * ranks;
  }
  if (!call.uneven()) return call.block_bytes;
  std::uint64_t sent = 0;
  for (int rank = 0; rank < ranks; ++rank) sent += call.input[rank].size();
  return sent;
}

double in_seconds(std::int64_t nanoseconds) { return static_cast<double>(nanoseconds) * 1e-9; }

}  // namespace

Journal::Journal(Group& group)
    : group_(group),
      monitor_(group.endpoint().monitor()),
      record_(monitor_.record()),
      serial_(monitor_.next_serial()),
      waits_{Waits(group, Lane::kHost, collective_waits_),
             Waits(group, Lane::kDevice, collective_waits_)},
      roll_call_(group) {}

void Journal::open() {
  key_ = hash_of(group_.id());
  for (int rank = 0; rank < group_.size(); ++rank) key_ = hash_of(key_, group_.card(rank).endpoint);
  counted_as_ = Ledger::of_process().enter(group_.config().name, group_.rank(), group_.size());
  job_ranks_ = monitor_.meet(group_);
  collective_waits_.resize(group_.size());
  transfer_waits_.resize(group_.size());
  if (TraceFile* trace = monitor_.trace()) stages_ = std::make_unique<Stages>(*trace, group_, key_);
}

void Journal::begin(Operation& operation) { operation.began = read_ticks(); }

bool Journal::advance(Operation& operation) {
  if (operation.began == 0) begin(operation);
  const Call* call = operation.call();
  if (call != nullptr) waits(call->lane()).before_pass();
  if (stages_ && call != nullptr) stages_->before_pass(call->lane());
  const bool moved = operation.advance();
  if (stages_ && call != nullptr) stages_->after_pass(operation, moved);
  if (stages_ && &operation == group_.running(Lane::kDevice)) stages_->watch_gates(operation);
  if (operation.finished) {
    end(operation);
  } else if (call != nullptr && moved) {
    waits(call->lane()).moved();
  } else {
    const Awaited awaited = operation.awaited();
    if (awaited.rank >= 0) operation.last_awaited = awaited.rank;
    if (call != nullptr) waits(call->lane()).stalled(awaited);
  }
  return moved;
}

void Journal::fill(RecordedCall& call, const Operation& operation, CallState state) const {
  const Call& made = *operation.call();
  const Signature& signature = made.signature;
  const bool done = state == CallState::kDone;
  call = {.began = operation.began,
          .signature = signature,
          .number = operation.began != 0 ? group_.history(made.lane()).number : 0,
          .bytes = recorded_bytes(made, group_.size()),
          .group = serial_,
          .peer = static_cast<std::int16_t>(done ? -1 : operation.last_awaited),
          .kind = signature.root == Signature::kSetUp ? CallKind::kSetUp
                                                      : static_cast<CallKind>(signature.collective),
          .lane = made.lane(),
          .state = done && signature.rejected != 0 ? CallState::kRejected : state,
          .replayed = operation.replayed,
          .lone_kernel = operation.lone_kernel};
}

void Journal::fill(RecordedCall& call, const Operation& operation, const Transfer& transfer,
                   CallState state) const {
  const Buffer& buffer = transfer.buffer;
  const bool sends = transfer.direction == Transfer::Direction::kSend;
  int peer = transfer.peer;
  if (peer == kAnySource && operation.completion) peer = operation.completion->source;
  call = {.began = operation.began,
          .signature = {.count = buffer.count, .type = buffer.type},
          .bytes = buffer.bytes(),
          .group = serial_,
          .tag = transfer.tag,
          .peer = static_cast<std::int16_t>(peer),
          .kind = sends ? CallKind::kSend : CallKind::kReceive,
          .lane = buffer.device == kHostMemory ? Lane::kHost : Lane::kDevice,
          .state = state,
          .replayed = operation.replayed};
}

void Journal::enter(const Operation& operation, CallState state) {
  const Ticks now = read_ticks();
  if (operation.call() != nullptr) {
    RecordedCall& call = record_.append();
    fill(call, operation, state);
    waits(call.lane).end_call();
    count(call, now);
    return;
  }
  int awaited = operation.last_awaited;
  for (const Transfer& transfer : operation.transfers()) {
    RecordedCall& call = record_.append();
    fill(call, operation, transfer, state);
    count(call, now);
    if (transfer.peer == kAnySource && awaited < 0) awaited = call.peer;
  }
  if (awaited >= 0 && state == CallState::kDone) {
    transfer_waits_[awaited] += nanoseconds_between(operation.began, now);
  }
}

void Journal::count(RecordedCall& call, Ticks now) {
  call.ended = now;
  Counts& counts =
      counts_[static_cast<std::size_t>(call.lane)][static_cast<std::size_t>(call.kind)];
  if (call.state == CallState::kDone) {
    const std::int64_t taken = nanoseconds_between(call.began, now);
    const auto whole_microseconds = static_cast<std::uint64_t>((taken - 1) / 1000);
    ++counts
          .latency[std::min<std::size_t>(std::bit_width(whole_microseconds), kLatencyBuckets - 1)];
    counts.nanoseconds += taken;
    counts.bytes += call.bytes;
  } else if (call.state != CallState::kCancelled) {
    ++counts.failures;
  }
  if (stages_) stages_->add_call(call);
}

void Journal::abandon(CallState state) {
  if (std::exchange(has_ended_, true)) return;
  // The group may be failing in the middle of a pass, after which a message may have moved.
  for (Waits& lane : waits_) lane.moved();
  group_.for_each_running([&](const Operation& operation) {
    if (operation.began != 0 && !operation.finished) enter(operation, state);
  });
}

void Journal::fail(const Error& error) {
  const std::uint64_t before = record_.count();
  error_ = error.what();
  abandon(CallState::kFailed);
  // Programs also abort groups that are idle, to be rid of them.
  if (error.code() != ErrorCode::kAborted || record_.count() != before) {
    monitor_.report_failure(group_);
  }
}

void Journal::close() {
  abandon(CallState::kCancelled);
  post();
  record_.add_closed(facts());
  if (stages_) monitor_.trace()->flush();
}

GroupFacts Journal::facts() const {
  GroupFacts facts{
      .serial = serial_,
      .key = key_,
      .name = group_.config().name,
      .rank = group_.rank(),
      .size = group_.size(),
      .closed = group_.closed(),
      .begun = {group_.history(Lane::kHost).number, group_.history(Lane::kDevice).number},
      .error = error_};
  if (facts.size <= kAllListMembers || facts.rank < 2 || facts.rank == facts.size - 1) {
    for (int rank = 0; rank < facts.size; ++rank) {
      facts.members.emplace_back(group_.card(rank).host_name, group_.card(rank).pid);
    }
  }
  return facts;
}

std::vector<RecordedCall> Journal::unfinished() const {
  std::vector<RecordedCall> calls;
  if (has_ended_) return calls;
  const auto list = [&](const Operation& operation) {
    const CallState state = operation.began != 0 ? CallState::kRunning : CallState::kQueued;
    if (operation.call() != nullptr) fill(calls.emplace_back(), operation, state);
    for (const Transfer& transfer : operation.transfers()) {
      if (state == CallState::kQueued || !operation.has_done(transfer)) {
        fill(calls.emplace_back(), operation, transfer, state);
      }
    }
  };
  group_.for_each_running(list);
  std::size_t queued = 0;
  group_.for_each_queued([&](const Operation& operation) {
    list(operation);
    return ++queued < kMostQueuedListed;
  });
  return calls;
}

void Journal::post() {
  for (std::size_t lane = 0; lane < kLaneCount; ++lane) {
    for (std::size_t kind = 0; kind < static_cast<std::size_t>(CallKind::kSetUp); ++kind) {
      const Counts counts = std::exchange(counts_[lane][kind], {});
      const std::uint64_t calls = std::reduce(counts.latency.begin(), counts.latency.end());
      if (calls + counts.failures == 0) continue;
      Ledger::of_process().post(
          {.group = counted_as_,
           .operation = std::string(name_of_kind(static_cast<CallKind>(kind))),
           .on_device = static_cast<Lane>(lane) == Lane::kDevice,
           .calls = calls,
           .bytes = counts.bytes,
           .seconds = in_seconds(counts.nanoseconds),
           .latency = counts.latency,
           .failures = counts.failures});
    }
  }
  post_peers();
}

void Journal::post_peers() {
  for (int rank = 0; rank < group_.size(); ++rank) {
    const transport::Traffic traffic = monitor_.new_traffic(group_.card(rank).endpoint);
    PeerStats peer{.rank = job_ranks_[rank],
                   .collective_wait_seconds = in_seconds(std::exchange(collective_waits_[rank], 0)),
                   .transfer_wait_seconds = in_seconds(std::exchange(transfer_waits_[rank], 0)),
                   .sent_bytes = traffic.sent_bytes,
                   .received_bytes = traffic.received_bytes,
                   .reconnects = traffic.reconnects};
    const bool has_news = peer.collective_wait_seconds + peer.transfer_wait_seconds > 0 ||
                          peer.sent_bytes + peer.received_bytes + peer.reconnects != 0;
    if (rank == group_.rank() || !has_news) continue;
    peer.host = group_.card(rank).host_name;
    Ledger::of_process().post(peer);
  }
}

}  // namespace accl::runtime
