#include "runtime/device/peer_setup.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <thread>

#include "accl/info.h"
#include "base/log.h"
#include "base/settings.h"
#include "plan/packets.h"

namespace accl::runtime {
namespace {

using cuda::Page;
using cuda::PeerMemory;
using Row = std::array<plan::Wire, plan::kMostGpus>;

constexpr auto kHangTime = std::chrono::seconds(20);
constexpr cuda::PeerLayout kLargeLayout{32 * kMiB, 16 * kMiB, 4 * kMiB, 2 * kMiB,
                                        plan::packet_area_bytes(true, true)};
constexpr cuda::PeerLayout kSmallLayout{4 * kMiB, 2 * kMiB, 512 * kKiB, 512 * kKiB,
                                        plan::packet_area_bytes(true, false)};
// These fill PCIe.
constexpr unsigned kMostPcieBlocks = 4;

struct Offer {
  cuda::Export memory;
  int page = -1;
  unsigned blocks = cuda::kMostBlocks;
};

plan::Topology wired(const Membership& members, const std::vector<Row>& rows) {
  plan::Topology topology = members.topology();
  topology.wire([&](int host) {
    const std::span<const int> ranks = topology.ranks_on(host);
    plan::Wiring wiring;
    for (const int rank : ranks)
      wiring.emplace_back(rows[rank].begin(), rows[rank].begin() + std::ssize(ranks));
    return wiring;
  });
  return topology;
}

bool has_assumed(const plan::Machine& machine, int gpu_index) {
  return machine.assumed() && gpu_index >= 0 && gpu_index < std::ssize(machine.gpus());
}

// Whether two processes share a GPU.
bool takes_turns(const Membership& members, std::span<const RankGpu> gpus, bool heeds_assumed) {
  std::map<std::uint64_t, std::uint64_t> process_on;
  for (int rank = 0; rank < members.size(); ++rank) {
    const RankGpu& theirs = gpus[rank];
    if (theirs.gpu.id == 0 || (heeds_assumed && theirs.assumed >= 0)) continue;
    const std::uint64_t process = members.info(rank).process;
    if (process_on.try_emplace(theirs.gpu.id, process).first->second != process) return true;
  }
  return false;
}

class Setup {
 public:
  Setup(const ExecContext& context, ChannelSet& channels, const GroupChannel& group,
        const Placement& placement, const AllGather& all_gather)
      : members_(context.members),
        status_(context.status),
        channels_(channels),
        group_(group),
        placement_(placement),
        all_gather_(all_gather),
        device_(group.device),
        place_(members_.local_index()),
        gpus_(group.gpus),
        level_(static_cast<plan::PeerLevel>(
            std::ranges::min(gpus_, {}, &RankGpu::peer_level).peer_level)) {}

  PeerSetup run() {
    access_->layout = group_.is_large ? kLargeLayout : kSmallLayout;
    access_->time_sliced = takes_turns(members_, gpus_, true);
    if (!is_wanted()) return {members_.topology(), nullptr};

    const Offer offer = make_offer();
    // This may queue behind a call of another group, which is no sign of trouble.
    if (!settle(members_.config().timeout))
      fail(ErrorCode::kTimeout, "its GPU is still busy with earlier calls");
    offers_ = all_gather_(offer);
    if (access_->memory != nullptr)
      channels_.with_gpu(device_,
                         [&](cuda::StreamLauncher& launcher) { visit_neighbours(launcher); });
    hangs_ = !settle(kHangTime);
    all_gather_(0);  // After this, all that neighbours wrote should have arrived.
    Row row{};
    if (access_->memory != nullptr)
      channels_.with_gpu(device_, [&](cuda::StreamLauncher& launcher) { judge(launcher, row); });
    plan::Topology topology = wired(members_, all_gather_(row));
    // Kernels that cannot wait for each other run only plans that have no other stage.
    if (access_->time_sliced && !topology.is_one_island()) return {members_.topology(), nullptr};
    const bool has_peers = keep_linked(topology);
    return {std::move(topology), has_peers ? access_ : nullptr};
  }

