#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "accl/types.h"
#include "plan/fabric.h"

// A call's buffers are lists of blocks: one block, or one for each rank. A slice is the same range
// of every block, and a plan cuts that range into equal chunks. A slot is cut into cells of a
// chunk's size. A plan counts only in chunks and cells, so it serves messages of every size.
namespace accl::plan {

// What a plan depends on, besides the topology and the algorithm.
struct Shape {
  Collective collective = Collective::kAllReduce;
  int root = 0;
  bool on_device = false;    // Only the device engine may touch the input and the output.
  bool premultiply = false;  // Each rank scales its input first.
  bool guard_range = false;  // An average whose partial sums could overflow their type.
  bool in_place = false;     // Set for all_to_all only. It changes nothing that peers can see.
  Compression compression = Compression::kNone;  // For all_reduce and reduce_scatter across hosts.

  auto operator<=>(const Shape&) const = default;
};

// A rank has slots in host memory, and for kernels, slots of the same shape on its GPU.
enum class Space : std::uint8_t { kInput, kOutput, kSlot, kGpuSlot };

constexpr bool is_slot(Space space) { return space == Space::kSlot || space == Space::kGpuSlot; }

struct Ref {
  Space space = Space::kSlot;
  int index = 0;   // The block; or the rank that owns the slot, which is on this host.
  int chunk = 0;   // The first chunk, or cell.
  int owner = -1;  // For a registered buffer of another rank, that rank.

  bool operator==(const Ref&) const = default;
};

constexpr Ref advanced(Ref ref, int chunks) {
  ref.chunk += chunks;
  return ref;
}

// The chunks of the message that a step carries, wherever they now are. They fix the step's
// length, which shrinks at a block's end. A step whose length comes to zero is skipped.
struct Extent {
  Ref first;
  int chunks = 0;  // Zero for a step that carries nothing and always runs.
  // A message may carry those chunks of several equal blocks, whose cells lie side by side.
  int blocks = 1;

  int cells() const { return chunks * blocks; }
};

enum class Action : std::uint8_t {
  kCopy,
  kScale,    // A copy that multiplies by the rank's factor.
  kReduce,   // Many sources, in order, in one pass.
  kSignal,   // Tells this host's ranks that the steps so far are done.
  kWait,     // For a signal from `peer`.
  kSend,     // Starts a message. Its source is in use until the peer has received it.
  kReceive,  // Waits for a message, which may land at any time after it is sent.
};

// A plan's device steps form two batches, one before all other steps and one after them. A batch is
// either copies, for the copy engines, or any steps but messages, for a kernel. In place of its
// copies, the last may have one reduce step, of a slot and the input.
enum class Engine : std::uint8_t { kCpu, kNetwork, kFromDevice, kToDevice, kKernel, kLateKernel };

enum class Batch : std::uint8_t { kFirst, kNone, kLast };

constexpr Batch batch_of(Engine engine) {
  if (engine == Engine::kFromDevice || engine == Engine::kKernel) return Batch::kFirst;
  return engine == Engine::kToDevice || engine == Engine::kLateKernel ? Batch::kLast : Batch::kNone;
}
constexpr bool is_kernel(Engine engine) {
  return engine == Engine::kKernel || engine == Engine::kLateKernel;
}

// What a reduce step of an average divides by.
enum class Division : std::uint8_t {
  kNone,
  kWhole,  // The number of ranks.
  kEarly,  // The next power of two, which is exact and keeps later sums in range.
  kLate,   // What kEarly left.
};

double divisor_of(Division division, int ranks);

// Kernels take the channels after the CPU's, one for each level up a tree and down again. A kernel
// signals them in rising order.
inline constexpr int kCpuChannels = 2;
inline constexpr int kSignalChannels = kCpuChannels + (2 * kMostGpus);

struct Step {
  Action action = Action::kCopy;
  Engine engine = Engine::kCpu;
  Division division = Division::kNone;
  // For a reduce step: another rank makes the same sum, and answers for its rounding error.
  bool duplicate = false;
  int peer = -1;
  // For a signal or a wait, which signal. For a message, its number among those between the pair.
  int channel = 0;
  Extent extent;
  Ref target;
  std::uint32_t first_source = 0;  // In Plan::sources.
  std::uint32_t source_count = 0;
};

// The cells of each host slot that store their chunks compressed (base/narrow.h), and so closer
// together. A copy or a reduce step into or out of them converts. Only the CPU and the network use
// them.
struct NarrowCells {
  Compression compression = Compression::kNone;
  int first = 0;
  int end = 0;

  bool hold(const Ref& ref) const {
    return ref.chunk < end && ref.chunk >= first && ref.space == Space::kSlot;
  }
  Compression storage_of(const Ref& ref) const {
    return hold(ref) ? compression : Compression::kNone;
  }
  bool operator==(const NarrowCells&) const = default;
};

// One rank's steps for one slice. Each step depends on the one before it, and a receive or a wait
// also on its peer's send or signal.
struct Plan {
  std::vector<Step> steps;
  std::vector<Ref> sources;
  // These four are the same on all ranks.
  int chunks = 1;
  int cells = 1;
  NarrowCells narrow;
  // Whether every rank's last step follows from data of every host. If not, hosts compare the
  // call's signature in an exchange of their own.
  bool hears_all_hosts = false;
  // Whether whoever reads a cell writes it next. Its lines then move from cache to cache, and never
  // have to be taken back from a reader.
  bool passes_cells_on = false;
  // Whether any rank of the group has steps for a kernel.
  bool has_kernel_steps = false;
  // Whether one kernel runs every step, so that the CPU has none.
  bool in_kernel = false;
  // Whether that kernel's one signal travels in its data (plan/packets.h). Its GPU slots are then
  // the rings of packets, which every rank of the host can reach.
  bool in_packets = false;

  std::span<const Ref> sources_of(const Step& step) const {
    return std::span(sources).subspan(step.first_source, step.source_count);
  }
};

// Whether a kernel can run the steps of this reduction.
bool kernels_reduce(DataType type, ReduceOp op);

// The same steps for another engine. The first moves a plan for one host's memory to its GPUs, and
// the second moves any plan to host memory.
Plan moved_to_kernel(Plan plan);
Plan moved_to_cpu(Plan plan);

}  // namespace accl::plan
