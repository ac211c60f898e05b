#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "accl/communicator.h"
#include "cuda/staging/stream_launcher.h"
#include "runtime/core/operation.h"
#include "runtime/core/shm_segment.h"
#include "runtime/device/gpu_direct.h"
#include "runtime/device/peer_setup.h"

namespace accl::runtime {

// Cuts a batch of CUDA transfers into slices. A slice holds the next piece for each peer and
// direction, so that a batch that sends and receives cannot block itself.
//
// A piece is a message between host slots. Between linked GPUs, a large transfer's pieces stay in
// the sender's GPU slots instead: an empty message says that one is there, and a receipt frees it.
class DeviceTransfers {
 public:
  static constexpr std::uint32_t kDepth = 4;

  struct Piece {
    const Transfer* transfer;
    std::byte* on_device;
    std::span<std::byte> cell;
    bool stays_on_gpu;
    bool is_direct;  // The network moves it from or to a cell in GPU memory.
  };

  DeviceTransfers(const ShmSegment& segment, std::vector<Transfer> transfers,
                  const PeerAccess* access, DirectRing direct);

  std::uint32_t slices() const { return slices_; }
  // If so, the last slice is empty, and holds the stream until this rank's slots are free, and
  // its senders are known not to have given theirs up.
  bool uses_gpu_slots() const { return uses_gpu_slots_; }
  std::span<const Transfer> transfers() const { return transfers_; }
  // The slice after the last piece of one of those.
  std::uint32_t end_of(const Transfer& transfer) const {
    const Course& course = courses_[&transfer - transfers_.data()];
    return course.first_slice + course.slices;
  }
  std::vector<Piece> pieces(std::uint32_t slice) const;
  void list_copies(std::uint32_t slice, cuda::SliceCopies& copies) const;

 private:
  struct Course {
    std::size_t cell = 0;
    std::uint32_t first_slice = 0;
    std::uint32_t slices = 0;
    std::byte* gpu_cells = nullptr;  // The sender's, for this receiver.
  };

  std::span<std::byte> ring_;
  DirectRing direct_;
  std::size_t piece_bytes_;
  std::size_t gpu_piece_bytes_;
  bool uses_gpu_slots_ = false;
  std::vector<Transfer> transfers_;
  std::vector<Course> courses_;
  std::uint32_t slices_ = 1;
};

}  // namespace accl::runtime
