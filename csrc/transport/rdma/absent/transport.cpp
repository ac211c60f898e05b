#include "transport/rdma/transport.h"

#include "base/error.h"

namespace accl::transport {

std::unique_ptr<Rdma> Rdma::open(Poller&, PeerId, bool) {
  fail(ErrorCode::kSystem,
       "runs an ACCL that was built without RDMA: install libibverbs-dev and librdmacm-dev, or "
       "rdma-core-devel, and build it again");
}

}  // namespace accl::transport
