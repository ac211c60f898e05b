#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <memory>
#include <string>

#include "base/fd.h"

// libibverbs and librdmacm, loaded at run time. Posting and polling need no entry here: verbs.h
// does them inline, through the device's context.
namespace accl::transport::rdma {

struct Verbs {
  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  int (*query_port)(ibv_context*, std::uint8_t, ibv_port_attr*);
  decltype(&ibv_query_gid) query_gid;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  ibv_mr* (*reg_mr)(ibv_pd*, void*, std::size_t, int);
  // These two are null in an old library. Only they take optional access flags.
  ibv_mr* (*reg_mr_iova2)(ibv_pd*, void*, std::size_t, std::uint64_t, unsigned);
  ibv_mr* (*reg_dmabuf_mr)(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int);
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_wc_status_str) wc_status_str;
};

struct Cm {
  decltype(&rdma_get_devices) get_devices;
  decltype(&rdma_free_devices) free_devices;
  decltype(&rdma_create_event_channel) create_event_channel;
  decltype(&rdma_destroy_event_channel) destroy_event_channel;
  decltype(&rdma_get_cm_event) get_cm_event;
  decltype(&rdma_ack_cm_event) ack_cm_event;
  decltype(&rdma_event_str) event_str;
  decltype(&rdma_create_id) create_id;
  decltype(&rdma_destroy_id) destroy_id;
  decltype(&rdma_set_option) set_option;
  decltype(&rdma_bind_addr) bind_addr;
  decltype(&rdma_get_src_port) get_src_port;
  decltype(&rdma_listen) listen;
  decltype(&rdma_resolve_addr) resolve_addr;
  decltype(&rdma_resolve_route) resolve_route;
  decltype(&rdma_create_qp) create_qp;
  decltype(&rdma_connect) connect;
  decltype(&rdma_accept) accept;
  decltype(&rdma_reject) reject;
  decltype(&rdma_disconnect) disconnect;
  decltype(&rdma_destroy_qp) destroy_qp;
};

// Both throw kSystem if the library cannot be used.
Verbs& verbs();
Cm& cm();

struct Release {
  void operator()(ibv_pd* pd) const { verbs().dealloc_pd(pd); }
  void operator()(ibv_mr* mr) const { verbs().dereg_mr(mr); }
  void operator()(ibv_comp_channel* channel) const { verbs().destroy_comp_channel(channel); }
  void operator()(ibv_cq* cq) const { verbs().destroy_cq(cq); }
  void operator()(rdma_event_channel* channel) const { cm().destroy_event_channel(channel); }
  void operator()(rdma_cm_id* id) const { cm().destroy_id(id); }
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;

// Makes a channel's descriptor non-blocking, and returns a copy for a poller to own.
Fd watchable(int channel);

// The text of an error number, with the cure if the locked-memory limit may be its cause.
std::string explain_errno(int number);

}  // namespace accl::transport::rdma