 private:
  int rank_at(int place) const { return members_.local_ranks()[place]; }
  int places() const { return static_cast<int>(members_.local_ranks().size()); }
  const RankGpu& own() const { return gpus_[members_.rank()]; }

  // Among time-sliced ranks every kernel costs a switch of context, and copy engines do not.
  bool is_wanted() const {
    const std::string algorithm = setting("ACCL_ALGO");
    if (level_ == plan::PeerLevel::kNone || algorithm == "cpu_reduce") return false;
    return (!access_->time_sliced || algorithm == "direct") &&
           std::ranges::count_if(gpus_, [](const RankGpu& theirs) { return theirs.gpu.id != 0; }) >
               1;
  }

  Pattern pattern(int from, int to) const { return probe_pattern(members_, from, to); }
  std::uint64_t page_at(int place) const {
    return *access_->bases[place] + access_->layout.page(offers_[rank_at(place)].page);
  }

  Offer make_offer() {
    if (device_ == kHostMemory || places() == 1 || places() > plan::kMostGpus) return {};
    return channels_.with_gpu(device_, [&](cuda::StreamLauncher& launcher) -> Offer {
      group_.channel->gpu_memory = launcher.allocate(access_->layout, members_.own_info().process);
      PeerMemory* memory = access_->memory = group_.channel->gpu_memory.get();
      if (memory == nullptr) return {};
      const std::uint64_t start = memory->exported().address + access_->layout.page(memory->page());
      memory->write({start + offsetof(Page, shown), pattern(place_, place_)});
      return {memory->exported(), memory->page(), budget_blocks()};
    });
  }

  // Blocks wait for their peers', so all that may be on a GPU at once must fit it. Four large
  // channels take two thirds of a rank's part, which leaves room for ten small ones.
  unsigned budget_blocks() const {
    const unsigned all = channels_.multiprocessors();
    if (group_.has_threads_on_one_gpu) return all;  // They run one collective at a time.
    if (group_.ordinal == 0) return std::clamp(all / 3, 1U, 32U);
    return group_.is_large ? std::clamp(all / 9, 1U, 16U) : std::clamp(all / 32, 1U, 4U);
  }

  void visit_neighbours(const cuda::StreamLauncher& launcher) {
    PeerMemory& memory = *access_->memory;
    access_->bases.resize(places());
    access_->bases[place_] = std::make_shared<const std::uint64_t>(memory.exported().address);
    for (int place = 0; place < places(); ++place) {
      const Offer& offer = offers_[rank_at(place)];
      if (place == place_ || offer.page < 0 || offer.page >= cuda::PeerLayout::kPages) continue;
      if (!within(level_, wire_to(launcher, gpus_[rank_at(place)])).reaches) continue;
      access_->bases[place] = memory.import(offer.memory);
      if (!access_->bases[place]) continue;
      memory.copy(page_at(place_) + offsetof(Page, fetched) + (place * sizeof(Pattern)),
                  page_at(place) + offsetof(Page, shown), cuda::kProbeWords);
      memory.write({page_at(place) + offsetof(Page, received) + (place_ * sizeof(Pattern)),
                    pattern(place_, place)});
    }
  }

  // Returns whether the work given to the GPU has ended within `limit`.
  bool settle(std::chrono::milliseconds limit) {
    const auto is_idle = [&] {
      if (status_.failed()) std::rethrow_exception(status_.show_error());
      return channels_.with_gpu(device_,
                                [&](cuda::StreamLauncher&) { return access_->memory->is_idle(); });
    };
    return access_->memory == nullptr || await_idle(is_idle, limit, &status_);
  }

