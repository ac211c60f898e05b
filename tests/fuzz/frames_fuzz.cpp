// A TCP link and the Messenger above it, against a peer that has the token and says anything.
//
// An input is a list of steps: a byte that picks a connection and what becomes of it, two that
// give a length, and that many bytes for the connection.

#include <algorithm>
#include <cstdlib>

#include "streams.h"
#include "transport/core/messenger.h"
#include "transport/tcp/tcp_transport.h"

namespace accl::transport {
namespace {

constexpr PeerId kPeer = 3;
constexpr std::uint64_t kGroup = 9;
constexpr std::size_t kSmall = 100;
constexpr std::size_t kLarge = kMostNoteBytes + 1;
constexpr std::byte kGuard{0x55};
enum Step : std::uint8_t { kOnData = 1, kHangUp = 2, kDropGroup = 4 };

// An input can name any address to call back, so this transport must have no way out.
TcpTransport& offline_transport() {
  static Poller poller;
  static const auto kTransport = [] {
    setenv("NCCL_SOCKET_IFNAME", "=absent", 1);
    auto made = std::make_unique<TcpTransport>(poller, 1, Token{},
                                               [](PeerId) { return std::optional<Contact>(); });
    fuzz::require(made->routes_to({.addresses = {Address{}}}).empty());
    return made;
  }();
  return *kTransport;
}

class Victim final : public GroupListener {
 public:
  Victim() {
    auto link = std::make_unique<TcpLink>(transport_, kPeer);
    link_ = link.get();
    messenger_.add(kPeer, std::move(link));
    messenger_.open(kGroup, *this);
    for (std::size_t tag = 0; tag < receives_.size(); ++tag) {
      receives_[tag] = {.peer = kPeer, .group = kGroup, .tag = tag};
      receives_[tag].data = std::span(inboxes_[tag]).subspan(1, kSmall);
      inboxes_[tag].fill(kGuard);
      messenger_.receive(receives_[tag]);
    }
    messenger_.send(send_);
  }

  void on_control(PeerId, std::span<const std::byte> note) override {
    fuzz::require(note.size() <= kMostNoteBytes);
  }
  void on_departure(PeerId, const std::string&) override {}

  void take(std::uint8_t step, std::span<const std::byte> bytes) {
    if (!messenger_.knows(kPeer)) return;
    Fd& far = far_ends_[step & kOnData];
    if (!far) {
      fuzz::Stream stream;
      far = std::move(stream.far);
      link_->adopt(std::make_unique<Socket>(transport_.poller(), std::move(stream.near)),
                   {.serial = ++serial_, .is_for_data = (step & kOnData) != 0});
    }
    fuzz::feed(far, bytes);
    if ((step & kHangUp) != 0) far = {};
    if ((step & kDropGroup) != 0 && outbox_) {
      messenger_.drop(kGroup);
      outbox_.reset();  // The sanitizer sees any later use.
    }
    for (int pass = 0; pass < 2; ++pass) {
      transport_.poller().poll({});
      messenger_.progress();
    }
    for (std::size_t tag = 0; tag < receives_.size(); ++tag) {
      fuzz::require(inboxes_[tag].front() == kGuard && inboxes_[tag].back() == kGuard);
      fuzz::require(receives_[tag].landed_bytes <= kSmall);
    }
  }

 private:
  TcpTransport& transport_ = offline_transport();
  std::array<std::array<std::byte, kSmall + 2>, 2> inboxes_{};
  std::array<Request, 2> receives_;
  std::unique_ptr<std::byte[]> outbox_ = std::make_unique<std::byte[]>(kLarge);
  Request send_{.peer = kPeer, .group = kGroup, .data = {outbox_.get(), kLarge}};
  std::array<Fd, 2> far_ends_;
  std::uint32_t serial_ = 0;
  Messenger messenger_{1};
  TcpLink* link_ = nullptr;
};

std::string step(std::uint8_t what, std::initializer_list<Frame> frames,
                 std::span<const std::byte> payload = {}) {
  WireWriter bytes;
  for (const Frame& frame : frames) {
    bytes.put(frame).append(payload.empty() ? std::vector<std::byte>(frame.length)
                                            : std::vector(payload.begin(), payload.end()));
  }
  const auto length = static_cast<std::uint16_t>(bytes.bytes().size());
  return fuzz::seed_of(WireWriter().put(what).put(length).append(bytes.bytes()).bytes());
}

}  // namespace
}  // namespace accl::transport

accl::fuzz::Seeds accl::fuzz::seeds() {
  using namespace transport;
  WireWriter contact;
  Contact{.port = 1, .addresses = {Address{}}}.write(contact);
  const auto length = static_cast<std::uint32_t>(contact.bytes().size());
  const std::string greeting =
      step(0, {frame_of(TcpWord::kGreeting, {.length = length, .tag = 7})}, contact.bytes());
  const Frame eager{.length = kSmall, .group = kGroup};
  const Frame offer{
      .kind = FrameKind::kOffer, .group = kGroup, .tag = 1, .message = 1, .amount = kSmall};
  const Frame grant{.kind = FrameKind::kGrant, .message = 1, .amount = kLarge};
  const auto piece = [](std::uint64_t offset, std::uint32_t bytes) {
    return Frame{.kind = FrameKind::kData, .length = bytes, .message = 1, .amount = offset};
  };
  const Frame resume = frame_of(TcpWord::kResume);
  const Frame ended = frame_of(TcpWord::kEnded, {.tag = 1, .message = 1, .amount = 1000});
  return {
      greeting + step(0, {resume, eager, offer}) + step(kOnData, {piece(60, 40), piece(0, 60)}),
      greeting + step(0, {grant}) + step(0, {{.kind = FrameKind::kAck, .message = 1}}),
      step(0, {grant}) + step(kHangUp, {offer}) + step(0, {resume, grant, offer, ended}),
      step(0, {grant}) + step(kHangUp | kDropGroup, {}) + step(0, {resume, grant, ended}),
      step(0, {frame_of(TcpWord::kReceipt, {.message = sizeof(Frame), .amount = 1}),
               {.kind = FrameKind::kControl, .length = 4, .group = kGroup},
               {.kind = FrameKind::kPulse, .length = 8},
               {.kind = FrameKind::kCredit},
               {.kind = FrameKind::kClosed, .group = kGroup}}) +
          step(kOnData, {frame_of(TcpWord::kRetire)}) + step(0, {frame_of(TcpWord::kGoodbye)}),
  };
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr std::size_t kHeader = 3;
  constexpr int kMostSteps = 32;
  accl::transport::Victim victim;
  std::span<const std::byte> rest = accl::fuzz::bytes_of(data, size);
  for (int steps = 0; steps < kMostSteps && rest.size() >= kHeader; ++steps) {
    accl::WireReader reader(rest);
    const auto step = reader.get<std::uint8_t>();
    const auto length = std::min<std::size_t>(reader.get<std::uint16_t>(), rest.size() - kHeader);
    victim.take(step, rest.subspan(kHeader, length));
    rest = rest.subspan(kHeader + length);
  }
  return 0;
}
