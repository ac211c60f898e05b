#pragma once

#include "host_launcher.h"
#include "stand_in.h"

namespace accl::test {

// Adds GPU memory for RDMA, which the CPU cannot touch.
class StandInLauncher final : public HostLauncher {
 public:
  explicit StandInLauncher(const StandIn& slots) : slots_(slots) {}

  std::size_t bytes_through_host = 0;

  void copy(void* target, const void* source, std::size_t bytes) override {
    if (holds(target) || holds(source)) {
      slots_.copy(target, source, bytes);
    } else {
      HostLauncher::copy(target, source, bytes);
      bytes_through_host += bytes;
    }
  }

  std::unique_ptr<cuda::PeerMemory> allocate(const cuda::PeerLayout&, std::uint64_t) override {
    return std::make_unique<Memory>(slots_);
  }

 private:
  class Memory final : public cuda::PeerMemory {
   public:
    explicit Memory(const StandIn& slots) : slots_(slots) {}

    const cuda::Export& exported() const override { return exported_; }
    Fd export_slots() override { return {}; }
    void quarantine() override {}  // The test owns the slots, and uses them once.
    void write(const cuda::Upload& upload) override {
      slots_.copy(reinterpret_cast<void*>(upload.target), upload.words.data(),
                  upload.words.size_bytes());
    }
    bool is_idle() const override { return true; }
    void read(std::uint64_t source, std::span<std::uint64_t> words) override {
      slots_.copy(words.data(), reinterpret_cast<void*>(source), words.size_bytes());
    }

    const cuda::Export& offer() override { refuse(); }
    void* stream() const override { refuse(); }
    int page() const override { refuse(); }
    std::shared_ptr<const std::uint64_t> import(const cuda::Export&) override { refuse(); }
    void forget_imports() override { refuse(); }
    cuda::Export export_around(const void*) override { refuse(); }
    CachedScript* cache_script(std::span<const std::uint64_t>) override { refuse(); }
    void copy(std::uint64_t, std::uint64_t, std::size_t) override { refuse(); }

   private:
    const StandIn& slots_;
    cuda::Export exported_{.address = reinterpret_cast<std::uint64_t>(slots_.bytes().data())};
  };

  bool holds(const void* address) const {
    return address >= slots_.bytes().data() && address < std::to_address(slots_.bytes().end());
  }

  const StandIn& slots_;
};

}  // namespace accl::test
