#include "transport/rdma/outflow.h"

#include <algorithm>

namespace accl::transport::rdma {

Outflow::Outflow(Connector& connector, NoteStream& notes)
    : connector_(connector),
      memory_(connector.context().memory()),
      notes_(notes),
      compressor_(connector.context().lossless()) {}

void Outflow::write(std::uint64_t message, std::span<const std::byte> data) {
  messages_[message] = data;
  if (is_granting_) return;
  Frame have = pull_note(PullNote::kHave);
  have.message = message;
  have.amount = data.size();
  notes_.post(have, {});
}

// Only closing its data QP stops the device from reading a piece, and from vouching for what it
// read.
void Outflow::withdraw(std::uint64_t message) {
  messages_.erase(message);
  for (DataQp& data_qp : data_qps_) {
    const bool is_read = std::ranges::any_of(
        data_qp.flights, [&](const Flight& one) { return one.message == message && !one.slot; });
    if (is_read) data_qp.connection.reset();
  }
}

std::span<const std::byte> Outflow::find(const Piece& piece, LinkListener& listener) {
  if ((piece.flags & Piece::kGranted) != 0 && !messages_.contains(piece.message)) {
    is_granting_ = true;
    listener.on_note({.kind = FrameKind::kGrant, .message = piece.message}, {});
    is_granting_ = false;
  }
  const auto found = messages_.find(piece.message);
  if (found == messages_.end()) return {};
  const std::span<const std::byte> data = found->second;
  if (piece.bytes == 0 || piece.bytes > std::min(data.size(), Slots::kBytes) ||
      piece.offset > data.size() - piece.bytes) {
    fail(ErrorCode::kPeerLost, "asked for data past the end of a message");
  }
  return data.subspan(piece.offset, piece.bytes);
}

void Outflow::on_ask(const Piece& piece, LinkListener& listener) {
  const std::span<const std::byte> data = find(piece, listener);
  if (data.empty() || memory_.is_gpu(data)) {
    notes_.post(pull_note(data.empty() ? PullNote::kGone : PullNote::kUseDataQp), {});
    return;
  }
  for (std::size_t done = 0; done < data.size(); done += kMostNoteBytes) {
    notes_.post({.kind = FrameKind::kData, .message = piece.message, .amount = piece.offset + done},
                data.subspan(done, std::min(kMostNoteBytes, data.size() - done)));
  }
}

bool Outflow::holds_slots() const {
  return std::ranges::any_of(data_qps_, [](const DataQp& data_qp) {
    return std::ranges::any_of(data_qp.flights,
                               [](const Flight& one) { return one.slot != nullptr; });
  });
}

Delivery Outflow::compress(std::span<const std::byte> data, Flight& flight) {
  const std::optional<codec::Estimate> estimate = compressor_.choose(data, false);
  if (!estimate) return {};
  Slots::Slot slot = memory_.sending().take(holds_slots());
  if (!slot) return {};
  const Clock::time_point start = Clock::now();
  const std::size_t bytes = codec::encode(estimate->width, data, slot.get());
  if (bytes == data.size()) return {};
  compressor_.on_coded(data.size() - bytes, Clock::now() - start);
  flight.slot = std::move(slot);
  return {.width = static_cast<std::uint16_t>(estimate->width),
          .coded_bytes = static_cast<std::uint32_t>(bytes)};
}

std::optional<Delivery> Outflow::serve(DataQp& data_qp, const Pull& pull,
                                       std::span<const std::byte> data) {
  if (data.empty()) return Delivery{.is_declined = 1};
  Flight flight{pull.piece.message};
  Device& device = data_qp.connection->device();
  const bool is_on_hosts = (pull.piece.flags & Piece::kDataQpOnly) == 0 && !memory_.is_gpu(data);
  const Delivery delivery = is_on_hosts ? compress(data, flight) : Delivery{};
  if (flight.slot) data = {flight.slot.get(), delivery.coded_bytes};
  const ibv_mr* region =
      flight.slot ? memory_.sending().region().find(device) : memory_.find(device, data);
  if (region == nullptr) {
    const bool holds = holds_slots();
    flight.slot = memory_.sending().take(holds);
    if (!flight.slot) {
      const bool does_without = !holds && for_slot_.has_lasted(Slots::kTimeout) &&
                                (pull.piece.flags & Piece::kDataQpOnly) == 0;
      return does_without ? std::optional(Delivery{.is_declined = 1}) : std::nullopt;
    }
    std::ranges::copy(data, flight.slot.get());
    data = {flight.slot.get(), data.size()};
    region = memory_.sending().region().find(device);
  }
  for_slot_.end();
  QueuePair& pair = data_qp.connection->pair();
  const auto key = static_cast<std::uint32_t>(pull.key);
  flight.ticket = pair.write(data, *region, {pull.address, key});
  flight.started = Clock::now();
  data_qp.flights.push_back(std::move(flight));
  if ((pull.piece.flags & Piece::kOnGpu) != 0) {
    data_qp.connection->flush({pull.address + data.size() - 1, key});
  }
  return delivery;
}

bool Outflow::tend(DataQp& data_qp, LinkListener& listener) {
  if (!data_qp.connection) return false;
  bool moved = data_qp.connection->progress();
  if (data_qp.connection->failed()) {
    data_qp.connection.reset();
    return true;
  }
  QueuePair& pair = data_qp.connection->pair();
  while (!data_qp.flights.empty() && pair.completed(data_qp.flights.front().ticket)) {
    data_qp.flights.pop_front();
    moved = true;
  }
  while (pair.has_room()) {
    const auto packet = pair.peek();
    if (!packet) break;
    const auto pull = WireReader(*packet).get<Pull>();
    const std::optional<Delivery> delivery = serve(data_qp, pull, find(pull.piece, listener));
    if (!delivery) break;
    pair.release();
    pair.send(bytes_of(*delivery), (pull.piece.flags & Piece::kOnGpu) != 0 ? IBV_SEND_FENCE : 0);
    moved = true;
  }
  return moved;
}

void Outflow::watch_lag(bool moved) {
  const Clock::time_point now = Clock::now();
  compressor_.on_pass(now, moved);
  compressor_.on_look(std::ranges::any_of(data_qps_, [&](const DataQp& data_qp) {
    return !data_qp.flights.empty() && compressor_.heeds(now - data_qp.flights.front().started);
  }));
}

bool Outflow::progress(LinkListener& listener) {
  while (std::unique_ptr<Connection> connection = connector_.take_data_qp()) {
    data_qps_.push_back({.connection = std::move(connection)});
  }
  bool moved = false;
  for (DataQp& data_qp : data_qps_) moved |= tend(data_qp, listener);
  moved |= data_qps_.remove_if([](const DataQp& data_qp) { return !data_qp.connection; }) != 0;
  if (messages_.empty()) for_slot_.end();
  if (compressor_.is_automatic() && !messages_.empty()) watch_lag(moved);
  return moved;
}

Attention Outflow::attention() const {
  const bool is_busy = std::ranges::any_of(data_qps_, [](const DataQp& data_qp) {
    return !data_qp.connection || !data_qp.flights.empty();
  });
  return is_busy || !messages_.empty() ? Attention::kOnEvent : Attention::kNone;
}

}  // namespace accl::transport::rdma
