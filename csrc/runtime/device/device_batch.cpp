#include "runtime/device/device_batch.h"

#include <algorithm>
#include <deque>
#include <list>
#include <ranges>

#include "runtime/exec/batch.h"

namespace accl::runtime {
namespace {

using Way = cuda::Copy::Way;

constexpr std::uint64_t kReceiptTag = 1;
constexpr std::uint64_t kRouteTag = 2;
constexpr std::size_t kMostCells = 16;
constexpr std::size_t kGpuCells = 4;
// A list's pieces leave only once all are copied, so it takes no more after this much.
constexpr std::size_t kListBytes = 512 * kKiB;

// Moves each direction's transfers a piece at a time, apart from all other directions. It lists
// to the stage kernel whichever copies are ready, so a late peer holds up no other.
//
// A piece is a message between pinned cells. A small transfer inside a host is instead a record in
// a mailbox, which an empty message follows. For a large one there, the sender first
// makes an offer, and the receiver answers with a route. Between linked GPUs, the sender's kernel
// then writes pieces into the receiver's GPU cells: an empty message says that one is there, and a
// receipt frees it.
class DeviceBatch final : public Batch {
 public:
  DeviceBatch(ExecContext& context, std::shared_ptr<const DeviceTransfers> batch)
      : Batch(context, batch->timeout, nullptr),
        batch_(std::move(batch)),
        state_(*batch_->state),
        piece_bytes_(DeviceTransfers::piece_bytes(context.members.size())) {}
  DeviceBatch(const DeviceBatch&) = delete;
  DeviceBatch& operator=(const DeviceBatch&) = delete;

  ~DeviceBatch() override {
    for (const Flow& flow : flows_) {
      if (flow.sends || !is_on_gpu(flow.route)) continue;
      (flow.route == Route::kGroupCells ? *state_.group_channel : state_.links.channel())
          .may_be_written = true;
    }
  }

  bool advance() override {
    moved_ = !std::exchange(has_begun_, true);
    if (moved_) make_flows();
    if (!flows_.empty()) {
      out_.begin(pipe->freed(), pipe->copied_out());
      in_.begin(pipe->released(), pipe->copied_in());
      flows_.remove_if([&](Flow& flow) { return advance(flow); });
      if (!out_.copies.empty()) {
        pipe->list_out(out_.next, out_.copies);
        pipe->free_up_to(out_.next + 1);
      }
      if (!in_.copies.empty()) {
        pipe->list_in(in_.next, in_.copies);
        pipe->release_next();
      }
      if (moved_) end_lists();
    }
    finished = flows_.empty() && pipe->flush(cuda::kStop);
    return moved_ || finished;
  }

  Awaited awaited() const override {
    Awaited found;
    for_each_request([&](const Request& request) {
      if (found.rank < 0) found = first_pending({&request, 1});
    });
    return found;
  }

  std::vector<int> needed() const override {
    return batch_->with_waiting_peers(context_.members, Batch::needed());
  }

 private:
  // The last two lead into the receiver's GPU: to the group's channel, or else to a landing.
  enum class Route : std::uint8_t { kHost, kMailbox, kGroupCells, kLanding };
  static bool is_on_gpu(Route route) { return route >= Route::kGroupCells; }

  struct Piece {
    const Transfer* transfer;
    cuda::Copy copy;
    std::span<std::byte> payload;       // Of its message.
    std::optional<std::uint32_t> list;  // That has its copy.
    Request message;
    Request receipt;
    cuda::MailRecord record{};
  };

  // The transfers of one direction.
  struct Flow {
    int peer;
    bool sends;
    std::size_t ring_offset;
    std::deque<const Transfer*> transfers;  // That have pieces still to be cut.
    std::size_t cut_bytes = 0;              // Of the first.
    std::size_t cells_used = 0;
    std::deque<Piece> pieces;

    Route route = Route::kHost;   // Of the first, or of the last until its pieces have gone.
    Route answer = Route::kHost;  // The receiver's choice.
    Request offer;
    Request reply;
  };

  // The stage kernel's list that is being filled, for one direction of the bus.
  struct List {
    void begin(std::uint32_t listed, std::uint32_t copied) {
      next = listed;
      done = copied;
      copies.clear();
      bytes = 0;
    }

