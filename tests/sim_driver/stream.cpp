// Streams and events.

#include "stream.h"

#include <utility>

#include "graph.h"

namespace sim {
namespace {

using DefaultStreams = std::map<const Context*, Stream*>;

DefaultStreams& legacy_streams() {
  static auto& streams = *new DefaultStreams;
  return streams;
}

Stream& default_stream(DefaultStreams& streams) {
  Context& context = Context::current();
  Stream*& stream = streams[&context];
  if (stream == nullptr) {
    stream = Streams::find(Streams::add(std::make_shared<Stream>(context, true))).get();
  }
  return *stream;
}

void record(CUevent event_handle, CUstream stream_handle, bool external) {
  Stream& stream = Stream::find(stream_handle);
  const std::shared_ptr<Event> event = Events::find(event_handle);
  refuse_if(&event->context != &stream.context, CUDA_ERROR_INVALID_HANDLE);
  const std::shared_ptr<Graph> graph = stream.capture();
  refuse_if(external && !graph, CUDA_ERROR_ILLEGAL_STATE);
  if (!graph) {
    event->tail = {.op = stream.submit({})};
  } else if (external) {
    graph->add(stream, {.records = event});
  } else {
    event->tail = {.graph = graph, .nodes = stream.tail.nodes};
  }
}

void wait(Stream& stream, const std::shared_ptr<Event>& event, bool external) {
  const std::shared_ptr<Graph> own = stream.capture();
  const std::shared_ptr<Graph> theirs = event->tail.graph.lock();
  refuse_if(external && !own, CUDA_ERROR_ILLEGAL_STATE);
  if (external) {
    own->add(stream, {.awaits = event});
  } else if (theirs) {
    theirs->invalidate_if(own && own != theirs, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    stream.tail.graph = theirs;
    stream.tail.nodes.insert(event->tail.nodes.begin(), event->tail.nodes.end());
  } else if (own) {
    own->invalidate_if(event->tail.op != nullptr, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  } else {
    refuse_if(!event->tail.nodes.empty(), CUDA_ERROR_CAPTURED_EVENT);
    stream.submit({}, {event->tail.op});
  }
}

void refuse_if_captured(const Stream& stream) {
  if (const auto graph = stream.capture()) {
    graph->invalidate_if(true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  refuse_during_capture();
}

}  // namespace

Stream& Stream::find(CUstream handle) {
  thread_local auto& per_thread = *new DefaultStreams;
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return default_stream(legacy_streams());
  if (handle == CU_STREAM_PER_THREAD) return default_stream(per_thread);
  Stream& stream = *Streams::find(handle);
  stream.context.checked();
  return stream;
}

Stream::Stream(Context& owner, bool waits_for_legacy)
    : context(owner), queue(owner.next_queue()), blocking(waits_for_legacy) {
  static unsigned long long made = 0;
  id = ++made;
}

void Stream::enqueue(Command command) {
  if (const std::shared_ptr<Graph> graph = capture()) {
    graph->add(*this, {.command = std::move(command)});
  } else {
    submit(std::move(command));
  }
}

std::shared_ptr<Op> Stream::submit(Command command, std::vector<std::shared_ptr<Op>> after) {
  after.push_back(tail.op);
  const Stream* legacy = legacy_streams()[&context];
  if (this == legacy) {
    for (const auto& [handle, other] : Streams::all()) {
      if (other->blocking && &other->context == &context) after.push_back(other->tail.op);
    }
  } else if (blocking && legacy != nullptr) {
    after.push_back(legacy->tail.op);
  }
  return tail.op = Scheduler::get().submit(queue, std::move(command), std::move(after));
}

void Stream::synchronize() const {
  const Context& owner = context;
  Scheduler::get().await(tail.op);
  owner.checked();
}

}  // namespace sim

using sim::Context;
using sim::entry;
using sim::Events;
using sim::refuse_if;
using sim::Stream;
using sim::Streams;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return entry(__func__, [&] {
    const bool blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
    *stream = Streams::add(std::make_shared<Stream>(Context::current(), blocking));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return entry(__func__, [&] { Streams::remove(stream); });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return entry(__func__, [&] { *id = Stream::find(stream).id; });
}

CUresult cuStreamQuery(CUstream handle) {
  return entry(__func__, [&] {
    const Stream& stream = Stream::find(handle);
    sim::refuse_if_captured(stream);
    refuse_if(stream.tail.op && !stream.tail.op->done, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return entry(__func__, [&] {
    const Stream& stream = Stream::find(handle);
    sim::refuse_if_captured(stream);
    stream.synchronize();
  });
}

CUresult cuCtxSynchronize() {
  return entry(__func__, [&] {
    sim::refuse_during_capture();
    sim::Scheduler::get().synchronize(Context::current());
    Context::current();
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return entry(__func__, [&] {
    *event = Events::add(std::make_shared<sim::Event>(sim::Event{Context::current()}));
  });
}

CUresult cuEventDestroy(CUevent event) {
  return entry(__func__, [&] { Events::remove(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return entry(__func__, [&] { sim::record(event, stream, false); });
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  return entry(__func__, [&] { sim::record(event, stream, flags == CU_EVENT_RECORD_EXTERNAL); });
}

CUresult cuEventQuery(CUevent handle) {
  return entry(__func__, [&] {
    const std::shared_ptr<sim::Event> event = Events::find(handle);
    event->context.checked();
    refuse_if(event->tail.op && !event->tail.op->done, CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return entry(__func__, [&] {
    sim::wait(Stream::find(stream), Events::find(event), flags == CU_EVENT_WAIT_EXTERNAL);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
