#include "runtime/device/device_batch.h"

#include <algorithm>
#include <array>

#include "runtime/device/spill_buffer.h"
#include "runtime/exec/batch.h"

namespace accl::runtime {
namespace {

constexpr std::uint64_t kReceiptTag = 1;

// Sends and receives advance apart, as their streams do, so that one of the batch's receives may
// depend on one of its sends.
class DeviceBatch final : public Batch {
 public:
  DeviceBatch(ExecContext& context, std::shared_ptr<const DeviceTransfers> batch,
              std::chrono::milliseconds limit)
      : Batch(context, limit, nullptr), batch_(std::move(batch)) {}

  bool advance() override {
    const std::uint32_t before = out_.count() + in_.count();
    advance_sends();
    const bool spilled = (has_stalled_ |= stall != nullptr) && advance_spills();
    advance_receives();
    finished = in_.retired == batch_->slices();
    return out_.count() + in_.count() != before || spilled;
  }

  Awaited awaited() const override {
    for (const Way* way : {&in_, &out_}) {
      const Flight& oldest = way->flights[way->retired % way->flights.size()];
      for (const auto& message : oldest.messages) {
        if (!message) continue;
        if (const Awaited found = first_pending({&message->request, 1}); found.rank >= 0)
          return found;
      }
      if (const Awaited found = first_pending(oldest.receipts); found.rank >= 0) return found;
    }
    return {};
  }

 private:
  struct Flight {
    std::vector<DeviceTransfers::Piece> pieces;
    std::vector<std::unique_ptr<PieceMessage>> messages;  // Null until posted, and once spilled.
    std::vector<Request> receipts;
  };

  // One direction's slices, counted at each stage that they pass.
  struct Way {
    std::array<Flight, DeviceTransfers::kDepth> flights;
    std::uint32_t admitted = 0;
    std::uint32_t released = 0;  // For receives: the stream may copy them.
    std::uint32_t copied = 0;
    std::uint32_t retired = 0;

    Flight& flight(std::uint32_t slice) { return flights[slice % flights.size()]; }
    std::uint32_t count() const { return admitted + released + copied + retired; }
  };

  std::span<const Transfer> transfers() const override { return batch_->transfers(); }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    for (const Way* way : {&in_, &out_}) {
      for (const Flight& flight : way->flights) {
        for (const auto& message : flight.messages) {
          if (message) visit(message->request);
        }
        std::ranges::for_each(flight.receipts, visit);
      }
    }
    spills_.for_each(visit);
  }

  // Null if the slots are full, or there are no more slices.
  Flight* admit(Way& way, bool sending) {
    if (way.admitted == batch_->slices() || way.admitted - way.retired == way.flights.size())
      return nullptr;
    Flight& flight = way.flight(way.admitted);
    flight.pieces = batch_->pieces(way.admitted++);
    std::erase_if(flight.pieces,
                  [&](const auto& piece) { return sends(*piece.transfer) != sending; });
    flight.messages.clear();
    flight.messages.resize(flight.pieces.size());
    flight.receipts.assign(
        std::ranges::count(flight.pieces, true, &DeviceTransfers::Piece::stays_on_gpu), {});
    return &flight;
  }

  void retire(Way& way) {
    while (way.retired < way.copied && all_done(way.flight(way.retired).messages) &&
           all_done(way.flight(way.retired).receipts)) {
      ++way.retired;
    }
  }

  void advance_sends() {
    while (Flight* flight = admit(out_, true)) {
      post_receipts(*flight);
      context_.pipe.free_up_to(out_.admitted);
    }
    while (out_.copied < out_.admitted && context_.pipe.copied_out() > out_.copied) {
      post_pieces(out_.flight(out_.copied++));
    }
    retire(out_);
  }

  void advance_receives() {
    while (Flight* flight = admit(in_, false)) post_pieces(*flight);
    while (in_.released < in_.admitted && may_release(in_.released)) {
      const Flight& flight = in_.flight(in_.released);
      for (std::size_t index = 0; index < flight.pieces.size(); ++index) {
        std::ranges::copy(flight.messages[index]->spill, flight.pieces[index].cell.begin());
      }
      context_.pipe.release_next();
      ++in_.released;
    }
    while (in_.copied < in_.released && context_.pipe.copied_in() > in_.copied) {
      post_receipts(in_.flight(in_.copied++));
    }
    retire(in_);
  }

  bool advance_spills() {
    bool moved = spills_.sweep();
    if (out_.retired < out_.copied) {
      Flight& oldest = out_.flight(out_.retired);
      moved |= spills_.spill(oldest.pieces, oldest.messages, out_.admitted, stall != nullptr);
    }
    if (in_.released < in_.admitted && !all_done(in_.flight(in_.released).messages)) {
      moved |= spills_.read_ahead(in_.admitted, std::bind_front(&DeviceBatch::post, this));
    }
    // is_done() throws for a refusal, which no later piece would follow.
    spills_.for_each([&](const Request& request) { is_done(request); });
    return moved;
  }

  // The last slice releases the stream, so it waits for the sends too.
  bool may_release(std::uint32_t slice) {
    if (!all_done(in_.flight(slice).messages)) return false;
    if (slice + 1 == batch_->slices() && (out_.retired <= slice || spills_.has_unsent() ||
                                          (batch_->uses_gpu_slots() && in_.copied < slice))) {
      return false;
    }
    // A neighbour's pieces are read from its slots, which it gives up if it fails.
    return !context_.segment.neighbour_failed();
  }

  void post_pieces(Flight& flight) {
    for (std::size_t index = 0; const DeviceTransfers::Piece& piece : flight.pieces) {
      std::unique_ptr<PieceMessage>& message = flight.messages[index++];
      if (!sends(*piece.transfer)) message = spills_.take(piece.transfer->peer);
      if (message) continue;
      message = std::make_unique<PieceMessage>();
      post(message->request, *piece.transfer,
           piece.stays_on_gpu ? std::span<std::byte>() : piece.cell);
    }
  }

  void post_receipts(Flight& flight) {
    for (std::size_t index = 0; const DeviceTransfers::Piece& piece : flight.pieces) {
      if (!piece.stays_on_gpu) continue;
      Request& receipt = flight.receipts[index++] = context_.control.request(
          piece.transfer->peer, transport::Channel::kDeviceTransfer, kReceiptTag);
      if (sends(*piece.transfer)) {
        context_.control.messenger().receive(receipt);
      } else {
        context_.control.messenger().send(receipt);
      }
    }
  }

  // Looks at every request, so that a pending one cannot hide a refusal.
  bool all_done(const std::vector<Request>& requests) const {
    return std::ranges::count_if(requests, [&](const Request& r) { return !is_done(r); }) == 0;
  }
  bool all_done(const std::vector<std::unique_ptr<PieceMessage>>& messages) const {
    return std::ranges::count_if(messages,
                                 [&](const auto& p) { return p && !is_done(p->request); }) == 0;
  }

  std::shared_ptr<const DeviceTransfers> batch_;
  Way out_;
  Way in_;
  bool has_stalled_ = false;
  SpillBuffer spills_{*batch_};
};

}  // namespace

std::unique_ptr<Operation> start_device_transfers(ExecContext& context,
                                                  std::shared_ptr<const DeviceTransfers> transfers,
                                                  std::chrono::milliseconds timeout) {
  return std::make_unique<DeviceBatch>(context, std::move(transfers), timeout);
}

}  // namespace accl::runtime
