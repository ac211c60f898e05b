#include "transport/core/self_link.h"

#include <cstring>
#include <deque>
#include <utility>
#include <vector>

namespace accl::transport {
namespace {

class SelfLink final : public Link {
 public:
  void post(const Frame& frame, std::span<const std::byte> payload) override {
    notes_.emplace_back(frame, std::vector(payload.begin(), payload.end()));
    notes_.back().first.length = static_cast<std::uint32_t>(payload.size());
  }

  void write(std::uint64_t message, std::span<const std::byte> data) override {
    bulk_.emplace_back(message, data);
  }

  void withdraw(std::uint64_t message) override {
    std::erase_if(bulk_, [&](const auto& bulk) { return bulk.first == message; });
  }

  // There is nothing to connect.
  void expect() override {}

  bool progress(LinkListener& listener) override {
    const bool moved = !notes_.empty();
    for (; !notes_.empty(); notes_.pop_front()) {
      listener.on_note(notes_.front().first, notes_.front().second);
    }
    for (const auto& [message, data] : std::exchange(bulk_, {})) {
      if (std::byte* target = listener.landing(message, 0, data.size())) {
        std::memmove(target, data.data(), data.size());
        listener.landed(message, data.size());
      }
    }
    return moved;
  }

  Attention attention() const override {
    return notes_.empty() ? Attention::kNone : Attention::kSoon;
  }
  bool flushed() const override { return true; }

 private:
  std::deque<std::pair<Frame, std::vector<std::byte>>> notes_;
  std::vector<std::pair<std::uint64_t, std::span<const std::byte>>> bulk_;
};

}  // namespace

std::unique_ptr<Link> make_self_link() { return std::make_unique<SelfLink>(); }

}  // namespace accl::transport
