#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "transport/core/link.h"
#include "transport/core/poller.h"
#include "transport/socket/trust.h"

namespace accl::transport {

// Scratch memory on a GPU, for RDMA devices to read and write. The CPU must not touch it.
struct GpuMemory {
  std::span<std::byte> bytes;
  int dma_buf = -1;  // For exactly those bytes, if the driver exports one. It is not closed.
  // These copy to and from it by way of the GPU, and return once that is done.
  std::function<void(std::byte* target, std::span<const std::uint64_t>)> store;
  std::function<void(const std::byte* source, std::span<std::uint64_t>)> load;
};

// Runs a task where the network may be used, and returns when it has.
using Runner = std::function<void(const std::function<void()>&)>;

// What a link's set-up needs to know. RDMA itself carries data in the clear.
struct RdmaSecurity {
  Digest key{};  // Only the two ends, and whoever has both their tokens and the secret, know it.
  bool needs_private_rails = false;
  // Of the TCP link, once it has carried anything. May be empty.
  std::function<bool()> is_encrypted;
};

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
  virtual void expose(std::span<std::byte> memory, bool is_pinned) = 0;
  virtual void conceal(std::span<std::byte> memory) = 0;
  virtual bool expose_gpu(const GpuMemory& memory, const Runner& run) = 0;

  // A link that sets itself up over `tcp`. The peer's end must be one too.
  virtual std::unique_ptr<Link> upgrade(PeerId peer, std::unique_ptr<Link> tcp,
                                        RdmaSecurity security) = 0;
  virtual bool progress() = 0;
};

}  // namespace accl::transport
