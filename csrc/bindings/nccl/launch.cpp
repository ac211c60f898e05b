#include "launch.h"

#include <algorithm>
#include <future>
#include <map>
#include <ranges>
#include <tuple>
#include <utility>

#include "errors.h"

namespace accl::nccl {
namespace {

// One rank's part of a group.
struct Share {
  RankThread* rank_thread = nullptr;
  std::vector<Call*> collectives;
  std::vector<Call*> transfers;
  std::vector<Work> on_host;  // Those that have started.
};

// Calls that run on another stream than they named: it waits for theirs, and then theirs for it.
class Ties {
 public:
  void move(Call& call, Stream to) {
    if (call.stream == to) return;
    const Tie tie{&call.comm->detour(), std::exchange(call.stream, to), to};
    if (std::ranges::find(ties_, tie) != ties_.end()) return;
    tie.detour->order(tie.named, tie.used);
    ties_.push_back(tie);
  }

  void join() const {
    for (const Tie& tie : std::views::reverse(ties_)) tie.detour->order(tie.used, tie.named);
  }

 private:
  struct Tie {
    gpu::Detour* detour;
    Stream named;
    Stream used;

    bool operator==(const Tie&) const = default;
  };

  std::vector<Tie> ties_;
};

bool in_one_batch(const Call& one, const Call& other) {
  return one.comm == other.comm && one.device == other.device;
}

// Threads that share a GPU run their calls one after another, so all must list them in one order.
// Calls that were made earlier have lower addresses.
std::vector<Share> divide(std::vector<Call>& calls) {
  std::vector<Share> shares;
  for (Call& call : calls) {
    RankThread* const rank_thread = call.comm->rank_thread().get();
    auto share = std::ranges::find(shares, rank_thread, &Share::rank_thread);
    if (share == shares.end()) share = shares.insert(share, {rank_thread});
    (call.collective ? share->collectives : share->transfers).push_back(&call);
  }
  for (Share& share : shares) {
    std::ranges::sort(share.transfers, {}, [](const Call* call) {
      return std::tuple(call->comm->key(), call->comm.get(), call->device, call);
    });
  }
  if (shares.size() == 1) return shares;

  // Each collective takes the place at which any of its ranks first named it.
  std::map<const Comm*, int> made;
  std::map<std::pair<std::uint64_t, int>, const Call*> firsts;
  std::map<const Call*, const Call*> places;
  for (const Call& call : calls) {
    if (!call.collective) continue;
    const std::pair collective(call.comm->key(), made[call.comm.get()]++);
    places[&call] = firsts.try_emplace(collective, &call).first->second;
  }
  for (Share& share : shares) {
    std::ranges::sort(share.collectives, {}, [&](const Call* call) { return places[call]; });
  }
  return shares;
}

// On one stream a rank would wait for another behind it, and cudaStreamPerThread means another
// stream on the thread that makes the call.
void separate_streams(std::vector<Call>& calls, Ties& ties) {
  std::map<std::pair<int, Stream>, const RankThread*> only_user;
  for (const Call& call : calls) {
    const RankThread* const rank_thread = call.comm->rank_thread().get();
    const RankThread*& user =
        only_user.try_emplace({call.device, call.stream}, rank_thread).first->second;
    if (user != rank_thread || gpu::is_per_thread(call.stream)) user = nullptr;
  }
  for (Call& call : calls) {
    if (call.device != kHostMemory && only_user[{call.device, call.stream}] == nullptr) {
      ties.move(call, call.comm->detour().stream());
    }
  }
}

void merge_streams(const Share& share, Ties& ties) {
  const Call* first = nullptr;
  for (Call* call : share.transfers) {
    if (first == nullptr || !in_one_batch(*first, *call)) first = call;
    if (call->device != kHostMemory) ties.move(*call, first->stream);
  }
}

// Goes on after an error, since other communicators' ranks are counting on the remaining calls.
void start(Share& share) {
  FirstError errors;
  const auto keep = [&](const Call& call, Work work) {
    if (call.device == kHostMemory) {
      share.on_host.push_back(std::move(work));
    } else {
      call.comm->note_cuda_call(std::move(work), call.stream);
    }
  };
  // Reading a late factor waits for the stream.
  const auto may_fuse = [](const Call* call) { return call->fold.late_factor == nullptr; };
  for (auto next = share.collectives.begin(); next != share.collectives.end();) {
    const auto end = std::find_if(next + 1, share.collectives.end(), [&](const Call* call) {
      return call->comm != (*next)->comm || !may_fuse(call);
    });
    const std::span<Call* const> run(std::exchange(next, end), end);
    errors.attempt([&] {
      run.front()->comm->core().fuse([&] {
        for (const Call* call : run) errors.attempt([&] { keep(*call, call->start(true)); });
      });
    });
  }
  std::vector<Transfer> batch;
  for (auto next = share.transfers.begin(); next != share.transfers.end(); batch.clear()) {
    const Call& first = **next;
    for (; next != share.transfers.end() && in_one_batch(first, **next); ++next) {
      batch.push_back((*next)->transfer);
    }
    errors.attempt(
        [&] { keep(first, first.comm->core().transfer(batch, first.core_options(true))); });
  }
  errors.rethrow();
}

}  // namespace

void launch(std::vector<Call> calls) {
  if (calls.size() <= 1) {
    if (!calls.empty()) calls.front().run();
    return;
  }
  std::vector<Share> shares = divide(calls);
  Ties ties;
  try {
    for (const Call& call : calls) call.await_stream();
    if (shares.size() > 1) separate_streams(calls, ties);
    for (const Share& share : shares) merge_streams(share, ties);
  } catch (...) {
    for (const Call& call : calls) {
      if (call.collective) call.comm->reject(*call.collective, std::current_exception());
    }
    throw;
  }

  FirstError errors;
  std::vector<std::future<void>> others;
  others.reserve(shares.size() - 1);
  errors.attempt([&] {
    for (Share& share : std::views::drop(shares, 1)) {
      others.push_back(share.rank_thread->caller().post([&share] { start(share); }));
    }
    start(shares.front());
  });
  for (std::future<void>& other : others) errors.attempt([&] { other.get(); });
  // Not on each rank's caller(), where another thread's calls would queue behind the wait.
  for (const Share& share : shares) {
    for (const Work& work : share.on_host) errors.attempt([&] { work.wait(); });
  }
  errors.attempt([&] { ties.join(); });
  errors.rethrow();
}

}  // namespace accl::nccl
