#include <array>
#include <stdexcept>

#include "accl/communicator.h"
#include "library.h"

namespace accl::bench {
namespace {

// A buffer of equal blocks, or no blocks on a rank that is not the root.
Blocks whole(const Buffer& buffer, bool used = true) { return {&buffer, used ? 1U : 0U}; }

class AcclLibrary final : public Library {
 public:
  AcclLibrary(const UniqueId& id, int rank, int size, int gpu) : group_(id, rank, size) {
    if (gpu != kHostMemory) group_.attach_device(gpu);
  }

  std::function<void()> bind(const Arguments& a) override {
    const CallOptions options{.stream = a.stream};
    const int rank = group_.rank();
    const int size = group_.size();
    const bool is_root = rank == a.root;
    const auto with = [this, options](auto call) -> std::function<void()> {
      return [this, options, call] { call(group_, options); };
    };
    switch (a.call) {
      case Call::kAllReduce:
        return with([&a](auto& g, auto& o) { g.all_reduce(a.input, a.output, a.reduction, o); });
      case Call::kAllGather:
        return with([&a](auto& g, auto& o) { g.all_gather(a.input, whole(a.output), o); });
      case Call::kReduceScatter:
        return with(
            [&a](auto& g, auto& o) { g.reduce_scatter(whole(a.input), a.output, a.reduction, o); });
      case Call::kBroadcast:
        return with([&a](auto& g, auto& o) { g.broadcast(a.input, a.output, a.root, o); });
      case Call::kReduce:
        return with(
            [&a](auto& g, auto& o) { g.reduce(a.input, a.output, a.root, a.reduction, o); });
      case Call::kGather:
        return with([&a, is_root](auto& g, auto& o) {
          g.gather(a.input, whole(a.output, is_root), a.root, o);
        });
      case Call::kScatter:
        return with([&a, is_root](auto& g, auto& o) {
          g.scatter(whole(a.input, is_root), a.output, a.root, o);
        });
      case Call::kAllToAll:
        return with([&a](auto& g, auto& o) { g.all_to_all(whole(a.input), whole(a.output), o); });
      case Call::kAllToAllUneven:
        return with([&a](auto& g, auto& o) { g.all_to_all(a.input_blocks, a.output_blocks, o); });
      case Call::kSendReceive: {
        const std::array<Transfer, 2> ring{{
            {Transfer::Direction::kSend, a.input, (rank + 1) % size},
            {Transfer::Direction::kReceive, a.output, (rank + size - 1) % size},
        }};
        return with([ring](auto& g, auto& o) { g.transfer(ring, o); });
      }
      case Call::kBarrier:
        return [this] { group_.barrier(); };
    }
    throw std::logic_error("unknown call");
  }

  void group(const std::function<void()>& calls) override { group_.fuse(calls); }

  void register_buffer(const Buffer& buffer) override { group_.register_buffer(buffer); }

  void check() override {
    if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);
  }

 private:
  Communicator group_;
};

}  // namespace

Connect load_accl(const Job& job) {
  return [&job](Team& team, int thread) {
    const int rank = job.rank_of(thread);
    UniqueId id = rank == 0 ? UniqueId::create() : UniqueId{};
    team.share(thread, id.bytes);
    return std::make_unique<AcclLibrary>(id, rank, job.ranks(), job.placements[thread].gpu);
  };
}

}  // namespace accl::bench