    std::uint32_t next = 0;
    std::uint32_t done = 0;
    std::vector<cuda::Copy> copies;
    std::size_t bytes = 0;
  };

  std::span<const Transfer> transfers() const override { return batch_->transfers; }

  void for_each_request(const std::function<void(const Request&)>& visit) const override {
    for (const Flow& flow : flows_) {
      visit(flow.offer);
      visit(flow.reply);
      for (const Piece& piece : flow.pieces) {
        visit(piece.message);
        visit(piece.receipt);
      }
    }
  }

  void make_flows() {
    cells_ = std::min(kMostCells, batch_->ring.size() / piece_bytes_ / batch_->turns.size());
    std::map<Direction, Flow*> by_direction;
    for (const Direction& direction : std::views::keys(batch_->turns)) {
      const std::size_t offset = flows_.size() * cells_ * piece_bytes_;
      by_direction[direction] =
          &flows_.emplace_back(Flow{direction.first, direction.second, offset});
    }
    for (const Transfer& transfer : batch_->transfers) {
      by_direction[{transfer.peer, sends(transfer)}]->transfers.push_back(&transfer);
    }
  }

  // With the last list, which spares the kernel a round trip. A send that may still fail holds it,
  // and so does a receive from a mailbox, whose position the stream's next kernel may read.
  void end_lists() const {
    bool may_go_on = true;
    for (const Flow& flow : flows_) {
      const bool is_listed = flow.transfers.empty() && flow.pieces.back().list;
      if (flow.sends && !is_listed) return;
      may_go_on &=
          is_listed && (flow.sends || flow.route != Route::kMailbox) &&
          std::ranges::all_of(flow.pieces, [&](const Piece& one) { return is_done(one.message); });
    }
    pipe->end_out();
    if (may_go_on) pipe->end_in();
  }

  // Returns whether the flow has ended.
  bool advance(Flow& flow) {
    if (flow.pieces.empty() && !batch_->has_turn({flow.peer, flow.sends})) return false;
    for (Piece& piece : flow.pieces) {
      if (!(flow.sends ? advance_send(flow, piece) : advance_receive(flow, piece))) break;
    }
    while (!flow.pieces.empty() && is_over(flow, flow.pieces.front())) {
      if (!flow.sends) close_record(flow, flow.pieces.front());
      flow.pieces.pop_front();
      moved_ = true;
    }
    while (!flow.transfers.empty() && choose_route(flow) && cut_piece(flow)) moved_ = true;
    if (!flow.pieces.empty() || !flow.transfers.empty()) return false;
    batch_->end_turn(context_.segment, {flow.peer, flow.sends});
    return true;
  }

  // For the first transfer. Returns whether its pieces may be cut.
  bool choose_route(Flow& flow) {
    const Transfer& transfer = *flow.transfers.front();
    if (flow.cut_bytes != 0) return true;
    const bool negotiates = DeviceTransfers::is_negotiated(context_.members, transfer);
    const Route plain = state_.mailboxes.carry(transfer) ? Route::kMailbox : Route::kHost;
    if ((negotiates || flow.route != plain) && !flow.pieces.empty()) return false;
    if (negotiates && !negotiate(flow, transfer)) return false;
    flow.route = negotiates ? flow.answer : plain;
    flow.offer = flow.reply = {};
    return true;
  }

  // The offer carries the transfer's label, so sides that disagree about its size find out.
  bool negotiate(Flow& flow, const Transfer& transfer) {
    if (flow.offer.state == Request::State::kIdle) {
      if (flow.sends) state_.links.offer(transfer.buffer.device, flow.peer);
      post(flow.offer, transfer, {});
      moved_ = true;
    }
    if (!is_done(flow.offer)) return false;
    if (flow.reply.state == Request::State::kIdle) {
      if (!flow.sends) flow.route = flow.answer = route_from(flow.peer, transfer.buffer.device);
      answer(flow, flow.reply, kRouteTag, writable_bytes_of(flow.answer));
      moved_ = true;
    }
    // A sender that is told so is in the last step of its own set-up.
    return is_done(flow.reply) && (flow.answer != Route::kGroupCells || state_.is_attached);
  }

