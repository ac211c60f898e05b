#include "runtime/device/kernel_calls.h"

#include <algorithm>

#include "base/types.h"
#include "reduce/reduce.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kRegisteredFrom = 2 * kMiB;
// A kernel can count enough slices of this size for any GPU's memory.
constexpr std::size_t kLeastKernelSlice = 128 * kKiB;

std::size_t message_bytes(const Call& call, int ranks) {
  return call.block_bytes * (has_blocks(call.signature.collective) ? ranks : 1);
}

std::uint64_t raw(const void* address) { return reinterpret_cast<std::uint64_t>(address); }

void cover(cuda::Pass& pass, const plan::Slicing& slicing) {
  pass.slices = slicing.slices;
  pass.slice_bytes = slicing.slice_bytes;
  pass.chunk_bytes = slicing.chunk_bytes;
  pass.last_chunk_bytes = slicing.last_chunk_bytes;
}

void cover_one(cuda::Pass& pass, const plan::Slicing& slicing, std::uint32_t slice) {
  const plan::Slice range = slicing.slice(slice);
  pass.slices = 1;
  pass.offset = range.offset;
  pass.chunk_bytes = pass.last_chunk_bytes = range.chunk_bytes;
}

plan::Slicing cut_into(const plan::Plan& plan, const Call& call, std::size_t chunk_bytes) {
  return plan::cut(plan, call.block_bytes, call.uneven(),
                   {chunk_bytes * plan.cells, 2, chunk_bytes});
}

}  // namespace

bool KernelCalls::may_be_registered(const Call& call, int ranks) {
  return message_bytes(call, ranks) >= kRegisteredFrom;
}

KernelCalls::KernelCalls(const Membership& members, std::shared_ptr<const PeerAccess> access,
                         std::shared_ptr<Registry> registry)
    : members_(members), access_(std::move(access)), registry_(std::move(registry)) {}

const KernelCalls::Lowered& KernelCalls::lowered(const plan::Plan& plan, plan::Engine engine) {
  const auto [entry, is_new] = lowered_.try_emplace({&plan, engine});
  Lowered& lowered = entry->second;
  if (is_new) {
    lowered.script = cuda::lower(plan, engine, members_.topology());
    lowered.cached = access_->memory->cache_script(lowered.script.words);
  }
  return lowered;
}

std::uint64_t KernelCalls::reserve(std::size_t bytes) {
  const std::uint64_t target =
      access_->memory->exported().address + access_->layout.passing() + passing_bytes_;
  passing_bytes_ += round_up(bytes, kCacheBlock);
  require(passing_bytes_ <= access_->layout.passing_bytes,
          "a call's scripts and lists fit their place");
  return target;
}

std::uint64_t KernelCalls::pass_along(std::span<const std::uint64_t> words,
                                      cuda::Program& program) {
  const std::uint64_t target = reserve(words.size_bytes());
  program.uploads.push_back({target, words});
  return target;
}

cuda::Pass KernelCalls::load(const Lowered& lowered, const plan::Plan& plan,
                             cuda::Program& program) {
  const cuda::Script& script = lowered.script;
  PeerMemory::CachedScript* cached = lowered.cached;
  const std::uint64_t address =
      cached != nullptr ? cached->address : pass_along(script.words, program);
  if (cached != nullptr && !cached->loaded) {
    program.uploads.push_back({address, script.words});
    cached->loaded = !program.captured;  // A graph may never run.
  }
  return {.script = address,
          .words = static_cast<std::uint32_t>(script.words.size()),
          .instructions = script.instructions,
          .end = script.instructions,
          .cells = static_cast<std::uint32_t>(plan.cells)};
}

cuda::Side KernelCalls::side_of(const BlockList& blocks, std::vector<std::uint64_t>& list,
                                cuda::Program& program) {
  if (blocks.listed().empty()) return {raw(blocks[0].data()), blocks[0].size(), 0};
  list.clear();
  for (const std::span<std::byte> block : blocks.listed()) {
    list.insert(list.end(), {raw(block.data()), block.size()});
  }
  return {.list = pass_along(list, program)};
}

