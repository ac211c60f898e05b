#include "runtime/exec/executor.h"

#include <algorithm>
#include <utility>

#include "runtime/core/counted_blocks.h"
#include "runtime/exec/compute.h"
#include "runtime/exec/host_packets.h"

namespace accl::runtime {
namespace {

using plan::Action;
using State = transport::Request::State;

// Eager messages share one connection, whose rate a cloud may cap. With this many slices in flight,
// the wait for a grant is hidden, and from this size a message is worth its grant.
constexpr std::uint32_t kBulkSlices = 4;
constexpr std::size_t kBulkBytes = 8 * kKiB;

bool computes(const plan::Step& step) {
  return step.engine == plan::Engine::kCpu && step.action != Action::kSignal &&
         step.action != Action::kWait;
}

// A socket buffer outlasts its call, because changing it takes new connections.
void tune_links(transport::Network& network, const Knobs& knobs) {
  const std::size_t bytes = knobs.socket_buffer_bytes;
  network.tune({knobs.connections, bytes != 0 ? bytes : network.tuning().buffer_bytes});
}

// The memory of a call that uses all of its buffers on every rank, and that cuts them as any other
// such call does.
std::optional<std::array<std::span<std::byte>, 2>> plain_buffers(const Call& call, int ranks) {
  const Collective collective = call.signature.collective;
  if ((collective != Collective::kAllReduce && !has_blocks(collective)) || call.knobs != Knobs() ||
      !call.input.listed().empty() || !call.output.listed().empty()) {
    return {};
  }
  const auto whole = [&](const BlockList& blocks, Collective with_blocks) {
    return std::span(blocks[0].data(), call.block_bytes * (collective == with_blocks ? ranks : 1));
  };
  return std::array{whole(call.input, Collective::kReduceScatter),
                    whole(call.output, Collective::kAllGather)};
}

bool share_memory(std::span<std::byte> one, std::span<std::byte> other) {
  return one.data() < other.data() + other.size() && other.data() < one.data() + one.size();
}

}  // namespace

Executor::Executor(ExecContext& context, Call&& call, ThreadPool* threads)
    : Operation(call.timeout),
      context_(context),
      call_(std::move(call)),
      threads_(threads),
      on_device_(call_.memory() == MemoryType::kDevice) {}

Executor::~Executor() {
  if (holds_pool_)
    context_.pool.give_back(finished ? nullptr
                                     : context_.status.share(std::as_const(context_.segment)));
  if (number != 0 && call_.knobs.connections != 0) tune_links(context_.network, {});
}

std::string Executor::describe() const {
  return describe_call(call_.signature, call_.memory(), number);
}

void Executor::begin() {
  if (call_.counted) call_.counted->give_blocks_to(call_);
  follows_single_slice_ =
      std::exchange(context_.calls.history(call_.memory()).was_single_slice, false);

  if (call_.knobs.connections != 0 || call_.knobs.socket_buffer_bytes != 0) {
    tune_links(context_.network, call_.knobs);
  }
  holds_pool_ = wants_pool(context_.members.topology(), call_) && context_.pool.borrow();
  agreement_.emplace(context_, *this, Tally{call_.balance, holds_pool_ ? 0U : 1U},
                     passes_tally(context_.members.topology(), call_));
  waits_ = &context_.waits[call_.memory()];
  observer_ = context_.observer;
}

bool Executor::choose_layout() {
  if (on_device_) {
    layout_.emplace(context_.segment, call_, Staging::kDeviceRing);
    return true;
  }
  if (wants_pool(context_.members.topology(), call_)) {
    if (!agreement_->reached()) return false;
    if (agreement_->total().without_pool == 0) {
      layout_.emplace(context_.segment, call_, Staging::kPool);
      return true;
    }
    if (std::exchange(holds_pool_, false)) context_.pool.give_back();
  }
  // Each call starts in the next slot, so a run of short calls never waits for a slot.
  layout_.emplace(context_.segment, call_, Staging::kSegment, number % ShmSegment::kSlots);
  context_.calls.history(MemoryType::kHost).was_single_slice =
      layout_->slicing().slices == 1 && !call_.uneven();
  return true;
}

bool Executor::host_has_retired(std::uint64_t call, std::uint32_t slices) const {
  return std::ranges::all_of(context_.members.local_ranks(), [&](int rank) {
    return context_.segment.flags(rank, call_.memory()).retired.reached(call, slices);
  });
}

bool Executor::may_lead(const Call& next) const {
  if (!layout_ || pipe->copied_out() < layout_->slicing().slices ||
      admitted_ < layout_->slicing().slices || !agreement_->agreed() ||
      Agreement::renews_signals(number + 1) || observer_ != nullptr) {
    return false;
  }
  const auto own = plain_buffers(call_, context_.members.size());
  const auto theirs = plain_buffers(next, context_.members.size());
  return own && theirs && std::ranges::none_of(*theirs, [&](std::span<std::byte> buffer) {
           return share_memory(buffer, own->back()) || share_memory(theirs->back(), own->front());
         });
}

// Whether every rank of the host has retired the last slice that uses the slot.
bool Executor::has_freed(std::uint32_t slot) const {
  const plan::Slicing& slicing = layout_->slicing();
  if (slot >= slicing.slices) return true;
  return host_has_retired(number, slicing.slices - ((slicing.slices - 1 - slot) % slicing.depth));
}

bool Executor::has_signalled(int channel) const {
  const plan::Slicing& slicing = layout_->slicing();
  const std::size_t next = flights_[(slicing.slices - 1) % slicing.depth].step;
  return std::ranges::none_of(std::span(call_.plan->steps).subspan(next), [&](const auto& step) {
    return step.action == Action::kSignal && step.engine == plan::Engine::kCpu &&
           step.channel == channel;
  });
}

bool Executor::can_admit() const {
  const plan::Slicing& slicing = layout_->slicing();
  if (admitted_ == slicing.slices || admitted_ - retired_ == slicing.depth) return false;
  if (admitted_ >= slicing.depth) return host_has_retired(number, admitted_ - slicing.depth + 1);
  if (leader_ != nullptr && !leader_->has_freed(admitted_)) return false;
  // A message may land in a neighbour's pinned slots, which serve other calls until it has begun.
  if (on_device_ && context_.members.topology().host_count() > 1) return agreement_->host_agrees();
  // Large slots are handed over clean. Small ones may still be read for the call before.
  return layout_->staging() != Staging::kSegment || (admitted_ == 0 && follows_single_slice_) ||
         agreement_->host_agrees() || host_has_retired(number, 0);
}

void Executor::free_for_stream(std::uint32_t slice) {
  static_assert(kMostSlicesInFlight <= cuda::kStageLists);
  if (pipe->takes_lists()) {
    cuda::SliceCopies& copies = context_.copies;
    copies.out.clear();
    copies.in.clear();
    layout_->list_copies(slice, copies);
    const plan::Slice range = layout_->slicing().slice(slice);
    const cuda::StageHeader header{.offset = range.offset,
                                   .chunk_bytes = range.chunk_bytes,
                                   .slot_offset = layout_->slot_offset(slice)};
    pipe->list_out(slice, copies.out, header);
    pipe->list_in(slice, copies.in, header);
  }
  pipe->free_up_to(slice + 1);
}

void Executor::admit() {
  const std::uint32_t slice = admitted_++;
  if (slice == 0) {
    const std::uint32_t count = std::min(layout_->slicing().slices, layout_->slicing().depth);
    if (count > 1) several_flights_.resize(count);
    flights_ = count > 1 ? std::span(several_flights_) : std::span(&lone_flight_, 1);
  }
  Flight& flight = flight_of(slice);
  flight.step = flight.next_request = 0;
  flight.requests.clear();
  waits_->settle();
  if (observer_ != nullptr) observer_->admitted(call_.memory(), slice);
  if (on_device_) free_for_stream(slice);
  // The short slices of a GPU's all_to_all are already spread over a connection for each pair.
  const bool is_bulk = layout_->slicing().slices >= kBulkSlices && !(on_device_ && call_.uneven());
  for (const plan::Step& step : call_.plan->steps) {
    if (step.engine != plan::Engine::kNetwork) continue;
    const std::size_t bytes = layout_->length(step.extent, slice);
    if (bytes == 0) continue;
    const bool sends = step.action == Action::kSend;
    transport::Request& request = flight.requests.emplace_back(
        context_.control.request(step.peer, transport::Channel::kPlan,
                                 message_tag(call_, number, slice, step.channel, bytes)));
    request.data =
        layout_->stored(sends ? call_.plan->sources_of(step)[0] : step.target, bytes, slice);
    request.in_bulk = is_bulk && request.data.size() >= kBulkBytes;
    // Marks a receive, until the list has stopped growing.
    if (!sends) request.state = State::kPending;
  }
  for (transport::Request& request : flight.requests) {
    if (request.state == State::kPending) context_.control.messenger().receive(request);
  }
}

// A neighbour that has failed may have put its large slots to another use under us.
bool Executor::slots_are_sound() const {
  return layout_->staging() == Staging::kSegment || !context_.segment.neighbour_failed();
}

// They let a peer's kernel end, so they wait until its CPU has announced the call.
bool Executor::send_packets() const {
  if (!agreement_->agreed()) return false;
  const int own = context_.members.rank();
  for (const int peer : context_.members.local_ranks()) {
    if (peer == own) continue;
    call_.packets->send(peer, call_.signature.hash(),
                        layout_->address({plan::Space::kSlot, own, peer}, 0),
                        call_.input[peer].size());
  }
  return true;
}

bool Executor::run(const plan::Step& step, std::uint32_t slice, Flight& flight) {
  const plan::Batch batch = batch_of(step.engine);
  if (batch == plan::Batch::kFirst) {
    return pipe->copied_out() > slice;
  }
  if (batch == plan::Batch::kLast) return true;  // Releasing the slice lets the stream run them.
  const std::size_t bytes = layout_->length(step.extent, slice);
  if (bytes == 0 && step.extent.chunks != 0) return true;

  switch (step.action) {
    case Action::kCopy:
    case Action::kScale:
    case Action::kReduce:
      compute(context_, call_, *layout_, step, slice, bytes, threads_);
      return true;
    case Action::kSignal:
      if (leader_ != nullptr && !leader_->has_signalled(step.channel)) return false;
      if (call_.packets && slice == 0 && !send_packets()) return false;
      waits_->settle();
      context_.segment.flags(context_.members.rank(), call_.memory())
          .signals[step.channel]
          .set(number, slice + 1);
      return true;
    case Action::kWait:
      if (layout_->comes_in_packets(step.peer)) {
        return call_.packets->receive(
            step.peer, {layout_->address({plan::Space::kSlot, step.peer, 0}, slice), bytes});
      }
      return context_.segment.flags(step.peer, call_.memory())
                 .signals[step.channel]
                 .reached(number, slice + 1) &&
             agreement_->host_agrees();
    case Action::kSend:
      // A message vouches for its whole host's signatures.
      if (!agreement_->host_agrees() || !slots_are_sound()) return false;
      flight.requests[flight.next_request].label = waits_->label();
      context_.control.messenger().send(flight.requests[flight.next_request++]);
      return true;
    case Action::kReceive:
      if (flight.requests[flight.next_request].state != State::kDone) return false;
      ++flight.next_request;
      return true;
  }
  return false;
}

bool Executor::run_traced(const plan::Step& step, std::uint32_t slice, Flight& flight) {
  const Ticks tried = read_ticks();
  const transport::Request* message = flight.requests.data() + flight.next_request;
  if (!run(step, slice, flight)) return false;
  observer_->ran(call_, step, slice, layout_->length(step.extent, slice), tried, message);
  return true;
}

bool Executor::run_steps(std::uint32_t slice, bool may_compute) {
  const std::vector<plan::Step>& steps = call_.plan->steps;
  const std::size_t limit = slice == retired_ ? steps.size() : flight_of(slice - 1).step;
  Flight& flight = flight_of(slice);
  const std::size_t first = flight.step;
  for (; flight.step < limit; ++flight.step) {
    const plan::Step& step = steps[flight.step];
    if (!may_compute && computes(step)) break;
    if (!(observer_ == nullptr ? run(step, slice, flight) : run_traced(step, slice, flight))) break;
  }
  return flight.step != first;
}

// The last slice releases the stream, so it waits for everything that could still fail the call.
bool Executor::release_to_stream() {
  const std::uint32_t slice = pipe->released();
  if (leader_ != nullptr) return false;
  if (slice == admitted_ || flight_of(slice).step < call_.plan->steps.size()) return false;
  if (slice + 1 == layout_->slicing().slices && !(agreement_->agreed() && slots_are_sound()))
    return false;
  if (call_.packets && slice == 0) call_.packets->move_along_rings();
  pipe->release_next();
  return true;
}

bool Executor::retire() {
  if (retired_ == admitted_) return false;
  const Flight& flight = flight_of(retired_);
  const auto is_done = [](const transport::Request& r) { return r.state == State::kDone; };
  if (flight.step < call_.plan->steps.size() || !std::ranges::all_of(flight.requests, is_done)) {
    return false;
  }
  if (on_device_ && pipe->finished() <= retired_) return false;
  const bool last = retired_ + 1 == layout_->slicing().slices;
  if (last && !(agreement_->agreed() && slots_are_sound())) return false;
  ++retired_;
  // The next call's zero stands for every slice of this one, however many a peer has.
  context_.segment.flags(context_.members.rank(), call_.memory())
      .retired.set(number + (last ? 1 : 0), last ? 0 : retired_);
  return true;
}

// The next call takes large slots without asking, so they are kept until no neighbour uses them.
bool Executor::can_finish() const {
  if (retired_ < layout_->slicing().slices) return false;
  return layout_->staging() == Staging::kSegment ||
         std::ranges::all_of(context_.members.local_ranks(), [&](int rank) {
           return context_.segment.flags(rank, call_.memory()).retired.reached(number + 1, 0) ||
                  context_.members.has_departed(rank);
         });
}

bool Executor::advance() {
  moved |= leader_ != nullptr;  // Its clock starts when the leader has finished.
  if (agreement_) return advance_slices(agreement_->advance());
  // It posts no header, with which a rank that expects nothing of this one could finish.
  if (call_.counted && call_.counted->is_refused()) {
    number = context_.calls.history(call_.memory()).number + 1;
    call_.counted->fail_when_due(context_.members, *this);
    return false;
  }
  begin();
  // A first slice is staged before any header is read, so that those misses overlap the copy.
  advance_slices(true);
  // Its messages wait for the headers, and should not also wait for the engine to poll the sockets.
  if (!on_device_ && !finished && agreement_->advance()) advance_slices(true);
  return true;
}

// `progressed` is whether the agreement has moved.
bool Executor::advance_slices(bool progressed) {
  if (layout_ || choose_layout()) {
    // Only the oldest slice that can move computes, so that its results go on before more are made.
    // Later ones still signal and send: a pass over sockets is long, and the wire would run dry.
    const bool uses_wire = context_.members.topology().host_count() > 1;
    bool ran = false;
    for (std::uint32_t slice = retired_; slice < admitted_ && (!ran || uses_wire); ++slice) {
      ran |= run_steps(slice, !ran);
    }
    progressed |= ran;
    if (can_admit()) {
      admit();
      run_steps(admitted_ - 1, true);
      progressed = true;
    }
    while (on_device_ && release_to_stream()) progressed = true;
    if (observer_ != nullptr) observer_->watch_sends(call_.memory());
    while (retire()) progressed = true;
    finished = can_finish();
  }
  if (progressed) context_.segment.ring_neighbours();
  return progressed || finished;
}

Awaited Executor::awaited() const {
  if (!agreement_) return {};
  if (agreement_->host_agrees() && retired_ < admitted_) {
    const Flight& oldest = flights_[retired_ % layout_->slicing().depth];
    if (oldest.step < call_.plan->steps.size()) {
      const plan::Step& step = call_.plan->steps[oldest.step];
      if (batch_of(step.engine) != plan::Batch::kNone) return {};
      if (step.action != Action::kReceive) return {step.action == Action::kWait ? step.peer : -1};
      return {step.peer, &oldest.requests[oldest.next_request]};
    }
    for (const transport::Request& request : oldest.requests) {
      if (request.state != State::kDone) return {*context_.members.rank_of(request.peer)};
    }
  }
  if (!agreement_->reached() || retired_ < admitted_) return agreement_->awaited();
  // It waits for slots, which a neighbour still uses.
  for (const int rank : context_.members.local_ranks()) {
    const std::uint32_t slices = layout_->slicing().slices;
    const SeqFlag& retired = context_.segment.flags(rank, call_.memory()).retired;
    if (!(retired_ == slices ? retired.reached(number + 1, 0)
                             : retired.reached(number, retired_))) {
      return {rank};
    }
  }
  return {};
}

std::size_t Executor::pulses() const {
  std::size_t sum = 0;
  for (const Flight& flight : flights_) {
    for (const transport::Request& request : flight.requests) sum += request.pulses;
  }
  return sum;
}

std::vector<int> Executor::needed() const {
  if (!agreement_) return {};
  std::vector<int> ranks = agreement_->needed();
  for (const int rank : context_.members.local_ranks()) {
    if (retired_ < (layout_ ? layout_->slicing().slices : 1) &&
        !context_.segment.flags(rank, call_.memory()).retired.reached(number + 1, 0)) {
      ranks.push_back(rank);
    }
  }
  for (const Flight& flight : flights_) {
    for (const transport::Request& request : flight.requests) {
      if (request.state == State::kDone) continue;
      const int rank = *context_.members.rank_of(request.peer);
      if (!context_.members.is_local(rank)) ranks.push_back(rank);
    }
  }
  return ranks;
}

}  // namespace accl::runtime
