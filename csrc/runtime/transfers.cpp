#include "runtime/transfers.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "runtime/endpoint.h"
#include "runtime/group.h"
#include "runtime/overflow.h"

namespace accl::runtime {
namespace {

using transport::Request;

constexpr std::uint64_t kReceiptTag = 1;

// What the two sides compare: the count, then the tag and the type.
transport::Label label_of(const Transfer& transfer) {
  return {transfer.buffer.count, (std::uint64_t{static_cast<std::uint32_t>(transfer.tag)} << 32) |
                                     static_cast<std::uint8_t>(transfer.buffer.type)};
}

std::string describe_label(const transport::Label& label) {
  return concat(label[0], " elements of ", name_of(static_cast<DataType>(label[1] & 0xff)),
                " with tag ", static_cast<std::int32_t>(label[1] >> 32));
}

// What host and CUDA batches have in common.
class Batch : public Operation {
 public:
  Batch(Group& group, std::chrono::milliseconds limit, transport::RequestListener* listener)
      : Operation(limit), group_(group), listener_(listener) {}

  std::string describe() const override {
    if (transfers().size() != 1) return concat("a batch of ", transfers().size(), " transfers");
    const Transfer& only = transfers().front();
    return concat(sends(only) ? "send to " : "receive from ",
                  only.peer == kAnySource ? "any rank" : concat("rank ", only.peer), " with tag ",
                  only.tag);
  }

  std::vector<int> needed() const override {
    std::vector<int> ranks;
    for_each_request([&](const Request& request) { add_needed(request, ranks); });
    return ranks;
  }

  std::vector<int> unmatched() const override {
    std::vector<int> ranks;
    for_each_request([&](const Request& request) {
      if (!request.granted && request.pulses == 0 && request.sent_bytes == 0) {
        add_needed(request, ranks);
      }
    });
    return ranks;
  }

  std::size_t pulses() const override {
    std::size_t sum = 0;
    for_each_request([&](const Request& request) { sum += request.pulses; });
    return sum;
  }

 protected:
  virtual void for_each_request(const std::function<void(const Request&)>& visit) const = 0;

  Group& group() const { return group_; }

  void post(Request& request, const Transfer& transfer, std::span<std::byte> data) {
    const bool on_host = transfer.buffer.device == kHostMemory;
    request = on_host
                  ? group_.request(transfer.peer, transport::Channel::kHostTransfer, transfer.tag)
                  : group_.request(transfer.peer, transport::Channel::kDeviceTransfer, 0);
    request.label = label_of(transfer);
    request.data = data;
    request.listener = listener_;
    if (!sends(transfer)) {
      group_.messenger().receive(request);
    } else if (group_.has_departed(transfer.peer)) {
      request.state = Request::State::kPending;  // An eager send would pass for delivered.
    } else {
      group_.messenger().send(request);
    }
  }

  bool is_done(const Request& request) const {
    if (request.state != Request::State::kRefused) return request.state == Request::State::kDone;
    fail_for({source_of(request), group_.rank()}, ErrorCode::kMismatch, group_.describe(*this),
             ": ", group_.describe(source_of(request)), " sent ",
             describe_label(request.sent_label), ", ", group_.describe(group_.rank()), " expected ",
             describe_label(request.label));
  }

  int source_of(const Request& request) const {
    const std::optional<int> rank = group_.rank_of(request.peer);
    if (!rank) fail(ErrorCode::kMismatch, group_.describe(*this), ": a stranger sent the message");
    return *rank;
  }

  Awaited first_pending(std::span<const Request> requests) const {
    const auto found = std::ranges::find(requests, Request::State::kPending, &Request::state);
    return {found == requests.end() ? -1 : group_.rank_of(found->peer).value_or(-1)};
  }

  void add_needed(const Request& request, std::vector<int>& ranks) const {
    if (request.state != Request::State::kPending) return;
    if (const std::optional<int> rank = group_.rank_of(request.peer)) ranks.push_back(*rank);
    if (request.peer != transport::kAnyPeer) return;
    // Any rank could have been the sender, unless it left in good order.
    for (const auto& [rank, departure] : group_.departures()) {
      if (!departure.loss.empty() && !group_.may_have_closed(rank)) ranks.push_back(rank);
    }
  }

 private:
  Group& group_;
  transport::RequestListener* listener_;
};

class HostBatch final : private transport::RequestListener, public Batch {
 public:
  HostBatch(Group& group, std::vector<Transfer> list, std::chrono::milliseconds limit)
      : Batch(group, limit, this),
        transfers_(std::move(list)),
        unsent_(std::ranges::count_if(transfers_, sends)) {}