  void judge(const cuda::StreamLauncher& launcher, Row& row) const {
    std::array<Pattern, 2 * std::size_t{cuda::kMostPeers}> found{};  // Fetched, then received.
    const std::span words(found[0].data(), found.size() * cuda::kProbeWords);
    if (!hangs_) access_->memory->read(page_at(place_) + offsetof(Page, fetched), words);
    for (int place = 0; place < places(); ++place) {
      if (place == place_ || !access_->bases[place]) continue;
      if (found[place] == pattern(place, place) &&
          found[cuda::kMostPeers + place] == pattern(place, place_)) {
        row[place] = wire_to(launcher, gpus_[rank_at(place)]);
      } else {
        log_warning(concat("peer access between the GPUs of ", members_.name(members_.rank()),
                           " and ", members_.describe(rank_at(place)),
                           hangs_ ? " hangs" : " loses data",
                           ", and is not used; check the IOMMU and PCIe ACS"));
      }
    }
  }

  plan::Wire wire_to(const cuda::StreamLauncher& launcher, const RankGpu& other) const {
    return wire_between(launcher, placement_.machine, own(), other);
  }

  // Returns whether any neighbour is linked.
  bool keep_linked(const plan::Topology& topology) {
    if (access_->memory == nullptr) return false;
    cuda::PlanArguments& arguments = access_->arguments;
    arguments = {.first_number = members_.id(),
                 .state = access_->memory->exported().address + access_->layout.state(),
                 .place = static_cast<std::uint8_t>(place_),
                 .one_gpu = true};
    unsigned blocks = cuda::kMostBlocks;
    for (int place = 0; place < places(); ++place) {
      const RankGpu& theirs = gpus_[rank_at(place)];
      if (theirs.gpu.id == 0) continue;
      arguments.one_gpu &= theirs.gpu.id == own().gpu.id && theirs.assumed < 0;
      blocks = std::min(blocks, offers_[rank_at(place)].blocks);
      for (int other = 0; other < place; ++other) {
        arguments.forwards |= !topology.linked(rank_at(other), rank_at(place));
      }
      const bool linked = topology.linked(members_.rank(), rank_at(place));
      if (!linked && place != place_) {
        access_->bases[place].reset();
        continue;
      }
      if (linked) arguments.peers |= 1U << place;
      arguments.pages[place] = page_at(place);
      arguments.gpu_slots[place] = *access_->bases[place];
    }
    // Half as many fill any link, and leave more of the GPU to the user's kernels.
    if (!arguments.one_gpu) blocks = std::min<unsigned>(blocks, cuda::kMostBlocks / 2);
    access_->is_on_pcie = arguments.peers != 0 &&
                          topology.island_of(members_.rank()).kind == plan::Island::Kind::kPcie;
    arguments.pushes = group_.channel->is_pushed_to = access_->is_on_pcie;
    access_->most_blocks = access_->is_on_pcie ? std::min(blocks, kMostPcieBlocks) : blocks;
    access_->device = device_;
    return arguments.peers != 0;
  }

