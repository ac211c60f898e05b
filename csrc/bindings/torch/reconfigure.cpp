// The part of Backend that takes a new set of ranks, from torch 2.14 on. The ranks meet in
// accl.torch.reconfiguration.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <utility>
#include <variant>

#include "backend.h"

namespace accl::torch_adapter {

Backend::Backend(int rank, int size, std::chrono::milliseconds timeout, bool like_gloo,
                 Reconfigurable reconfigurable)
    : c10d::Backend(rank, size),
      like_gloo_(like_gloo),
      options_(c10::make_intrusive<Options>(timeout)),
      reconfigurable_(std::move(reconfigurable)) {
  init();
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace {

constexpr const char* kNotReconfigurable =
    "only a group from init_process_group(enable_reconfigure=True) can be reconfigured";

}  // namespace

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  if (!reconfigurable_) throw_backend_error(kNotReconfigurable);
  return reconfigurable_->handle;
}

WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  if (!reconfigurable_) throw_backend_error(kNotReconfigurable);
  if (is_shut_down_) throw_backend_error("cannot reconfigure a group that has been destroyed");
  if (used_uuids_.contains(opts.uuid)) {
    throw_backend_error(c10::str("the uuid ", opts.uuid, " was already used to reconfigure ",
                                 "this group; pass a new one"));
  }
  // Its streams may be held. A sound group stays as it is until the new one has formed.
  if (const auto old = group_.get(); old && old->communicator().failed()) abort();

  std::shared_ptr<Group> next;
  {
    const py::gil_scoped_acquire gil;
    const py::object join = py::module_::import("accl.torch.reconfiguration").attr("join");
    const py::object handles =
        std::visit([](const auto& all) { return py::cast(all); }, opts.handles);
    const auto joined =
        join(reconfigurable_->store, reconfigurable_->name, reconfigurable_->handle, opts.uuid,
             handles, opts.timeout.value_or(options_->timeout), like_gloo_)
            .cast<c10::intrusive_ptr<Backend>>();
    next = joined->group_.exchange(nullptr);
  }
  used_uuids_.insert(opts.uuid);
  next->timeouts().set(options_->timeout);
  next->config().abort_trigger->connect(hooks_);
  rank_ = next->communicator().rank();
  size_ = next->communicator().size();
  collectives_ = transfers_ = 0;

  const auto twin = background_.withLock([](auto& one) { return std::exchange(one, {}); });
  for (const auto& old : {group_.exchange(next), twin ? twin->group_.get() : nullptr}) {
    if (!old) continue;
    old->config().abort_trigger->connect(nullptr);
    with_torch_errors([&] { old->close({.failure = "the group was reconfigured"}); });
    old->finish_copy_backs();
  }

  if (attached_) eagerConnectSingleDevice(*attached_);
  {
    const py::gil_scoped_acquire gil;
    const auto self = c10::intrusive_ptr<Backend>::unsafe_reclaim_from_nonowning(this);
    if (memory_) memory().attr("register_again")(self);
  }
  const std::vector<Work> none;
  return c10::make_intrusive<HostWork>(
      rank_, c10d::OpType::UNKNOWN, none, Tensors(),
      std::make_shared<HostState>(none, Storages(), std::vector<CopyBack>()));
}

#endif

}  // namespace accl::torch_adapter
