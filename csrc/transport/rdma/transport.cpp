#include "transport/rdma/transport.h"

#include <algorithm>

#include "base/log.h"
#include "transport/rdma/gpu_check.h"
#include "transport/rdma/rdma_link.h"

namespace accl::transport {
namespace {

class Transport final : public Rdma {
 public:
  Transport(Poller& poller, PeerId id, bool required)
      : context_(poller), id_(id), required_(required) {}

  std::string describe() const override {
    std::string text;
    for (const rdma::Port& port : context_.ports()) {
      text += concat(text.empty() ? "" : ", ", port.rail.describe());
    }
    return text;
  }

  void prefer(const std::vector<std::string>& nics) override { context_.prefer(nics); }
  void expose(std::span<std::byte> memory, bool is_pinned) override {
    context_.memory().expose(memory, is_pinned);
  }
  void conceal(std::span<std::byte> memory) override { context_.memory().conceal(memory); }

  bool expose_gpu(const GpuMemory& memory, const Runner& run) override {
    std::vector<rdma::Port> ports;
    run([&] { ports = context_.ports(); });
    const auto is_preferred = [](const rdma::Port& port) { return port.rail.preferred; };
    if (std::ranges::any_of(ports, is_preferred)) std::erase_if(ports, std::not_fn(is_preferred));
    bool works = false;
    for (const rdma::Port& port : ports) {
      try {
        rdma::check_gpu(port.rail.name(), memory);
        run([&] { context_.memory().expose_gpu(*port.device, memory.bytes, memory.dma_buf); });
        works = true;
        log_info(concat("GPUDirect works on ", port.rail.name()));
      } catch (const Error& error) {
        run([&] {
          context_.report("staging through host memory, because GPUDirect fails: ", error.what());
        });
      }
    }
    return works;
  }

  std::unique_ptr<Link> upgrade(PeerId peer, std::unique_ptr<Link> tcp,
                                RdmaSecurity security) override {
    return std::make_unique<rdma::RdmaLink>(context_, std::move(tcp), id_ < peer, required_,
                                            std::move(security));
  }

  bool progress() override { return context_.progress(); }

 private:
  rdma::Context context_;
  PeerId id_;
  bool required_;
};

}  // namespace

std::unique_ptr<Rdma> Rdma::open(Poller& poller, PeerId id, bool required) {
  return std::make_unique<Transport>(poller, id, required);
}

}  // namespace accl::transport
