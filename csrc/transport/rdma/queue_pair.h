#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/token.h"
#include "transport/rdma/connection_manager.h"
#include "transport/rdma/memory.h"

namespace accl::transport::rdma {

// A reliable queue pair, its completion queue, and the cells that its packets leave from and arrive
// in. It asks for no more than every device has: one scatter entry, no immediates, no shared queue.
//
// Posting never throws. The first failure is kept, and nothing is posted after it. Once it is
// destroyed, the device neither reads nor writes any memory for it.
class QueuePair {
 public:
  // The packets that may be on their way to it. Its users see that there are never more.
  static constexpr std::uint32_t kCells = 8;

  static constexpr std::uint8_t kRetries = 7;
  // For a packet that finds no cell. Seven would mean without end.
  static constexpr std::uint8_t kReceiverRetries = 6;

  struct Remote {
    std::uint64_t address = 0;
    std::uint32_t key = 0;
  };
  // What the out-of-band exchange carries.
  struct Identity {
    std::uint32_t number = 0;
    std::uint32_t first_packet = 0;
  };
  // A posted request's number, which counts from one.
  using Ticket = std::uint64_t;

  static bool fits(const ibv_device_attr& limits);
  static std::size_t memory_bytes(std::size_t cell_bytes);

  // With an id, rdma_cm connects it. Without, connect() does. Throws if it cannot be made.
  QueuePair(const Port& port, std::size_t cell_bytes, rdma_cm_id* cm_id);
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  ~QueuePair();

  Identity identity() const { return {pair_->qp_num, first_packet_}; }
  void connect(const Rail& peer, Identity other);

  // Takes in completions, and returns whether there were any.
  bool poll();
  // Has the next completion wake the poller.
  void arm();
  const std::string& failure() const { return failure_; }

  // The oldest packet that has not been released.
  std::optional<std::span<const std::byte>> peek() const;
  void release();

  // Whether a packet, and two requests before it, can be posted.
  bool has_room() const;
  // Where the next packet is to be put.
  std::span<std::byte> next_cell() const;
  // `flags` may hold IBV_SEND_SIGNALED and IBV_SEND_FENCE.
  Ticket send(std::size_t bytes, unsigned flags);
  Ticket send(std::span<const std::byte> packet, unsigned flags);
  // Always signalled: Soft-iWARP goes on reading an unsignalled write's source after later requests
  // have completed.
  Ticket write(std::span<const std::byte> source, const ibv_mr& region, Remote target);
  void read(std::span<std::byte> target, const ibv_mr& region, Remote source);
  // An unsignalled request shows as complete only with a later one.
  bool completed(Ticket ticket) const { return ticket <= completed_; }

 private:
  void create();
  std::span<std::byte> cell(std::size_t index) const;
  void post_receive(std::uint64_t count);
  Ticket post(ibv_send_wr request, std::span<const std::byte> bytes, const ibv_mr& region);
  void note_failure(std::string what);

  const Port& port_;
  rdma_cm_id* cm_id_;
  std::size_t cell_bytes_;
  Mapping mapping_;
  Region cells_;
  const ibv_mr& cells_key_;
  bool armed_ = false;
  Owned<ibv_cq> queue_;
  ibv_qp* pair_ = nullptr;
  // Random, so that packets for an earlier holder of the number are refused.
  std::uint32_t first_packet_ = Token::random().words[0] & 0xffffff;
  std::uint32_t inline_bytes_ = 0;
  std::string failure_;

  Ticket posted_ = 0;
  Ticket signalled_ = 0;
  Ticket completed_ = 0;
  std::uint64_t sent_ = 0;
  std::array<Ticket, kCells> cell_users_{};

  std::uint64_t received_ = 0;
  std::uint64_t released_ = 0;
  std::array<std::uint32_t, kCells> lengths_{};
};

}  // namespace accl::transport::rdma
