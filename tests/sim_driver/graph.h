#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "stream.h"

namespace sim {

struct Node {
  Command command;
  // Events that reach outside the graph.
  std::shared_ptr<Event> awaits;
  std::shared_ptr<Event> records;
  std::set<std::size_t> after;
  Context* context = nullptr;
  unsigned long long branch = 0;  // The id of the stream that it was captured on.
};

// A graph that is being captured. Its streams have left the capture once it is destroyed.
struct Graph {
  void add(Stream& stream, Node node);
  // Refuses the current call with `result`, and spoils the capture.
  void invalidate_if(bool condition, CUresult result);

  cuuint64_t id = 0;
  const Stream* origin = nullptr;
  std::thread::id thread;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool invalidated = false;
  std::vector<Node> nodes;
  std::vector<Node> leaves;  // Added by hand. They may follow any of those.
  std::vector<CUgraphNode> shown_tail;
  std::vector<std::shared_ptr<void>> user_objects;
};

// For calls that CUDA deems unsafe during a capture, unless the thread's mode is relaxed.
void refuse_during_capture();

}  // namespace sim