  Route route_from(int peer, int device) const {
    const int place = context_.members.topology().local_index(peer);
    if (state_.is_attached && state_.access && (state_.access->arguments.peers >> place & 1) != 0)
      return Route::kGroupCells;
    return state_.links.accepts(device, peer) ? Route::kLanding : Route::kHost;
  }

  // Posts a message from the flow's receiver to its sender.
  void answer(const Flow& flow, Request& request, std::uint64_t tag, std::span<std::byte> data) {
    request = context_.control.request(flow.peer, transport::Channel::kDeviceTransfer, tag);
    request.data = data;
    if (flow.sends) {
      context_.control.messenger().receive(request);
    } else {
      context_.control.messenger().send(request);
    }
  }

  // Each sender has its own in the receiver's GPU memory.
  std::span<std::byte> gpu_cell(const Flow& flow) const {
    const Membership& members = context_.members;
    const int sender = members.topology().local_index(flow.sends ? members.rank() : flow.peer);
    const int receiver = flow.sends ? flow.peer : members.rank();
    const bool lands = flow.route == Route::kLanding;
    const cuda::PeerLayout& layout = lands ? TransferLinks::kLayout : state_.access->layout;
    const std::uint64_t base =
        lands ? state_.links.address(receiver)
              : *state_.access->bases[members.topology().local_index(receiver)];
    const std::size_t bytes =
        round_down(layout.transfer_bytes / members.local_ranks().size() / kGpuCells, 256);
    const std::size_t cell = (sender * kGpuCells) + (flow.cut_bytes / bytes % kGpuCells);
    return {reinterpret_cast<std::byte*>(base + layout.transfers() + (cell * bytes)), bytes};
  }

  MailboxView mailbox_of(const Flow& flow) const {
    return {context_.segment, {flow.peer, flow.sends}};
  }

  // These two return whether there was room for it.
  bool cut_record(Flow& flow) {
    const Transfer& transfer = *flow.transfers.front();
    const std::size_t bytes = transfer.buffer.bytes();
    const std::optional<cuda::MailRecord> record =
        mailbox_of(flow).next(flow.pieces.empty() ? nullptr : &flow.pieces.back().record, bytes);
    if (!record) {
      flow.offer = held_request(transfer);
      return false;
    }
    auto* mail = reinterpret_cast<std::byte*>(batch_->mailboxes.at({flow.peer, flow.sends}) +
                                              record->offset + cuda::kStampBytes);
    auto* data = static_cast<std::byte*>(transfer.buffer.data);
    Piece& piece = flow.pieces.emplace_back(
        Piece{.transfer = &transfer,
              .copy = {Way::kOnDevice, flow.sends ? mail : data, flow.sends ? data : mail, bytes},
              .record = *record});
    if (!flow.sends) post(piece.message, transfer, {});
    flow.transfers.pop_front();
    return true;
  }

  bool cut_piece(Flow& flow) {
    const bool on_gpu = is_on_gpu(flow.route);
    if (flow.pieces.size() == (on_gpu ? kGpuCells : cells_)) return false;
    if (flow.route == Route::kMailbox) return cut_record(flow);
    const Transfer& transfer = *flow.transfers.front();
    const std::size_t offset = flow.ring_offset + (flow.cells_used++ % cells_ * piece_bytes_);
    std::span<std::byte> cell =
        on_gpu ? gpu_cell(flow) : batch_->ring.subspan(offset, piece_bytes_);
    cell = cell.first(std::min(cell.size(), transfer.buffer.bytes() - flow.cut_bytes));
    // The CPU copies smaller ones into notes.
    const bool is_direct =
        batch_->direct_ring != nullptr && cell.size() > transport::kMostNoteBytes &&
        context_.control.messenger().reaches_gpu(context_.members.info(flow.peer).worker);
    if (is_direct) cell = {batch_->direct_ring + offset, cell.size()};

    std::byte* data = static_cast<std::byte*>(transfer.buffer.data) + flow.cut_bytes;
    const Way way =
        on_gpu || is_direct ? Way::kOnDevice : (flow.sends ? Way::kToHost : Way::kToDevice);
    Piece& piece = flow.pieces.emplace_back(
        Piece{&transfer,
              {way, flow.sends ? cell.data() : data, flow.sends ? data : cell.data(), cell.size()},
              on_gpu ? cell.first(0) : cell});
    if (!flow.sends) post(piece.message, transfer, piece.payload);
    flow.cut_bytes += cell.size();
    if (flow.cut_bytes == transfer.buffer.bytes()) {
      flow.transfers.pop_front();
      flow.cut_bytes = 0;
    }
    return true;
  }