  const Membership& members_;
  GroupStatus& status_;
  ChannelSet& channels_;
  const GroupChannel& group_;
  const Placement& placement_;
  const AllGather& all_gather_;
  int device_;
  int place_;
  const std::vector<RankGpu>& gpus_;
  plan::PeerLevel level_;
  std::vector<Offer> offers_;
  std::shared_ptr<PeerAccess> access_ = std::make_shared<PeerAccess>();
  bool hangs_ = false;
};

}  // namespace

RankGpu describe_gpu(const cuda::StreamLauncher& launcher, const Placement& placement, int rank) {
  RankGpu own{.gpu = launcher.gpu(),
              .assumed = assumed_gpu_index(placement, rank),
              .peer_level = static_cast<int>(plan::allowed_peer_level())};
  if (const auto found = placement.machine.find(own.gpu.bus.data())) {
    own.switch_lanes = placement.machine.gpus()[*found].switch_lanes;
    own.numa_node = placement.machine.gpus()[*found].numa_node;
  }
  return own;
}

plan::Wire wire_between(const cuda::StreamLauncher& launcher, const plan::Machine& machine,
                        const RankGpu& own, const RankGpu& other) {
  if (has_assumed(machine, own.assumed) && has_assumed(machine, other.assumed)) {
    return machine.wire(own.assumed, other.assumed);
  }
  if (own.gpu.id == other.gpu.id) return {true, plan::kMostLanes, true};
  const std::optional<int> here = machine.find(own.gpu.bus.data());
  const std::optional<int> there = machine.find(other.gpu.bus.data());
  if (here && there) return machine.wire(*here, *there);
  // A container may hide the other GPU from this process.
  const int lanes = std::min({own.switch_lanes, other.switch_lanes, plan::kMostLanes});
  if (lanes > 0) return {true, static_cast<std::uint8_t>(lanes), true};
  if (launcher.has_nvlink_to(other.gpu)) return {true, 1};
  return {.reaches = true, .far = plan::are_far(own.numa_node, other.numa_node)};
}

Pattern probe_pattern(const Membership& members, int from, int to) {
  Pattern words;
  for (std::size_t i = 0; i < words.size(); ++i) words[i] = hash_of(members.id(), from, to, i);
  return words;
}

int assumed_gpu_index(const Placement& placement, int rank) {
  const plan::Machine& machine = placement.machine;
  if (!machine.assumed()) return -1;
  if (placement.gpu_index < std::ssize(machine.gpus())) return placement.gpu_index;
  log_warning(concat("ACCL_TOPO_FILE lists ", machine.gpus().size(),
                     " GPUs, which leaves none for rank ", rank));
  return -1;
}

bool await_idle(const std::function<bool()>& is_idle, std::chrono::milliseconds limit,
                GroupStatus* status) {
  const Clock::time_point start = Clock::now();
  const std::atomic<bool> never = false;
  while (!is_idle()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > limit) return false;
    if (status == nullptr || waited < ProgressEngine::kTick) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else {
      status->wait(never, 2 * ProgressEngine::kTick);
    }
  }
  return true;
}

PeerSetup set_up_peers(const ExecContext& context, ChannelSet& channels, const GroupChannel& group,
                       const Placement& placement, const AllGather& all_gather) {
  const plan::Topology& topology = context.members.topology();
  if (topology.most_per_host() == 1) return {topology, nullptr};
  PeerSetup found = Setup(context, channels, group, placement, all_gather).run();
  for (int rank = 0; rank < topology.size(); ++rank) {
    const int first = topology.ranks_beside(rank).front();
    if (plan::are_far(group.gpus[rank].numa_node, group.gpus[first].numa_node))
      found.topology.set_spans_numa_nodes(true);
  }
  const bool all_have_gpus =
      std::ranges::none_of(group.gpus, [](const RankGpu& one) { return one.gpu.id == 0; });
  if (all_have_gpus && setting("ACCL_ALGO") != "cpu_reduce" &&
      !takes_turns(context.members, group.gpus, plan::are_packets_on_gpus(found.topology))) {
    found.topology.set_packet_room(plan::packet_room(found.topology, group.is_large));
    if (found.access && plan::are_packets_on_gpus(found.topology))
      group.channel->is_pushed_to = true;
  }
  return found;
}

plan::Topology assume_links(const Membership& members, const Placement& placement,
                            const AllGather& all_gather) {
  const std::span<const int> local = members.local_ranks();
  const std::vector<int> gpu_indices = all_gather(assumed_gpu_index(placement, members.rank()));
  const int own = gpu_indices[members.rank()];
  Row row{};
  for (std::size_t place = 0; place < std::min(local.size(), row.size()); ++place) {
    const int other = gpu_indices[local[place]];
    if (own >= 0 && has_assumed(placement.machine, other))
      row[place] = placement.machine.wire(own, other);
  }
  return wired(members, all_gather(row));
}

}  // namespace accl::runtime
