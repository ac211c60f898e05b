#include "transport/rdma/rdma_link.h"

#include <algorithm>

#include "base/log.h"

namespace accl::transport::rdma {
namespace {

// Data waits this long for RDMA before it takes TCP, which opens connections of its own for it.
constexpr auto kDataTimeout = std::chrono::seconds(1);
// After RDMA fails, how long TCP has to say why: that the peer has died, or what its end saw.
constexpr auto kLastWordsTime = std::chrono::milliseconds(300);

}  // namespace

RdmaLink::RdmaLink(Context& context, std::unique_ptr<Link> tcp, bool leads, bool required,
                   RdmaSecurity security)
    : tcp_(std::move(tcp)),
      required_(required),
      connector_(
          context, leads,
          [this](Signal signal, std::uint32_t number, std::span<const std::byte> payload) {
            tcp_->post({.kind = FrameKind::kLink,
                        .tag = static_cast<std::uint64_t>(signal),
                        .message = number},
                       payload);
          },
          std::move(security)),
      negotiation_(connector_, leads) {}

void RdmaLink::post(const Frame& frame, std::span<const std::byte> payload) {
  // A rank that only compares notes with this one is not worth a queue pair.
  if (frame.kind != FrameKind::kControl && frame.kind != FrameKind::kClosed) connector_.greet();
  if (flows_ && frame.kind == FrameKind::kGrant) {
    flows_->in.start(frame.message, frame.amount, true);
  } else if (flows_) {
    flows_->notes.post(frame, payload);
  } else if (required_ && connector_.has_greeted()) {
    held_notes_.emplace_back(frame, std::vector(payload.begin(), payload.end()));
  } else {
    tcp_->post(frame, payload);
  }
}

void RdmaLink::write(std::uint64_t message, std::span<const std::byte> data) {
  connector_.greet();
  if (flows_) {
    flows_->out.write(message, data);
  } else if (required_ || is_negotiating()) {
    held_writes_.emplace_back(message, data);
  } else {
    tcp_->write(message, data);
  }
}

void RdmaLink::withdraw(std::uint64_t message) {
  if (flows_) flows_->out.withdraw(message);
  retire(message);
}

void RdmaLink::retire(std::uint64_t message) {
  std::erase_if(held_writes_, [&](const auto& held) { return held.first == message; });
  tcp_->withdraw(message);
  if (flows_) flows_->out.retire(message);
}

void RdmaLink::revoke(std::uint64_t message) {
  tcp_->revoke(message);
  if (flows_) flows_->in.revoke(message);
}

void RdmaLink::expect() {
  connector_.greet();
  tcp_->expect();
}

void RdmaLink::on_note(const Frame& frame, std::span<const std::byte> payload) {
  if (frame.kind != FrameKind::kLink) {
    listener_->on_note(frame, payload);
    return;
  }
  const auto signal = static_cast<Signal>(frame.tag);
  const auto number = static_cast<std::uint32_t>(frame.message);
  if (signal == Signal::kChosen || signal == Signal::kGivenUp) {
    negotiation_.on_signal(signal, number, payload);
  } else {
    connector_.on_signal(signal, number, payload);
  }
}

void RdmaLink::release_held() {
  for (const auto& [frame, payload] : std::exchange(held_notes_, {})) post(frame, payload);
  for (const auto& [message, data] : std::exchange(held_writes_, {})) {
    flows_ ? flows_->out.write(message, data) : tcp_->write(message, data);
  }
}

bool RdmaLink::negotiate() {
  const bool moved = negotiation_.progress();
  std::optional<Negotiation::Outcome> outcome = negotiation_.take_outcome();
  if (!outcome) {
    if (required_ || held_writes_.empty() || !for_rdma_.has_lasted(kDataTimeout)) return moved;
    release_held();
    return true;
  }
  is_settled_ = true;
  if (outcome->notes) {
    log_info(concat("RDMA connected from ", outcome->notes->describe(), ", with data on ",
                    outcome->rails.size(), outcome->rails.size() == 1 ? " rail" : " rails"));
    flows_.emplace(connector_, std::move(*outcome));
  } else if (required_) {
    refusal_ = outcome->failure;
    return true;
  } else {
    connector_.context().report("using TCP, because RDMA cannot connect: ", outcome->failure);
  }
  release_held();
  return true;
}

void RdmaLink::on_rdma_frame(const Frame& frame, std::span<const std::byte> payload) {
  const auto kind = static_cast<PullNote>(frame.link_bits);
  if (frame.kind == FrameKind::kData) {
    flows_->in.on_data(frame, payload, *listener_);
  } else if (frame.kind != FrameKind::kLink) {
    listener_->on_note(frame, payload);
  } else if (kind == PullNote::kHave) {
    flows_->in.start(frame.message, frame.amount, false);
  } else if (kind == PullNote::kAsk) {
    flows_->out.on_ask(WireReader(payload).get<Piece>(), *listener_);
  } else {
    flows_->in.on_refusal(kind);
  }
}

bool RdmaLink::exchange() {
  auto& [notes, in, out, rails] = *flows_;
  // Notes go first, and again once reading has made more: the peer may be waiting for them.
  bool moved = notes.send();
  moved |= notes.connection().progress();
  if (negotiation_.peer_has_switched()) {
    moved |= notes.receive([this](const Frame& frame, std::span<const std::byte> payload) {
      on_rdma_frame(frame, payload);
    });
  }
  moved |= out.progress(*listener_);
  if (!notes.connection().failed() && tcp_loss_.empty()) moved |= in.progress(*listener_);
  return notes.send() || moved;
}

bool RdmaLink::progress(LinkListener& listener) {
  listener_ = &listener;
  bool moved = false;
  try {
    if (tcp_loss_.empty()) moved = tcp_->progress(*this);
  } catch (const Error& error) {
    tcp_loss_ = error.what();
  }
  moved |= connector_.progress();
  if (is_negotiating()) moved |= negotiate();
  if (flows_) moved |= exchange();
  if (moved && flows_) return true;

  const bool has_broken = !refusal_.empty() || (flows_ && flows_->notes.connection().failed());
  if (tcp_loss_.empty() && !(has_broken && for_last_words_.has_lasted(kLastWordsTime)))
    return moved;
  if (!refusal_.empty()) {
    fail(ErrorCode::kPeerLost, "cannot be reached over RDMA (", refusal_,
         "), and ACCL_TRANSPORT=rdma forbids TCP");
  }
  if (!has_broken) fail(ErrorCode::kPeerLost, tcp_loss_);
  fail(ErrorCode::kPeerLost, "has died or lost its RDMA connection (",
       flows_->notes.connection().failure(),
       "); if it is running, see dmesg at both ends, or avoid the device with NCCL_IB_HCA");
}

Attention RdmaLink::attention() const {
  Attention most = tcp_->attention();
  if (flows_) most = std::max({most, flows_->in.attention(), flows_->out.attention()});
  const bool is_busy = is_negotiating() || connector_.is_answering() || !refusal_.empty() ||
                       (flows_ && (flows_->notes.is_busy() || flows_->notes.connection().failed()));
  return std::max(most, is_busy ? Attention::kOnEvent : Attention::kNone);
}

bool RdmaLink::reaches_gpu() const {
  Context& context = connector_.context();
  return flows_ && std::ranges::all_of(flows_->rails, [&](Pairing rails) {
           return context.memory().reaches_gpu(*context.ports()[rails.own].device);
         });
}

bool RdmaLink::flushed() const {
  if (!tcp_loss_.empty()) return true;
  return tcp_->flushed() && (held_notes_.empty() || !refusal_.empty()) &&
         (!flows_ || flows_->notes.flushed() || flows_->notes.connection().failed());
}

// RDMA goes on while the TCP connection beside it is replaced.
bool RdmaLink::is_broken() const {
  return !tcp_loss_.empty() || !refusal_.empty() ||
         (flows_ ? flows_->notes.connection().failed() : tcp_->is_broken());
}

bool RdmaLink::delivered() const {
  if (!tcp_loss_.empty()) return true;
  return flushed() && tcp_->delivered() &&
         (!flows_ || flows_->notes.delivered() || flows_->notes.connection().failed());
}

}  // namespace accl::transport::rdma
