#include "runtime/device/device_calls.h"

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <tuple>
#include <utility>

#include "base/types.h"
#include "runtime/core/counted_blocks.h"
#include "runtime/device/channel_setup.h"
#include "runtime/device/kernel_op.h"
#include "runtime/device/link_timing.h"
#include "runtime/exec/executor.h"

namespace accl::runtime {
namespace {

using collectives::Inner;

// A block of the stage kernel has about this much in flight.
constexpr std::size_t kBytesPerStageBlock = 32 * kKiB;
// From here a call is long enough to overlap the one before it, and to share its sums.
constexpr std::size_t kOverlappedFrom = kMiB;

bool has_one_hardware_queue() {
  static const bool kHasOne = [] {
    const char* count = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    return count != nullptr && std::string_view(count) == "1";
  }();
  return kHasOne;
}

}  // namespace

DeviceCalls::DeviceCalls(ExecContext& context, ChannelSet& channels, const Placement& placement)
    : context_(context),
      members_(context.members),
      channels_(channels),
      placement_(placement),
      registry_(std::make_shared<Registry>(context.segment)),
      transfers_(std::make_shared<TransferState>(context.segment)) {}

DeviceCalls::~DeviceCalls() {
  if (!graph_channel_ || context_.status.engine().inherited()) return;
  const std::scoped_lock lock(channels_.mutex);
  graph_channel_->is_reserved = false;
}

void DeviceCalls::check_device(int device) {
  if (device == checked_device_) return;
  channels_.with_gpu(device, [&](const cuda::StreamLauncher& /*launcher*/) {
    if (kernels_ && device != kernels_->access().device) {
      fail(ErrorCode::kInvalidArgument, "the buffer is on GPU ", device,
           ", but this rank has set the group up for GPU ", kernels_->access().device);
    }
    channels_.use_gpu(context_, placement_.machine, device);
  });
  checked_device_ = device;
}

plan::Topology DeviceCalls::attach(int device, const AllGather& all_gather) {
  if (device != kHostMemory) check_device(device);
  GroupChannel group = set_up_channel(context_, channels_, placement_, device, all_gather);
  PeerSetup peers = set_up_peers(context_, channels_, group, placement_, all_gather);

  const std::scoped_lock lock(channels_.mutex);
  group_ = std::move(group);
  if (group_.has_threads_on_one_gpu) launch_barrier_ = LaunchBarrier::of(members_, context_.status);
  if (peers.access) kernels_ = std::make_shared<KernelCalls>(members_, peers.access, registry_);
  if (peers.topology.packet_room() != 0)
    packets_ = std::make_unique<PacketCalls>(members_, peers.topology, group_, peers.access.get());
  transfers_->group_channel = group_.channel;
  transfers_->access = std::move(peers.access);
  return std::move(peers.topology);
}

void DeviceCalls::use(std::shared_ptr<collectives::Selector> selector, bool may_time,
                      const AllGather& all_gather) {
  const bool is_one_island = selector->topology().is_one_island();
  {
    const std::scoped_lock lock(channels_.mutex);
    selector_ = std::move(selector);
  }
  if (may_time && is_one_island && kernels_->access().is_on_pcie && group_.is_large)
    time_ways(all_gather);
  transfers_->is_attached = true;  // Not before, since the timing borrows their cells.
  overlaps_calls_ = group_.is_large && !is_one_island;
}

void DeviceCalls::time_ways(const AllGather& all_gather) {
  const PeerAccess& access = kernels_->access();
  const std::span scratch(
      reinterpret_cast<std::byte*>(access.memory->exported().address + access.layout.transfers()),
      access.layout.transfer_bytes);
  const auto sum = [&](const collectives::Demand& demand, const std::vector<Rule>& rules,
                       std::size_t bytes) {
    with_plans([&](collectives::Selector* selector, const auto*) { selector->set_rules(rules); });
    run({.signature = {.count = bytes / sizeof(std::int32_t),
                       .root = Signature::kSetUp,
                       .collective = Collective::kAllReduce,
                       .type = DataType::kInt32},
         .input = {scratch.data(), bytes},
         .output = {scratch.data(), bytes},
         .block_bytes = bytes,
         .device = access.device,
         .timeout = members_.config().timeout},
        demand, {.async = true, .stream = access.memory->stream()}, [](const Error&) {})
        .wait();
  };
  auto slowdowns = time_links(*selector_, sum, all_gather, members_.rank() == 0);
  with_plans([&](collectives::Selector* selector, const auto*) {
    selector->set_slowdowns(std::move(slowdowns));
  });
}

std::size_t DeviceCalls::gpu_memory_bytes() const {
  const std::scoped_lock lock(channels_.mutex);
  return (group_.channel ? group_.channel->gpu_memory_bytes() : 0) +
         transfers_->links.gpu_memory_bytes();
}

std::vector<cuda::GpuFacts> DeviceCalls::gpus() const {
  std::vector<cuda::GpuFacts> all(group_.gpus.size());
  std::ranges::transform(group_.gpus, all.begin(), &RankGpu::gpu);
  return all;
}

void DeviceCalls::fail_group(std::string_view what, const Error& error) {
  context_.status.engine().run(
      [&] { context_.status.fail(members_.own_failure(what, error), true); });
}

unsigned DeviceCalls::stage_blocks_for(std::size_t bytes, unsigned wanted) const {
  const unsigned most = std::clamp(channels_.multiprocessors() / 4, 1U, wanted);
  return std::clamp<std::size_t>(bytes / kBytesPerStageBlock, 1, most);
}

bool DeviceCalls::is_only_channel() const {
  return channels_.has_only(*group_.channel) && !has_one_hardware_queue();
}

void DeviceCalls::count_call() {
  Launches& own = context_.segment.launches(members_.rank());
  if (!channels_.has_only(*group_.channel)) own.has_other_channels = true;
  own.made.set(++made_, 0);
}

// Copy engines are quicker than a kernel, and leave the GPU to the user. But their stream waits on
// flags, which holds up whatever shares its hardware queue. That can do no harm once every rank has
// made the call, with no other channel that it could be waiting for.
//
// The wait for that is as long as enqueueing the copies takes, or while the GPU is busy with
// earlier calls, up to as long as this one will run.
bool DeviceCalls::have_all_made_call(std::size_t bytes, std::uint32_t slices) const {
  using std::chrono::microseconds;
  constexpr std::size_t kLeastBytes = 16 * kMiB;  // Below, a kernel is quicker.
  constexpr std::size_t kBytesPerMicrosecond = 20'000;
  if (bytes < kLeastBytes || members_.topology().host_count() > 1) return false;
  const Clock::time_point start = Clock::now();
  for (const int rank : members_.local_ranks()) {
    const Launches& theirs = context_.segment.launches(rank);
    while (!theirs.has_other_channels && !theirs.made.reached(made_, 0)) {
      const auto limit =
          microseconds(group_.channel->queue().empty() ? 10 * std::size_t{slices}
                                                       : bytes / kBytesPerMicrosecond);
      if (Clock::now() - start > std::min(limit, microseconds(10'000))) return false;
      std::this_thread::yield();
    }
    if (theirs.has_other_channels) return false;
  }
  return true;
}

// A collective that is ready for the stream and the engine. Its program refers to its layout.
struct DeviceCalls::DeviceCall {
  std::optional<Layout> layout;
  cuda::Program program;
  DeviceJob job;
};

void DeviceCalls::prepare(DeviceCall& ready, Call& call, const collectives::Demand& demand,
                          cuda::StreamLauncher& launcher, const CallOptions& options) {
  call.ring_bytes = ring_bytes();
  cuda::Program& program = ready.program;
  DeviceJob& job = ready.job;
  program.timeout = call.timeout;
  // CUDA may run a graph's branches in any order that its edges allow, on hardware queues that it
  // chooses. No launch barrier keeps a sibling's waits out of those.
  if (program.captured) {
    using enum cuda::Program::Overlap;
    program.overlap = launch_barrier_ ? kNone : kLinked;
  }
  // The selector owns the plan, and a graph may outlive the communicator.
  job.keeps = {selector_, kernels_};
  if (call.counted) {
    const std::uint64_t address =
        group_.channel->pin_report(launcher, call.counted->report_bytes());
    program.cut = call.counted->report_to(group_.channel->report(), address);
  }

  if (call.plan->in_kernel) {
    const bool may_register = KernelCalls::may_be_registered(call, members_.size());
    kernels_->write_whole(call, may_register ? selector_->select_registered(demand) : nullptr,
                          program);
    if (has_packet_pairs(call)) {
      kernels_->keep_long_blocks(call, packets_->most_pair_bytes(), program);
      packets_->add(call, selector_->plan_for(demand.shape, {.inner = Inner::kPackets}));
      packets_->finish(launcher, program);
    }
    job.start = [&context = context_, log = cuda::KernelLog(group_.channel->flags()), call,
                 rounds = program.alone ? 0 : program.slices](std::size_t /*part*/) {
      return std::make_unique<KernelOp>(context, log, call, rounds);
    };
    return;
  }
  try {
    program.ring_shift = group_.channel->pin_ring(launcher);
  } catch (const Error& error) {
    fail_group("set-up for CUDA calls", error);
    throw;
  }
  if (has_packet_pairs(call)) call.packets = packets_->cpu_end();
  const Layout& layout = ready.layout.emplace(context_.segment, call, Staging::kDeviceRing);
  const plan::Slicing& slicing = layout.slicing();
  program.slices = slicing.slices;
  program.depth = slicing.depth;
  program.addend = layout.addend();
  // Only the stage kernel takes copies that are listed after the stream has reached the call.
  if (!call.counted) {
    program.fill = [&layout](std::uint32_t slice, cuda::SliceCopies& list) {
      layout.list_copies(slice, list);
    };
  }
  // Processes take turns on a GPU, so a kernel that spins there would delay the peer that it
  // awaits.
  if (!program.fill || !group_.shares_gpu_with_process || !is_only_channel()) {
    program.stage_blocks =
        stage_blocks_for(slicing.slice(0).chunk_bytes * call.plan->cells,
                         group_.is_large ? kPcieStageBlocks : kPcieStageBlocks / 2);
  }
  if (kernels_) kernels_->add_to(call, layout, program);
  const std::size_t bytes =
      call.block_bytes *
      (call.uneven() || has_blocks(call.signature.collective) ? members_.size() : 1);
  if (!program.captured && group_.is_large && bytes >= kOverlappedFrom)
    group_.channel->sequence().try_beside(program, options.stream);
  program.prefers_copy_engines = program.fill && !options.async && !program.captured &&
                                 !program.is_beside && program.stage_blocks != 0 &&
                                 !program.stage_plan && is_only_channel() &&
                                 have_all_made_call(bytes, slicing.slices);
  ThreadPool* threads = bytes >= kOverlappedFrom ? &context_.network.threads() : nullptr;
  if (threads != nullptr) threads->keep_to_node(channels_.numa_node());
  job.start = [&context = context_, call, threads](std::size_t /*part*/) {
    return std::make_unique<Executor>(context, Call(call), threads);
  };
}

Work DeviceCalls::run(Call call, const collectives::Demand& demand, const CallOptions& options,
                      const std::function<void(const Error&)>& on_rejected) {
  void* const stream = options.stream;
  bool is_handed_over = false;
  try {
    return channels_.with_gpu(call.device, [&](cuda::StreamLauncher& launcher) {
      if (!group_.channel)
        fail(ErrorCode::kInvalidArgument, "this rank has set the group up without a GPU");
      std::tie(call.plan, call.knobs) =
          selector_->select(demand, call.uneven() ? 0 : call.block_bytes);
      const bool captured = launcher.is_capturing(stream);
      if (!captured) count_call();
      if (has_packet_pairs(call) && call.block_bytes <= packets_->most_pair_bytes())
        call.plan = &selector_->plan_for(demand.shape, {.inner = Inner::kPackets});
      if (call.plan->in_packets) {
        is_handed_over = true;
        return run_in_packets(std::move(call), launcher, stream, captured);
      }
      flush(launcher, call.device);
      DeviceCall ready{.program = {.captured = captured}};
      prepare(ready, call, demand, launcher, options);
      is_handed_over = true;
      return launch(stream, ready.program, std::move(ready.job));
    });
  } catch (const Error& error) {
    // The other ranks must hear of a call that this one will never run.
    if (!is_handed_over && !context_.status.failed()) on_rejected(error);
    throw;
  }
}

Work DeviceCalls::launch(void* stream, cuda::Program& program, DeviceJob job) {
  if (!launch_barrier_ || program.captured)
    return enqueue(group_.channel, stream, program, std::move(job));
  // Threads that share a GPU each fill their whole part of it, so their groups take turns.
  const std::shared_ptr<Channel> last = std::exchange(channels_.last_paced, group_.channel).lock();
  launch_barrier_->arrive();
  if (last && last != group_.channel) last->sequence().order_before(stream);
  program.before_wait = [this](std::uint32_t point) { launch_barrier_->reach(point); };
  const std::size_t calls = job.parts;
  Work work = enqueue(group_.channel, stream, program, std::move(job));
  launch_barrier_->leave(calls);
  return work;
}

Work DeviceCalls::enqueue(const std::shared_ptr<Channel>& channel, void* stream,
                          cuda::Program& program, DeviceJob job) {
  const std::uint32_t number = program.call = channel->number_call(program.captured);
  job.context = context_.status.share(context_);
  job.slices = program.needs_cpu() ? program.slices : 0;
  job.stage_blocks = program.stage_blocks;
  job.ring_shift = program.ring_shift;
  job.pipe = program.pipe;
  if (program.is_beside) job.beside = Channel::number_before(number);
  if (!program.captured && !job.completion)
    job.completion = std::make_shared<Completion>(context_.status);
  Work work(job.completion);
  // The worker and the channel last while the job does, so a graph's release may refer to them.
  ProgressEngine& engine = context_.status.engine();
  DeviceQueue& queue = channel->queue();
  const auto remove = [&engine, &queue, number] {
    engine.post([&queue, number] { queue.remove(number); });
  };
  queue.expect(job);
  engine.post([&channels = channels_, channel, number, job = std::move(job)]() mutable {
    channels.add(channel, number, std::move(job));
  });
  try {
    if (program.captured) {
      channel->sequence().capture(program, stream, remove);
    } else {
      channel->sequence().enqueue(program, stream);
    }
  } catch (const Error& error) {
    // A stream may hold half of the call. A failed capture has run nothing.
    if (!program.captured) fail_group("a CUDA call", error);
    throw;
  }
  return work;
}

std::uint64_t DeviceCalls::register_buffer(const Buffer& buffer) {
  const std::scoped_lock lock(channels_.mutex);
  return registry_->add(buffer);
}

bool DeviceCalls::deregister_buffer(std::uint64_t id) {
  const std::scoped_lock lock(channels_.mutex);
  return registry_->remove(id);
}

}  // namespace accl::runtime
