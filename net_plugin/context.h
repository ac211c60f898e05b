#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "worker.h"

// The life of listeners and connections, as NCCL's threads see it. Nothing here waits for the
// network.
namespace accl::plugin {

struct Closer {
  void operator()(Listener* listener) const;
  void operator()(Connection* connection) const;
};
template <typename Kind>
using Open = std::unique_ptr<Kind, Closer>;

Open<Listener> listen(std::span<std::byte, abi::kHandleBytes> handle);
// Null until someone has connected.
Open<Connection> accept(Listener& listener);

// One communicator's connections that are being made. NCCL cannot close those when it aborts.
class Context {
 public:
  // Null until the listener has answered. Call it again with the same handle.
  Open<Connection> connect(const Handle& handle);

 private:
  std::mutex mutex_;
  std::multimap<std::pair<transport::PeerId, std::uint32_t>, Open<Sender>> connecting_;
};

// Ends the connection if a pending request has its buffer in this memory.
void release_memory(Connection& connection, std::span<const std::byte> memory);

}  // namespace accl::plugin
