#include "ring.h"

#include <future>
#include <list>
#include <random>
#include <thread>

#include "nccl.h"

namespace accl::plugin::test {
namespace {

constexpr int kSteps = 8;
constexpr std::size_t kStepBytes = 512 * kKiB;

// From nothing to a whole step, as often small as large.
std::size_t size_of(std::uint64_t seed) {
  std::mt19937 random(seed);
  const std::size_t most = kStepBytes >> (random() % 2 == 0 ? random() % 5 : random() % 20);
  return random() % 4 == 0 ? most : random() % (most + 1);
}

// One direction of one channel.
class Steps {
 public:
  Steps(Nccl& nccl, void* comm, bool sends, std::uint64_t first_seed, int messages)
      : nccl_(nccl), comm_(comm), sends_(sends), first_seed_(first_seed), messages_(messages) {
    check(nccl.raw.same.register_memory(comm, memory_.get(), kSteps * kStepBytes, abi::kHostMemory,
                                        &region_));
  }
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps() { nccl_.raw.same.deregister_memory(comm_, region_); }

  bool finished() const { return done_ == messages_; }

  void advance() {
    if (posted_ < messages_ && posted_ < done_ + kSteps) post();
    int bytes = -1;
    if (done_ == posted_ || !nccl_.test(requests_[done_ % kSteps], &bytes)) return;
    const std::uint64_t seed = first_seed_ + done_;
    if (bytes != static_cast<int>(size_of(seed)) || !holds(step(done_).first(bytes), seed)) {
      throw std::runtime_error("message " + std::to_string(seed) + " is wrong");
    }
    ++done_;
  }

 private:
  std::span<std::byte> step(int index) {
    return {&memory_[index % kSteps * kStepBytes], kStepBytes};
  }

  void post() {
    void*& request = requests_[posted_ % kSteps];
    if (sends_) {
      const std::span<std::byte> data = step(posted_).first(size_of(first_seed_ + posted_));
      fill(data, first_seed_ + posted_);
      request = nccl_.send(comm_, data);
    } else {
      request = nccl_.receive(comm_, step(posted_), posted_ % 3 != 0);
    }
    if (request != nullptr) ++posted_;
  }

  Nccl& nccl_;
  void* comm_;
  bool sends_;
  std::uint64_t first_seed_;
  int messages_;
  std::unique_ptr<std::byte[]> memory_{new std::byte[kSteps * kStepBytes]};
  void* region_ = nullptr;
  std::array<void*, kSteps> requests_{};
  int posted_ = 0;
  int done_ = 0;
};

void run_rank(const Ring& ring, int rank, std::vector<std::promise<Handle>>& handles) {
  Nccl nccl(ring.prepare(rank));
  const auto index = [&](int of, int channel) {
    return ((of + ring.ranks) % ring.ranks * ring.channels) + channel;
  };
  std::vector<void*> listeners;
  for (int channel = 0; channel < ring.channels; ++channel) {
    Handle handle{};
    listeners.push_back(nccl.listen(handle));
    handles[index(rank, channel)].set_value(handle);
  }
  std::list<Steps> all;
  for (int channel = 0; channel < ring.channels; ++channel) {
    std::future<Handle> coming = handles[index(rank + 1, channel)].get_future();
    poll_until(
        [&] { return coming.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
    Handle next = coming.get();
    const auto [sender, receiver] = nccl.join(next, listeners[channel]);
    all.emplace_back(nccl, sender, true, index(rank, channel) * ring.messages, ring.messages);
    all.emplace_back(nccl, receiver, false, index(rank - 1, channel) * ring.messages,
                     ring.messages);
  }
  std::mt19937 random(rank);
  poll_until([&] {
    if (random() % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    bool finished = true;
    for (Steps& steps : all) {
      steps.advance();
      finished &= steps.finished();
    }
    return finished;
  });
}

}  // namespace

void run(const Ring& ring) {
  std::vector<std::promise<Handle>> handles(ring.ranks * ring.channels);
  std::vector<std::future<void>> ranks;
  for (int rank = 0; rank < ring.ranks; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] { run_rank(ring, rank, handles); }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace accl::plugin::test