cuda::Launch KernelCalls::begin(const Call& call, cuda::Program& program) {
  passing_bytes_ = 0;
  const Signature& signature = call.signature;
  cuda::Launch launch{access_->arguments};
  cuda::PlanArguments& arguments = launch.arguments;
  arguments.signature = hash_of(signature.hash(), members_.id());
  arguments.input = side_of(call.input, input_list_, program);
  arguments.output = side_of(call.output, output_list_, program);
  if (program.cut) {
    const std::size_t list_bytes = members_.size() * sizeof(cuda::ListedBlock);
    arguments.input.list = program.cut->input.list = reserve(list_bytes);
    arguments.output.list = program.cut->output.list = reserve(list_bytes);
  }
  arguments.block_bytes = call.block_bytes;
  arguments.uneven = call.uneven();

  cuda::Arithmetic& arithmetic = arguments.arithmetic =
      cuda::arithmetic_of(signature.type, signature.op);
  if (signature.op == ReduceOp::kAverage) {
    for (const auto division :
         {plan::Division::kWhole, plan::Division::kEarly, plan::Division::kLate}) {
      arithmetic.divisors[static_cast<int>(division)] =
          static_cast<float>(divisor_of(division, members_.size()));
    }
  } else if (signature.op == ReduceOp::kPremulSum) {
    arithmetic.factor = static_cast<double>(call.factor);
    if (kind_of(signature.type) == TypeKind::kInteger)
      arithmetic.integer_factor = reduce::wrapped(call.factor);
  }
  return launch;
}

void KernelCalls::offer_buffers(const Call& call, cuda::PlanArguments& arguments) {
  registry_->refresh(*access_);
  if (!call.input.listed().empty() || !call.output.listed().empty()) return;
  const auto find = [&](const BlockList& blocks, Collective with_blocks) {
    const std::size_t count = call.signature.collective == with_blocks ? members_.size() : 1;
    return registry_->find({blocks[0].data(), count * call.block_bytes});
  };
  const auto inputs = find(call.input, Collective::kReduceScatter);
  const auto outputs = find(call.output, Collective::kAllGather);
  if (!inputs || !outputs) return;
  std::ranges::copy(*inputs, &arguments.offered_inputs[0]);
  std::ranges::copy(*outputs, &arguments.offered_outputs[0]);
}

// Ranks must agree on this, and in an all_to_all they do not know each other's sizes.
unsigned KernelCalls::blocks_for(const Call& call) const {
  std::size_t wanted = call.knobs.channels;
  if (wanted == 0) {
    wanted = call.uneven() ? access_->most_blocks
                           : message_bytes(call, members_.size()) / cuda::kLeastColumnBytes;
  }
  // Each has two slots, with a column in every cell.
  const std::size_t fit = access_->layout.slot_bytes / 2 / cuda::kColumnUnit / call.plan->cells;
  require(fit != 0, "a plan's cells fit the GPU slots");
  return std::clamp<std::size_t>(wanted, 1, std::min<std::size_t>(access_->most_blocks, fit));
}

plan::Slicing KernelCalls::slicing_for(const Call& call) const {
  const plan::Plan& plan = *call.plan;
  const std::size_t blocks = blocks_for(call);
  std::size_t width = access_->layout.slot_bytes / 2 / blocks / plan.cells;
  if (call.knobs.slice_bytes != 0) {
    const std::size_t slice = std::max(call.knobs.slice_bytes, kLeastKernelSlice);
    width = std::min(width, round_up(divide_up(slice, plan.chunks * blocks), cuda::kColumnUnit));
  }
  width = std::max<std::size_t>(round_down(width, cuda::kColumnUnit), cuda::kColumnUnit);
  return cut_into(plan, call, width * blocks);
}

