#include "transport/rdma/queue_pair.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "base/error.h"

namespace accl::transport::rdma {
namespace {

constexpr std::uint32_t kSendDepth = 32;
constexpr int kCompletions = kSendDepth + QueuePair::kCells;
// Holds a frame with no payload. No query gives a device's limit, so it is tried.
constexpr std::uint32_t kInlineBytes = 64;
constexpr std::uint64_t kReceiveMark = std::uint64_t{1} << 63;

void modify(ibv_qp* pair, ibv_qp_attr state, int mask) {
  if (const int error = verbs().modify_qp(pair, &state, mask | IBV_QP_STATE); error != 0) {
    fail(ErrorCode::kSystem, "cannot connect a queue pair: ", errno_text(error),
         "; check the route between the two, and NCCL_IB_GID_INDEX");
  }
}

}  // namespace

bool QueuePair::fits(const ibv_device_attr& limits) {
  return std::cmp_greater_equal(limits.max_qp_wr, kSendDepth) && limits.max_cqe >= kCompletions &&
         limits.max_sge >= 1 && limits.max_qp_rd_atom >= 1 && limits.max_qp_init_rd_atom >= 1;
}

std::size_t QueuePair::memory_bytes(std::size_t cell_bytes) {
  return round_up(2 * kCells * cell_bytes, 4 * kKiB);
}

QueuePair::QueuePair(const Port& port, std::size_t cell_bytes, rdma_cm_id* cm_id)
    : port_(port),
      cm_id_(cm_id),
      cell_bytes_(cell_bytes),
      mapping_(create_shared_memory("accl-rdma-cells", memory_bytes(cell_bytes)),
               memory_bytes(cell_bytes)),
      cells_(mapping_.bytes(), Region::Kind::kLocal),
      cells_key_(cells_.on(*port.device)) {
  Device& device = *port.device;
  // Spreads a host's interrupts over the device's vectors.
  static std::atomic<unsigned> turn = getpid();
  const int vector = static_cast<int>(++turn % std::max(1, device.context()->num_comp_vectors));
  queue_.reset(
      verbs().create_cq(device.context(), kCompletions, &armed_, device.channel(), vector));
  if (!queue_) fail(ErrorCode::kSystem, "cannot create a completion queue: ", explain_errno(errno));
  create();
  if (cm_id_ == nullptr) {
    // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the mask leaves the MTU out.
    ibv_qp_attr state{.qp_state = IBV_QPS_INIT,
                      .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
                      .pkey_index = port.partition_index,
                      .port_num = port.rail.port};
    const int mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (const int error = verbs().modify_qp(pair_, &state, mask); error != 0) {
      note_failure(concat("cannot set up a queue pair: ", errno_text(error)));
    }
  }
  for (std::uint32_t count = 0; count < kCells; ++count) post_receive(count);
}

void QueuePair::create() {
  ibv_pd* domain = port_.device->domain();
  for (const std::uint32_t inline_bytes : {kInlineBytes, 0U}) {
    ibv_qp_init_attr wish{.send_cq = queue_.get(),
                          .recv_cq = queue_.get(),
                          .cap = {.max_send_wr = kSendDepth,
                                  .max_recv_wr = kCells,
                                  .max_send_sge = 1,
                                  .max_recv_sge = 1,
                                  .max_inline_data = inline_bytes},
                          .qp_type = IBV_QPT_RC};
    if (cm_id_ == nullptr) {
      pair_ = verbs().create_qp(domain, &wish);
    } else if (cm().create_qp(cm_id_, domain, &wish) == 0) {
      pair_ = cm_id_->qp;
    }
    inline_bytes_ = inline_bytes;
    if (pair_ != nullptr) return;
  }
  fail(ErrorCode::kSystem, "cannot create a queue pair: ", explain_errno(errno));
}

QueuePair::~QueuePair() {
  if (cm_id_ == nullptr) {
    verbs().destroy_qp(pair_);
  } else {
    cm().disconnect(cm_id_);
    cm().destroy_qp(cm_id_);
  }
}

void QueuePair::connect(const Rail& peer, Identity other) {
  constexpr std::uint8_t kHopLimit = 255;
  constexpr std::uint8_t kReceiverPause = 12;  // 0.64 ms.
  ibv_qp_attr state{
      .qp_state = IBV_QPS_RTR,
      .path_mtu = static_cast<ibv_mtu>(std::min(port_.rail.mtu, peer.mtu)),
      .rq_psn = other.first_packet,
      .sq_psn = first_packet_,
      .dest_qp_num = other.number,
      .ah_attr = {.dlid = peer.lid, .sl = port_.service_level, .port_num = port_.rail.port},
      .max_rd_atomic = 1,
      .max_dest_rd_atomic = 1,
      .min_rnr_timer = kReceiverPause,
      .timeout = port_.timeout,
      .retry_cnt = kRetries,
      .rnr_retry = kReceiverRetries};
  if (port_.needs_global_route || !port_.rail.shares_subnet_with(peer)) {
    state.ah_attr.is_global = 1;
    std::ranges::copy(peer.gid, state.ah_attr.grh.dgid.raw);
    state.ah_attr.grh.sgid_index = port_.gid_index;
    state.ah_attr.grh.hop_limit = kHopLimit;
    state.ah_attr.grh.traffic_class = port_.traffic_class.value_or(0);
  }
  modify(pair_, state,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER);
  state.qp_state = IBV_QPS_RTS;
  modify(pair_, state,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
             IBV_QP_MAX_QP_RD_ATOMIC);
}

void QueuePair::note_failure(std::string what) {
  if (failure_.empty()) failure_ = std::move(what);
}

bool QueuePair::poll() {
  if (!failure_.empty()) return false;
  std::array<ibv_wc, kCompletions> done;  // NOLINT(*-member-init): filled by the provider.
  const int count = ibv_poll_cq(queue_.get(), done.size(), done.data());
  if (count < 0) note_failure("cannot poll a completion queue");
  for (const ibv_wc& one : std::span(done).first(std::max(count, 0))) {
    if (one.status == IBV_WC_RETRY_EXC_ERR) {
      note_failure(
          "packets get no answer: check the path with ib_write_bw, or raise "
          "NCCL_IB_TIMEOUT");
    } else if (one.status != IBV_WC_SUCCESS) {
      note_failure(concat("the queue pair is in error: ", verbs().wc_status_str(one.status)));
    } else if ((one.wr_id & kReceiveMark) != 0) {
      lengths_[received_++ % kCells] = one.byte_len;
    } else {
      completed_ = one.wr_id;
    }
  }
  return count != 0;
}

void QueuePair::arm() {
  if (!failure_.empty() || std::exchange(armed_, true)) return;
  if (ibv_req_notify_cq(queue_.get(), 0) != 0) note_failure("cannot arm a completion queue");
}

std::span<std::byte> QueuePair::cell(std::size_t index) const {
  return mapping_.bytes().subspan(index * cell_bytes_, cell_bytes_);
}

void QueuePair::post_receive(std::uint64_t count) {
  if (!failure_.empty()) return;
  ibv_sge place{reinterpret_cast<std::uintptr_t>(cell(count % kCells).data()),
                static_cast<std::uint32_t>(cell_bytes_), cells_key_.lkey};
  ibv_recv_wr request{.wr_id = kReceiveMark, .sg_list = &place, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  // eRDMA's error numbers are negative.
  if (const int error = ibv_post_recv(pair_, &request, &refused); error != 0) {
    note_failure(concat("cannot post a receive: ", errno_text(std::abs(error))));
  }
}

std::optional<std::span<const std::byte>> QueuePair::peek() const {
  if (released_ == received_) return {};
  return cell(released_ % kCells).first(lengths_[released_ % kCells]);
}

void QueuePair::release() { post_receive(released_++); }

bool QueuePair::has_room() const {
  return failure_.empty() && posted_ - completed_ + 3 <= kSendDepth &&
         completed(cell_users_[sent_ % kCells]);
}

std::span<std::byte> QueuePair::next_cell() const { return cell(kCells + (sent_ % kCells)); }

QueuePair::Ticket QueuePair::post(ibv_send_wr request, std::span<const std::byte> bytes,
                                  const ibv_mr& region) {
  ibv_sge place{reinterpret_cast<std::uintptr_t>(bytes.data()),
                static_cast<std::uint32_t>(bytes.size()), region.lkey};
  request.wr_id = ++posted_;
  request.sg_list = &place;
  request.num_sge = 1;
  if ((request.send_flags & IBV_SEND_SIGNALED) != 0) signalled_ = posted_;
  ibv_send_wr* refused = nullptr;
  if (!failure_.empty()) return posted_;
  if (const int error = ibv_post_send(pair_, &request, &refused); error != 0) {
    note_failure(concat("cannot post a send: ", errno_text(std::abs(error))));
  }
  return posted_;
}

QueuePair::Ticket QueuePair::send(std::size_t bytes, unsigned flags) {
  const bool is_inline = bytes <= inline_bytes_;
  if (is_inline) flags |= IBV_SEND_INLINE;
  // Only a completion frees the queue's entries, and the cells of packets that are not inline.
  if (!is_inline || posted_ - signalled_ + 1 >= kSendDepth / 2) flags |= IBV_SEND_SIGNALED;
  const Ticket ticket =
      post({.opcode = IBV_WR_SEND, .send_flags = flags}, next_cell().first(bytes), cells_key_);
  if (!is_inline) cell_users_[sent_++ % kCells] = ticket;
  return ticket;
}

QueuePair::Ticket QueuePair::send(std::span<const std::byte> packet, unsigned flags) {
  std::ranges::copy(packet, next_cell().begin());
  return send(packet.size(), flags);
}

QueuePair::Ticket QueuePair::write(std::span<const std::byte> source, const ibv_mr& region,
                                   Remote target) {
  return post({.opcode = IBV_WR_RDMA_WRITE,
               .send_flags = IBV_SEND_SIGNALED,
               .wr = {.rdma = {target.address, target.key}}},
              source, region);
}

void QueuePair::read(std::span<std::byte> target, const ibv_mr& region, Remote source) {
  post({.opcode = IBV_WR_RDMA_READ, .wr = {.rdma = {source.address, source.key}}}, target, region);
}

}  // namespace accl::transport::rdma
