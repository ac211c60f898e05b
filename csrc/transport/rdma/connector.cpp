#include "transport/rdma/connector.h"

#include <algorithm>

namespace accl::transport::rdma {

Connector::Connector(Context& context, bool leads, SendSignal send_signal, RdmaSecurity security)
    : context_(context),
      send_signal_(std::move(send_signal)),
      security_(std::move(security)),
      last_number_(leads ? 0 : 1) {
  context_.add(*this);
}

Connector::~Connector() {
  answered_.clear();
  context_.remove(*this);
}

Token Connector::proof(Step step, const Opening& opening, bool is_caller) const {
  WireWriter message;
  message.put(step).put(is_caller ? their_nonce_ : nonce_).put(opening);
  return token_of(keyed_hash(security_.key, "proof", message.bytes()));
}

// InfiniBand has no addresses that lead beyond its fabric.
void Connector::rule_out_public(std::vector<Rail>& rails) const {
  for (Rail& rail : rails) {
    if (security_.needs_private_rails && rail.fault.empty() && rail.fabric != Fabric::kInfiniBand &&
        !rail.address.is_private()) {
      rail.fault = "has an address that is not private, and so needs ACCL_ENCRYPT=0 on both ends";
    }
  }
}

void Connector::greet() {
  if (has_greeted()) return;
  packet_bytes_ = context_.packet_bytes();
  own_rails_ = context_.advertise();
  rule_out_public(own_rails_);
  WireWriter greeting;
  greeting.put(nonce_).put(packet_bytes_).put(std::uint32_t{security_.needs_private_rails});
  greeting.put(static_cast<std::uint32_t>(own_rails_.size()));
  for (const Rail& rail : own_rails_) rail.write(greeting);
  signal(Signal::kGreeting, 0, greeting.bytes());
}

std::unique_ptr<Connection> Connector::call(Pairing rails, Opening::Purpose purpose) {
  return std::make_unique<Connection>(
      *this,
      Opening{.number = last_number_ += 2,
              .cell_bytes = purpose == Opening::kNotes ? packet_bytes_ : Opening::kLeastCellBytes,
              .purpose = purpose,
              .rails = rails});
}

bool Connector::may_use(Pairing rails) const {
  return rails.own < own_rails_.size() && rails.theirs < their_rails_.size() &&
         own_rails_[rails.own].fault.empty() && their_rails_[rails.theirs].fault.empty();
}

bool Connector::is_sound(const Opening& opening) const {
  return may_use({opening.rails.theirs, opening.rails.own}) &&
         opening.cell_bytes >= Opening::kLeastCellBytes && opening.cell_bytes <= packet_bytes_ &&
         opening.purpose <= Opening::kDataQp;
}

void Connector::on_signal(Signal signal, std::uint32_t number, std::span<const std::byte> payload) {
  WireReader reader(payload);
  if (signal == Signal::kGreeting && !has_met()) {
    greet();
    their_nonce_ = reader.get<Token>();
    packet_bytes_ =
        std::clamp(reader.get<std::uint32_t>(), Opening::kLeastCellBytes, packet_bytes_);
    // One end's wish is enough, and both must come to the same rails.
    security_.needs_private_rails |= reader.get<std::uint32_t>() != 0;
    rule_out_public(own_rails_);
    std::vector<Rail> rails(reader.get_below(Rail::kMost + 1));
    for (Rail& rail : rails) rail = Rail::read(reader);
    rule_out_public(rails);
    their_rails_ = std::move(rails);
    return;
  }
  if (signal == Signal::kOpen) {
    const auto opening = reader.get<Opening>();
    if (!is_sound(opening))
      fail(ErrorCode::kPeerLost, "it asked for an impossible RDMA connection");
    answered_.push_back(std::make_unique<Connection>(*this, opening, nullptr));
    return;
  }
  if (signal != Signal::kOpened && signal != Signal::kClose) {
    fail(ErrorCode::kPeerLost, "it sent an RDMA signal out of turn");
  }
  const auto found = std::ranges::find(connections_, number,
                                       [](const Connection* one) { return one->opening().number; });
  if (found == connections_.end()) return;
  if (signal == Signal::kOpened) {
    (*found)->on_opened(reader.get<QueuePair::Identity>());
  } else {
    (*found)->on_closed({reinterpret_cast<const char*>(payload.data()), payload.size()});
  }
}

void Connector::answer(std::unique_ptr<CmId>& cm_id, std::span<const std::byte> private_data) {
  if (private_data.size() < sizeof(Token) + sizeof(Opening)) return;
  WireReader reader(private_data);
  const auto shown = reader.get<Token>();
  const auto opening = reader.get<Opening>();
  if (shown != proof(Step::kCall, opening, false) || !called_.insert(opening.number).second) return;
  if (!has_met()) {
    // The call has overtaken the caller's greeting.
    early_.emplace_back(opening, std::move(cm_id));
  } else if (is_sound(opening)) {
    answered_.push_back(std::make_unique<Connection>(*this, opening, std::move(cm_id)));
  }
}

bool Connector::progress() {
  bool moved = false;
  if (has_met() && !early_.empty()) {
    for (auto& [opening, cm_id] : std::exchange(early_, {})) {
      if (!is_sound(opening)) continue;
      answered_.push_back(std::make_unique<Connection>(*this, opening, std::move(cm_id)));
    }
    moved = true;
  }
  for (const auto& connection : answered_) moved |= connection->progress();
  // One that was ready may hold the last notes of a peer that has since ended.
  answered_.remove_if([](const auto& one) { return one->failed() && !one->was_ready(); });
  return moved;
}

std::unique_ptr<Connection> Connector::take(const std::function<bool(const Opening&)>& is_wanted) {
  const auto found = std::ranges::find_if(
      answered_, [&](const auto& one) { return one->was_ready() && is_wanted(one->opening()); });
  if (found == answered_.end()) return nullptr;
  std::unique_ptr<Connection> taken = std::move(*found);
  answered_.erase(found);
  return taken;
}

std::unique_ptr<Connection> Connector::take_notes(std::uint32_t number) {
  const auto is_for_notes = [](const Opening& one) { return one.purpose == Opening::kNotes; };
  std::unique_ptr<Connection> chosen =
      take([&](const Opening& one) { return is_for_notes(one) && one.number == number; });
  answered_.remove_if([&](const auto& one) { return is_for_notes(one->opening()); });
  return chosen;
}

std::unique_ptr<Connection> Connector::take_data_qp() {
  if (answered_.empty()) return nullptr;
  return take([](const Opening& one) { return one.purpose == Opening::kDataQp; });
}

bool Connector::arm() {
  bool news = false;
  for (Connection* connection : connections_) news |= connection->arm();
  return news;
}

}  // namespace accl::transport::rdma
