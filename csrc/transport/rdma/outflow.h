#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <unordered_map>

#include "transport/rdma/connector.h"
#include "transport/rdma/note_stream.h"
#include "transport/rdma/pull.h"

namespace accl::transport::rdma {

// The sending side of a link's large messages. See pull.h.
class Outflow {
 public:
  Outflow(Connector& connector, NoteStream& notes);

  // As Link's methods of these names.
  void write(std::uint64_t message, std::span<const std::byte> data);
  void withdraw(std::uint64_t message);
  void retire(std::uint64_t message) { messages_.erase(message); }

  // These throw for what breaks the protocol.
  void on_ask(const Piece& piece, LinkListener& listener);
  bool progress(LinkListener& listener);
  Attention attention() const;
  std::uint64_t saved_bytes() const { return compressor_.saved_bytes(); }

 private:
  struct Flight {
    std::uint64_t message = 0;
    QueuePair::Ticket ticket = 0;
    Slots::Slot slot;  // Null if it is written from where it lies.
    Clock::time_point started;
  };
  struct DataQp {
    std::deque<Flight> flights;
    std::unique_ptr<Connection> connection;  // Null once it is closed.
  };

  // Empty if the message has been withdrawn.
  std::span<const std::byte> find(const Piece& piece, LinkListener& listener);
  bool tend(DataQp& data_qp, LinkListener& listener);
  // Nothing if the pull must wait.
  std::optional<Delivery> serve(DataQp& data_qp, const Pull& pull, std::span<const std::byte> data);
  // Puts the code in a slot for the flight, if that pays and one is free.
  Delivery compress(std::span<const std::byte> data, Flight& flight);
  void watch_lag(bool moved);
  bool holds_slots() const;

  Connector& connector_;
  Memory& memory_;
  NoteStream& notes_;
  std::unordered_map<std::uint64_t, std::span<const std::byte>> messages_;
  bool is_granting_ = false;
  std::list<DataQp> data_qps_;
  Wait for_slot_;
  Compressor compressor_;
};

}  // namespace accl::transport::rdma
