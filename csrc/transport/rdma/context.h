#pragma once

#include <list>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "transport/core/compressor.h"
#include "transport/rdma/connection_manager.h"
#include "transport/rdma/memory.h"

namespace accl::transport::rdma {

class Connector;

// What a rank's RDMA links share. Until one needs it, it holds no memory and does not listen.
class Context {
 public:
  // Throws as find_ports does.
  explicit Context(Poller& poller);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  const std::vector<Port>& ports() const { return ports_; }
  Compressor::Mode lossless() const { return lossless_; }
  Memory& memory() { return memory_; }
  // Only for a rail that has a cm_port.
  ConnectionManager& connection_manager() { return *connection_manager_; }

  void prefer(const std::vector<std::string>& nics);
  // The ports as they are now, each listening if it can.
  std::vector<Rail> advertise();
  // How large a new link's packets may be. The first links get larger ones.
  std::uint32_t packet_bytes() const;

  // A fault often hits many peers alike, so only the first with each `lead` is a warning.
  void report(const std::string& lead, const std::string& detail);

  void add(Connector& connector) { connectors_.push_back(&connector); }
  void remove(Connector& connector) { std::erase(connectors_, &connector); }

  bool progress();

 private:
  bool prepare_to_sleep();

  Poller& poller_;
  std::vector<Port> ports_;
  Memory memory_;
  Compressor::Mode lossless_ = Compressor::mode_from_settings();
  std::optional<ConnectionManager> connection_manager_;
  std::vector<Connector*> connectors_;
  std::set<std::string> reported_;
  Poller::Hooks::iterator hook_;
};

}  // namespace accl::transport::rdma
