#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <type_traits>

#include "base/error.h"
#include "cuda/staging/stream_launcher.h"

namespace accl::cuda {

// Words that a kernel shares with the CPU are plain, for the kernel's sake.
template <typename Word>
Word load_flag(Word& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

template <typename Word>
void store_flag(Word& word, std::type_identity_t<Word> value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

// The CPU's end of the handshake with a stream. Each slice of a call passes four points, in order:
//
//   the CPU frees its slot, the stream copies it out, the CPU releases it, the stream copies it in.
//
// CallSequence writes the stream's end. This end never calls CUDA.
class SlicePipe {
 public:
  // Behind the flags lie the lists' heads, and then the lists.
  static constexpr std::size_t kListsOffset = sizeof(SyncFlags) + sizeof(ListHeads);

  // A list with room for so many copies. The stage kernel reads up to a head past the last.
  static std::uint32_t list_bytes_for(std::size_t copies) {
    return round_up(sizeof(StageHeader) + (copies * sizeof(RelayCopy)), kCacheBlock);
  }
  static std::size_t control_bytes(std::uint32_t list_bytes) {
    return kListsOffset + (std::size_t{2} * kStageLists * list_bytes) + sizeof(ListHead);
  }

  explicit SlicePipe(const ControlMemory& control)
      : flags_(*control.flags), list_bytes_(control.list_bytes) {}

  // The number of the call that a stream has brought to the pipe, or zero.
  std::uint32_t holder() const {
    const std::uint32_t held = load_flag(flags_.holder);
    return held != 0 ? held : load_flag(flags_.arrived[0]);
  }

  // Takes that call on. Returns false while some blocks of its stage kernel have yet to arrive.
  bool open(unsigned stage_blocks, std::uint64_t ring_shift) {
    takes_lists_ = load_flag(flags_.holder) == 0;
    blocks_ = takes_lists_ ? stage_blocks : 1;
    ring_shift_ = ring_shift;
    if (!takes_lists_) return true;
    if (least(flags_.arrived, 2 * blocks_) == 0) return false;
    store_flag(flags_.holder, flags_.arrived[0]);
    return true;
  }

  // If so, a slice's copies must be listed before it is freed or released.
  bool takes_lists() const { return takes_lists_; }
  std::size_t list_capacity() const {
    return (list_bytes_ - sizeof(StageHeader)) / sizeof(RelayCopy);
  }
  void list_out(std::uint32_t slice, std::span<const Copy> copies, StageHeader header = {}) const {
    list(0, slice % kStageLists, copies, header);
  }
  void list_in(std::uint32_t slice, std::span<const Copy> copies, StageHeader header = {}) const {
    list(1, slice % kStageLists, copies, header);
  }

  // How many slices have passed each point.
  std::uint32_t freed() const { return load_flag(flags_.may_copy_out) % kStop; }
  std::uint32_t copied_out() const { return least(flags_.copied_out, blocks_) % kStop; }
  std::uint32_t released() const { return load_flag(flags_.may_copy_in) % kStop; }
  std::uint32_t copied_in() const { return least(flags_.copied_in, blocks_) % kStop; }
  // And both of the stream's. It counts a slice out even if it has nothing to copy.
  std::uint32_t finished() const { return std::min(copied_out(), copied_in()); }

  void free_up_to(std::uint32_t slices) const { allow(0, slices); }
  void release_next() const { allow(1, released() + 1); }

  // No more lists will come that way. The stream goes on after both, once it has run those it has.
  void end_out() const { allow(0, kStop + freed()); }
  void end_in() const { allow(1, kStop + released()); }

  // Whether the stream cannot get past a call of `slices` without more from this end.
  bool holds_stream(std::uint32_t slices) const { return load_flag(flags_.may_copy_in) < slices; }
  // Lets it run on. Returns whether it has got past.
  bool flush(std::uint32_t slices) const {
    if (takes_lists_) {
      end_out();
      end_in();
    } else {
      free_up_to(slices);
      allow(1, slices);
    }
    return std::min(least(flags_.copied_out, blocks_), least(flags_.copied_in, blocks_)) >= slices;
  }

  // Once all of a call's slices have finished, lets the next call in.
  void reset() const {
    for (unsigned block = 0; block < blocks_; ++block) {
      store_flag(flags_.copied_out[block], 0);
      store_flag(flags_.copied_in[block], 0);
    }
    for (unsigned block = 0; takes_lists_ && block < 2 * blocks_; ++block)
      store_flag(flags_.arrived[block], 0);
    for (std::uint32_t* flag : {&flags_.may_copy_out, &flags_.may_copy_in, &flags_.holder})
      store_flag(*flag, 0);
    for (unsigned block = 0; takes_lists_ && block < 2 * blocks_; ++block)
      store_flag(flags_.blocks[block].allowed, 0);
  }

 private:
  static std::uint32_t least(std::span<std::uint32_t> flags, unsigned count) {
    std::uint32_t found = load_flag(flags[0]);
    for (std::uint32_t& flag : flags.subspan(1, count - 1))
      found = std::min(found, load_flag(flag));
    return found;
  }

  // `way` is 0 for out, and 1 for in.
  void allow(unsigned way, std::uint32_t slices) const {
    store_flag(way == 0 ? flags_.may_copy_out : flags_.may_copy_in, slices);
    for (unsigned block = 0; takes_lists_ && block < blocks_; ++block)
      store_flag(flags_.blocks[(way * blocks_) + block].allowed, slices);
  }

  void list(unsigned way, std::size_t place, std::span<const Copy> copies,
            StageHeader header) const {
    require(copies.size() <= list_capacity(), "a slice's copies fit their list");
    std::byte* start = reinterpret_cast<std::byte*>(&flags_) + kListsOffset +
                       (((std::size_t{way} * kStageLists) + place) * list_bytes_);
    auto* listed = reinterpret_cast<RelayCopy*>(start + sizeof header);
    header.copies = copies.size();
    *reinterpret_cast<StageHeader*>(start) = header;
    std::ranges::transform(copies, listed,
                           [&](const Copy& copy) { return for_kernel(copy, ring_shift_); });
    for (unsigned block = 0; block < blocks_; ++block) {
      ListHead& head =
          reinterpret_cast<ListHeads*>(&flags_ + 1)->of[(way * blocks_) + block][place];
      head.header = header;
      std::copy_n(listed, std::min<std::size_t>(copies.size(), kHeadCopies), &head.copies[0]);
    }
  }

  SyncFlags& flags_;
  std::uint32_t list_bytes_;
  bool takes_lists_ = false;
  unsigned blocks_ = 1;
  std::uint64_t ring_shift_ = 0;
};

// The CPU's end of SyncFlags::log, which lists the calls that one kernel has run or begun alone.
class KernelLog {
 public:
  explicit KernelLog(SyncFlags& flags) : flags_(flags) {}

  // The oldest call's number, or zero.
  std::uint32_t front() const { return load_flag(entry(0)); }
  bool front_has_ended() const { return load_flag(flags_.log_ended) != flags_.log_taken; }

  bool contains(std::uint32_t call) const {
    for (std::uint32_t ahead = 0; ahead < kLogEntries; ++ahead) {
      const std::uint32_t logged = load_flag(entry(ahead));
      if (logged == call || logged == 0) return logged != 0;
    }
    return false;
  }

  void pop() const {
    store_flag(entry(0), 0);
    store_flag(flags_.log_taken, flags_.log_taken + 1);
  }

 private:
  std::uint32_t& entry(std::uint32_t ahead) const {
    return flags_.log[(flags_.log_taken + ahead) % kLogEntries];
  }

  SyncFlags& flags_;
};

}  // namespace accl::cuda
