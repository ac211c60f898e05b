#include "runtime/device/registry.h"

#include <algorithm>
#include <utility>

namespace accl::runtime {

std::uint64_t Registry::add(const Buffer& buffer) {
  registrations_[++last_id_].buffer = buffer;
  has_unposted_ = true;
  return last_id_;
}

bool Registry::remove(std::uint64_t id) {
  const auto removed = registrations_.extract(id);
  if (removed && removed.mapped().posting != nullptr) {
    removed.mapped().posting->id = 0;
    ++segment_.postings(members_.rank()).version;
    has_unposted_ = true;  // One may have been waiting for room.
  }
  return !removed.empty();
}

void Registry::post(const PeerAccess& access) {
  Postings& own = segment_.postings(members_.rank());
  for (auto& [id, registration] : registrations_) {
    const Buffer& buffer = registration.buffer;
    if (registration.posting != nullptr || buffer.device != access.device) continue;
    auto* posting = std::ranges::find_if(own.all, [](const Posting& one) { return one.id == 0; });
    if (posting == own.all.end()) break;
    const cuda::Export memory = access.memory->export_around(buffer.data);
    const std::uint64_t end = reinterpret_cast<std::uint64_t>(buffer.data) + buffer.bytes();
    if (end > memory.address + memory.bytes) continue;
    posting->memory = memory;
    posting->id = id;
    registration.posting = posting;
    ++own.version;
  }
}

void Registry::read(int place, const PeerAccess& access) {
  Postings& theirs = segment_.postings(members_.local_ranks()[place]);
  Neighbour& known = neighbours_[place];
  const std::uint64_t version = theirs.version;
  if (std::exchange(known.version, version) == version) return;
  // What is gone is unmapped first, since its address may be in use again.
  std::erase_if(known.imports, [&](const auto& entry) {
    return std::ranges::none_of(theirs.all,
                                [&](const Posting& one) { return one.id == entry.first; });
  });
  access.memory->forget_imports();
  for (Posting& posting : theirs.all) {
    const std::uint64_t id = posting.id;
    if (id == 0 || known.imports.contains(id)) continue;
    const cuda::Export memory = posting.memory;
    std::atomic_thread_fence(std::memory_order_acquire);
    if (posting.id != id) continue;
    const auto& address = known.imports[id] = access.memory->import(memory);
    Posting::Answer& answer = posting.answers[members_.local_index()];
    answer.address = address ? *address : 0;
    answer.id = id;
  }
}

void Registry::refresh(const PeerAccess& access) {
  if (std::exchange(has_unposted_, false)) post(access);
  for (int place = 0; std::cmp_less(place, members_.local_ranks().size()); ++place) {
    if (place != members_.local_index()) read(place, access);
  }
}

std::optional<std::array<std::uint64_t, cuda::kMostPeers>> Registry::find(
    std::span<const std::byte> memory) const {
  for (const auto& [id, registration] : registrations_) {
    const auto* start = static_cast<const std::byte*>(registration.buffer.data);
    if (registration.posting == nullptr || memory.data() < start ||
        memory.data() + memory.size() > start + registration.buffer.bytes()) {
      continue;
    }
    const Posting& posting = *registration.posting;
    const std::uint64_t offset =
        reinterpret_cast<std::uint64_t>(memory.data()) - posting.memory.address;
    std::array<std::uint64_t, cuda::kMostPeers> addresses{};
    for (int place = 0; std::cmp_less(place, members_.local_ranks().size()); ++place) {
      if (place == members_.local_index()) continue;
      const Posting::Answer& answer = posting.answers[place];
      if (answer.id != id || answer.address == 0) return {};
      addresses[place] = answer.address + offset;
    }
    return addresses;
  }
  return {};
}

}  // namespace accl::runtime