void KernelCalls::write_whole(const Call& call, const plan::Plan* registered,
                              cuda::Program& program) {
  const plan::Plan& plan = *call.plan;
  cuda::Launch launch = begin(call, program);
  cuda::PlanArguments& arguments = launch.arguments;
  launch.blocks = blocks_for(call);
  const plan::Slicing slicing = slicing_for(call);
  const Lowered& steps = lowered(plan, plan::Engine::kKernel);
  arguments.pass = load(steps, plan, program);
  cover(arguments.pass, slicing);

  if (access_->time_sliced) {
    // One kernel for each round of each slice, and the CPUs meet in between.
    const auto rounds = static_cast<std::uint32_t>(steps.script.rounds.size() - 1);
    arguments.peers = 0;
    program.slices = slicing.slices * rounds;
    program.depth = 1;
    program.fill = [launch, slicing, rounds, &steps](std::uint32_t step, cuda::SliceCopies& work) {
      cuda::Pass& pass = work.out_kernel.emplace(launch).arguments.pass;
      cover_one(pass, slicing, step / rounds);
      pass.begin = steps.script.rounds[step % rounds];
      pass.end = steps.script.rounds[(step % rounds) + 1];
    };
    return;
  }
  if (slicing.slices > cuda::kMostKernelSlices) {
    fail(ErrorCode::kUnsupported, "a message of ", call.block_bytes,
         " bytes is too long for a kernel");
  }
  if (registered != nullptr) {
    // With no slot to fit, slices only keep a column's length within 32 bits.
    constexpr std::size_t kMostChunkBytes = 1024 * kMiB;
    arguments.registered = load(lowered(*registered, plan::Engine::kKernel), *registered, program);
    cover(arguments.registered, cut_into(*registered, call, kMostChunkBytes));
    offer_buffers(call, arguments);
  }
  if (program.cut) arguments.refusal = program.cut->refusal;
  program.alone = launch;
}

void KernelCalls::keep_long_blocks(const Call& call, std::size_t packet_bytes,
                                   cuda::Program& program) const {
  cuda::Launch& launch = *program.alone;
  cuda::PlanArguments& arguments = launch.arguments;
  arguments.packet_bytes = packet_bytes;
  arguments.columns = launch.blocks;
  const std::size_t width =
      std::min<std::size_t>(cuda::kLeastColumnBytes, arguments.pass.chunk_bytes / launch.blocks);
  for (int peer = 0; peer < members_.size(); ++peer) {
    const std::size_t bytes = std::max(call.input[peer].size(), call.output[peer].size());
    arguments.columns_with[peer] =
        bytes <= packet_bytes ? 0 : std::min<std::size_t>(divide_up(bytes, width), launch.blocks);
  }
  launch.blocks = std::ranges::max(arguments.columns_with);
}

void KernelCalls::add_to(const Call& call, const Layout& layout, cuda::Program& program) {
  const Lowered& first = lowered(*call.plan, plan::Engine::kKernel);
  const Lowered& last = lowered(*call.plan, plan::Engine::kLateKernel);
  if (first.script.instructions == 0 && last.script.instructions == 0) return;
  cuda::PlanArguments arguments = begin(call, program).arguments;
  arguments.pass = load(first, *call.plan, program);
  arguments.registered = load(last, *call.plan, program);
  arguments.pass.slices = arguments.registered.slices = 1;
  for (int place = 0; const int rank : members_.local_ranks()) {
    arguments.host_slots[place++] =
        raw(layout.address({plan::Space::kSlot, rank, 0}, 0)) + program.ring_shift;
  }
  program.stage_plan = {.plan = arguments, .bank_bytes = access_->layout.slot_bytes / cuda::kBanks};
  // The ranks of an island must agree on this. Half as many keep up with a network.
  const unsigned wanted = kPcieStageBlocks / (members_.topology().host_count() > 1 ? 2 : 1);
  const std::size_t most = std::clamp(access_->most_blocks / cuda::kBanks, 1U, wanted);
  program.stage_blocks =
      std::clamp<std::size_t>(layout.slicing().slice(0).chunk_bytes / (4 * kKiB), 1, most);
}

}  // namespace accl::runtime
