// The part of TcpLink that starts, ends and replaces connections, in the words of tcp_wire.h.

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/wire.h"
#include "transport/tcp/tcp_link.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

// What the peer keeps for want of a receipt. Credits go back as often, so the two share a packet.
constexpr std::uint64_t kReceiptEvery = 64 * kKiB;

}  // namespace

TcpConnection& TcpLink::keep(std::unique_ptr<Socket> socket, TcpPurpose purpose, bool is_ours) {
  TcpConnection& connection =
      connections_.emplace_back(std::move(socket), purpose, is_ours, transport_.threads());
  WireWriter contact;
  if (is_ours && !purpose.is_for_data) transport_.contact().write(contact);
  const Frame greeting{
      .length = static_cast<std::uint32_t>(contact.bytes().size()),
      .group = their_incarnation_,
      .tag = incarnation_,
      .message = received_,
      .amount = is_ours && purpose.is_for_data ? transport_.tuning().buffer_bytes : 0};
  connection.queue(bytes_of(frame_of(TcpWord::kGreeting, greeting)));
  connection.queue(contact.bytes());
  reconnector_.on_connected();
  return connection;
}

void TcpLink::adopt(std::unique_ptr<Socket> socket, TcpPurpose purpose) {
  if (purpose.serial < least_serial_) {
    reset_on_close(*socket);  // We may have said already that none of it arrived.
    return;
  }
  TcpConnection& connection = keep(std::move(socket), purpose, false);
  // If both sides have got through at once, each keeps writing to its own connection.
  if (!purpose.is_for_data && (notes_ == nullptr || notes_->purpose().is_for_data)) {
    carry_notes_on(connection);
  }
}

void TcpLink::carry_notes_on(TcpConnection& connection) {
  notes_ = &connection;
  reconnector_.on_up(connection);
  connection.queue(bytes_of(frame_of(TcpWord::kResume, {.message = log_.begin()})));
  connection.queue(log_.take_all());
  if (awaited_ > log_.begin()) send_receipt(connection, true);
  awaited_since_ = Clock::now();
}

bool TcpLink::connect() {
  const auto use_any = [&](bool is_for_data) {
    for (TcpConnection& connection : std::views::reverse(connections_)) {
      if (connection.is_open() && !connection.is_retired &&
          connection.purpose().is_for_data == is_for_data) {
        carry_notes_on(connection);
        return true;
      }
    }
    return false;
  };
  if (use_any(false)) return true;
  if (std::unique_ptr<Socket> socket = reconnector_.progress(needed_)) {
    carry_notes_on(keep(std::move(socket), reconnector_.purpose(), true));
    return true;
  }
  // A peer that cannot be called may still be alive, and must hear that it is to call.
  if (reconnector_.has_failed() && use_any(true)) return true;
  if (std::string loss = reconnector_.loss(); !loss.empty()) lose(std::move(loss));
  return loss_.has_value();
}

void TcpLink::send_receipt(TcpConnection& connection, bool asks) {
  receipted_ = received_;
  connection.queue(
      bytes_of(frame_of(TcpWord::kReceipt, {.message = received_, .amount = asks ? 1U : 0U})));
}

void TcpLink::on_frame(TcpConnection& from, const Frame& frame,
                       std::span<const std::byte> payload) {
  switch (frame.kind == FrameKind::kLink ? frame.link_bits : 0) {
    case static_cast<int>(TcpWord::kNone):
    case static_cast<int>(TcpWord::kEnded):
      on_note(from, frame, payload);
      return;
    case static_cast<int>(TcpWord::kGreeting):
      on_greeting(from, frame, payload);
      return;
    case static_cast<int>(TcpWord::kResume):
      if (frame.message > received_) fail(ErrorCode::kPeerLost, "it skipped some notes");
      from.next_note = frame.message;
      return;
    case static_cast<int>(TcpWord::kReceipt):
      log_.on_receipt(frame.message);
      if (frame.amount != 0) send_receipt(from, false);
      return;
    case static_cast<int>(TcpWord::kRetire):
      from.is_retired = true;
      return;
    case static_cast<int>(TcpWord::kGoodbye):
      lose("has died or lost its connection (it has hung up)");
      return;
    default:
      fail(ErrorCode::kPeerLost, "it sent a frame of an unknown kind");
  }
}

