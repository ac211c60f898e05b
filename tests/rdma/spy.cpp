#include "spy.h"

#include <netinet/in.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>

#include "transport/rdma/verbs.h"

namespace accl::test {
namespace {

namespace rdma = transport::rdma;

// From the erdma provider in rdma-core, and its driver in Linux.
constexpr int kErdmaSendEntries = 6;
constexpr int kErdmaReceiveEntries = 1;
constexpr std::uint32_t kErdmaInlineBytes = 96;
constexpr int kErdmaQueueDepth = 4096;
constexpr int kErdmaReads = 128;

bool clamps = false;
rdma::Verbs real;
rdma::Cm real_cm;
ibv_context_ops real_ops;  // A guest has devices of one kind.

bool is_beyond_erdma(bool exceeds, const char* what) {
  if (!clamps || !exceeds) return false;
  const std::scoped_lock lock(spy().mutex);
  spy().beyond_erdma.emplace_back(what);
  errno = EINVAL;
  return true;
}

bool is_beyond_erdma(const ibv_qp_init_attr& wish) {
  const ibv_qp_cap& cap = wish.cap;
  return is_beyond_erdma(
      wish.qp_type != IBV_QPT_RC || wish.srq != nullptr || cap.max_send_sge > kErdmaSendEntries ||
          cap.max_recv_sge > kErdmaReceiveEntries || cap.max_inline_data > kErdmaInlineBytes ||
          std::max(cap.max_send_wr, cap.max_recv_wr) > kErdmaQueueDepth ||
          std::min(cap.max_send_wr, cap.max_recv_wr) == 0,
      "a queue pair");
}

int post_send(ibv_qp* pair, ibv_send_wr* request, ibv_send_wr** refused) {
  const ibv_sge entry = *request->sg_list;
  const bool is_read = request->opcode == IBV_WR_RDMA_READ;
  const bool is_write = request->opcode == IBV_WR_RDMA_WRITE;
  const bool is_signalled = (request->send_flags & IBV_SEND_SIGNALED) != 0;
  if (is_beyond_erdma(
          request->num_sge > (is_read ? 1 : kErdmaSendEntries) ||
              ((request->send_flags & IBV_SEND_INLINE) != 0 && entry.length > kErdmaInlineBytes),
          "a send")) {
    return -EINVAL;
  }
  {
    const std::scoped_lock lock(spy().mutex);
    Counts& counts = spy().counts;
    if (is_write) {
      counts.written_bytes += entry.length;
      counts.written_on[pair->context->device->name] += entry.length;
      spy().writes.push_back({entry.addr, request->wr.rdma.remote_addr, entry.length});
      if (spy().writes_too_little) request->sg_list->length /= 2;
    }
    if (is_signalled) ++(is_write ? counts.signalled_writes : counts.signalled_sends);
    if (is_read) ++counts.reads;
    if ((request->send_flags & IBV_SEND_FENCE) != 0) ++counts.fences;
    if (!is_read && !is_write) counts.sent_bytes += entry.length;
  }
  return real_ops.post_send(pair, request, refused);
}

int post_recv(ibv_qp* pair, ibv_recv_wr* request, ibv_recv_wr** refused) {
  if (is_beyond_erdma(request->num_sge > kErdmaReceiveEntries, "a receive")) return -EINVAL;
  return real_ops.post_recv(pair, request, refused);
}

ibv_qp* watch(ibv_qp* pair) {
  if (pair == nullptr) return pair;
  const std::scoped_lock lock(spy().mutex);
  spy().pairs.push_back(pair);
  if (ibv_context_ops& ops = pair->context->ops; ops.post_send != post_send) {
    real_ops = ops;
    ops.post_send = post_send;
    ops.post_recv = post_recv;
  }
  return pair;
}

void forget(ibv_qp* pair) {
  const std::scoped_lock lock(spy().mutex);
  std::erase(spy().pairs, pair);
}

void watch_memory(rdma::Verbs& verbs) {
  verbs.reg_mr = [](ibv_pd* domain, void* address, std::size_t bytes, int access) -> ibv_mr* {
    if (address == spy().unregistrable.data()) {
      errno = EFAULT;  // What a GPU's address gets without a peer-memory module.
      return nullptr;
    }
    const std::scoped_lock lock(spy().mutex);
    const bool is_untouchable = std::ranges::count(spy().untouchable, address) != 0;
    if (is_untouchable) mprotect(address, bytes, PROT_READ | PROT_WRITE);
    ibv_mr* made = (access & IBV_ACCESS_RELAXED_ORDERING) != 0
                       ? real.reg_mr_iova2(domain, address, bytes,
                                           reinterpret_cast<std::uintptr_t>(address), access)
                       : real.reg_mr(domain, address, bytes, access);
    if (is_untouchable) mprotect(address, bytes, PROT_NONE);
    if (made == nullptr) return made;
    ++spy().counts.registrations;
    spy().registered[made] = {{static_cast<std::byte*>(address), bytes}, access};
    return made;
  };
  verbs.reg_mr_iova2 = [](ibv_pd* domain, void* address, std::size_t bytes, std::uint64_t,
                          unsigned access) {
    return transport::rdma::verbs().reg_mr(domain, address, bytes, static_cast<int>(access));
  };
  verbs.dereg_mr = [](ibv_mr* old) {
    const std::scoped_lock lock(spy().mutex);
    spy().registered.erase(old);
    return real.dereg_mr(old);
  };
  if (clamps) verbs.reg_dmabuf_mr = nullptr;
}

void watch_verbs(rdma::Verbs& verbs) {
  verbs.query_device = [](ibv_context* context, ibv_device_attr* limits) {
    const int error = real.query_device(context, limits);
    if (!clamps) return error;
    limits->max_qp_wr = std::min(limits->max_qp_wr, kErdmaQueueDepth);
    limits->max_sge = std::min(limits->max_sge, kErdmaReceiveEntries);
    limits->max_sge_rd = 1;
    limits->max_qp_rd_atom = std::min(limits->max_qp_rd_atom, kErdmaReads);
    limits->max_qp_init_rd_atom = std::min(limits->max_qp_init_rd_atom, kErdmaReads);
    limits->max_srq = 0;
    return error;
  };
  verbs.create_qp = [](ibv_pd* domain, ibv_qp_init_attr* wish) {
    return is_beyond_erdma(*wish) ? nullptr : watch(real.create_qp(domain, wish));
  };
  verbs.modify_qp = [](ibv_qp* pair, ibv_qp_attr* state, int mask) {
    if (spy().calls_wrong_pair && (mask & IBV_QP_DEST_QPN) != 0) state->dest_qp_num += 5000;
    if ((mask & IBV_QP_AV) != 0) spy().service_level = state->ah_attr.sl;
    return real.modify_qp(pair, state, mask);
  };
  verbs.destroy_qp = [](ibv_qp* pair) {
    forget(pair);
    return real.destroy_qp(pair);
  };
}

void watch_cm(rdma::Cm& cm) {
  cm.resolve_addr = [](rdma_cm_id* id, sockaddr* source, sockaddr* target, int timeout) {
    // Nothing in the guest listens on so low a port.
    if (spy().calls_closed_port) reinterpret_cast<sockaddr_in*>(target)->sin_port = htons(9);
    return real_cm.resolve_addr(id, source, target, timeout);
  };
  cm.create_qp = [](rdma_cm_id* id, ibv_pd* domain, ibv_qp_init_attr* wish) {
    if (is_beyond_erdma(*wish) || real_cm.create_qp(id, domain, wish) != 0) return -1;
    watch(id->qp);
    const std::scoped_lock lock(spy().mutex);
    ++spy().counts.cm_connections;
    return 0;
  };
  cm.destroy_qp = [](rdma_cm_id* id) {
    forget(id->qp);
    real_cm.destroy_qp(id);
  };
}

}  // namespace

Spy& spy() {
  static auto& one = *new Spy;
  return one;
}

void Spy::install(bool as_erdma) {
  clamps = as_erdma;
  real = rdma::verbs();
  real_cm = rdma::cm();
  watch_memory(rdma::verbs());
  watch_verbs(rdma::verbs());
  watch_cm(rdma::cm());
}

void Spy::reset_counts() {
  const std::scoped_lock lock(mutex);
  counts = {};
  writes.clear();
}

}  // namespace accl::test
