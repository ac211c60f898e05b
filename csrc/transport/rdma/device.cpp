#include "transport/rdma/device.h"

#include <cerrno>

#include "base/error.h"
#include "base/settings.h"

namespace accl::transport::rdma {

Device::Device(Poller& poller, ibv_context* context, bool owned)
    : poller_(poller), context_(context, [owned](ibv_context* old) {
        if (owned) verbs().close_device(old);
      }) {
  if (const int error = verbs().query_device(context, &limits_); error != 0) {
    fail(ErrorCode::kSystem, "cannot query ", name(), ": ", errno_text(error));
  }
}

bool Device::wants_relaxed_ordering() {
  const std::optional<int> mode = number_setting("NCCL_IB_PCI_RELAXED_ORDERING");
  return (mode == 1 || mode == 2) && verbs().reg_mr_iova2 != nullptr;
}

ibv_pd* Device::domain() {
  if (!domain_) domain_.reset(verbs().alloc_pd(context()));
  if (!domain_) fail_errno(concat("allocate a protection domain on ", name()));
  return domain_.get();
}

ibv_comp_channel* Device::channel() {
  if (!channel_) channel_.reset(verbs().create_comp_channel(context()));
  if (!channel_) fail_errno(concat("create a completion channel on ", name()));
  if (!watch_) watch_.emplace(poller_, watchable(channel_->fd));
  return channel_.get();
}

void Device::take_events() {
  if (!watch_ || !std::exchange(watch_->readable, false)) return;
  ibv_cq* queue = nullptr;
  void* armed = nullptr;
  while (verbs().get_cq_event(channel_.get(), &queue, &armed) == 0) {
    *static_cast<bool*>(armed) = false;
    verbs().ack_cq_events(queue, 1);
  }
}

std::string Port::outage() const {
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the query fills it.
  ibv_port_attr state{};
  if (const int error = verbs().query_port(device->context(), rail.port, &state); error != 0) {
    return concat("cannot be queried: ", errno_text(error));
  }
  if (state.state == IBV_PORT_ACTIVE) return {};
  if (state.state == IBV_PORT_INIT || state.state == IBV_PORT_ARMED) {
    return "is not active: see that the fabric's subnet manager is running";
  }
  return "is down: check its cable, and bring its interface up";
}

}  // namespace accl::transport::rdma
