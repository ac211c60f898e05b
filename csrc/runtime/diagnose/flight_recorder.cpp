#include "runtime/diagnose/flight_recorder.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "runtime/diagnose/monitor.h"
#include "runtime/diagnose/stats_table.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostQueuedListed = 16;
// In a larger group only three ranks list the members, or its files would grow as its square.
constexpr int kAllListMembers = 64;

// As nccl-tests counts them, but for gather and scatter, where it is this rank's block.
std::uint64_t recorded_bytes(const Call& call, int ranks) {
  const Collective collective = call.signature.collective;
  if (call.signature.as_all_to_all != 0) {
    if (collective == Collective::kGather) return call.input[call.signature.root].size();
    std::uint64_t received = 0;
    for (int rank = 0; rank < ranks; ++rank) received += call.output[rank].size();
    return received;
  }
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

FlightRecorder::FlightRecorder(ExecContext& context, Monitor& monitor)
    : context_(context),
      members_(context.members),
      monitor_(monitor),
      record_(monitor.record()),
      serial_(monitor.next_serial()) {}

void FlightRecorder::open() {
  key_ = hash_of(members_.id());
  for (int rank = 0; rank < members_.size(); ++rank)
    key_ = hash_of(key_, members_.info(rank).worker);
  counted_as_ = StatsTable::of_process().enter(members_.config().name, members_.global_rank(),
                                               members_.size());
  context_.waits.nanoseconds_by_rank.resize(members_.size());
  transfer_waits_.resize(members_.size());
  monitor_.enter(members_);
  if (TraceFile* trace = monitor_.trace())
    tracer_ = std::make_unique<Tracer>(*trace, context_, key_);
  context_.observer = tracer_.get();
}

void FlightRecorder::begin(Operation& operation) { operation.began = read_ticks(); }

bool FlightRecorder::advance(Operation& operation) {
  if (operation.began == 0) begin(operation);
  const Call* call = operation.call();
  if (call != nullptr) context_.waits[call->memory()].before_pass();
  if (tracer_ && call != nullptr) tracer_->before_pass(call->memory());
  const bool moved = operation.advance();
  if (tracer_ && call != nullptr) tracer_->after_pass(operation, moved);
  if (tracer_ && operation.pipe != nullptr) tracer_->watch_pipe(operation);
  if (operation.finished) {
    end(operation);
  } else if (call != nullptr && moved) {
    context_.waits[call->memory()].moved();
  } else {
    const Awaited awaited = operation.awaited();
    if (awaited.rank >= 0) operation.last_awaited = awaited.rank;
    if (call != nullptr) context_.waits[call->memory()].stalled(awaited);
  }
  return moved;
}

void FlightRecorder::fill(RecordedCall& call, const Operation& operation, CallState state) const {
  const Call& made = *operation.call();
  const Signature& signature = made.signature;
  const bool done = state == CallState::kDone;
  call = {.began = operation.began,
          .signature = signature,
          .number = operation.number,
          .order = made.origin.order,
          .bytes = recorded_bytes(made, members_.size()),
          .group = serial_,
          .peer = static_cast<std::int16_t>(done ? -1 : operation.last_awaited),
          .site = made.origin.site,
          .kind = signature.root == Signature::kSetUp ? CallKind::kSetUp
                                                      : static_cast<CallKind>(signature.collective),
          .memory = made.memory(),
          .state = done && signature.rejected != 0 ? CallState::kRejected : state,
          .replayed = operation.replayed,
          .lone_kernel = operation.lone_kernel};
}

void FlightRecorder::fill(RecordedCall& call, const Operation& operation, const Transfer& transfer,
                          CallState state) const {
  const Buffer& buffer = transfer.buffer;
  const bool sends = transfer.direction == Transfer::Direction::kSend;
  int peer = transfer.peer;
  if (peer == kAnySource && operation.completion) peer = operation.completion->source;
  call = {.began = operation.began,
          .signature = {.count = buffer.count, .type = buffer.type},
          .order = transfer.origin.order,
          .bytes = buffer.bytes(),
          .group = serial_,
          .tag = transfer.tag,
          .peer = static_cast<std::int16_t>(peer),
          .site = transfer.origin.site,
          .kind = sends ? CallKind::kSend : CallKind::kReceive,
          .memory = buffer.device == kHostMemory ? MemoryType::kHost : MemoryType::kDevice,
          .state = state,
          .replayed = operation.replayed,
          .is_unawaited = !context_.calls.is_awaited(operation)};
}

void FlightRecorder::enter(const Operation& operation, CallState state) {
  const Ticks now = read_ticks();
  if (operation.call() != nullptr) {
    RecordedCall& call = record_.append();
    fill(call, operation, state);
    context_.waits[call.memory].end_call();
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

void FlightRecorder::count(RecordedCall& call, Ticks now) {
  call.ended = now;
  Counts& counts =
      counts_[static_cast<std::size_t>(call.memory)][static_cast<std::size_t>(call.kind)];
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
  if (tracer_) tracer_->add_call(call);
}

void FlightRecorder::abandon(CallState state) {
  if (std::exchange(has_ended_, true)) return;
  // The group may be failing in the middle of a pass, after which a message may have moved.
  for (const MemoryType memory : {MemoryType::kHost, MemoryType::kDevice})
    context_.waits[memory].moved();
  context_.calls.for_each_running([&](const Operation& operation) {
    if (operation.began != 0 && !operation.finished) enter(operation, state);
  });
}

void FlightRecorder::fail(const Error& error) {
  const std::uint64_t before = record_.count();
  std::vector<int> culprits = monitor_.global_ranks_of(context_.status.origins());
  if (culprits.empty()) culprits.assign(error.global_ranks().begin(), error.global_ranks().end());
  failure_ = {error.code(), error.what(), read_ticks(), std::move(culprits)};
  abandon(CallState::kFailed);
  // Programs also abort groups that are idle, to be rid of them.
  if (error.code() != ErrorCode::kAborted || record_.count() != before) {
    monitor_.report_failure(members_, serial_);
  }
}

void FlightRecorder::close(const std::string& failure) {
  abandon(CallState::kCancelled);
  post();
  GroupFacts last = facts();
  last.left_after = failure;
  record_.add_closed(std::move(last));
  if (tracer_) monitor_.trace()->flush();
}

GroupFacts FlightRecorder::facts(bool lists_members) const {
  GroupFacts facts{
      .serial = serial_,
      .key = key_,
      .name = members_.config().name,
      .rank = members_.rank(),
      .size = members_.size(),
      .closed = context_.status.is_closed,
      .begun = {context_.calls.history(MemoryType::kHost).number,
                context_.calls.history(MemoryType::kDevice).number},
      .failure = failure_,
      .global_ranks = {members_.global_ranks().begin(), members_.global_ranks().end()}};
  for (const auto& [rank, departure] : members_.departures()) {
    if (!departure.loss.empty() && !context_.control.may_have_closed(rank)) {
      facts.dead.push_back(members_.global_rank(rank));
    }
  }
  if (lists_members &&
      (facts.size <= kAllListMembers || facts.rank < 2 || facts.rank == facts.size - 1)) {
    for (int rank = 0; rank < facts.size; ++rank) {
      facts.members.emplace_back(members_.info(rank).host_name, members_.info(rank).pid);
    }
  }
  return facts;
}

std::vector<RecordedCall> FlightRecorder::unfinished() const {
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
  context_.calls.for_each_running(list);
  std::size_t queued = 0;
  context_.calls.for_each_queued([&](const Operation& operation) {
    list(operation);
    return ++queued < kMostQueuedListed;
  });
  return calls;
}

bool FlightRecorder::is_routine(const Operation& operation) const {
  RecordedCall call;
  fill(call, operation, CallState::kRunning);
  return record_.is_routine(call);
}

void FlightRecorder::post() {
  for (std::size_t memory = 0; memory < kMemoryTypes; ++memory) {
    for (std::size_t kind = 0; kind < static_cast<std::size_t>(CallKind::kSetUp); ++kind) {
      const Counts counts = std::exchange(counts_[memory][kind], {});
      const std::uint64_t calls = std::reduce(counts.latency.begin(), counts.latency.end());
      if (calls + counts.failures == 0) continue;
      StatsTable::of_process().post(
          {.group = counted_as_,
           .operation = std::string(name_of_kind(static_cast<CallKind>(kind))),
           .on_device = static_cast<MemoryType>(memory) == MemoryType::kDevice,
           .calls = calls,
           .bytes = counts.bytes,
           .seconds = in_seconds(counts.nanoseconds),
           .latency = counts.latency,
           .failures = counts.failures});
    }
  }
  post_peers();
}

void FlightRecorder::post_peers() {
  for (int rank = 0; rank < members_.size(); ++rank) {
    const transport::Traffic traffic = monitor_.new_traffic(members_.info(rank).worker);
    PeerStats peer{
        .rank = members_.global_rank(rank),
        .collective_wait_seconds =
            in_seconds(std::exchange(context_.waits.nanoseconds_by_rank[rank], 0)),
        .transfer_wait_seconds = in_seconds(std::exchange(transfer_waits_[rank], 0)),
        .sent_bytes = traffic.sent_bytes,
        .received_bytes = traffic.received_bytes,
        .saved_bytes = traffic.saved_bytes,
        .reconnects = traffic.reconnects,
        .link_bytes = traffic.granted_bytes,
        .link_seconds = in_seconds(static_cast<std::int64_t>(traffic.granted_nanoseconds))};
    const bool has_news =
        peer.collective_wait_seconds + peer.transfer_wait_seconds > 0 ||
        peer.sent_bytes + peer.received_bytes + peer.saved_bytes + peer.reconnects != 0;
    if (rank == members_.rank() || !has_news) continue;
    peer.host = members_.info(rank).host_name;
    StatsTable::of_process().post(peer);
  }
}

}  // namespace accl::runtime
