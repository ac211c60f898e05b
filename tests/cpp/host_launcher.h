#pragma once

#include <cstring>
#include <thread>

#include "base/error.h"
#include "cuda/staging/slice_pipe.h"

namespace accl::test {

// As much of a GPU as calls through host memory need. Its buffers are in host memory, and the
// calling thread plays one block of the stage kernel for each direction.
class HostLauncher : public cuda::StreamLauncher {
 public:
  virtual void copy(void* target, const void* source, std::size_t bytes) {
    std::memcpy(target, source, bytes);
  }

  std::unique_ptr<Scope> enter(int) override { return nullptr; }
  const cuda::GpuFacts& gpu() const override { return facts_; }
  bool has_nvlink_to(const cuda::GpuFacts&) const override { refuse(); }
  std::unique_ptr<cuda::PeerMemory> allocate(const cuda::PeerLayout&, std::uint64_t) override {
    return nullptr;
  }
  std::unique_ptr<cuda::Pin> pin(std::span<std::byte> memory) override {
    return std::make_unique<InPlace>(memory.data());
  }
  std::unique_ptr<cuda::CallSequence> make_sequence(const cuda::Pipes& pipes) override {
    return std::make_unique<Sequence>(*this, pipes[0]);
  }
  bool is_capturing(void*) override { return false; }
  std::uint64_t id_of(void*) override { return 1; }

 protected:
  [[noreturn]] static void refuse() { fail(ErrorCode::kUnsupported, "a stand-in cannot do this"); }

 private:
  struct InPlace final : cuda::Pin {
    explicit InPlace(std::byte* start) : start(start) {}
    std::uint64_t address() const override { return reinterpret_cast<std::uint64_t>(start); }
    std::byte* start;
  };

  class Sequence final : public cuda::CallSequence {
   public:
    Sequence(HostLauncher& launcher, const cuda::ControlMemory& control)
        : launcher_(launcher), control_(control) {}

    void try_beside(cuda::Program&, void*) override {}  // It has one stream.
    void enqueue(cuda::Program& program, void*) override {
      cuda::SyncFlags& flags = *control_.flags;
      while (cuda::load_flag(flags.holder) != 0) pause();
      cuda::store_flag(flags.arrived[0], program.call);
      cuda::store_flag(flags.arrived[1], program.call);
      std::uint32_t out = 0;
      std::uint32_t in = 0;
      while (std::min(out, in) < program.slices) {
        if (out < program.slices) advance(out, flags.may_copy_out, flags.copied_out[0], 0);
        if (in < program.slices) {
          advance(in, flags.may_copy_in, flags.copied_in[0], cuda::kStageLists);
        }
        pause();
      }
    }
    void capture(cuda::Program&, void*, std::function<void()>) override { refuse(); }
    bool has_graphs() const override { return false; }
    void order_before(void*) override { refuse(); }

   private:
    static void pause() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

    void advance(std::uint32_t& done, std::uint32_t& allowed, std::uint32_t& published,
                 std::size_t first_list) {
      const std::uint32_t limit = cuda::load_flag(allowed);
      if (limit <= done) return;
      const bool stops = limit % cuda::kStop <= done;
      if (!stops) {
        const auto* header = reinterpret_cast<const cuda::StageHeader*>(
            reinterpret_cast<const std::byte*>(control_.flags) + cuda::SlicePipe::kListsOffset +
            ((first_list + (done % cuda::kStageLists)) * control_.list_bytes));
        for (const cuda::RelayCopy& one :
             std::span(reinterpret_cast<const cuda::RelayCopy*>(header + 1), header->copies)) {
          launcher_.copy(reinterpret_cast<void*>(one.target), reinterpret_cast<void*>(one.source),
                         one.bytes);
        }
      }
      done = stops ? limit : done + 1;
      cuda::store_flag(published, done);
    }

    HostLauncher& launcher_;
    cuda::ControlMemory control_;
  };

  cuda::GpuFacts facts_{.id = 1};
};

}  // namespace accl::test
