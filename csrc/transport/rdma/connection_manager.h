#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "transport/rdma/device.h"

// A rank's use of rdma_cm.
namespace accl::transport::rdma {

// One end of a connection, and the events that have come for it.
class CmId {
 public:
  struct Event {
    rdma_cm_event_type type;
    int status;
  };

  explicit CmId(rdma_cm_id* id) : id_(id) { id->context = this; }
  CmId(const CmId&) = delete;
  CmId& operator=(const CmId&) = delete;

  rdma_cm_id* id() const { return id_.get(); }

  std::deque<Event> events;

 private:
  Owned<rdma_cm_id> id_;
};

class ConnectionManager {
 public:
  // Given a caller and its private data. If it leaves the id where it is, the call is rejected.
  using Answer = std::function<void(std::unique_ptr<CmId>&, std::span<const std::byte>)>;

  // It must outlive its ids.
  explicit ConnectionManager(Poller& poller);

  // Returns the port number. Throws if it cannot listen.
  std::uint16_t listen(const Port& port);
  // Starts to resolve the address.
  std::unique_ptr<CmId> call(const Port& from, const Rail& to);
  // Deals the events to their ids.
  bool progress(const Answer& answer);

 private:
  std::unique_ptr<CmId> make_cm_id();

  Owned<rdma_event_channel> channel_;
  Socket watch_;
  std::vector<std::unique_ptr<CmId>> listeners_;
};

// Whether rdma_cm finds this port at one of the host's own addresses.
bool leads_to(const Address& address, const Port& port);

}  // namespace accl::transport::rdma
