#include "runtime/diagnose/tracer.h"

#include <algorithm>
#include <utility>

#include "runtime/diagnose/report.h"

namespace accl::runtime {
namespace {

// A wait that was over at first sight would only crowd the picture.
constexpr std::int64_t kShortestWaitNs = 1000;

const char* name_of_copy(const plan::Plan& plan, const plan::Step& step) {
  const bool from_slot = is_slot(plan.sources_of(step)[0].space);
  if (from_slot == is_slot(step.target.space)) return "copy";
  return from_slot ? "copy in" : "copy out";
}

// Null if the stream only waits at that flag.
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

Tracer::Tracer(TraceFile& file, const ExecContext& context, std::uint64_t key)
    : file_(file),
      context_(context),
      traced_(std::make_shared<const TracedGroup>(TracedGroup{
          context.members.config().name,
          as_group_id(key),
          {context.members.global_ranks().begin(), context.members.global_ranks().end()}})) {}

TraceSpan Tracer::span(Track track, const char* stage, std::uint32_t slice, Ticks from,
                       Ticks to) const {
  return {track, stage, slice, {.began = from, .ended = to}, traced_};
}

void Tracer::add_call(const RecordedCall& call) {
  file_.add({.call = call, .group = traced_});
  if (call.lone_kernel) {
    add_step(call.memory, span(Track::kFromGpu, "kernel", 0, call.began, call.ended), -1,
             call.bytes);
  }
  if (!call.is_transfer()) {
    end_agreeing(call.memory, call.ended);
    runs_[static_cast<std::size_t>(call.memory)].sends.clear();
  }
}

void Tracer::add_step(MemoryType memory, TraceSpan span, int peer, std::size_t bytes) {
  span.call.number = context_.calls.history(memory).number;
  span.call.peer = static_cast<std::int16_t>(peer);
  span.call.bytes = bytes;
  file_.add(std::move(span));
}

void Tracer::before_pass(MemoryType memory) {
  runs_[static_cast<std::size_t>(memory)].pass_began = read_ticks();
}

void Tracer::after_pass(const Operation& operation, bool moved) {
  const MemoryType memory = operation.call()->memory();
  Run& run = runs_[static_cast<std::size_t>(memory)];
  const Awaited awaited = moved ? Awaited{} : operation.awaited();
  if (awaited.is_agreement) {
    if (run.agreeing_since == 0) run.agreeing_since = run.pass_began;
    run.awaited = awaited.rank;
  } else {
    end_agreeing(memory, run.pass_began);
  }
}

void Tracer::end_agreeing(MemoryType memory, Ticks now) {
  Run& run = runs_[static_cast<std::size_t>(memory)];
  if (const Ticks since = std::exchange(run.agreeing_since, 0); since != 0) {
    add_step(memory, span(Track::kWaits, "wait for call", 0, since, now), run.awaited, 0);
  }
}

void Tracer::admitted(MemoryType memory, std::uint32_t slice) {
  Run& run = runs_[static_cast<std::size_t>(memory)];
  run.ready[slice % run.ready.size()] = read_ticks();
}

void Tracer::ran(const Call& call, const plan::Step& step, std::uint32_t slice, std::size_t bytes,
                 Ticks tried, const transport::Request* message) {
  using plan::Action;
  const MemoryType memory = call.memory();
  Run& run = runs_[static_cast<std::size_t>(memory)];
  const Ticks now = read_ticks();
  const Ticks ready = std::exchange(run.ready[slice % run.ready.size()], now);
  if (batch_of(step.engine) != plan::Batch::kNone || (bytes == 0 && step.extent.chunks != 0))
    return;
  switch (step.action) {
    case Action::kCopy:
      add_step(memory, span(Track::kCpu, name_of_copy(*call.plan, step), slice, tried, now), -1,
               bytes);
      break;
    case Action::kScale:
      add_step(memory, span(Track::kCpu, "scale", slice, tried, now), -1, bytes);
      break;
    case Action::kReduce:
      add_step(memory, span(Track::kCpu, "reduce", slice, tried, now), -1, bytes);
      break;
    case Action::kSignal:
      break;
    case Action::kWait:
      if (nanoseconds_between(ready, now) < kShortestWaitNs) break;
      add_step(memory, span(Track::kWaits, "wait", slice, ready, now), step.peer, 0);
      break;
    case Action::kSend:
      run.sends.push_back({message, step.peer, span(Track::kSends, "send", slice, tried, now)});
      break;
    case Action::kReceive:
      add_step(memory, span(Track::kReceives, "receive", slice, ready, now), step.peer,
               message->data.size());
      break;
  }
}

void Tracer::watch_sends(MemoryType memory) {
  std::erase_if(runs_[static_cast<std::size_t>(memory)].sends, [&](const Send& send) {
    if (send.message->state != transport::Request::State::kDone) return false;
    TraceSpan done = send.span;
    done.call.ended = read_ticks();
    add_step(memory, std::move(done), send.peer, send.message->data.size());
    return true;
  });
}

void Tracer::watch_pipe(const Operation& operation) {
  if (operation.lone_kernel) return;  // The sync flags may be the next call's.
  const cuda::SlicePipe& pipe = *operation.pipe;
  watch(operation, Track::kFromGpu, pipe.freed(), pipe.copied_out());
  watch(operation, Track::kToGpu, pipe.released(), pipe.copied_in());
  if (operation.finished) passages_.erase(&pipe);
}

void Tracer::watch(const Operation& operation, Track track, std::uint32_t opened,
                   std::uint32_t passed) {
  Passage& passage = passages_[operation.pipe][track == Track::kFromGpu ? 0 : 1];
  const Ticks now = read_ticks();
  if (passage.free_since == 0) passage.free_since = operation.began;
  // The first few slices go out without waiting for their flag.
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
    if (operation.call() != nullptr)
      done.call.number = context_.calls.history(MemoryType::kDevice).number;
    file_.add(std::move(done));
  }
  while (passage.passed + passage.opened.size() < opened) passage.opened.push_back(now);
}

}  // namespace accl::runtime
