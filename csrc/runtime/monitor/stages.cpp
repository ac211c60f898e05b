#include "runtime/monitor/stages.h"

#include <algorithm>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/monitor/report.h"

namespace accl::runtime {
namespace {

// A wait that was over at first sight would only crowd the picture.
constexpr std::int64_t kShortestWaitNs = 1000;

const char* name_of_copy(const plan::Plan& plan, const plan::Step& step) {
  const bool from_slot = is_slot(plan.sources_of(step)[0].space);
  if (from_slot == is_slot(step.target.space)) return "copy";
  return from_slot ? "copy in" : "copy out";
}

// Null if the stream only waits at that gate.
const char* name_of_passage(const Operation& operation, Track track) {
  const bool out = track == Track::kFromGpu;
  const char* const copy = out ? "copy out" : "copy in";
  if (operation.call() == nullptr) {
    const auto way = out ? Transfer::Direction::kSend : Transfer::Direction::kReceive;
    return std::ranges::count(operation.transfers(), way, &Transfer::direction) != 0 ? copy
                                                                                     : nullptr;
  }
  const plan::Batch batch = out ? plan::Batch::kFirst : plan::Batch::kLast;
  for (const plan::Step& step : operation.call()->plan->steps) {
    if (batch_of(step.engine) == batch) return is_kernel(step.engine) ? "kernel" : copy;
  }
  return nullptr;
}

}  // namespace

Stages::Stages(TraceFile& file, const Group& group, std::uint64_t key)
    : file_(file),
      group_(group),
      traced_(
          std::make_shared<const TracedGroup>(TracedGroup{group.config().name, as_group_id(key)})) {
}

TraceSpan Stages::span(Track track, const char* stage, std::uint32_t slice, Ticks from,
                       Ticks to) const {
  return {track, stage, slice, {.began = from, .ended = to}, traced_};
}

void Stages::add_call(const RecordedCall& call) {
  file_.add({.call = call, .group = traced_});
  if (call.lone_kernel) {
    add_step(call.lane, span(Track::kFromGpu, "kernel", 0, call.began, call.ended), -1, call.bytes);
  }
  if (!call.is_transfer()) {
    end_agreeing(call.lane, call.ended);
    runs_[static_cast<std::size_t>(call.lane)].sends.clear();
  }
  if (call.lane == Lane::kDevice) out_ = in_ = {};
}

void Stages::add_step(Lane lane, TraceSpan span, int peer, std::size_t bytes) {
  span.call.number = group_.history(lane).number;
  span.call.peer = static_cast<std::int16_t>(peer);
  span.call.bytes = bytes;
  file_.add(std::move(span));
}

void Stages::before_pass(Lane lane) {
  runs_[static_cast<std::size_t>(lane)].pass_began = read_ticks();
}

void Stages::after_pass(const Operation& operation, bool moved) {
  const Lane lane = operation.call()->lane();
  Run& run = runs_[static_cast<std::size_t>(lane)];
  const Awaited awaited = moved ? Awaited{} : operation.awaited();
  if (awaited.is_agreement) {
    if (run.agreeing_since == 0) run.agreeing_since = run.pass_began;
    run.awaited = awaited.rank;
  } else {
    end_agreeing(lane, run.pass_began);
  }
}

void Stages::end_agreeing(Lane lane, Ticks now) {
  Run& run = runs_[static_cast<std::size_t>(lane)];
  if (const Ticks since = std::exchange(run.agreeing_since, 0); since != 0) {
    add_step(lane, span(Track::kWaits, "wait for call", 0, since, now), run.awaited, 0);
  }
}

void Stages::admitted(Lane lane, std::uint32_t slice) {
  Run& run = runs_[static_cast<std::size_t>(lane)];
  run.ready[slice % run.ready.size()] = read_ticks();
}

void Stages::ran(const Call& call, const plan::Step& step, std::uint32_t slice, std::size_t bytes,
                 Ticks tried, const transport::Request* message) {
  using plan::Action;
  const Lane lane = call.lane();
  Run& run = runs_[static_cast<std::size_t>(lane)];
  const Ticks now = read_ticks();
  const Ticks ready = std::exchange(run.ready[slice % run.ready.size()], now);
  if (batch_of(step.engine) != plan::Batch::kNone || (bytes == 0 && step.extent.chunks != 0))
    return;
  switch (step.action) {
    case Action::kCopy:
      add_step(lane, span(Track::kCpu, name_of_copy(*call.plan, step), slice, tried, now), -1,
               bytes);
      break;
    case Action::kScale:
      add_step(lane, span(Track::kCpu, "scale", slice, tried, now), -1, bytes);
      break;
    case Action::kReduce:
      add_step(lane, span(Track::kCpu, "reduce", slice, tried, now), -1, bytes);
      break;
    case Action::kSignal:
      break;
    case Action::kWait:
      if (nanoseconds_between(ready, now) < kShortestWaitNs) break;
      add_step(lane, span(Track::kWaits, "wait", slice, ready, now), step.peer, 0);
      break;
    case Action::kSend:
      run.sends.push_back({message, step.peer, span(Track::kSends, "send", slice, tried, now)});
      break;
    case Action::kReceive:
      add_step(lane, span(Track::kReceives, "receive", slice, ready, now), step.peer,
               message->data.size());
      break;
  }
}

void Stages::watch_sends(Lane lane) {
  std::erase_if(runs_[static_cast<std::size_t>(lane)].sends, [&](const Send& send) {
    if (send.message->state != transport::Request::State::kDone) return false;
    TraceSpan done = send.span;
    done.call.ended = read_ticks();
    add_step(lane, std::move(done), send.peer, send.message->data.size());
    return true;
  });
}

void Stages::watch_gates(const Operation& operation) {
  if (operation.lone_kernel) return;  // The gates may be the next call's.
  cuda::Gates& gates = group_.endpoint().gates();
  watch(operation, Track::kFromGpu, read_gate(gates.may_copy_out), read_gate(gates.copied_out));
  watch(operation, Track::kToGpu, read_gate(gates.may_copy_in), read_gate(gates.copied_in));
}

void Stages::watch(const Operation& operation, Track track, std::uint32_t opened,
                   std::uint32_t passed) {
  Passage& passage = track == Track::kFromGpu ? out_ : in_;
  const Ticks now = read_ticks();
  if (passage.free_since == 0) passage.free_since = operation.began;
  // The first few slices go out without waiting for their gate.
  for (; passage.passed < passed; ++passage.passed) {
    Ticks from = passage.free_since;
    if (!passage.opened.empty()) {
      from = std::max(from, passage.opened.front());
      passage.opened.pop_front();
    } else if (track == Track::kToGpu) {
      from = now;
    }
    passage.free_since = now;
    const char* const stage = name_of_passage(operation, track);
    if (stage == nullptr) continue;
    TraceSpan done = span(track, stage, passage.passed, from, now);
    if (operation.call() != nullptr) done.call.number = group_.history(Lane::kDevice).number;
    file_.add(std::move(done));
  }
  while (passage.passed + passage.opened.size() < opened) passage.opened.push_back(now);
}

}  // namespace accl::runtime