  bool advance() override {
    if (requests_.empty()) {
      requests_.resize(transfers_.size());
      for (std::size_t index = 0; index < requests_.size(); ++index) {
        const Buffer& buffer = transfers_[index].buffer;
        post(requests_[index], transfers_[index],
             {static_cast<std::byte*>(buffer.data), buffer.bytes()});
      }
    }
    has_news_ = false;
    if (refused_ != nullptr) is_done(*refused_);
    while (done_ < requests_.size() && is_done(requests_[done_])) ++done_;
    finished = done_ == requests_.size();
    if (finished && done_ == 1 && !sends(transfers_[0]))
      completion->source = source_of(requests_[0]);
    return true;
  }

  Awaited awaited() const override { return first_pending(std::span(requests_).subspan(done_)); }

  bool has_done(const Transfer& transfer) const override {
    return requests_[&transfer - transfers_.data()].state == Request::State::kDone;
  }

  bool is_only_listening() const override { return unsent_ == 0; }

 private:
  void on_end(Request& request) override {
    if (request.state == Request::State::kRefused) refused_ = &request;
    if (sends(transfers_[&request - requests_.data()])) --unsent_;
    if (!std::exchange(has_news_, true)) on_ready();
  }

  std::span<const Transfer> transfers() const override { return transfers_; }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    std::ranges::for_each(requests_, visit);
  }

  std::vector<Transfer> transfers_;
  std::vector<Request> requests_;
  std::ptrdiff_t unsent_;
  std::size_t done_ = 0;  // The requests before the first that is not.
  const Request* refused_ = nullptr;
  bool has_news_ = true;
};

// Sends and receives advance apart, as their streams do, so that one of the batch's receives may
// depend on one of its sends.
class DeviceBatch final : public Batch {
 public:
  DeviceBatch(Group& group, std::shared_ptr<const DeviceTransfers> batch,
              std::chrono::milliseconds limit)
      : Batch(group, limit, nullptr), batch_(std::move(batch)), gates_(group.endpoint().gates()) {}

  bool advance() override {
    const std::uint32_t before = out_.count() + in_.count();
    advance_sends();
    const bool overflowed = (has_stalled_ |= stall != nullptr) && advance_overflow();
    advance_receives();
    finished = in_.retired == batch_->slices();
    return out_.count() + in_.count() != before || overflowed;
  }

  Awaited awaited() const override {
    for (const Way* way : {&in_, &out_}) {
      const Flight& oldest = way->flights[way->retired % way->flights.size()];
      for (const auto& parcel : oldest.parcels) {
        if (!parcel) continue;
        if (const Awaited found = first_pending({&parcel->request, 1}); found.rank >= 0)
          return found;
      }
      if (const Awaited found = first_pending(oldest.receipts); found.rank >= 0) return found;
    }
    return {};
  }

 private:
  struct Flight {
    std::vector<DeviceTransfers::Piece> pieces;
    std::vector<std::unique_ptr<Parcel>> parcels;  // Null until posted, and once spilled.
    std::vector<Request> receipts;
  };

  // One direction's slices, counted at each stage that they pass.
  struct Way {
    std::array<Flight, DeviceTransfers::kDepth> flights;
    std::uint32_t admitted = 0;
    std::uint32_t opened = 0;  // For receives: the stream may copy them.
    std::uint32_t copied = 0;
    std::uint32_t retired = 0;

    Flight& flight(std::uint32_t slice) { return flights[slice % flights.size()]; }
    std::uint32_t count() const { return admitted + opened + copied + retired; }
  };

  std::span<const Transfer> transfers() const override { return batch_->transfers(); }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    for (const Way* way : {&in_, &out_}) {
      for (const Flight& flight : way->flights) {
        for (const auto& parcel : flight.parcels) {
          if (parcel) visit(parcel->request);
        }
        std::ranges::for_each(flight.receipts, visit);
      }
    }
    overflow_.for_each(visit);
  }

  // Null if the slots are full, or there are no more slices.
  Flight* admit(Way& way, bool sending) {
    if (way.admitted == batch_->slices() || way.admitted - way.retired == way.flights.size())
      return nullptr;
    Flight& flight = way.flight(way.admitted);
    flight.pieces = batch_->pieces(way.admitted++);
    std::erase_if(flight.pieces,
                  [&](const auto& piece) { return sends(*piece.transfer) != sending; });
    flight.parcels.clear();
    flight.parcels.resize(flight.pieces.size());
    flight.receipts.assign(
        std::ranges::count(flight.pieces, true, &DeviceTransfers::Piece::stays_on_gpu), {});
    return &flight;
  }

