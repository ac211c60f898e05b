#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cuda/kernels/sync_flags.h"

namespace accl::cuda {

// The words of SyncFlags are plain, for the GPU's sake.
inline std::uint32_t load_flag(std::uint32_t& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

inline void store_flag(std::uint32_t& word, std::uint32_t value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

// The CPU's end of the handshake with a stream. Each slice of a call passes four points, in order:
//
//   the CPU frees its slot, the stream copies it out, the CPU releases it, the stream copies it in.
//
// StreamLauncher writes the stream's end. This end never calls CUDA.
class SlicePipe {
 public:
  explicit SlicePipe(SyncFlags& flags) : flags_(flags) {}

  // The number of the call that a stream has put in the pipe, or zero.
  std::uint32_t holder() const { return load_flag(flags_.holder); }

  // How many slices have passed each point.
  std::uint32_t freed() const { return load_flag(flags_.may_copy_out); }
  std::uint32_t copied_out() const { return load_flag(flags_.copied_out); }
  std::uint32_t released() const { return load_flag(flags_.may_copy_in); }
  std::uint32_t copied_in() const { return load_flag(flags_.copied_in); }
  // And both of the stream's. It counts a slice out even if it has nothing to copy.
  std::uint32_t finished() const { return std::min(copied_out(), copied_in()); }

  void free_up_to(std::uint32_t slices) const { store_flag(flags_.may_copy_out, slices); }
  void release_next() const { store_flag(flags_.may_copy_in, released() + 1); }

  // Lets a failed call's stream run on. Returns whether it has come to the end.
  bool flush(std::uint32_t slices) const {
    free_up_to(slices);
    store_flag(flags_.may_copy_in, slices);
    return finished() >= slices;
  }

  // Once all of a call's slices have finished, lets the next call in.
  void reset() const {
    for (std::uint32_t* flag : {&flags_.may_copy_out, &flags_.copied_out, &flags_.may_copy_in,
                                &flags_.copied_in, &flags_.holder}) {
      store_flag(*flag, 0);
    }
  }

 private:
  SyncFlags& flags_;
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
