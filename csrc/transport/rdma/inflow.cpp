#include "transport/rdma/inflow.h"

#include <algorithm>
#include <cstring>

namespace accl::transport::rdma {
namespace {

constexpr std::size_t kLeastDataQps = 2;
// A data QP is made anew at once until it has failed this often in a row, and then only now and
// again.
constexpr int kMostFailures = 3;
constexpr auto kRest = std::chrono::seconds(60);

[[noreturn]] void fail_protocol() {
  fail(ErrorCode::kPeerLost, "sent data that was not asked for");
}

}  // namespace

Inflow::Inflow(Connector& connector, NoteStream& notes, std::span<const Pairing> rails)
    : connector_(connector),
      memory_(connector.context().memory()),
      notes_(notes),
      data_qps_(std::max(kLeastDataQps, rails.size())) {
  for (std::size_t data_qp = 0; data_qp < data_qps_.size(); ++data_qp) {
    data_qps_[data_qp].rails = rails[data_qp % rails.size()];
  }
}

void Inflow::start(std::uint64_t message, std::size_t bytes, bool granted) {
  if (bytes == 0) return;
  wanted_.push_back({message, 0, bytes});
  if (granted) wanted_.back().flags = Piece::kGranted;
}

void Inflow::revoke(std::uint64_t message) {
  const auto is_its = [&](const Piece& piece) { return piece.message == message; };
  for (DataQp& data_qp : data_qps_) {
    if (std::ranges::any_of(data_qp.flights, is_its, &Flight::piece)) close(data_qp);
  }
  std::erase_if(wanted_, is_its);
  std::erase_if(declined_, is_its);
}

// The connection goes first: until then the peer may write to the slots.
void Inflow::close(DataQp& data_qp) {
  data_qp.connection.reset();
  for (; !data_qp.flights.empty(); data_qp.flights.pop_back()) {
    wanted_.push_front(data_qp.flights.back().piece);
  }
}

// A piece that lands in place is in the library's own memory, which nobody reads until it has.
void Inflow::decompress(const Flight& flight, Delivery delivery, std::span<std::byte> target) {
  if (delivery.coded_bytes > target.size() || (flight.piece.flags & Piece::kOnGpu) != 0)
    fail_protocol();
  if (!flight.slot) code_.assign(target.data(), target.data() + delivery.coded_bytes);
  const std::span code(flight.slot ? flight.slot.get() : code_.data(), delivery.coded_bytes);
  if (!codec::decode(static_cast<codec::Width>(delivery.width), code, target)) {
    fail(ErrorCode::kPeerLost, "sent data that does not decode");
  }
}

void Inflow::land(Flight flight, Delivery delivery, LinkListener& listener) {
  const Piece& piece = flight.piece;
  if (delivery.is_declined != 0) {
    declined_.push_back(piece);
  } else if (std::byte* target = listener.landing(piece.message, piece.offset, piece.bytes)) {
    if (delivery.width != 0) {
      decompress(flight, delivery, {target, piece.bytes});
    } else if (flight.slot) {
      std::memcpy(target, flight.slot.get(), piece.bytes);
    }
    listener.landed(piece.message, piece.bytes);
  }
}

bool Inflow::tend(DataQp& data_qp, LinkListener& listener) {
  if (!data_qp.connection) return false;
  bool moved = data_qp.connection->progress();
  while (data_qp.connection && data_qp.connection->was_ready()) {
    const auto packet = data_qp.connection->pair().peek();
    if (!packet) break;
    if (data_qp.flights.empty()) fail_protocol();
    const auto delivery = WireReader(*packet).get<Delivery>();
    data_qp.connection->pair().release();
    Flight flight = std::move(data_qp.flights.front());
    data_qp.flights.pop_front();
    data_qp.failures = 0;
    land(std::move(flight), delivery, listener);
    moved = true;
  }
  if (!data_qp.connection || !data_qp.connection->failed()) return moved;
  last_failure_ = data_qp.connection->failure();
  if (++data_qp.failures >= kMostFailures) {
    data_qp.rests_until = Clock::now() + kRest;
    connector_.context().report("large messages do without an RDMA connection from ",
                                last_failure_);
  }
  close(data_qp);
  return true;
}

bool Inflow::open_data_qps() {
  bool is_promising = false;
  for (DataQp& data_qp : data_qps_) {
    const bool is_trusted = data_qp.failures < kMostFailures;
    if (!data_qp.connection && (is_trusted || Clock::now() >= data_qp.rests_until)) {
      data_qp.connection = connector_.call(data_qp.rails, Opening::kDataQp);
    }
    is_promising |= is_trusted || (data_qp.connection && data_qp.connection->was_ready());
  }
  return is_promising;
}

// Each data QP is thus given pieces as fast as it delivers them.
Inflow::DataQp* Inflow::emptiest_data_qp() {
  DataQp* best = nullptr;
  for (DataQp& data_qp : data_qps_) {
    if (!data_qp.connection || !data_qp.connection->was_ready() ||
        !data_qp.connection->pair().has_room()) {
      continue;
    }
    if (data_qp.flights.size() < (best != nullptr ? best->flights.size() : kDataQpWindow))
      best = &data_qp;
  }
  return best;
}

bool Inflow::holds_slots() const {
  return std::ranges::any_of(data_qps_, [](const DataQp& data_qp) {
    return std::ranges::any_of(data_qp.flights,
                               [](const Flight& one) { return one.slot != nullptr; });
  });
}

// Notes wait behind these bytes, so few are asked for at a time.
bool Inflow::ask(const Piece& piece) {
  std::size_t bytes = piece.bytes;
  for (const Piece& earlier : asked_) bytes += earlier.bytes;
  if (bytes > Slots::kBytes) return false;
  notes_.post(pull_note(PullNote::kAsk), bytes_of(piece));
  asked_.push_back(piece);
  return true;
}

bool Inflow::dispatch(Piece piece, std::byte* target) {
  const std::span<std::byte> place(target, piece.bytes);
  if (memory_.is_gpu(place)) piece.flags |= Piece::kOnGpu | Piece::kDataQpOnly;
  const bool needs_data_qp = (piece.flags & Piece::kDataQpOnly) != 0;
  const bool has_data_qps = std::ranges::any_of(
      data_qps_, [](const DataQp& data_qp) { return data_qp.connection != nullptr; });
  const bool is_small = piece.offset == 0 && piece.bytes <= kMostNoteBytes;
  if (is_small && !has_data_qps && !needs_data_qp) return ask(piece);
  if (!open_data_qps()) {
    if (!needs_data_qp) return ask(piece);
    fail(ErrorCode::kPeerLost, "cannot be reached with GPUDirect (", last_failure_,
         "); unset ACCL_GPUDIRECT");
  }
  DataQp* data_qp = emptiest_data_qp();
  if (data_qp == nullptr) return false;

  Flight flight{piece};
  Device& device = data_qp->connection->device();
  const ibv_mr* region = memory_.find(device, place);
  if (region == nullptr) {
    const bool holds = holds_slots();
    flight.slot = memory_.landing().take(holds);
    if (!flight.slot) {
      return !holds && for_slot_.has_lasted(Slots::kTimeout) && !needs_data_qp && ask(piece);
    }
    target = flight.slot.get();
    region = memory_.landing().region().find(device);
  }
  for_slot_.end();
  const Pull pull{piece, reinterpret_cast<std::uintptr_t>(target), region->rkey};
  data_qp->connection->pair().send(bytes_of(pull), 0);
  data_qp->flights.push_back(std::move(flight));
  return true;
}

void Inflow::on_data(const Frame& frame, std::span<const std::byte> payload,
                     LinkListener& listener) {
  if (asked_.empty()) fail_protocol();
  Piece& piece = asked_.front();
  if (frame.message != piece.message || frame.amount != piece.offset || payload.empty() ||
      payload.size() > piece.bytes) {
    fail_protocol();
  }
  piece.offset += payload.size();
  piece.bytes -= payload.size();
  if (piece.bytes == 0) asked_.pop_front();
  if (std::byte* target = listener.landing(frame.message, frame.amount, payload.size())) {
    std::ranges::copy(payload, target);
    listener.landed(frame.message, payload.size());
  }
}

void Inflow::on_refusal(PullNote refusal) {
  if (asked_.empty()) fail_protocol();
  Piece piece = asked_.front();
  asked_.pop_front();
  if (refusal == PullNote::kUseDataQp) {
    piece.flags |= Piece::kDataQpOnly;
    wanted_.push_front(piece);
  } else {
    std::erase_if(wanted_, [&](const Piece& one) { return one.message == piece.message; });
  }
}

bool Inflow::progress(LinkListener& listener) {
  bool moved = false;
  for (DataQp& data_qp : data_qps_) moved |= tend(data_qp, listener);
  while (!declined_.empty()) {
    // A piece for a GPU is declined only if its message is gone.
    if ((declined_.front().flags & Piece::kOnGpu) == 0 && !ask(declined_.front())) break;
    declined_.pop_front();
    moved = true;
  }
  while (!wanted_.empty()) {
    Piece piece = wanted_.front();
    piece.bytes = std::min<std::uint64_t>(piece.bytes, Slots::kBytes);
    std::byte* target = listener.landing(piece.message, piece.offset, piece.bytes);
    if (target != nullptr && !dispatch(piece, target)) break;
    Piece& rest = wanted_.front();
    rest.offset += piece.bytes;
    rest.bytes -= piece.bytes;
    if (rest.bytes == 0 || target == nullptr) wanted_.pop_front();
    moved = true;
  }
  if (wanted_.empty()) for_slot_.end();
  return moved;
}

Attention Inflow::attention() const {
  const bool is_busy = std::ranges::any_of(data_qps_, [](const DataQp& data_qp) {
    return !data_qp.flights.empty() || (data_qp.connection && !data_qp.connection->was_ready());
  });
  return is_busy || !wanted_.empty() || !asked_.empty() ? Attention::kOnEvent : Attention::kNone;
}

}  // namespace accl::transport::rdma
