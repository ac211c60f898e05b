#pragma once

#include <functional>
#include <list>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "transport/rdma/connection.h"
#include "transport/rdma/context.h"
#include "transport/rdma/transport.h"

namespace accl::transport::rdma {

// What two ranks tell each other outside RDMA. Each has a number and a payload.
enum class Signal : std::uint8_t {
  kGreeting,  // The sender's nonce, packet size, wish for private rails, and rails.
  kOpen,      // An Opening, where rdma_cm does not carry it.
  kOpened,    // The Identity of the queue pair that answers it.
  kClose,     // That connection is over, and why if it failed.
  // These are the link's.
  kChosen,   // The sender's later notes go over that connection. From the leader, with pairings.
  kGivenUp,  // No connection could be made, and why.
};

// Makes connections to one peer, and answers the peer's. It must outlive them.
class Connector {
 public:
  // Delivers to the peer's on_signal(), in order and later.
  using SendSignal = std::function<void(Signal, std::uint32_t number, std::span<const std::byte>)>;

  // The two ends pass opposite values of `leads`.
  Connector(Context& context, bool leads, SendSignal send_signal, RdmaSecurity security = {});
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  ~Connector();

  void greet();
  bool has_greeted() const { return !own_rails_.empty(); }
  // Whether both have greeted. All below needs that.
  bool has_met() const { return !their_rails_.empty(); }
  const std::vector<Rail>& own_rails() const { return own_rails_; }
  const std::vector<Rail>& their_rails() const { return their_rails_; }

  // Whether both rails exist, and neither end has ruled one out.
  bool may_use(Pairing rails) const;
  bool must_encrypt() const { return security_.is_encrypted && security_.is_encrypted(); }

  // Has later calls on RoCE go out of band.
  void avoid_cm() { avoids_cm_ = true; }
  bool avoids_cm() const { return avoids_cm_; }
  std::unique_ptr<Connection> call(Pairing rails, Opening::Purpose purpose);
  // A connection that the peer made and that has been ready, or null.
  std::unique_ptr<Connection> take_notes(std::uint32_t number);
  std::unique_ptr<Connection> take_data_qp();
  // Whether a call from the peer is still being answered.
  bool is_answering() const { return !answered_.empty(); }

  // Throws for a signal that breaks the protocol.
  void on_signal(Signal signal, std::uint32_t number, std::span<const std::byte> payload);
  bool progress();

  // For its context.
  void answer(std::unique_ptr<CmId>& cm_id, std::span<const std::byte> private_data);
  bool arm();

  // For its connections.
  Context& context() const { return context_; }
  // What proves the key at one step of one connection, and is of no use at any other.
  enum class Step : std::uint8_t { kCall, kCallersProbe, kCalleesProbe };
  Token proof(Step step, const Opening& opening, bool is_caller) const;
  void signal(Signal signal, std::uint32_t number, std::span<const std::byte> payload) const {
    send_signal_(signal, number, payload);
  }
  void add(Connection& connection) { connections_.push_back(&connection); }
  void remove(Connection& connection) { std::erase(connections_, &connection); }

 private:
  void rule_out_public(std::vector<Rail>& rails) const;
  bool is_sound(const Opening& opening) const;
  std::unique_ptr<Connection> take(const std::function<bool(const Opening&)>& is_wanted);

  Context& context_;
  SendSignal send_signal_;
  RdmaSecurity security_;
  Token nonce_ = Token::random();
  Token their_nonce_;
  std::set<std::uint32_t> called_;  // The numbers of the peer's calls through rdma_cm.
  std::uint32_t packet_bytes_ = 0;
  std::vector<Rail> own_rails_;
  std::vector<Rail> their_rails_;
  bool avoids_cm_ = false;
  std::uint32_t last_number_;
  std::vector<Connection*> connections_;
  std::list<std::unique_ptr<Connection>> answered_;
  std::vector<std::pair<Opening, std::unique_ptr<CmId>>> early_;
};

}  // namespace accl::transport::rdma
