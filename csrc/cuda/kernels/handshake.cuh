#pragma once

#include "lone_kernel.cuh"
#include "plan_kernel.h"

namespace accl::cuda {

inline __device__ std::uint64_t bytes_of(const Side& side, unsigned block) {
  return side.list != 0 ? reinterpret_cast<const ListedBlock*>(side.list)[block].bytes
                        : side.stride;
}

// One block's dealings with its peers' blocks. Thread p speaks to the peer at place p. All of the
// block's threads call each method, and those that return bool return false after an abort.
class Handshake {
 public:
  static constexpr std::uint32_t kChannels = 64;
  static constexpr std::uint32_t kEnded = (1U << 28) - 1;

  __device__ Handshake(const PlanArguments& arguments, unsigned bank, unsigned block)
      : arguments_(arguments), block_(bank * kMostBlocks + block), peers_(arguments.peers) {
    for (unsigned peer = 0; arguments.columns != 0 && peer < kMostPeers; ++peer) {
      if (block >= arguments.columns_with[peer]) peers_ &= ~(1U << peer);
    }
    if (peers_ == 0) return;
    has_given_up_ = page(arguments.place).has_given_up[block_] != 0;
    for_each(peers_, [&](unsigned peer) { calls_ = page(arguments.place).calls[block_][peer]; });
  }

  __device__ bool has_given_up() const { return has_given_up_; }

  __device__ void greet(bool offers) const {
    for_each(peers_, [&](unsigned peer) {
      Inbox& inbox = outbox(peer);
      const std::uint64_t greeting = greeting_for(arguments_.input, peer);
      if (!offers) return store_relaxed(inbox.greeting, greeting);
      store_relaxed(inbox.input, arguments_.offered_inputs[peer]);
      store_relaxed(inbox.output, arguments_.offered_outputs[peer]);
      store_release(inbox.greeting, greeting, arguments_.one_gpu);
    });
  }

  // Waits for the greetings, and returns the peers' offers in `offers`. A rank offers to all its
  // peers or to none, so they all decide alike.
  __device__ bool hear_offers(std::uint64_t (&offers)[2][kMostPeers], bool& unanimous) {
    if (!wait(0, 0)) return false;
    bool offered = true;
    for_each(peers_, [&](unsigned peer) {
      offers[0][peer] = load_acquire(inbox(peer).input, arguments_.one_gpu);
      offers[1][peer] = load_acquire(inbox(peer).output, arguments_.one_gpu);
      offered &= offers[0][peer] != 0 && arguments_.offered_inputs[peer] != 0;
    });
    unanimous = __syncthreads_and(offered) != 0;
    return true;
  }

  // Publishes what the block has written.
  __device__ bool signal(std::uint32_t progress) const {
    __syncthreads();
    if (arguments_.forwards && !sources_are_sound()) return false;
    for_each(peers_, [&](unsigned peer) {
      store_release(outbox(peer).progress, stamp(progress), arguments_.one_gpu);
    });
    return true;
  }

  // Says only that the block has done reading, which needs no fence: each load has fed a store.
  __device__ void retire(std::uint32_t progress) const {
    __syncthreads();
    for_each(peers_, [&](unsigned peer) { store_relaxed(outbox(peer).progress, stamp(progress)); });
  }

  // A peer in another call never greets as expected. The CPU finds out why, and aborts.
  __device__ bool wait(unsigned peers, std::uint32_t progress) {
    bool sound = true;
    for_each(peers_, [&](unsigned peer) {
      const Inbox& from = inbox(peer);
      if (!greeted_) {
        const std::uint64_t expected = greeting_for(arguments_.output, peer);
        sound = sound && spin_until(arguments_, true, [&] {
                  return load_acquire(from.greeting, arguments_.one_gpu) == expected;
                });
      }
      if ((peers >> peer & 1) == 0) return;
      // A peer can be at most one call ahead.
      const std::uint64_t wanted = stamp(progress);
      sound = sound && spin_until(arguments_, true, [&] {
                return load_acquire(from.progress, arguments_.one_gpu) - wanted <=
                       2 * std::uint64_t{kEnded};
              });
    });
    greeted_ = true;
    return __syncthreads_and(sound) != 0;
  }

  // Peers may greet for their next call once they hear this, so their greetings are read first.
  __device__ bool end(bool sound) {
    if (peers_ == 0) return sound;
    sound = sound && (greeted_ || wait(0, 0));
    if (sound) retire(kEnded);
    sound = sound && wait(peers_, kEnded);
    // The next kernel may overwrite slots that a slow peer is reading, so that peer must not end.
    for_each(peers_, [&](unsigned peer) {
      page(arguments_.place).calls[block_][peer] = calls_ + 1;
      if (sound) return;
      store_relaxed(outbox(peer).progress, gave_up());
      page(arguments_.place).has_given_up[block_] = 1;
    });
    return sound;
  }

 private:
  template <typename Visit>
  static __device__ void for_each(unsigned peers, const Visit& visit) {
    if (threadIdx.x < kMostPeers && (peers >> threadIdx.x & 1) != 0) visit(threadIdx.x);
  }
  static __device__ void store_relaxed(volatile std::uint64_t& word, std::uint64_t value) {
    word = value;
  }

  __device__ Page& page(unsigned place) const {
    return *reinterpret_cast<Page*>(arguments_.pages[place]);
  }
  __device__ Inbox& inbox(unsigned peer) const {
    return page(arguments_.place).inboxes[block_][peer];
  }
  __device__ Inbox& outbox(unsigned peer) const {
    return page(peer).inboxes[block_][arguments_.place];
  }

  __device__ std::uint64_t stamp(std::uint32_t progress) const {
    return (arguments_.first_number + calls_) << 28 | progress;
  }
  // Comes before every stamp of this group, and differs from that of a group that had the page.
  __device__ std::uint64_t gave_up() const { return (arguments_.first_number - 1) << 28; }

  // A peer that has given up may have overwritten what this block read. A rank with no link to that
  // peer would never know, so nothing more is published, and the block waits for the abort.
  __device__ bool sources_are_sound() const {
    bool sound = true;
    for_each(peers_, [&](unsigned peer) {
      if (load_acquire(inbox(peer).progress, arguments_.one_gpu) != gave_up()) return;
      sound = spin_until(arguments_, true, [] { return false; });
    });
    return __syncthreads_and(sound) != 0;
  }

  __device__ std::uint64_t greeting_for(const Side& side, unsigned peer) const {
    constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;
    const std::uint64_t pair_bytes = arguments_.uneven ? bytes_of(side, peer) : 0;
    return ((arguments_.signature ^ calls_) * kOdd ^ pair_bytes) * kOdd;
  }

  const PlanArguments& arguments_;
  unsigned block_;
  unsigned peers_;
  std::uint64_t calls_ = 0;  // With this thread's peer.
  bool has_given_up_ = false;
  bool greeted_ = false;
};

}  // namespace accl::cuda
