#include "runtime/comm/join.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <set>
#include <utility>

#include "accl/rendezvous.h"
#include "base/settings.h"
#include "runtime/bootstrap/rendezvous.h"
#include "runtime/comm/comm_impl.h"
#include "transport/socket/announce.h"

namespace accl::runtime {
namespace {

void check_place(int rank, int size) {
  if (size < 1 || size > kMostRanks) {
    fail(ErrorCode::kInvalidArgument, "a group has 1 to ", kMostRanks, " ranks, not ", size);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorCode::kInvalidArgument, "rank ", rank, " is out of range for a group of ", size);
  }
}

void check_global_ranks(std::vector<int> ranks, int size) {
  std::ranges::sort(ranks);
  if (ranks.empty() || (std::ssize(ranks) == size && ranks.front() >= 0 &&
                        std::ranges::adjacent_find(ranks) == ranks.end())) {
    return;
  }
  fail(ErrorCode::kInvalidArgument, "global_ranks must be ", size,
       " different numbers, none of them negative");
}

std::optional<int> number_in_environment(const char* name) {
  const char* value = std::getenv(name);
  const std::string_view text = value != nullptr ? value : "";
  int number = 0;
  const bool is_number =
      std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc();
  return is_number ? std::optional(number) : std::nullopt;
}

// This rank's number in a job of which a group of `size` is only a part. The drop-in sees nothing
// but such parts under a framework that makes its groups on first use.
std::optional<int> rank_in_larger_job(Worker& worker, int size) {
  std::optional<int> known;
  worker.engine().run([&] {
    if (worker.monitor().job_size() > size) known = worker.monitor().job_rank();
  });
  if (known) return known;
  // The innermost launcher first.
  for (const auto& [rank, job_size] : {std::pair{"RANK", "WORLD_SIZE"},
                                       {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                       {"PMI_RANK", "PMI_SIZE"},
                                       {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    if (const std::optional<int> ranks = number_in_environment(job_size)) {
      return *ranks > size ? number_in_environment(rank) : std::nullopt;
    }
  }
  return {};
}

// The news of a failure goes over links, which the ranks of a host may not have yet.
void tell_neighbours(const Membership& group, transport::ShmTransport& shm, const Error& error) {
  if (group.size() == 0) return;
  for (const int rank : group.local_ranks()) {
    if (rank == group.rank()) continue;
    const PeerInfo& info = group.info(rank);
    shm.report_failure(info.worker, info.secret, group.id(), error);
  }
}

// Members keep their GPUs, and newcomers take the first that are free on their host.
int gpu_index_of(int rank, std::span<const PeerInfo> infos, std::span<const int> of_members) {
  if (rank < std::ssize(of_members)) return of_members[rank];
  std::set<int> taken;
  int index = -1;
  for (int other = 0; other <= rank; ++other) {
    if (infos[other].host != infos[rank].host) continue;
    if (other < std::ssize(of_members)) {
      taken.insert(of_members[other]);
    } else {
      ++index;
      while (taken.contains(index)) ++index;
    }
  }
  return index;
}

std::string describe_job(CommImpl& comm) {
  const int ranks = comm.members().size();
  const int hosts = comm.members().topology().host_count();
  std::string text = concat("ACCL ", ACCL_VERSION, " carries this job: ", ranks);
  if (ranks == 1) return text + " rank";
  if (hosts == 1) return text + " ranks on 1 host, over shared memory";
  text += concat(" ranks on ", hosts, " hosts, over ", hosts < ranks ? "shared memory and " : "");
  comm.worker()->engine().run([&] { text += comm.state().context().network.describe(); });
  return text;
}

}  // namespace

std::unique_ptr<CommImpl> join(const UniqueId& id, int rank, int size, const Config& config,
                               const Growing* growing) {
  // Outlives the group, so that what it sets aside is still there for decline().
  const std::shared_ptr<void> reserve = reserve_descriptors();
  std::unique_ptr<CommImpl> comm;
  std::vector<PeerInfo> infos;
  bool is_bootstrapping = false;
  std::optional<int> global_rank;
  try {
    check_place(rank, size);
    check_global_ranks(config.global_ranks, size);
    const BootstrapId bootstrap_id = BootstrapId::read(id);
    growing != nullptr ? check_settings_but_trust() : check_settings();
    const std::shared_ptr<Worker> worker =
        growing != nullptr ? growing->worker : Worker::of_this_thread(bootstrap_id.for_gloo);
    comm = std::make_unique<CommImpl>(worker, bootstrap_id.group_id(), config);
    PeerInfo info = worker->info();
    global_rank = config.global_ranks.empty() ? rank_in_larger_job(*worker, size)
                                              : std::optional(config.global_ranks[rank]);
    info.global_rank = global_rank.value_or(rank);
    if (rank == 0 && size > 1) info.profile = GroupProfile::offer();
    Config settled = comm->members().config();
    if (growing != nullptr) {
      settled.timeout = growing->patience;
      settled.interrupt = growing->interrupt;
    }
    is_bootstrapping = true;
    infos = meet(bootstrap_id, rank, size, info, settled, worker->trust(), [&](const Terms& terms) {
      if (terms.group != comm->members().id())
        comm = std::make_unique<CommImpl>(worker, terms.group, config);
      worker->listen(terms.reach);
      info.contact = worker->info().contact;
      return info;
    });
  } catch (const Error& error) {
    // Any other error of the session either came from it, or says that it cannot be reached.
    if (!is_bootstrapping || is_lack_of_descriptors(error)) {
      decline_under(growing != nullptr ? growing->worker->trust() : trust_to_decline(), id, rank,
                    size, error, config);
    }
    if (global_rank) throw error.with_global_ranks(config.global_ranks);
    throw;
  }
  try {
    if (growing != nullptr) {
      const int gpu_index = gpu_index_of(rank, infos, growing->gpu_indices);
      comm->form(rank, std::move(infos), gpu_index, growing->patience);
    } else {
      comm->form(rank, std::move(infos));
    }
  } catch (const Error& error) {
    try {
      comm->worker()->engine().run(
          [&] { tell_neighbours(comm->members(), comm->worker()->shm(), error); });
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error says more.
    }
    throw;
  }
  // Ranks that are threads of one process get here in any order, and only the first call counts.
  const bool has_rank_0 = comm->members().is_in_process(0);
  if (config.announces) transport::announce(has_rank_0, [&] { return describe_job(*comm); });
  return comm;
}

}  // namespace accl::runtime
