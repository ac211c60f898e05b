#include "runtime/exec/compute.h"

#include <algorithm>
#include <vector>

#include "base/copy.h"
#include "base/types.h"
#include "reduce/reduce.h"

namespace accl::runtime {
namespace {

// Whether an output's lines would have to come from memory, only to be overwritten and evicted.
bool is_output_cold(const Call& call, int ranks) {
  constexpr std::size_t kBeyondCaches = 8 * kMiB;
  const Collective collective = call.signature.collective;
  const bool has_all_blocks =
      collective == Collective::kAllGather || collective == Collective::kGather || call.uneven();
  if (call.block_bytes * (has_all_blocks ? ranks : 1) < kBeyondCaches) return false;
  return !call.in_place &&
         (!is_reduction(collective) || call.input[0].data() != call.output[0].data());
}

constexpr std::size_t kReadByPart = 128 * kKiB;

// These two work in parts that are worth a thread's turn, if there are several such.
void copy_shared(decltype(&copy_bytes) copy, std::span<std::byte> target, const std::byte* source,
                 ThreadPool* threads) {
  if (threads == nullptr || target.size() < 2 * kReadByPart)
    return copy(target.data(), source, target.size());
  const std::size_t parts = target.size() / kReadByPart;
  threads->share(parts, [&](std::size_t number) {
    const std::size_t first = number * kReadByPart;
    copy(target.data() + first, source + first,
         number + 1 == parts ? target.size() - first : kReadByPart);
  });
}

void combine_shared(const reduce::Job& job, ThreadPool& threads) {
  const std::size_t element = size_of(job.type);
  const std::size_t each = round_up(divide_up(kReadByPart, job.inputs.size()), 4 * kKiB) / element;
  if (job.count < 2 * each) return reduce::combine(job);
  threads.share(divide_up(job.count, each), [&](std::size_t number) {
    const std::size_t first = number * each;
    std::vector<const std::byte*> inputs(job.inputs.begin(), job.inputs.end());
    for (const std::byte*& input : inputs) input += first * element;
    reduce::Job part = job;
    part.inputs = inputs;
    part.output += first * element;
    part.count = std::min(each, job.count - first);
    reduce::combine(part);
  });
}

// The carried error of a step's first element, if the step keeps any.
float* error_of(const Call& call, const plan::Step& step, const plan::Slice& slice) {
  if (!call.feedback || step.duplicate || !call.plan->narrow.hold(step.target)) return nullptr;
  const plan::Ref& first = step.extent.first;
  const std::size_t offset =
      (first.index * call.block_bytes) + slice.offset + (first.chunk * slice.chunk_bytes);
  return call.feedback->values().data() + (offset / sizeof(float));
}

// A call leaves up to 1/252 of a host's largest value from rounding that host's sum, and as much
// for each host in a later sum. Error of 16 times that is from far larger inputs, such as those of
// a step that overflowed, and would swamp these.
float stale_share(int hosts) { return static_cast<float>(hosts + 1) / 16; }

}  // namespace

void compute(ExecContext& context, const Call& call, const Layout& layout, const plan::Step& step,
             std::uint32_t slice, std::size_t bytes, ThreadPool* threads) {
  const plan::Plan& plan = *call.plan;
  const Signature& signature = call.signature;
  const std::span<const plan::Ref> sources = plan.sources_of(step);
  const Compression from = plan.narrow.storage_of(sources[0]);
  const Compression to = plan.narrow.storage_of(step.target);

  if (step.action == plan::Action::kScale) {
    reduce::scale(signature.type, layout.address(sources[0], slice),
                  layout.address(step.target, slice), bytes / size_of(signature.type), call.factor);
    return;
  }
  if (step.action == plan::Action::kCopy && from == to) {
    const std::span<std::byte> target = layout.stored(step.target, bytes, slice);
    const std::byte* source = layout.address(sources[0], slice);
    if (target.data() == source) return;
    const bool for_peer = step.target.space == plan::Space::kSlot && !plan.passes_cells_on &&
                          context.members.local_ranks().size() > 1;
    if (for_peer) {
      copy_for_peer(target.data(), source, target.size());
    } else if (step.target.space == plan::Space::kOutput &&
               is_output_cold(call, context.members.size())) {
      copy_shared(copy_to_memory, target, source, threads);
    } else {
      copy_shared(copy_bytes, target, source, threads);
    }
    return;
  }

  // Each narrow cell starts a run of its own, so those go a chunk at a time.
  const bool wide = from == Compression::kNone && to == Compression::kNone;
  const std::size_t stride = wide ? bytes : layout.slicing().slice(slice).chunk_bytes;
  const bool averages = signature.op == ReduceOp::kAverage;
  float* const error = error_of(call, step, layout.slicing().slice(slice));
  std::vector<const std::byte*>& inputs = context.reduce_inputs;
  for (int chunk = 0; chunk * stride < bytes; ++chunk) {
    inputs.clear();
    for (const plan::Ref& source : sources) {
      inputs.push_back(layout.address(advanced(source, chunk), slice));
    }
    const reduce::Job job{
        .type = signature.type,
        .op = signature.op,
        .inputs = inputs,
        .output = layout.address(advanced(step.target, chunk), slice),
        .count = std::min(stride, bytes - (chunk * stride)) / size_of(signature.type),
        .divisor = averages ? divisor_of(step.division, context.members.size()) : 1,
        .wraps = call.wraps,
        .from = from,
        .to = to,
        .error = error == nullptr ? nullptr : error + (chunk * stride / sizeof(float)),
        .stale_above = stale_share(context.members.topology().host_count())};
    if (wide && threads != nullptr) {
      combine_shared(job, *threads);
    } else {
      reduce::combine(job);
    }
  }
}

}  // namespace accl::runtime
