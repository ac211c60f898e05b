#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/rdma/connector.h"

namespace accl::transport::rdma {

// Finds out whether two ranks can use RDMA. The leader tries pairings until one carries a packet
// each way, and tells the other, so that both reach the same outcome.
class Negotiation {
 public:
  struct Outcome {
    std::unique_ptr<Connection> notes;  // Null if there is no way.
    std::vector<Pairing> rails;         // For data QPs.
    std::string failure;
  };

  Negotiation(Connector& connector, bool leads) : connector_(connector), leads_(leads) {}

  // Takes kChosen and kGivenUp. Throws if they break the protocol.
  void on_signal(Signal signal, std::uint32_t number, std::span<const std::byte> payload);
  bool progress();
  // Gives it once, as soon as it is known. The peer then expects no more notes outside RDMA.
  std::optional<Outcome> take_outcome();
  // Whether every note that the peer sent outside RDMA has come.
  bool peer_has_switched() const { return peer_has_switched_; }

 private:
  void give_up();

  Connector& connector_;
  bool leads_;
  bool is_over_ = false;
  bool peer_has_switched_ = false;
  std::optional<Outcome> outcome_;

  // The leader's.
  std::optional<std::vector<Pairing>> untried_;
  std::unique_ptr<Connection> attempt_;
  int attempts_ = 0;
  std::string failures_;
};

}  // namespace accl::transport::rdma
