#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>

#include "context.h"
#include "scheduler.h"

namespace sim {

struct Graph;

// The objects behind one kind of CUDA's handles. A stale handle is refused.
template <typename Handle, typename Object>
class Handles {
 public:
  static Handle add(std::shared_ptr<Object> object) {
    auto* const handle = reinterpret_cast<Handle>(object.get());
    all()[handle] = std::move(object);
    return handle;
  }
  static std::shared_ptr<Object> find(Handle handle) {
    const auto found = all().find(handle);
    refuse_if(found == all().end(), CUDA_ERROR_INVALID_HANDLE);
    return found->second;
  }
  static void remove(Handle handle) {
    refuse_if(all().erase(handle) == 0, CUDA_ERROR_INVALID_HANDLE);
  }
  static std::map<Handle, std::shared_ptr<Object>>& all() {
    static auto& objects = *new std::map<Handle, std::shared_ptr<Object>>;
    return objects;
  }
};

// What later work has to follow: an op, or in a capture, some of its graph's nodes.
struct Tail {
  std::shared_ptr<Op> op;
  std::weak_ptr<Graph> graph;
  std::set<std::size_t> nodes;
};

struct Event {
  const Context& context;
  Tail tail;
};

struct Stream {
  // Takes the default streams' handles too.
  static Stream& find(CUstream handle);

  Stream(Context& owner, bool waits_for_legacy);

  // Adds a node instead if the stream is being captured.
  void enqueue(Command command);
  std::shared_ptr<Op> submit(Command command, std::vector<std::shared_ptr<Op>> after = {});
  void synchronize() const;
  // Null unless the stream is being captured.
  std::shared_ptr<Graph> capture() const { return tail.graph.lock(); }

  Context& context;
  HardwareQueue& queue;
  unsigned long long id;
  bool blocking;
  Tail tail;
};

using Streams = Handles<CUstream, Stream>;
using Events = Handles<CUevent, Event>;

}  // namespace sim
