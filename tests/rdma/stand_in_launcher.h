#pragma once

#include <thread>

#include "base/error.h"
#include "cuda/staging/stream_launcher.h"
#include "stand_in.h"

namespace accl::test {

// As much of a GPU as sends and receives between hosts need. Its stream is the calling thread.
class StandInLauncher final : public cuda::StreamLauncher, private cuda::PeerMemory {
 public:
  StandInLauncher(cuda::SyncFlags& flags, const StandIn& slots) : flags_(flags), slots_(slots) {}

  std::size_t bytes_through_host = 0;

  std::unique_ptr<Scope> enter(int) override { return nullptr; }
  const cuda::GpuFacts& gpu() const override { return facts_; }
  PeerMemory* peer_memory(std::uint64_t) override { return this; }
  void pin(std::span<std::byte>, std::shared_ptr<const void>) override {}
  bool is_capturing(void*) override { return false; }

  void enqueue(cuda::Program& program, void*) override {
    await(flags_.ended, calls_++);
    std::atomic_ref(flags_.holder) = program.call;
    for (std::uint32_t slice = 0; slice < program.slices; ++slice) {
      cuda::SliceCopies copies;
      program.fill(slice, copies);
      await(flags_.may_copy_out, slice + 1);
      run(copies.out);
      std::atomic_ref(flags_.copied_out) = slice + 1;
      await(flags_.may_copy_in, slice + 1);
      run(copies.in);
      std::atomic_ref(flags_.copied_in) = slice + 1;
    }
  }

  bool has_nvlink_to(const cuda::GpuFacts&) const override { refuse(); }
  std::uint64_t mapped(const void*) const override { refuse(); }
  void capture(cuda::Program&, void*, std::function<void()>) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { fail(ErrorCode::kUnsupported, "a stand-in cannot do this"); }

  static void await(std::uint32_t& gate, std::uint32_t value) {
    while (std::atomic_ref(gate) < value) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  // A copy to or from host memory faults if that end is in the slots.
  void run(const std::vector<cuda::Copy>& copies) {
    for (const auto& [way, target, source, bytes, shares_buffers] : copies) {
      if (way == cuda::Copy::Way::kOnDevice) {
        slots_.copy(target, source, bytes);
      } else {
        std::memcpy(target, source, bytes);
        bytes_through_host += bytes;
      }
    }
  }

  const cuda::Export& exported() const override { return exported_; }
  Fd export_slots() override { return {}; }
  void write(const cuda::Upload& upload) override {
    slots_.copy(reinterpret_cast<void*>(upload.target), upload.words.data(),
                upload.words.size_bytes());
  }
  bool is_idle() const override { return true; }
  void read(std::uint64_t source, std::span<std::uint64_t> words) override {
    slots_.copy(words.data(), reinterpret_cast<void*>(source), words.size_bytes());
  }

  std::shared_ptr<const int> take_page() override { refuse(); }
  std::shared_ptr<const std::uint64_t> import(const cuda::Export&) override { refuse(); }
  void forget_imports() override { refuse(); }
  cuda::Export export_around(const void*) override { refuse(); }
  CachedScript* cache_script(std::span<const std::uint64_t>) override { refuse(); }
  void copy(std::uint64_t, std::uint64_t, std::size_t) override { refuse(); }

  cuda::SyncFlags& flags_;
  const StandIn& slots_;
  cuda::GpuFacts facts_{.id = 1};
  cuda::Export exported_{.address = reinterpret_cast<std::uint64_t>(slots_.bytes().data())};
  std::uint32_t calls_ = 0;
};

}  // namespace accl::test
