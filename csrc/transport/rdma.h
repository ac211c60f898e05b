#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/link.h"
#include "transport/poller.h"

namespace accl::transport {

// The RDMA transport, as a build without rdma-core's headers sees it too. It must outlive its
// links.
class Rdma {
 public:
  // Throws kSystem with what to say of this host, as "has no usable RDMA device (...)". If
  // `required`, a link that cannot use RDMA fails rather than stay on TCP.
  static std::unique_ptr<Rdma> open(Poller& poller, PeerId id, bool required);

  virtual ~Rdma() = default;

  // As "mlx5_0:1 (RoCE, 198.18.0.1), mlx5_1:1 (RoCE, 198.19.0.1)".
  virtual std::string describe() const = 0;
  // As Network's methods of these names.
  virtual void prefer(const std::vector<std::string>& nics) = 0;
  virtual void expose(std::span<std::byte> memory) = 0;

  // A link that sets itself up over `tcp`. The peer's end must be one too.
  virtual std::unique_ptr<Link> upgrade(PeerId peer, std::unique_ptr<Link> tcp) = 0;
  virtual bool progress() = 0;
};

// Prints a warning, unless this process has printed the same one.
void warn_once(const std::string& message);

}  // namespace accl::transport
