#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/rdma/inflow.h"
#include "transport/rdma/negotiation.h"
#include "transport/rdma/outflow.h"

namespace accl::transport::rdma {

// A link between two ranks that both have RDMA devices. It starts as the TCP link that it wraps,
// and moves to RDMA once a call has needed it and a connection has worked. TCP stays, to set up
// further connections, and because its end tells of the peer's death even while nothing is being
// sent.
class RdmaLink final : public Link, private LinkListener {
 public:
  // If `required`, a call's frames wait for RDMA, and the link fails if there is none.
  RdmaLink(Context& context, std::unique_ptr<Link> tcp, bool leads, bool required,
           RdmaSecurity security);

  void post(const Frame& frame, std::span<const std::byte> payload) override;
  void write(std::uint64_t message, std::span<const std::byte> data) override;
  void withdraw(std::uint64_t message) override;
  void retire(std::uint64_t message) override;
  void await_writers(std::uint64_t message) override { tcp_->await_writers(message); }
  void revoke(std::uint64_t message) override;
  void expect() override;
  bool progress(LinkListener& listener) override;
  Attention attention() const override;
  bool flushed() const override;
  bool is_broken() const override;
  bool delivered() const override;
  std::string obstacle() const override { return tcp_->obstacle(); }
  bool reaches_gpu() const override;
  void count(Traffic& traffic) const override {
    tcp_->count(traffic);
    if (flows_) traffic.saved_bytes += flows_->out.saved_bytes();
  }

 private:
  struct Flows {
    Flows(Connector& connector, Negotiation::Outcome outcome)
        : notes(std::move(outcome.notes)),
          in(connector, notes, outcome.rails),
          out(connector, notes),
          rails(std::move(outcome.rails)) {}

    NoteStream notes;
    Inflow in;
    Outflow out;
    std::vector<Pairing> rails;  // Of both ends' data QPs.
  };

  // What the TCP link delivers.
  void on_note(const Frame& frame, std::span<const std::byte> payload) override;
  std::byte* landing(std::uint64_t message, std::uint64_t offset, std::size_t bytes) override {
    return listener_->landing(message, offset, bytes);
  }
  void landed(std::uint64_t message, std::size_t bytes) override {
    listener_->landed(message, bytes);
  }

  bool is_negotiating() const { return connector_.has_greeted() && !is_settled_; }
  bool negotiate();
  void release_held();
  void on_rdma_frame(const Frame& frame, std::span<const std::byte> payload);
  bool exchange();

  std::unique_ptr<Link> tcp_;
  bool required_;
  Connector connector_;
  Negotiation negotiation_;
  bool is_settled_ = false;
  std::optional<Flows> flows_;
  LinkListener* listener_ = nullptr;  // During progress().

  std::vector<std::pair<Frame, std::vector<std::byte>>> held_notes_;
  std::vector<std::pair<std::uint64_t, std::span<const std::byte>>> held_writes_;
  Wait for_rdma_;

  std::string refusal_;   // Why RDMA, which is required, cannot be had.
  std::string tcp_loss_;  // Kept until all that came over RDMA has been delivered.
  Wait for_last_words_;
};

}  // namespace accl::transport::rdma
