#include "transport/rdma.h"
#include "transport/rdma/rdma_link.h"

namespace accl::transport {
namespace {

class Transport final : public Rdma {
 public:
  Transport(Poller& poller, PeerId id, bool required)
      : station_(poller), id_(id), required_(required) {}

  std::string describe() const override {
    std::string text;
    for (const rdma::Port& port : station_.ports()) {
      text += concat(text.empty() ? "" : ", ", port.rail.describe());
    }
    return text;
  }

  void prefer(const std::vector<std::string>& nics) override { station_.prefer(nics); }
  void expose(std::span<std::byte> memory) override { station_.memory().expose(memory); }

  std::unique_ptr<Link> upgrade(PeerId peer, std::unique_ptr<Link> tcp) override {
    return std::make_unique<rdma::RdmaLink>(station_, std::move(tcp), id_ < peer, required_);
  }

  bool progress() override { return station_.progress(); }

 private:
  rdma::Station station_;
  PeerId id_;
  bool required_;
};

}  // namespace

std::unique_ptr<Rdma> Rdma::open(Poller& poller, PeerId id, bool required) {
  return std::make_unique<Transport>(poller, id, required);
}

}  // namespace accl::transport
