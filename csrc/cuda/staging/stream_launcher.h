#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cuda/driver/facts.h"
#include "cuda/kernels/cut_kernel.h"
#include "cuda/kernels/mailbox_kernel.h"
#include "cuda/kernels/packet_kernel.h"
#include "cuda/kernels/stage_kernel.h"
#include "cuda/staging/peer_memory.h"

namespace accl::cuda {

struct Copy {
  enum class Way : std::uint8_t { kToHost, kToDevice, kOnDevice };

  Way way = Way::kToHost;
  std::byte* target = nullptr;
  const std::byte* source = nullptr;
  std::size_t bytes = 0;
  // Both ends lie in the same allocations as those of the copy before.
  bool shares_buffers = false;
};

// `ring_shift` leads from the address of a pinned slot to where kernels find it.
inline RelayCopy for_kernel(const Copy& copy, std::uint64_t ring_shift) {
  return {reinterpret_cast<std::uint64_t>(copy.target) +
              (copy.way == Copy::Way::kToHost ? ring_shift : 0),
          reinterpret_cast<std::uint64_t>(copy.source) +
              (copy.way == Copy::Way::kToDevice ? ring_shift : 0),
          copy.bytes};
}

struct Launch {
  // The launcher fills in the sync flags, the timeout and the call's number.
  PlanArguments arguments{};
  unsigned blocks = 1;
};

// One slice's work on the GPU, before the CPU's part and after it.
struct SliceCopies {
  std::vector<Copy> out;
  std::vector<Copy> in;
  std::optional<Launch> out_kernel;  // Only for the copy engines' way.
};

// The stream's side of one call. It goes one of six ways:
//
//   mailbox        one launch of the mailbox kernel, for small sends and receives
//   packets        one launch of the packet kernel, which may run several small calls
//   alone          one launch of the plan kernel, which does not wait for the CPU
//   relay          one block with all the copies in its arguments, for a small call
//   stage          one launch of the stage kernel, to which the CPU lists the copies
//   copy engines   copies and waits for each slice. The waits hold up the stream's hardware queue
struct Program {
  // How far the copies out may run beside the copies in, which have a stream of their own.
  enum class Overlap : std::uint8_t {
    kFree,
    kLinked,  // Events repeat what the sync flags order, so that a graph has it as edges.
    kNone,
  };

  std::uint32_t call = 0;  // Not zero.
  // Set by CallSequence::try_beside. Its kernel is then not ordered after that of the call before,
  // and the CPU sees to their order.
  bool is_beside = false;
  int pipe = 0;  // Of the channel's two.
  std::uint32_t slices = 1;
  std::uint32_t depth = 2;
  std::function<void(std::uint32_t slice, SliceCopies&)> fill;  // Null rules out the relay.
  std::uint64_t ring_shift = 0;
  Addend addend{};
  std::vector<Upload> uploads;
  std::optional<CutArguments> cut;  // Runs after those.
  // If any of these is set, one kernel is the whole call, and `fill` is not used.
  // The launcher fills in as much as for a Launch.
  MailboxArguments* mailbox = nullptr;
  PacketArguments* packets = nullptr;
  unsigned packet_blocks = 1;
  std::optional<Launch> alone;
  // The stage kernel's blocks for each direction. With none, the call is for the copy engines.
  unsigned stage_blocks = 0;
  bool prefers_copy_engines = false;             // To that kernel, but not to the relay.
  std::optional<StagePlanArguments> stage_plan;  // Its kernel steps, if it has any.
  // If set, called with a rising count before anything is enqueued that waits for other ranks.
  // Those that share a hardware queue use it to let each other enqueue first what is waited for.
  std::function<void(std::uint32_t point)> before_wait;
  bool captured = false;
  Overlap overlap = Overlap::kFree;
  std::chrono::milliseconds timeout{};

  bool needs_cpu() const { return mailbox == nullptr && packets == nullptr && !alone; }
};

// Host memory that kernels can reach, until this is destroyed. That may wait for running kernels.
class Pin {
 public:
  virtual ~Pin() = default;
  // Where they find it.
  virtual std::uint64_t address() const = 0;
};

// A channel's pinned SyncFlags and lists.
struct ControlMemory {
  SyncFlags* flags = nullptr;
  std::uint64_t flags_address = 0;  // For kernels. The lists lie behind the flags.
  std::uint32_t list_bytes = 0;
};

// A channel has two, so that a call can begin while the one before it ends. The second serves only
// the stage kernel.
using Pipes = std::array<ControlMemory, 2>;

// Puts one channel's calls on streams, in one order.
class CallSequence {
 public:
  virtual ~CallSequence() = default;

  // Before enqueue(). Lets the call's kernel start beside the last call's, if that is unfinished on
  // another stream and this one can be the stage kernel.
  virtual void try_beside(Program& program, void* stream) = 0;
  virtual void enqueue(Program& program, void* stream) = 0;
  // As enqueue(), for a stream that is being captured. `on_release` runs once the graph and its
  // instances are gone, on a thread that must not call CUDA.
  virtual void capture(Program& program, void* stream, std::function<void()> on_release) = 0;
  virtual bool has_graphs() const = 0;
  // Has `stream` wait for the uncaptured calls so far.
  virtual void order_before(void* stream) = 0;
};

// One rank's way to its GPUs. Only callers' threads use it and what it makes, one at a time.
class StreamLauncher {
 public:
  // Makes a device current for the other methods, and the sequences', until it is destroyed.
  class Scope {
   public:
    virtual ~Scope() = default;
  };

  // Throws kUnsupported without CUDA.
  static std::unique_ptr<StreamLauncher> open();

  virtual ~StreamLauncher() = default;

  virtual std::unique_ptr<Scope> enter(int device) = 0;
  virtual const GpuFacts& gpu() const = 0;
  // As far as the driver can tell, which is not for a GPU that this process cannot see.
  virtual bool has_nvlink_to(const GpuFacts& other) const = 0;
  // Null if the GPU has no room. `process` is what Export::process holds for this process.
  virtual std::unique_ptr<PeerMemory> allocate(const PeerLayout& layout, std::uint64_t process) = 0;
  virtual std::unique_ptr<Pin> pin(std::span<std::byte> memory) = 0;
  virtual std::unique_ptr<CallSequence> make_sequence(const Pipes& pipes) = 0;

  virtual bool is_capturing(void* stream) = 0;
  // Unlike its handle, a stream's id is never used again.
  virtual std::uint64_t id_of(void* stream) = 0;
};

}  // namespace accl::cuda