void TcpLink::on_note(TcpConnection& from, const Frame& frame, std::span<const std::byte> payload) {
  const std::uint64_t position = from.next_note;
  from.next_note += sizeof frame + payload.size();
  if (from.next_note <= received_) return;
  if (position != received_) fail(ErrorCode::kPeerLost, "it sent a note out of turn");
  received_ = from.next_note;
  if (received_ - receipted_ >= kReceiptEvery) {
    send_receipt(notes_ != nullptr ? *notes_ : from, false);
  }
  if (frame.kind == FrameKind::kLink && frame.link_bits != 0) {
    endings_.push_back(frame);
  } else {
    listener_->on_note(frame, payload);
  }
}

void TcpLink::on_greeting(TcpConnection& from, const Frame& frame,
                          std::span<const std::byte> payload) {
  if ((frame.group != 0 && frame.group != incarnation_) ||
      (their_incarnation_ != 0 && frame.tag != their_incarnation_)) {
    from.send();  // Our own greeting tells the peer as much.
    fail(ErrorCode::kPeerLost, "one of the two had already given the other up");
  }
  their_incarnation_ = frame.tag;
  log_.on_receipt(frame.message);
  from.fix_receive_buffer(frame.amount);
  reconnector_.on_greeted();
  if (payload.empty()) return;
  WireReader reader(payload);
  reconnector_.learn(Contact::read(reader));
}

void TcpLink::end(TcpConnection& connection, const std::string& why) {
  stripes_.forget(connection);
  connection.close();
  if (connection.was_closed()) reconnector_.on_closed();
  log_.add(frame_of(TcpWord::kEnded, {.tag = connection.is_ours() ? 1U : 0U,
                                      .message = connection.purpose().serial,
                                      .amount = connection.taken()}),
           {});
  wanted_ = true;
  if (notes_ != &connection) return;
  notes_ = nullptr;
  stuck_since_ = Clock::now();
  reconnector_.on_down(why);
  // Whatever broke this one may have broken the others, and only a write would show it.
  for (TcpConnection& other : connections_) {
    if (other.is_open()) send_receipt(other, false);
  }
}

void TcpLink::settle(const Frame& ending) {
  const bool is_ours = ending.tag == 0;
  const auto found = std::ranges::find_if(connections_, [&](const TcpConnection& one) {
    return one.is_ours() == is_ours && one.purpose().serial == ending.message;
  });
  if (found == connections_.end()) {
    if (is_ours) return;
    // The caller took it for made, but the last byte of its handshake has not arrived.
    least_serial_ = std::max(least_serial_, ending.message + 1);
    log_.add(frame_of(TcpWord::kEnded, {.message = ending.message}), {});
    return;
  }
  if (found->is_open()) end(*found, "the peer found it broken");
  stripes_.resend(found->pieces_after(ending.amount));
  if (!found->is_retired) {
    ++reconnects_;
    log_info(concat("replaced a broken connection",
                    found->far_address() ? " to " + found->far_address()->text() : ""));
  }
  connections_.erase(found);
}

void TcpLink::end_stalled() {
  for (TcpConnection& connection : connections_) {
    if (connection.is_open()) connection.trim();
    if (connection.is_open() && connection.is_stalled()) end(connection, "it went silent");
    if (!connection.is_open()) continue;
    const TcpConnection::Record record = connection.check_record();
    if (record == TcpConnection::Record::kInDoubt) send_receipt(connection, true);
    if (record == TcpConnection::Record::kEndless) end(connection, "a TLS record never ended");
  }
}

}  // namespace accl::transport
