// The entry points that make communicators.

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "accl/info.h"
#include "accl/nccl_extensions.h"
#include "accl/rendezvous.h"
#include "group.h"
#include "handles.h"

namespace accl::nccl {
namespace {

// The other fields tune NVIDIA's kernels and transports.
Traits traits_from(const Options* options, Traits traits) {
  if (options == nullptr) return traits;
  if (options->magic != kConfigMagic || options->size < offsetof(Options, cluster_size)) {
    refuse("the config was not set up with NCCL_CONFIG_INITIALIZER");
  }
  if (options->blocking != kUnset && options->blocking != 0 && options->blocking != 1) {
    refuse("the config's blocking must be 0 or 1, not ", options->blocking);
  }
  traits.blocking = options->blocking != 0;
  if (options->size >= sizeof(Options) && options->name != nullptr) traits.name = options->name;
  return traits;
}

int usable_gpus() {
  static const bool kBuiltWithCuda = !build_info().cuda_toolkit.empty();
  return kBuiltWithCuda ? gpu::count() : 0;
}

Traits default_traits() { return {.device = usable_gpus() == 0 ? kHostMemory : gpu::current()}; }

UniqueId id_from_setting(const std::string& address) {
  try {
    return id_at(address);
  } catch (const Error& error) {
    throw error.reworded(std::string("NCCL_COMM_ID: ") + error.what());
  }
}

void check_size(int size) {
  if (size < 1) refuse("a communicator needs at least one rank, not ", size);
}

// The job of joining a group. It runs on the maker() of `rank_thread`, which must be claimed.
AsyncJob joining(Traits traits, std::shared_ptr<RankThread> rank_thread,
                 std::function<Communicator(Config)> join) {
  const auto comm = std::make_shared<Comm>(std::move(traits), std::move(rank_thread), true);
  return {.comm = comm,
          .child = comm,
          .blocking = comm->traits().blocking,
          .run = [&comm = *comm, join = std::move(join)] {
            comm.rank_thread()->maker().post([&] { comm.form(join); }).get();
          }};
}

AsyncJob joining(Traits traits, std::shared_ptr<RankThread> rank_thread, const UniqueId& id,
                 int rank, int size) {
  return joining(std::move(traits), std::move(rank_thread), [id, rank, size](Config config) {
    return Communicator(id, rank, size, std::move(config));
  });
}

// Hands out the handles first, so that another thread can abort a start-up that blocks.
Result make(std::vector<AsyncJob> async_jobs, Handle* places) {
  std::vector<Handle> made;
  for (const AsyncJob& async_job : async_jobs) {
    made.push_back(async_job.child ? handles::add(async_job.child) : nullptr);
  }
  std::ranges::copy(made, places);
  try {
    return group::submit(std::move(async_jobs));
  } catch (...) {
    std::fill_n(places, made.size(), nullptr);
    for (Handle handle : made) handles::remove(handle);
    throw;
  }
}

Handle* cleared(Handle* place) {
  *non_null(place, "the place for the communicator") = nullptr;
  return place;
}

Result init_rank(Handle* place, int size, int rank, std::span<const Id> ids,
                 const Options* options) {
  check_rank(rank, size, "rank");
  Traits traits = traits_from(options, default_traits());
  const UniqueId id{ids.front().bytes};
  // The first id's rendezvous server serves all ranks. Each other id's server closes only once a
  // rank has joined it, so one rank does that alone.
  const UniqueId spare = std::cmp_less(rank, ids.size()) ? UniqueId{ids[rank].bytes} : id;
  const auto join = [=](Config config) {
    std::optional<Communicator> alone;
    FirstError().attempt([&] {
      if (spare.bytes != id.bytes)
        alone.emplace(spare, 0, 1, Config{.interrupt = config.interrupt, .announces = false});
    });
    return Communicator(id, rank, size, std::move(config));
  };
  std::shared_ptr<RankThread> rank_thread = RankThread::claim(traits.device);
  return make({joining(std::move(traits), std::move(rank_thread), join)}, place);
}

Traits traits_of_child(Comm& parent, const Options* options, const std::string& suffix) {
  Traits traits = parent.traits();
  traits.name = parent.core().name() + "/" + suffix;
  traits.may_start_failed = false;
  return traits_from(options, std::move(traits));
}

std::vector<int> sorted_exclusions(const int* list, int count, const Communicator& core) {
  if (count < 0) refuse("the number of ranks to exclude is ", count);
  if (count != 0) non_null(list, "the list of ranks to exclude");
  std::vector<int> excluded(list, list + count);
  std::ranges::sort(excluded);
  for (const int rank : excluded) {
    check_rank(rank, core.size(), "excluded rank");
    if (rank == core.rank()) refuse("rank ", rank, " is excluded, so it must not make this call");
  }
  if (const auto twice = std::ranges::adjacent_find(excluded); twice != excluded.end()) {
    refuse("rank ", *twice, " is excluded twice");
  }
  return excluded;
}

AsyncJob growing(const std::shared_ptr<Comm>& parent, int size, const Id* id, int rank,
                 Handle* place, const Options* options) {
  // A program that never tries again is better served by a long wait than by an error.
  constexpr auto kPatience = std::chrono::seconds(60);
  AsyncJob async_job{
      .comm = parent, .blocking = parent->traits().blocking, .collective = Collective::kAllGather};
  const int members = parent->ready().size();
  try {
    cleared(place);
    if (rank != -1) refuse("a member keeps its rank, and must pass -1, not ", rank);
    if (size <= members) refuse("a communicator of ", members, " ranks cannot grow to ", size);
    Traits traits = parent->traits();
    traits.name.clear();
    traits.may_start_failed = true;
    async_job.child = std::make_shared<Comm>(traits_from(options, std::move(traits)),
                                             parent->rank_thread(), false);
    parent->adopt(async_job.child);
  } catch (...) {
    async_job.drop(std::current_exception());
    throw;
  }
  // As in NCCL, the member that made the id need not pass it.
  std::optional<UniqueId> known = parent->swap_grow_id({});
  if (id != nullptr) known = UniqueId{id->bytes};
  async_job.run = [&parent = *parent, &made = *async_job.child, count = size - members, known,
                   kPatience] {
    made.form([&](const Config& config) {
      return *parent.regroup([&](Communicator& core) {
        return core.grow(count, known, {.patience = kPatience, .config = config});
      });
    });
  };
  return async_job;
}

AsyncJob joining_as_newcomer(int size, const Id* id, int rank, Handle* place,
                             const Options* options) {
  cleared(place);
  check_size(size);
  check_rank(rank, size, "a newcomer's rank");
  const UniqueId known{non_null(id, "a newcomer's id")->bytes};
  Traits traits = default_traits();
  traits.name.clear();
  traits.may_start_failed = true;
  traits = traits_from(options, std::move(traits));
  // Any that this thread has used may be a member's.
  auto rank_thread = std::make_shared<RankThread>(traits.device);
  return joining(std::move(traits), std::move(rank_thread), [known, rank, size](Config config) {
    // It has no timeout, so it must not wait for a second grow that may never come.
    return Communicator::join(
        known, {.rank = rank, .size = size, .attempts = 1, .config = std::move(config)});
  });
}

}  // namespace

Result ncclGetUniqueId(Id* id) {
  return guarded(__func__, [&] {
    non_null(id, "the place for the id");
    const std::string address = setting("NCCL_COMM_ID");
    id->bytes = (address.empty() ? UniqueId::create() : id_from_setting(address)).bytes;
  });
}

Result ncclCommGetUniqueId(Handle comm, Id* id) {
  return guarded(__func__, [&] {
    const std::shared_ptr<Comm> found = handles::find(comm);
    found->ready();
    non_null(id, "the place for the id");
    const UniqueId made = UniqueId::create();
    found->swap_grow_id(made);
    id->bytes = made.bytes;
  });
}

Result ncclCommInitRank(Handle* comm, int size, Id id, int rank) {
  return group::member(__func__, [&] {
    cleared(comm);
    check_size(size);
    return init_rank(comm, size, rank, {&id, 1}, nullptr);
  });
}

Result ncclCommInitRankConfig(Handle* comm, int size, Id id, int rank, const Options* options) {
  return group::member(__func__, [&] {
    cleared(comm);
    check_size(size);
    return init_rank(comm, size, rank, {&id, 1}, options);
  });
}

Result ncclCommInitRankScalable(Handle* comm, int size, int rank, int id_count, const Id* ids,
                                const Options* options) {
  return group::member(__func__, [&] {
    cleared(comm);
    check_size(size);
    if (id_count < 1 || id_count > size) {
      refuse("there must be 1 to ", size, " unique ids, not ", id_count);
    }
    return init_rank(comm, size, rank, std::span(non_null(ids, "the list of ids"), id_count),
                     options);
  });
}

Result ncclCommInitAll(Handle* comms, int size, const int* devices) {
  return group::member(__func__, [&] {
    non_null(comms, "the place for the communicators");
    check_size(size);
    const int gpus = usable_gpus();
    std::vector<int> chosen;
    for (int rank = 0; rank < size; ++rank) {
      const int device = devices != nullptr ? devices[rank] : gpus == 0 ? kHostMemory : rank;
      if (device < kHostMemory || device >= gpus) {
        refuse("rank ", rank, " is to use GPU ", device, ", but ACCL can use ", gpus, " GPUs here");
      }
      chosen.push_back(device);
    }
    const UniqueId id = create_local_id();
    std::vector<AsyncJob> async_jobs;
    for (int rank = 0; rank < size; ++rank) {
      async_jobs.push_back(
          joining({chosen[rank]}, RankThread::claim(chosen[rank]), id, rank, size));
    }
    return make(std::move(async_jobs), comms);
  });
}

Result ncclCommSplit(Handle comm, int color, int key, Handle* child, const Options* options) {
  return group::member(__func__, [&] {
    AsyncJob async_job{.comm = handles::find(comm), .collective = Collective::kAllGather};
    Comm& parent = *async_job.comm;
    parent.ready();
    try {
      cleared(child);
      if (color < kNoColor) refuse("the color must be NCCL_SPLIT_NOCOLOR or at least 0: ", color);
      Traits traits = traits_of_child(parent, options, std::to_string(color));
      if (color != kNoColor) {
        async_job.child = std::make_shared<Comm>(std::move(traits), parent.rank_thread(), false);
        parent.adopt(async_job.child);
      }
    } catch (...) {
      async_job.drop(std::current_exception());
      throw;
    }
    async_job.blocking = parent.traits().blocking;
    async_job.run = [&parent, made = async_job.child.get(), color, key] {
      if (made == nullptr) {
        parent.regroup([&](Communicator& core) { return core.split(color, key); });
        return;
      }
      made->form([&](const Config& config) {
        return *parent.regroup([&](Communicator& core) { return core.split(color, key, config); });
      });
    };
    return make({std::move(async_job)}, child);
  });
}

Result ncclCommShrink(Handle comm, const int* excluded, int excluded_count, Handle* child,
                      const Options* options, int flags) {
  return group::member(__func__, [&] {
    const std::shared_ptr<Comm> parent = handles::find(comm);
    Communicator& core = parent->ready();
    cleared(child);
    if ((flags & ~(kShrinkAborts | ACCL_SHRINK_LOST)) != 0) refuse(flags, " is not a shrink flag");
    Traits traits = traits_of_child(*parent, options, "shrunk");
    ShrinkOptions shrink;
    if ((flags & ACCL_SHRINK_LOST) == 0) {
      shrink.exclude = sorted_exclusions(excluded, excluded_count, core);
      if (flags == kShrinkAborts) parent->cancel();
    } else {
      if (excluded_count != 0) refuse("ACCL_SHRINK_LOST takes no list of ranks to exclude");
      traits.may_start_failed = true;
    }

    std::shared_ptr<RankThread> rank_thread = parent->rank_thread()->try_to_claim()
                                                  ? parent->rank_thread()
                                                  : RankThread::claim(traits.device);
    AsyncJob async_job =
        joining(std::move(traits), std::move(rank_thread), [&core, shrink](Config config) mutable {
          shrink.config = std::move(config);
          return core.shrink(shrink);
        });
    async_job.comm = parent;
    async_job.blocking = parent->traits().blocking;
    parent->adopt(async_job.child);
    return make({std::move(async_job)}, child);
  });
}

Result ncclCommGrow(Handle comm, int size, const Id* id, int rank, Handle* child,
                    const Options* options) {
  return group::member(__func__, [&] {
    return make({comm != nullptr ? growing(handles::find(comm), size, id, rank, child, options)
                                 : joining_as_newcomer(size, id, rank, child, options)},
                child);
  });
}

ACCL_SECOND_NAME(ncclGetUniqueId);
ACCL_SECOND_NAME(ncclCommGetUniqueId);
ACCL_SECOND_NAME(ncclCommGrow);
ACCL_SECOND_NAME(ncclCommInitRank);
ACCL_SECOND_NAME(ncclCommInitRankConfig);
ACCL_SECOND_NAME(ncclCommInitRankScalable);
ACCL_SECOND_NAME(ncclCommInitAll);
ACCL_SECOND_NAME(ncclCommSplit);
ACCL_SECOND_NAME(ncclCommShrink);

}  // namespace accl::nccl
