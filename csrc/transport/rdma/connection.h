#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "transport/rdma/queue_pair.h"

namespace accl::transport::rdma {

class Connector;

// What a caller tells its peer of a connection that it wants.
struct Opening {
  enum Purpose : std::uint8_t { kNotes, kDataQp };
  static constexpr std::uint32_t kLeastCellBytes = 64;
  static constexpr std::uint32_t kMostCellBytes = 4 * kKiB;

  std::uint32_t number = 0;  // Never used again between these two ranks.
  std::uint32_t cell_bytes = 0;
  Purpose purpose = kNotes;
  std::uint8_t unused = 0;
  Pairing rails;                 // As the caller sees them.
  QueuePair::Identity identity;  // The caller's, in an out-of-band exchange.
};

// A queue pair through its life: connected by rdma_cm or out of band, tried with a packet each way,
// used, and at last failed or closed. The peer's end is told of both.
class Connection {
 public:
  // Neither throws: a connection that cannot be made has a failure.
  Connection(Connector& connector, const Opening& opening);  // Calls.
  Connection(Connector& connector, const Opening& opening,
             std::unique_ptr<CmId> cm_id);  // Answers.
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  const Opening& opening() const { return opening_; }
  Device& device() const { return *port_.device; }
  Fabric fabric() const { return port_.rail.fabric; }
  bool is_by_cm() const { return is_by_cm_; }
  // As "rxe0:1 (RoCE, 198.18.0.1) to rxe0:1 (RoCE, 198.18.0.2) by rdma_cm".
  std::string describe() const;

  bool progress();
  // Whether it has ever been. What arrived before a failure can still be read from pair().
  bool was_ready() const { return was_ready_; }
  bool failed() const { return !failure_.empty(); }
  // Names both devices, and what went wrong at each end.
  std::string failure() const;
  QueuePair& pair() { return *pair_; }
  // A packet goes to host memory, and could pass an earlier write on its way to a GPU. A read of
  // the write's last byte cannot, so a packet that is fenced behind this one arrives after the
  // data.
  void flush(QueuePair::Remote last_byte);

  // For its connector.
  void on_opened(QueuePair::Identity other);
  void on_closed(const std::string& why);
  bool arm();

 private:
  template <typename Action>
  void attempt(const Action& action);
  void make_pair();
  void on_event(const CmId::Event& event);
  void send_probe();
  bool await_probe();
  void fail_with(const std::string& what);

  Connector& connector_;
  Opening opening_;
  bool calls_;
  const Port& port_;
  const Rail& peer_;
  bool is_by_cm_;
  std::unique_ptr<CmId> cm_id_;
  Memory::Claim claim_;
  std::optional<QueuePair> pair_;

  bool was_ready_ = false;
  std::string failure_;
  std::string their_failure_;
  Clock::time_point last_look_ = Clock::now();
  Clock::duration waited_{};
};

}  // namespace accl::transport::rdma
