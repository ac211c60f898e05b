#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "transport/rdma/connector.h"
#include "transport/rdma/note_stream.h"
#include "transport/rdma/pull.h"

namespace accl::transport::rdma {

// The receiving side of a link's large messages. See pull.h.
class Inflow {
 public:
  Inflow(Connector& connector, NoteStream& notes, std::span<const Pairing> rails);

  void start(std::uint64_t message, std::size_t bytes, bool granted);
  // After this nothing is written to the message's memory.
  void revoke(std::uint64_t message);

  // These throw for what breaks the protocol.
  void on_data(const Frame& frame, std::span<const std::byte> payload, LinkListener& listener);
  void on_refusal(PullNote refusal);
  bool progress(LinkListener& listener);
  Attention attention() const;

 private:
  struct Flight {
    Piece piece;
    Slots::Slot slot;  // Null if it lands in place.
  };
  struct DataQp {
    Pairing rails;
    std::deque<Flight> flights;
    std::unique_ptr<Connection> connection;
    int failures = 0;  // Since it last delivered.
    Clock::time_point rests_until;
  };

  bool tend(DataQp& data_qp, LinkListener& listener);
  void decompress(const Flight& flight, Delivery delivery, std::span<std::byte> target);
  void land(Flight flight, Delivery delivery, LinkListener& listener);
  void close(DataQp& data_qp);
  // Opens the data QPs that are due, and returns whether any is worth waiting for.
  bool open_data_qps();
  DataQp* emptiest_data_qp();
  bool holds_slots() const;
  // Each returns false if the piece must wait.
  bool dispatch(Piece piece, std::byte* target);
  bool ask(const Piece& piece);

  Connector& connector_;
  Memory& memory_;
  NoteStream& notes_;
  std::vector<DataQp> data_qps_;
  std::string last_failure_;
  std::deque<Piece> wanted_;    // What is left of each message.
  std::deque<Piece> declined_;  // To be asked for by note.
  std::deque<Piece> asked_;     // What has yet to come of each.
  Wait for_slot_;
  std::vector<std::byte> code_;
};

}  // namespace accl::transport::rdma