  // Returns whether the piece has been copied.
  bool copy(List& list, Piece& piece) {
    if (piece.list) return *piece.list < list.done;
    if (list.next - list.done < cuda::kStageLists && list.copies.size() < pipe->list_capacity() &&
        list.bytes < kListBytes) {
      list.bytes += piece.copy.bytes;
      list.copies.push_back(piece.copy);
      piece.list = list.next;
      moved_ = true;
    }
    return false;
  }

  void close_record(const Flow& flow, const Piece& piece) {
    if (flow.route != Route::kMailbox) return;
    mailbox_of(flow).close(piece.record, *piece.transfer);
    batch_->count_record(context_.segment, {flow.peer, flow.sends});
  }

  // These two return whether the next piece may go on. Lists end in order, and so messages do.
  bool advance_send(const Flow& flow, Piece& piece) {
    if (!copy(out_, piece) || piece.message.state != Request::State::kIdle)
      return piece.list.has_value();
    close_record(flow, piece);
    post(piece.message, *piece.transfer, piece.payload);
    if (is_on_gpu(flow.route)) answer(flow, piece.receipt, kReceiptTag, {});
    return moved_ = true;
  }

  bool advance_receive(const Flow& flow, Piece& piece) {
    // A sender may exit as soon as its stream is done, before its CPU has sent the message.
    if (flow.route == Route::kMailbox && is_stranded(piece.message, flow.peer) &&
        mailbox_of(flow).holds(piece.record, *piece.transfer)) {
      do_without(piece.message);
    }
    if (!is_done(piece.message)) return false;
    if (copy(in_, piece) && is_on_gpu(flow.route) && piece.receipt.state == Request::State::kIdle) {
      answer(flow, piece.receipt, kReceiptTag, {});
      moved_ = true;
    }
    return piece.list.has_value();
  }

  bool is_over(const Flow& flow, const Piece& piece) const {
    return is_done(piece.message) && piece.list && *piece.list < (flow.sends ? out_ : in_).done &&
           (!is_on_gpu(flow.route) || is_done(piece.receipt));
  }

  std::shared_ptr<const DeviceTransfers> batch_;
  TransferState& state_;
  std::size_t piece_bytes_;
  std::size_t cells_ = 0;  // For each flow.
  std::list<Flow> flows_;
  List out_;
  List in_;
  bool has_begun_ = false;
  bool moved_ = false;
};

}  // namespace

bool DeviceTransfers::is_negotiated(const Membership& members, const Transfer& transfer) {
  return transfer.buffer.bytes() > cuda::kMostMailBytes && transfer.peer != members.rank() &&
         members.is_local(transfer.peer);
}

std::vector<int> DeviceTransfers::with_waiting_peers(const Membership& members,
                                                     std::vector<int> ranks) const {
  for (const auto& [peer, is_sent] : std::views::keys(turns)) {
    // A sender that has left in good order may have left its data in the mailbox.
    const bool has_left = members.has_departed(peer) && members.departures().at(peer).loss.empty();
    if (!has_turn({peer, is_sent}) && (is_sent || !has_left)) ranks.push_back(peer);
  }
  return ranks;
}

void DeviceTransfers::count_record(const ShmSegment& segment, Direction direction) const {
  ++state->known_records[direction];
  if (!direction.second) segment.ring_neighbours();  // The sender may be waiting for room.
}

void DeviceTransfers::end_turn(const ShmSegment& segment, Direction direction) const {
  if (is_captured) return;
  const std::uint64_t turn = ++state->ended[direction];
  if (segment.has_mailbox(direction.first)) MailboxView(segment, direction).set_turn(turn);
}

std::size_t DeviceTransfers::piece_bytes(int ranks) {
  return std::min(512 * kKiB, round_down(ChannelSet::ring_bytes(true) / 4 / ranks, 256));
}

std::unique_ptr<Operation> start_device_transfers(ExecContext& context,
                                                  std::shared_ptr<const DeviceTransfers> batch) {
  return std::make_unique<DeviceBatch>(context, std::move(batch));
}

}  // namespace accl::runtime
