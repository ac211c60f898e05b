#include "runtime/device/transfer_slices.h"

#include <algorithm>
#include <map>
#include <utility>

namespace accl::runtime {
namespace {

// Up to here the way through host memory is as quick, and may be eager.
constexpr std::size_t kMostStagedBytes = 128 * kKiB;

}  // namespace

// Both sides must cut alike without knowing each other's batch, so a piece is sized for a batch
// that sends to and receives from every rank.
DeviceTransfers::DeviceTransfers(const ShmSegment& segment, std::vector<Transfer> transfers,
                                 const PeerAccess* access, DirectRing direct)
    : ring_(segment.arena(segment.members().rank()).device_ring()),
      direct_(std::move(direct)),
      piece_bytes_(round_down(ring_.size() / kDepth / 2 / segment.members().size(), 256)),
      gpu_piece_bytes_(round_down(
          cuda::PeerMemory::kSlotBytes / kDepth / segment.members().local_ranks().size(), 256)),
      transfers_(std::move(transfers)) {
  std::map<std::pair<int, bool>, Course> next;
  for (const Transfer& transfer : transfers_) {
    Course& course =
        next.try_emplace({transfer.peer, sends(transfer)}, Course{next.size()}).first->second;
    course.first_slice += course.slices;
    const int peer = segment.members().topology().local_index(transfer.peer);
    const bool stays_on_gpu = access != nullptr && transfer.buffer.bytes() > kMostStagedBytes &&
                              segment.members().is_local(transfer.peer) &&
                              (access->arguments.peers >> peer & 1) != 0;
    course.gpu_cells = nullptr;
    if (stays_on_gpu) {
      const int own = segment.members().local_index();
      const auto [sender, receiver] = sends(transfer) ? std::pair(own, peer) : std::pair(peer, own);
      course.gpu_cells = reinterpret_cast<std::byte*>(*access->bases[sender] +
                                                      (gpu_piece_bytes_ * kDepth * receiver));
      // The receiver knows a piece's number, but not its slice in the sender's batch.
      course.first_slice = round_up(course.first_slice, kDepth);
      uses_gpu_slots_ = true;
    }
    course.slices = std::max<std::size_t>(
        1, divide_up(transfer.buffer.bytes(), stays_on_gpu ? gpu_piece_bytes_ : piece_bytes_));
    courses_.push_back(course);
    slices_ = std::max(slices_, course.first_slice + course.slices);
  }
  if (uses_gpu_slots_) ++slices_;
}

std::vector<DeviceTransfers::Piece> DeviceTransfers::pieces(std::uint32_t slice) const {
  const std::span<std::byte> slot = ring_.subspan(slice % kDepth * (ring_.size() / kDepth));
  std::vector<Piece> pieces;
  for (std::size_t index = 0; index < transfers_.size(); ++index) {
    const Course& course = courses_[index];
    if (slice < course.first_slice || slice - course.first_slice >= course.slices) continue;
    const Buffer& buffer = transfers_[index].buffer;
    const bool stays_on_gpu = course.gpu_cells != nullptr;
    const std::size_t bytes = stays_on_gpu ? gpu_piece_bytes_ : piece_bytes_;
    const std::size_t offset = (slice - course.first_slice) * bytes;
    std::byte* cell =
        stays_on_gpu ? course.gpu_cells + (slice % kDepth * bytes) : &slot[course.cell * bytes];
    const std::size_t length = std::min(bytes, buffer.bytes() - offset);
    // The CPU copies smaller ones into notes.
    const bool is_direct = !uses_gpu_slots_ && length > transport::kMostNoteBytes &&
                           std::ranges::count(direct_.peers, transfers_[index].peer) != 0;
    if (is_direct) cell = direct_.start + (cell - ring_.data());
    pieces.push_back({&transfers_[index],
                      static_cast<std::byte*>(buffer.data) + offset,
                      {cell, length},
                      stays_on_gpu,
                      is_direct});
  }
  return pieces;
}

void DeviceTransfers::list_copies(std::uint32_t slice, cuda::SliceCopies& copies) const {
  using Way = cuda::Copy::Way;
  for (const auto& [transfer, on_device, cell, stays_on_gpu, is_direct] : pieces(slice)) {
    if (cell.empty()) continue;
    const bool is_on_gpu = stays_on_gpu || is_direct;
    if (sends(*transfer)) {
      copies.out.push_back(
          {is_on_gpu ? Way::kOnDevice : Way::kToHost, cell.data(), on_device, cell.size()});
    } else {
      copies.in.push_back(
          {is_on_gpu ? Way::kOnDevice : Way::kToDevice, on_device, cell.data(), cell.size()});
    }
  }
}

}  // namespace accl::runtime
