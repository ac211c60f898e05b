#include "transport/network/network.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "base/settings.h"

namespace accl::transport {
namespace {

// To a peer that may not be reached in the only way that it could be. It is lost at once.
class ForbiddenLink final : public Link {
 public:
  explicit ForbiddenLink(std::string why) : why_(std::move(why)) {}

  void post(const Frame&, std::span<const std::byte>) override {}
  void write(std::uint64_t, std::span<const std::byte>) override {}
  void withdraw(std::uint64_t) override {}
  void expect() override {}
  bool progress(LinkListener&) override { fail(ErrorCode::kPeerLost, why_); }
  Attention attention() const override { return Attention::kSoon; }
  bool flushed() const override { return false; }

 private:
  std::string why_;
};

bool has_rdma_device() {
  std::error_code error;
  return !std::filesystem::is_empty("/sys/class/infiniband", error) && !error;
}

}  // namespace

Network::Network(Poller& poller, PeerId id, const Token& secret, Directory directory,
                 const InterfaceFilter& filter, Trust trust)
    : requires_rdma_(setting("ACCL_TRANSPORT") == "rdma" && !filter.is_gloos()),
      tcp_(poller, id, secret, std::move(directory), filter, std::move(trust)),
      contact_(tcp_.contact()) {
  if (setting("ACCL_TRANSPORT") == "tcp") {
    contact_.no_rdma = "has ACCL_TRANSPORT=tcp";
  } else if (filter.is_gloos()) {
    contact_.no_rdma = "keeps to GLOO_SOCKET_IFNAME";
  } else if (flag_setting("NCCL_IB_DISABLE")) {
    contact_.no_rdma = "has NCCL_IB_DISABLE=1";
  } else if (!has_rdma_device()) {
    contact_.no_rdma =
        "has no RDMA device in /sys/class/infiniband: attach one, and load its driver";
  } else if (tcp_.trust().always_encrypts()) {
    expects_rdma_ = true;
    contact_.no_rdma = "must encrypt, which RDMA cannot; ACCL_ENCRYPT=0 allows RDMA, in the clear";
  } else {
    expects_rdma_ = true;
    try {
      rdma_ = Rdma::open(poller, id, requires_rdma_);
      tcp_.announce_rdma();
    } catch (const Error& error) {
      contact_.no_rdma = error.what();
    }
  }
}

bool Network::differ(const InterfaceFilter& one, const InterfaceFilter& other) {
  const auto address = [](const Interface& interface) { return interface.address.bytes; };
  return (one.is_gloos() != other.is_gloos() && has_rdma_device()) ||
         !std::ranges::equal(one.expected(), other.expected(), {}, address, address);
}

void Network::listen(Reach reach) {
  tcp_.listen(reach);
  std::string no_rdma = std::move(contact_.no_rdma);
  contact_ = tcp_.contact();
  contact_.no_rdma = std::move(no_rdma);
}

std::string Network::describe() const {
  if (rdma_) return concat("RDMA on ", rdma_->describe());
  if (requires_rdma_)
    return concat("nothing: ACCL_TRANSPORT=rdma, but this host ", contact_.no_rdma);
  return tcp_.describe();
}

void Network::prefer(std::vector<std::string> nics) {
  if (rdma_) rdma_->prefer(nics);
  tcp_.prefer(std::move(nics));
}

void Network::expose(std::span<std::byte> memory, bool is_pinned) {
  if (rdma_) rdma_->expose(memory, is_pinned);
}

void Network::conceal(std::span<std::byte> memory) {
  if (rdma_) rdma_->conceal(memory);
}

bool Network::expose_gpu(const GpuMemory& memory, const Runner& run) {
  if (rdma_) return rdma_->expose_gpu(memory, run);
  log_warning_once("staging through host memory, because GPUDirect needs RDMA and this host " +
                   contact_.no_rdma);
  return false;
}

std::unique_ptr<Link> Network::choose(PeerId peer, const std::string& its_lack,
                                      std::unique_ptr<Link> tcp) {
  if (rdma_ && its_lack.empty()) {
    std::array tokens{contact_.secret.words, tcp_.token_of(peer).words};
    std::ranges::sort(tokens);
    return rdma_->upgrade(peer, std::move(tcp),
                          {.key = trust().derive("rdma", bytes_of(tokens)),
                           .needs_private_rails = !trust().never_encrypts(),
                           .is_encrypted = [this, peer] { return tcp_.has_encrypted(peer); }});
  }
  const std::string why = rdma_ ? "the peer " + its_lack : "this host " + contact_.no_rdma;
  if (requires_rdma_) {
    return std::make_unique<ForbiddenLink>(
        concat("cannot be reached over RDMA (", why, "), and ACCL_TRANSPORT=rdma forbids TCP"));
  }
  // Where there is no device, or the user has turned it off, TCP is no surprise.
  (expects_rdma_ ? log_warning_once : log_info_once)("using TCP, because " + why);
  return tcp;
}

std::unique_ptr<Link> Network::make_link(PeerId peer) {
  const std::optional<Contact> contact = tcp_.contact(peer);
  return contact ? choose(peer, contact->no_rdma, tcp_.make_link(peer)) : nullptr;
}

bool Network::progress(const Adopter& adopt) {
  const bool moved = tcp_.progress([&](PeerId peer, bool has_rdma, std::unique_ptr<Link> link) {
    const std::optional<Contact> contact = tcp_.contact(peer);
    const bool knows_why = contact && !contact->no_rdma.empty();
    const std::string lack = knows_why ? contact->no_rdma : std::string(Contact::kUnknownLack);
    adopt(peer, choose(peer, has_rdma ? "" : lack, std::move(link)));
  });
  return (rdma_ && rdma_->progress()) || moved;
}

}  // namespace accl::transport