  void retire(Way& way) {
    while (way.retired < way.copied && all_done(way.flight(way.retired).parcels) &&
           all_done(way.flight(way.retired).receipts)) {
      ++way.retired;
    }
  }

  void advance_sends() {
    while (Flight* flight = admit(out_, true)) {
      post_receipts(*flight);
      write_gate(gates_.may_copy_out, out_.admitted);
    }
    while (out_.copied < out_.admitted && read_gate(gates_.copied_out) > out_.copied) {
      post_pieces(out_.flight(out_.copied++));
    }
    retire(out_);
  }

  void advance_receives() {
    while (Flight* flight = admit(in_, false)) post_pieces(*flight);
    while (in_.opened < in_.admitted && may_open(in_.opened)) {
      const Flight& flight = in_.flight(in_.opened);
      for (std::size_t index = 0; index < flight.pieces.size(); ++index) {
        std::ranges::copy(flight.parcels[index]->spill, flight.pieces[index].cell.begin());
      }
      write_gate(gates_.may_copy_in, ++in_.opened);
    }
    while (in_.copied < in_.opened && read_gate(gates_.copied_in) > in_.copied) {
      post_receipts(in_.flight(in_.copied++));
    }
    retire(in_);
  }

  bool advance_overflow() {
    bool moved = overflow_.sweep();
    if (out_.retired < out_.copied) {
      Flight& oldest = out_.flight(out_.retired);
      moved |= overflow_.spill(oldest.pieces, oldest.parcels, out_.admitted, stall != nullptr);
    }
    if (in_.opened < in_.admitted && !all_done(in_.flight(in_.opened).parcels)) {
      moved |= overflow_.read_ahead(in_.admitted, std::bind_front(&DeviceBatch::post, this));
    }
    // is_done() throws for a refusal, which no later piece would follow.
    overflow_.for_each([&](const Request& request) { is_done(request); });
    return moved;
  }

  // The last slice releases the stream, so it waits for the sends too.
  bool may_open(std::uint32_t slice) {
    if (!all_done(in_.flight(slice).parcels)) return false;
    if (slice + 1 == batch_->slices() && (out_.retired <= slice || overflow_.has_unsent() ||
                                          (batch_->uses_gpu_slots() && in_.copied < slice))) {
      return false;
    }
    // A neighbour's pieces are read from its slots, which it gives up if it fails.
    return !group().neighbour_failed();
  }

  void post_pieces(Flight& flight) {
    for (std::size_t index = 0; const DeviceTransfers::Piece& piece : flight.pieces) {
      std::unique_ptr<Parcel>& parcel = flight.parcels[index++];
      if (!sends(*piece.transfer)) parcel = overflow_.take(piece.transfer->peer);
      if (parcel) continue;
      parcel = std::make_unique<Parcel>();
      post(parcel->request, *piece.transfer,
           piece.stays_on_gpu ? std::span<std::byte>() : piece.cell);
    }
  }

  void post_receipts(Flight& flight) {
    for (std::size_t index = 0; const DeviceTransfers::Piece& piece : flight.pieces) {
      if (!piece.stays_on_gpu) continue;
      Request& receipt = flight.receipts[index++] =
          group().request(piece.transfer->peer, transport::Channel::kDeviceTransfer, kReceiptTag);
      if (sends(*piece.transfer)) {
        group().messenger().receive(receipt);
      } else {
        group().messenger().send(receipt);
      }
    }
  }

  // Looks at every request, so that a pending one cannot hide a refusal.
  bool all_done(const std::vector<Request>& requests) const {
    return std::ranges::count_if(requests, [&](const Request& r) { return !is_done(r); }) == 0;
  }
  bool all_done(const std::vector<std::unique_ptr<Parcel>>& parcels) const {
    return std::ranges::count_if(parcels,
                                 [&](const auto& p) { return p && !is_done(p->request); }) == 0;
  }

  std::shared_ptr<const DeviceTransfers> batch_;
  cuda::Gates& gates_;
  Way out_;
  Way in_;
  bool has_stalled_ = false;
  Overflow overflow_{*batch_};
};

}  // namespace

std::unique_ptr<Operation> start_host_transfers(Group& group, std::vector<Transfer> transfers,
                                                std::chrono::milliseconds timeout) {
  return std::make_unique<HostBatch>(group, std::move(transfers), timeout);
}

std::unique_ptr<Operation> start_device_transfers(Group& group,
                                                  std::shared_ptr<const DeviceTransfers> transfers,
                                                  std::chrono::milliseconds timeout) {
  return std::make_unique<DeviceBatch>(group, std::move(transfers), timeout);
}

}  // namespace accl::runtime
