#include "runtime/device/device_calls.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "runtime/device/device_batch.h"
#include "runtime/device/kernel_op.h"
#include "runtime/device/placement.h"
#include "runtime/exec/executor.h"

namespace accl::runtime {

DeviceCalls::DeviceCalls(ExecContext& context, Channel& channel, const Placement& placement)
    : context_(context),
      members_(context.members),
      channel_(channel),
      placement_(placement),
      launch_barrier_(LaunchBarrier::of(members_, context.status)),
      registry_(std::make_shared<Registry>(context.segment)) {
  const PeerInfo& own = members_.own_info();
  for (int rank = 0; rank < members_.size(); ++rank) {
    const PeerInfo& info = members_.info(rank);
    has_hidden_neighbour_ |=
        info.machine == own.machine && info.host != own.host && info.process != own.process;
  }
}

void DeviceCalls::check_device(int device) {
  if (device == checked_device_) return;
  channel_.with_gpu(device, [&](cuda::StreamLauncher& launcher) {
    if (kernels_ && device != kernels_->access().device) {
      fail(ErrorCode::kInvalidArgument, "the buffer is on GPU ", device,
           ", but this rank has set the group up for GPU ", kernels_->access().device);
    }
    const transport::Arena& arena = context_.segment.arena(members_.rank());
    if (arena.gpu() == 0) {
      place_near(launcher.gpu(), placement_.machine, arena, context_.network,
                 context_.status.engine());
      channel_.has_gpu_direct = set_up_gpu_direct(context_, launcher);
    }
    arena.gpu() = launcher.gpu().id;
    launcher.pin(arena.pinned(), nullptr);
  });
  checked_device_ = device;
}

void DeviceCalls::attach(std::shared_ptr<collectives::Selector> selector,
                         std::shared_ptr<const PeerAccess> access) {
  const std::scoped_lock lock(channel_.mutex);
  selector_ = std::move(selector);
  if (access) kernels_ = std::make_shared<KernelCalls>(members_, std::move(access), registry_);
}

void DeviceCalls::fail_group(std::string_view what, const Error& error, bool spoils) {
  context_.status.engine().run([&] {
    context_.status.fail(members_.own_failure(what, error), true);
    if (spoils) channel_.queue().spoil(context_.status);
  });
}

// Each has placed its slots by now, and pinning them first would have placed them here.
void DeviceCalls::pin_neighbours(cuda::StreamLauncher& launcher) {
  if (pinned_) return;
  try {
    for (const int rank : members_.local_ranks()) {
      launcher.pin(context_.segment.arena(rank).pinned(), context_.segment.neighbour(rank));
    }
  } catch (const Error& error) {
    fail_group("set-up for CUDA calls", error, false);
    throw;
  }
  pinned_ = true;
}

// A collective that is ready for the stream and the engine. Its program refers to its layout.
struct DeviceCalls::DeviceCall {
  std::optional<Layout> layout;
  cuda::Program program;
  DeviceJob job;
};

void DeviceCalls::prepare(DeviceCall& ready, Call& call, const collectives::Demand& demand,
                          cuda::StreamLauncher& launcher) {
  std::tie(call.plan, call.knobs) = selector_->select(demand, call.uneven() ? 0 : call.block_bytes);
  cuda::Program& program = ready.program;
  DeviceJob& job = ready.job;
  program.timeout = call.timeout;
  // CUDA may run a graph's branches in any order that its edges allow, on hardware queues that it
  // chooses. No launch barrier keeps a sibling's waits out of those.
  if (program.captured) {
    using enum cuda::Program::Overlap;
    program.overlap = shares_gpu_with_thread(launcher.gpu().id) ? kNone : kLinked;
  }
  // The selector owns the plan, and a graph may outlive the communicator.
  job.keeps = {selector_, kernels_};
  if (kernels_) job.abort = &channel_.flags().aborted[*kernels_->access().page];

  if (call.plan->in_kernel) {
    const bool may_register = KernelCalls::may_be_registered(call, members_.size());
    kernels_->write_whole(call, may_register ? selector_->select_registered(demand) : nullptr,
                          program);
    job.start = [&context = context_, log = cuda::KernelLog(channel_.flags()), call,
                 rounds = program.alone ? 0 : program.slices] {
      return std::make_unique<KernelOp>(context, log, call, rounds);
    };
    return;
  }
  pin_neighbours(launcher);
  const Layout& layout = ready.layout.emplace(context_.segment, call, Staging::kDeviceRing);
  program.slices = layout.slicing().slices;
  program.depth = layout.slicing().depth;
  program.fill = [&layout](std::uint32_t slice, cuda::SliceCopies& list) {
    layout.list_copies(slice, list);
  };
  if (kernels_) kernels_->add_to(call, layout, launcher, program);
  job.start = [&context = context_, call] {
    return std::make_unique<Executor>(context, Call(call));
  };
}

Work DeviceCalls::run(Call call, const collectives::Demand& demand, void* stream,
                      const std::function<void(const Error&)>& on_rejected) {
  bool is_handed_over = false;
  try {
    return channel_.with_gpu(call.device, [&](cuda::StreamLauncher& launcher) {
      DeviceCall ready{.program = {.captured = launcher.is_capturing(stream)}};
      prepare(ready, call, demand, launcher);
      is_handed_over = true;
      return enqueue(launcher, stream, ready.program, std::move(ready.job), true);
    });
  } catch (const Error& error) {
    // The other ranks must hear of a call that this one will never run.
    if (!is_handed_over && !context_.status.failed()) on_rejected(error);
    throw;
  }
}

Work DeviceCalls::run(std::vector<Transfer> transfers, std::chrono::milliseconds timeout,
                      void* stream) {
  return channel_.with_gpu(transfers.front().buffer.device, [&](cuda::StreamLauncher& launcher) {
    DirectRing direct =
        channel_.has_gpu_direct ? find_direct_ring(context_, launcher, transfers) : DirectRing();
    const auto batch = std::make_shared<const DeviceTransfers>(
        context_.segment, std::move(transfers), kernels_ ? &kernels_->access() : nullptr,
        std::move(direct));
    cuda::Program program{.slices = batch->slices(),
                          .depth = DeviceTransfers::kDepth,
                          .fill = [&](std::uint32_t slice,
                                      cuda::SliceCopies& list) { batch->list_copies(slice, list); },
                          .captured = launcher.is_capturing(stream),
                          .timeout = timeout};
    DeviceJob job{.start = [&context = context_, batch,
                            timeout] { return start_device_transfers(context, batch, timeout); },
                  .keeps = {kernels_}};
    return enqueue(launcher, stream, program, std::move(job), false);
  });
}

// Processes take turns on a GPU, so a kernel that spins there would delay the peer that it awaits.
bool DeviceCalls::shares_gpu_with_process(std::uint64_t gpu) const {
  return has_hidden_neighbour_ || std::ranges::any_of(members_.local_ranks(), [&](int rank) {
           const std::uint64_t theirs = context_.segment.arena(rank).gpu();
           return members_.info(rank).process != members_.own_info().process &&
                  (theirs == 0 || theirs == gpu);
         });
}

bool DeviceCalls::shares_gpu_with_thread(std::uint64_t gpu) const {
  return std::ranges::any_of(members_.local_ranks(), [&](int rank) {
    return rank != members_.rank() && members_.info(rank).process == members_.own_info().process &&
           context_.segment.arena(rank).gpu() == gpu;
  });
}

Work DeviceCalls::enqueue(cuda::StreamLauncher& launcher, void* stream, cuda::Program& program,
                          DeviceJob job, bool paced) {
  const bool captured = program.captured;
  // Half of an earlier call may hold the sync flags for ever, and a stream behind it could not be
  // freed.
  if (channel_.queue().spoiled()) {
    context_.status.engine().run([&] {
      if (!context_.status.failed())
        context_.status.fail(channel_.queue().refusal_for(context_), true);
    });
    std::rethrow_exception(context_.status.error());
  }
  LaunchBarrier* launch_barrier = paced && !captured ? launch_barrier_.get() : nullptr;
  if (launch_barrier != nullptr) {
    launch_barrier->arrive();
    program.before_wait = [launch_barrier](std::uint32_t point) { launch_barrier->reach(point); };
  }
  program.may_spin = !program.alone && !shares_gpu_with_process(launcher.gpu().id);
  const std::uint32_t number = program.call = channel_.number_call(captured);
  job.context = context_.status.share(context_);
  job.slices = program.alone ? 0 : program.slices;
  if (!captured) job.completion = std::make_shared<Completion>(context_.status);
  Work work(job.completion);
  // The worker lasts while its queue holds a job, so the graph's release may refer to it.
  ProgressEngine& engine = context_.status.engine();
  DeviceQueue& queue = channel_.queue();
  engine.post(
      [&queue, number, job = std::move(job)]() mutable { queue.add(number, std::move(job)); });
  try {
    if (captured) {
      launcher.capture(program, stream, [&engine, &queue, number] {
        engine.post([&queue, number] { queue.remove(number); });
      });
    } else {
      launcher.enqueue(program, stream);
    }
  } catch (const Error& error) {
    // A stream may hold half of the call. A failed capture has run nothing.
    if (!captured) fail_group("a CUDA call", error, true);
    throw;
  }
  if (launch_barrier != nullptr) launch_barrier->leave();
  return work;
}

std::uint64_t DeviceCalls::register_buffer(const Buffer& buffer) {
  const std::scoped_lock lock(channel_.mutex);
  return registry_->add(buffer);
}

bool DeviceCalls::deregister_buffer(std::uint64_t id) {
  const std::scoped_lock lock(channel_.mutex);
  return registry_->remove(id);
}

}  // namespace accl::runtime
