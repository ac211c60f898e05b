#include "transport/rdma/memory.h"

#include <cerrno>

#include "base/error.h"
#include "base/log.h"

namespace accl::transport::rdma {
namespace {

constexpr std::size_t kSlotMemoryBytes = (Slots::kCount * Slots::kBytes) + (4 * kKiB);
constexpr std::size_t kKeptSlots = 2;
constexpr int kRelaxedOrdering = 1 << 20;  // IBV_ACCESS_RELAXED_ORDERING, which old headers lack.

std::uintptr_t address_of(const std::byte* byte) { return reinterpret_cast<std::uintptr_t>(byte); }

}  // namespace

bool Region::holds(std::span<const std::byte> part) const {
  return part.size() <= bytes_.size() &&
         address_of(part.data()) - address_of(bytes_.data()) <= bytes_.size() - part.size();
}

const ibv_mr* Region::find(const Device& device) const {
  const auto found = registrations_.find(&device);
  return found == registrations_.end() ? nullptr : found->second.get();
}

const ibv_mr& Region::on(Device& device) {
  if (const ibv_mr* known = find(device)) return *known;
  int access = IBV_ACCESS_LOCAL_WRITE;
  if (kind_ != Kind::kLocal) access |= IBV_ACCESS_REMOTE_WRITE;
  if (kind_ == Kind::kGpu) access |= IBV_ACCESS_REMOTE_READ;  // For the flush.
  // A write's Delivery lands in local memory, whose strict order keeps it behind the data.
  const bool is_relaxed = kind_ != Kind::kLocal && device.relaxes_ordering();
  if (is_relaxed) access |= kRelaxedOrdering;
  ibv_pd* domain = device.domain();
  Owned<ibv_mr> made;
  if (dma_buf_ >= 0 && verbs().reg_dmabuf_mr != nullptr) {
    made.reset(verbs().reg_dmabuf_mr(domain, 0, bytes_.size(), address_of(bytes_.data()), dma_buf_,
                                     access));
  }
  // With a peer-memory module loaded, this takes a GPU's addresses too.
  if (!made) {
    made.reset(is_relaxed ? verbs().reg_mr_iova2(domain, bytes_.data(), bytes_.size(),
                                                 address_of(bytes_.data()), access)
                          : (verbs().reg_mr)(domain, bytes_.data(), bytes_.size(), access));
  }
  if (!made) {
    const std::string why =
        kind_ == Kind::kGpu
            ? errno_text(errno) +
                  "; load nvidia-peermem, or use NVIDIA's open kernel module for dma-buf"
            : explain_errno(errno);
    fail(ErrorCode::kSystem, "cannot register ", bytes_.size() / kKiB, " KiB of ",
         kind_ == Kind::kGpu ? "GPU " : "", "memory with ", device.name(), ": ", why);
  }
  return *(registrations_[&device] = std::move(made));
}

Slots::Slots(Region::Kind kind)
    : mapping_(create_shared_memory("accl-rdma-slots", kSlotMemoryBytes), kSlotMemoryBytes),
      region_(mapping_.bytes(), kind) {
  for (std::size_t slot = 0; slot < kCount; ++slot) {
    free_.push_back(&mapping_.bytes()[slot * kBytes]);
  }
}

Slots::Slot Slots::take(bool holds_some) {
  if (free_.size() <= (holds_some ? kKeptSlots : 0)) return {};
  Slot slot(free_.back(), {this});
  free_.pop_back();
  return slot;
}

Memory::Claim Memory::claim(std::size_t bytes, std::size_t spare) {
  if (used_ + bytes + spare > kMostBytes) {
    fail(ErrorCode::kSystem, "this rank has so many RDMA peers that it has registered its ",
         kMostBytes / kMiB, " MiB");
  }
  used_ += bytes;
  return {this, {bytes}};
}

void Memory::prepare(Device& device) {
  if (!slots_claim_) slots_claim_ = claim(2 * kSlotMemoryBytes);
  if (!landing_) landing_.emplace(Region::Kind::kWritable);
  if (!sending_) sending_.emplace(Region::Kind::kLocal);
  landing_->region().on(device);
  sending_->region().on(device);
}

void Memory::expose(std::span<std::byte> bytes, bool is_pinned) {
  exposed_.push_back({Region(bytes, Region::Kind::kWritable), is_pinned});
}

void Memory::conceal(std::span<std::byte> bytes) {
  exposed_.remove_if([&](const Exposed& one) { return one.region.holds(bytes); });
}

void Memory::expose_gpu(Device& device, std::span<std::byte> bytes, int dma_buf) {
  if (!gpu_) gpu_.emplace(bytes, Region::Kind::kGpu, dma_buf);
  require(gpu_->holds(bytes), "a rank exposes one span of GPU memory");
  gpu_->on(device);
}

const ibv_mr* Memory::find(Device& device, std::span<const std::byte> bytes) {
  if (is_gpu(bytes)) {
    require(reaches_gpu(device), "GPU memory goes only to links that can carry it");
    return gpu_->find(device);
  }
  for (auto& [region, is_pinned, claimed, refused] : exposed_) {
    if (!region.holds(bytes)) continue;
    if (refused) return region.find(device);
    const bool is_first = !claimed && !is_pinned;
    try {
      if (is_first) claimed = claim(region.bytes().size());
      return &region.on(device);
    } catch (const Error& error) {
      refused = true;
      if (is_first) claimed.reset();
      log_warning_once(concat("RDMA needs one more copy at each end: ", error.what()));
    }
  }
  return nullptr;
}

}  // namespace accl::transport::rdma
