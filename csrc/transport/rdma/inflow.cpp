#include "transport/rdma/inflow.h"

#include <algorithm>
#include <cstring>

namespace accl::transport::rdma {
namespace {

constexpr std::size_t kLeastLanes = 2;
// A lane is made anew at once until it has failed this often in a row, and then only now and again.
constexpr int kMostFailures = 3;
constexpr auto kRest = std::chrono::seconds(60);

[[noreturn]] void fail_protocol() {
  fail(ErrorCode::kPeerLost, "sent data that was not asked for");
}

}  // namespace

Inflow::Inflow(Connector& connector, NoteStream& notes, std::span<const Pairing> rails)
    : connector_(connector),
      memory_(connector.station().memory()),
      notes_(notes),
      lanes_(std::max(kLeastLanes, rails.size())) {
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) {
    lanes_[lane].rails = rails[lane % rails.size()];
  }
}

void Inflow::start(std::uint64_t message, std::size_t bytes, bool granted) {
  if (bytes == 0) return;
  wanted_.push_back({message, 0, bytes});
  if (granted) wanted_.back().flags = Piece::kGranted;
}

void Inflow::revoke(std::uint64_t message) {
  const auto is_its = [&](const Piece& piece) { return piece.message == message; };
  for (Lane& lane : lanes_) {
    if (std::ranges::any_of(lane.flights, is_its, &Flight::piece)) close(lane);
  }
  std::erase_if(wanted_, is_its);
  std::erase_if(declined_, is_its);
}

// The connection goes first: until then the peer may write to the slots.
void Inflow::close(Lane& lane) {
  lane.connection.reset();
  for (; !lane.flights.empty(); lane.flights.pop_back()) {
    wanted_.push_front(lane.flights.back().piece);
  }
}

void Inflow::land(Flight flight, Notice notice, LinkListener& listener) {
  const Piece& piece = flight.piece;
  if (notice != Notice::kWritten) {
    declined_.push_back(piece);
  } else if (std::byte* target = listener.landing(piece.message, piece.offset, piece.bytes)) {
    if (flight.slot) std::memcpy(target, flight.slot.get(), piece.bytes);
    listener.landed(piece.message, piece.bytes);
  }
}

bool Inflow::tend(Lane& lane, LinkListener& listener) {
  if (!lane.connection) return false;
  bool moved = lane.connection->progress();
  while (lane.connection && lane.connection->was_ready()) {
    const auto packet = lane.connection->pair().peek();
    if (!packet) break;
    if (lane.flights.empty()) fail_protocol();
    const auto notice = WireReader(*packet).get<Notice>();
    lane.connection->pair().release();
    Flight flight = std::move(lane.flights.front());
    lane.flights.pop_front();
    lane.failures = 0;
    land(std::move(flight), notice, listener);
    moved = true;
  }
  if (!lane.connection || !lane.connection->failed()) return moved;
  last_failure_ = lane.connection->failure();
  if (++lane.failures >= kMostFailures) {
    lane.rests_until = Clock::now() + kRest;
    connector_.station().report("large messages do without an RDMA connection from ",
                                last_failure_);
  }
  close(lane);
  return true;
}

bool Inflow::open_lanes() {
  bool is_promising = false;
  for (Lane& lane : lanes_) {
    const bool is_trusted = lane.failures < kMostFailures;
    if (!lane.connection && (is_trusted || Clock::now() >= lane.rests_until)) {
      lane.connection = connector_.call(lane.rails, Opening::kLane);
    }
    is_promising |= is_trusted || (lane.connection && lane.connection->was_ready());
  }
  return is_promising;
}

// Each lane is thus given pieces as fast as it delivers them.
Inflow::Lane* Inflow::emptiest_lane() {
  Lane* best = nullptr;
  for (Lane& lane : lanes_) {
    if (!lane.connection || !lane.connection->was_ready() || !lane.connection->pair().has_room()) {
      continue;
    }
    if (lane.flights.size() < (best != nullptr ? best->flights.size() : kLaneWindow)) best = &lane;
  }
  return best;
}

bool Inflow::holds_slots() const {
  return std::ranges::any_of(lanes_, [](const Lane& lane) {
    return std::ranges::any_of(lane.flights, [](const Flight& one) { return one.slot != nullptr; });
  });
}

// Notes wait behind these bytes, so few are asked for at a time.
bool Inflow::ask(const Piece& piece) {
  std::size_t bytes = piece.bytes;
  for (const Piece& earlier : asked_) bytes += earlier.bytes;
  if (bytes > Slots::kBytes) return false;
  notes_.post(errand(Errand::kAsk), bytes_of(piece));
  asked_.push_back(piece);
  return true;
}

bool Inflow::dispatch(Piece piece, std::byte* target) {
  const std::span<std::byte> place(target, piece.bytes);
  if (memory_.is_gpu(place)) piece.flags |= Piece::kOnGpu | Piece::kLaneOnly;
  const bool needs_lane = (piece.flags & Piece::kLaneOnly) != 0;
  const bool has_lanes =
      std::ranges::any_of(lanes_, [](const Lane& lane) { return lane.connection != nullptr; });
  const bool is_small = piece.offset == 0 && piece.bytes <= kMostNoteBytes;
  if (is_small && !has_lanes && !needs_lane) return ask(piece);
  if (!open_lanes()) {
    if (!needs_lane) return ask(piece);
    fail(ErrorCode::kPeerLost, "cannot be reached with GPUDirect (", last_failure_,
         "); unset ACCL_GPUDIRECT");
  }
  Lane* lane = emptiest_lane();
  if (lane == nullptr) return false;

  Flight flight{piece};
  Device& device = lane->connection->device();
  const ibv_mr* region = memory_.find(device, place);
  if (region == nullptr) {
    const bool holds = holds_slots();
    flight.slot = memory_.landing().take(holds);
    if (!flight.slot) {
      return !holds && for_slot_.has_lasted(Slots::kPatience) && !needs_lane && ask(piece);
    }
    target = flight.slot.get();
    region = memory_.landing().region().find(device);
  }
  for_slot_.end();
  const Pull pull{piece, reinterpret_cast<std::uintptr_t>(target), region->rkey};
  lane->connection->pair().send(bytes_of(pull), 0);
  lane->flights.push_back(std::move(flight));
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

void Inflow::on_refusal(Errand refusal) {
  if (asked_.empty()) fail_protocol();
  Piece piece = asked_.front();
  asked_.pop_front();
  if (refusal == Errand::kUseLane) {
    piece.flags |= Piece::kLaneOnly;
    wanted_.push_front(piece);
  } else {
    std::erase_if(wanted_, [&](const Piece& one) { return one.message == piece.message; });
  }
}

bool Inflow::progress(LinkListener& listener) {
  bool moved = false;
  for (Lane& lane : lanes_) moved |= tend(lane, listener);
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
  const bool is_busy = std::ranges::any_of(lanes_, [](const Lane& lane) {
    return !lane.flights.empty() || (lane.connection && !lane.connection->was_ready());
  });
  return is_busy || !wanted_.empty() || !asked_.empty() ? Attention::kOnEvent : Attention::kNone;
}

}  // namespace accl::transport::rdma
