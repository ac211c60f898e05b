#include "runtime/device/transfer_links.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "accl/info.h"
#include "base/log.h"

namespace accl::runtime {
namespace {

// The two words of SyncFlags::probes: what a neighbour shows, and what it has written here.
constexpr int kShown = 0;
constexpr int kWritten = 1;

std::uint64_t written_by(int place, std::uint64_t base, const Landing& landing) {
  return base + TransferLinks::kLayout.page(landing.page) + offsetof(cuda::Page, received) +
         (place * sizeof(Pattern));
}

}  // namespace

void TransferLinks::prepare(ChannelSet& channels, const Placement& placement, int device, int peer,
                            bool sends) {
  if (members_.local_ranks().size() > cuda::kMostPeers) return;
  const Landing& own = segment_.landing(members_.rank());
  if (!own.is_posted) post(channels, placement, device);
  const Landing& theirs = segment_.landing(peer);
  if (!own.is_posted || device != device_ || !theirs.is_posted) return;
  const int place = place_of(peer);
  const bool is_due = sends ? !std::exchange(has_tried_[place], true)
                            : theirs.can_write_to[members_.local_index()] &&
                                  !std::exchange(has_looked_[place], true);
  if (!is_due) return;
  const plan::Wire wire = wire_to(*channels.launcher, placement, peer);
  has_nvlink_ |= wire.lanes != 0;
  if (!sends) fetch(written_by(place, own.memory.address, own), place, kWritten);
  if (sends && wire.reaches) probe(peer);
}

void TransferLinks::post(ChannelSet& channels, const Placement& placement, int device) {
  Landing& own = segment_.landing(members_.rank());
  const int place = members_.local_index();
  const bool is_first = device_ == kHostMemory;
  if (is_first) {
    device_ = device;
    if (plan::allowed_peer_level() == plan::PeerLevel::kNone ||
        setting("ACCL_ALGO") == "cpu_reduce")
      return;
    channel_ = channels.add_for_group(0);
    channel_->has_calls = false;
    channel_->gpu_memory = channels.launcher->allocate(kLayout, members_.own_info().process);
  }
  if (!channel_ || !channel_->gpu_memory || device != device_) return;
  cuda::PeerMemory& memory = *channel_->gpu_memory;
  if (is_first) {
    own.gpu = describe_gpu(*channels.launcher, placement, members_.rank());
    own.memory = memory.offer();
    own.page = memory.page();
    bases_[place] = std::make_shared<const std::uint64_t>(own.memory.address);
    memory.write({own.memory.address + kLayout.page(own.page) + offsetof(cuda::Page, shown),
                  probe_pattern(members_, place, place)});
  }
  // That write may be queued behind a call that waits for a peer.
  own.is_posted = await_idle([&] { return memory.is_idle(); }, std::chrono::milliseconds(is_first));
}

plan::Wire TransferLinks::wire_to(const cuda::StreamLauncher& launcher, const Placement& placement,
                                  int peer) const {
  const RankGpu& own = segment_.landing(members_.rank()).gpu;
  const RankGpu& theirs = segment_.landing(peer).gpu;
  const bool takes_turns =
      own.gpu.id == theirs.gpu.id && own.assumed < 0 && !members_.is_in_process(peer);
  if (takes_turns) return {};
  return within(static_cast<plan::PeerLevel>(std::min(own.peer_level, theirs.peer_level)),
                wire_between(launcher, placement.machine, own, theirs));
}

void TransferLinks::probe(int peer) {
  const Landing& theirs = segment_.landing(peer);
  cuda::PeerMemory& memory = *channel_->gpu_memory;
  const int place = place_of(peer);
  bases_[place] = memory.import(theirs.memory);
  if (!bases_[place]) return;
  memory.write({written_by(members_.local_index(), *bases_[place], theirs),
                probe_pattern(members_, members_.local_index(), place)});
  fetch(*bases_[place] + kLayout.page(theirs.page) + offsetof(cuda::Page, shown), place, kShown);
  has_probed_[place] = true;
}

void TransferLinks::fetch(std::uint64_t source, int place, int word) const {
  const std::size_t offset = ((2 * place) + word) * sizeof(std::uint64_t);
  channel_->gpu_memory->copy(channel_->flags_address() + offsetof(cuda::SyncFlags, probes) + offset,
                             source, 1);
}

bool TransferLinks::has_fetched(int place, int word, int from, int to) const {
  return std::atomic_ref(channel_->flags().probes[place][word]) ==
         probe_pattern(members_, from, to).front();
}

void TransferLinks::offer(int device, int peer) const {
  const int place = place_of(peer);
  if (members_.local_ranks().size() > cuda::kMostPeers) return;
  segment_.landing(members_.rank()).can_write_to[place] =
      has_probed_[place] && device == device_ && has_fetched(place, kShown, place, place);
}

bool TransferLinks::accepts(int device, int peer) {
  const int own = members_.local_index();
  const int place = place_of(peer);
  if (!segment_.landing(members_.rank()).is_posted || device != device_ ||
      !segment_.landing(peer).can_write_to[own] || !has_fetched(place, kWritten, place, own)) {
    return false;
  }
  if (!std::exchange(has_accepted_[place], true))
    log_info(concat("sends from ", members_.name(peer), " to ", members_.name(members_.rank()),
                    " use peer access"));
  return true;
}

}  // namespace accl::runtime
