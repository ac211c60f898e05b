// Stream capture, and replay.

#include "graph.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

namespace sim {
namespace {

struct Executable {
  Graph graph;
  std::shared_ptr<Op> last_replay;
  std::map<unsigned long long, HardwareQueue*> queues;  // Of each branch but the origin's.
};

using Graphs = Handles<CUgraph, Graph>;
using Executables = Handles<CUgraphExec, Executable>;
using UserObjects = Handles<CUuserObject, void>;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUstreamCaptureStatus status_of(const Stream& stream) {
  const std::shared_ptr<Graph> graph = stream.capture();
  if (!graph) return CU_STREAM_CAPTURE_STATUS_NONE;
  return graph->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                            : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

// Whether the origin's stream has waited for every node.
bool is_joined(const Graph& graph) {
  std::set<std::size_t> reached = graph.origin->tail.nodes;
  for (std::size_t index = graph.nodes.size(); index-- > 0;) {
    if (!reached.contains(index)) return false;
    reached.insert(graph.nodes[index].after.begin(), graph.nodes[index].after.end());
  }
  return true;
}

// Nodes are enqueued in the order of their capture. The first one's branch takes the stream's
// hardware queue, and each other branch takes whichever is next.
void replay(const std::shared_ptr<Executable>& executable, Stream& stream) {
  std::vector<Node> nodes = executable->graph.nodes;
  nodes.insert(nodes.end(), executable->graph.leaves.begin(), executable->graph.leaves.end());
  const std::shared_ptr<Op> start = stream.submit({}, {executable->last_replay});
  std::vector<std::shared_ptr<Op>> ops;
  for (const Node& node : nodes) {
    std::vector<std::shared_ptr<Op>> after{start};
    for (const std::size_t index : node.after) after.push_back(ops[index]);
    if (node.awaits) after.push_back(node.awaits->tail.op);
    HardwareQueue* queue = &stream.queue;
    if (node.branch != nodes[0].branch || node.context != &stream.context) {
      HardwareQueue*& chosen = executable->queues[node.branch];
      if (chosen == nullptr) chosen = &node.context->next_queue();
      queue = chosen;
    }
    ops.push_back(Scheduler::get().submit(*queue, node.command, std::move(after)));
    if (node.records) node.records->tail = {.op = ops.back()};
  }
  const auto keep_user_objects = [objects = executable->graph.user_objects](Context&) {
    return true;
  };
  executable->last_replay = stream.submit({.attempt = keep_user_objects}, std::move(ops));
}

// A handle is one more than the index of a node, or of a leaf.
CUgraphNode handle_of(std::size_t index) { return reinterpret_cast<CUgraphNode>(index + 1); }
std::size_t index_of(CUgraphNode node) { return reinterpret_cast<std::size_t>(node) - 1; }

}  // namespace

void Graph::add(Stream& stream, Node node) {
  refuse_if(invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  node.after = std::exchange(stream.tail.nodes, {nodes.size()});
  node.context = &stream.context;
  node.branch = stream.id;
  nodes.push_back(std::move(node));
}

void Graph::invalidate_if(bool condition, CUresult result) {
  invalidated |= condition;
  refuse_if(condition, result);
}

void refuse_during_capture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& [handle, graph] : Graphs::all()) {
    if (graph->origin == nullptr || graph->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    const bool both_are_global = graph->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                 thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    graph->invalidate_if(graph->thread == std::this_thread::get_id() || both_are_global,
                         CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
}

}  // namespace sim

using sim::entry;
using sim::Executables;
using sim::Graph;
using sim::Graphs;
using sim::refuse_if;
using sim::Stream;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, sim::thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return entry(__func__, [&] {
    static cuuint64_t begun = 0;
    refuse_if(handle == nullptr || handle == CU_STREAM_LEGACY,
              CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    Stream& stream = Stream::find(handle);
    refuse_if(stream.capture() != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    const auto graph =
        std::make_shared<Graph>(Graph{++begun, &stream, std::this_thread::get_id(), mode});
    Graphs::add(graph);
    stream.tail.graph = graph;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* result) {
  return entry(__func__, [&] {
    const Stream& stream = Stream::find(handle);
    const std::shared_ptr<Graph> graph = stream.capture();
    refuse_if(!graph || graph->origin != &stream, CUDA_ERROR_ILLEGAL_STATE);
    const bool joined = sim::is_joined(*graph);
    for (const auto& [ignored, other] : sim::Streams::all()) {
      if (other->capture() == graph) other->tail.nodes.clear();
    }
    Graphs::remove(reinterpret_cast<CUgraph>(graph.get()));
    *result = nullptr;
    refuse_if(graph->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    refuse_if(!joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    graph->origin = nullptr;
    *result = Graphs::add(std::make_shared<Graph>(std::move(*graph)));
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return entry(__func__, [&] { *status = sim::status_of(Stream::find(stream)); });
}

// CUDA 13 no longer declares this form.
extern "C" __attribute__((visibility("default"))) CUresult
cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                          CUgraph* graph, const CUgraphNode** dependencies, std::size_t* count) {
  return entry(__func__, [&] {
    const Stream& stream = Stream::find(handle);
    *status = sim::status_of(stream);
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return;
    *id = stream.capture()->id;
    *graph = reinterpret_cast<CUgraph>(stream.capture().get());
    if (dependencies == nullptr) return;
    std::vector<CUgraphNode>& tail = stream.capture()->shown_tail;
    tail.clear();
    for (const std::size_t index : stream.tail.nodes) tail.push_back(sim::handle_of(index));
    *dependencies = tail.data();
    *count = tail.size();
  });
}

CUresult cuGraphAddEventRecordNode(CUgraphNode* node, CUgraph handle, const CUgraphNode* after,
                                   std::size_t count, CUevent event) {
  return entry(__func__, [&] {
    Graph& graph = *Graphs::find(handle);
    const sim::Node& first = graph.nodes.at(0);
    *node = sim::handle_of(graph.leaves.size());
    graph.leaves.push_back(
        {.records = sim::Events::find(event), .context = first.context, .branch = first.branch});
    for (CUgraphNode one : std::span(after, count))
      graph.leaves.back().after.insert(sim::index_of(one));
  });
}

// These two are the forms of CUDA 12.0, for one edge to a leaf.
#undef cuGraphAddDependencies
extern "C" __attribute__((visibility("default"))) CUresult cuGraphAddDependencies(
    CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, std::size_t count) {
  return entry(__func__, [&] {
    std::set<std::size_t>& after = Graphs::find(graph)->leaves.at(sim::index_of(*to)).after;
    refuse_if(count != 1 || !after.insert(sim::index_of(*from)).second, CUDA_ERROR_INVALID_VALUE);
  });
}

#undef cuGraphRemoveDependencies
extern "C" __attribute__((visibility("default"))) CUresult cuGraphRemoveDependencies(
    CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, std::size_t count) {
  return entry(__func__, [&] {
    std::set<std::size_t>& after = Graphs::find(graph)->leaves.at(sim::index_of(*to)).after;
    refuse_if(count != 1 || after.erase(sim::index_of(*from)) == 0, CUDA_ERROR_INVALID_VALUE);
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* argument, CUhostFn destroy,
                            unsigned references, unsigned /*flags*/) {
  return entry(__func__, [&] {
    refuse_if(references != 1, CUDA_ERROR_NOT_SUPPORTED);
    *object = sim::UserObjects::add(std::shared_ptr<void>(argument, [destroy](void* last) {
      sim::Scheduler::get().call_back([=] { destroy(last); });
    }));
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned /*count*/,
                                 unsigned flags) {
  return entry(__func__, [&] {
    Graphs::find(graph)->user_objects.push_back(sim::UserObjects::find(object));
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) sim::UserObjects::remove(object);
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return entry(__func__, [&] {
    *executable =
        Executables::add(std::make_shared<sim::Executable>(sim::Executable{*Graphs::find(graph)}));
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  return entry(__func__, [&] {
    Stream& stream = Stream::find(handle);
    refuse_if(stream.capture() != nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    sim::replay(Executables::find(executable), stream);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return entry(__func__, [&] { Graphs::remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return entry(__func__, [&] { Executables::remove(executable); });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
