// The part of Member that puts calls on CUDA streams.

#include <algorithm>
#include <tuple>
#include <utility>

#include "runtime/escort.h"
#include "runtime/executor.h"
#include "runtime/member.h"
#include "runtime/placement.h"
#include "runtime/transfers.h"

namespace accl::runtime {

void Member::check_device(int device) {
  if (device == checked_device_) return;
  with_gpu(device, [&](cuda::Feeder& feeder) {
    if (kernels_ && device != kernels_->access().device) {
      fail(ErrorCode::kInvalidArgument, "the buffer is on GPU ", device,
           ", but this rank has set the group up for GPU ", kernels_->access().device);
    }
    const transport::Arena& arena = group_->arena(group_->rank());
    if (arena.gpu() == 0) {
      place_near(feeder.gpu(), machine_, *endpoint_);
      set_up_gpu_direct(*endpoint_, feeder);
    }
    arena.gpu() = feeder.gpu().id;
    feeder.pin(arena.pinned(), nullptr);
  });
  checked_device_ = device;
}

void Member::attach(int device) {
  const std::scoped_lock lock(attach_mutex_);
  if (attached_) return;
  try {
    if (device != kHostMemory) check_device(device);
    PeerSetup setup = set_up_peers(*this, device);
    std::unique_lock feeding(endpoint_->feeding().mutex);
    device_selector_ = make_selector(std::move(setup.topology));
    if (setup.access) kernels_ = std::make_shared<KernelCalls>(*group_, setup.access, registry_);
    feeding.unlock();
    adopt_device_rules(device);
  } catch (const Error& error) {
    fail_group("set-up for CUDA calls", error, false);
    throw;
  }
  attached_ = true;
}

void Member::fail_group(std::string_view what, const Error& error, bool spoils) {
  endpoint_->run([&] {
    group_->fail(group_->own_failure(what, error), true);
    if (spoils) endpoint_->device_queue().spoil(*group_);
  });
}

// Each has placed its slots by now, and pinning them first would have placed them here.
void Member::pin_neighbours(cuda::Feeder& feeder) {
  if (pinned_) return;
  try {
    for (const int rank : group_->local_ranks()) {
      feeder.pin(group_->arena(rank).pinned(), group_->neighbour(rank));
    }
  } catch (const Error& error) {
    fail_group("set-up for CUDA calls", error, false);
    throw;
  }
  pinned_ = true;
}

// A collective that is ready for the stream and the driver. Its program refers to its layout.
struct Member::DeviceCall {
  std::optional<Layout> layout;
  cuda::Program program;
  DeviceJob job;
};

void Member::prepare(DeviceCall& ready, Call& call, const collectives::Demand& demand,
                     cuda::Feeder& feeder) {
  std::tie(call.plan, call.knobs) =
      device_selector_->select(demand, call.uneven() ? 0 : call.block_bytes);
  cuda::Program& program = ready.program;
  DeviceJob& job = ready.job;
  program.timeout = call.timeout;
  // CUDA may run a graph's branches in any order that its edges allow, on hardware queues that it
  // chooses. No pacer keeps a sibling's waits out of those.
  if (program.captured) {
    using enum cuda::Program::Overlap;
    program.overlap = shares_gpu_with_thread(feeder.gpu().id) ? kNone : kLinked;
  }
  // The selector owns the plan, and a graph may outlive this member.
  job.keeps = {device_selector_, kernels_};
  if (kernels_) job.abort = &endpoint_->gates().aborted[*kernels_->access().page];

  if (call.plan->in_kernel) {
    const bool may_register = KernelCalls::may_be_registered(call, group_->size());
    kernels_->write_whole(
        call, may_register ? device_selector_->select_registered(demand) : nullptr, program);
    job.start = [&group = *group_, call, rounds = program.alone ? 0 : program.slices] {
      return std::make_unique<Escort>(group, call, rounds);
    };
    return;
  }
  pin_neighbours(feeder);
  const Layout& layout = ready.layout.emplace(*group_, call, Staging::kDeviceRing);
  program.slices = layout.slicing().slices;
  program.depth = layout.slicing().depth;
  program.fill = [&layout](std::uint32_t slice, cuda::SliceCopies& list) {
    layout.list_copies(slice, list);
  };
  if (kernels_) kernels_->add_to(call, layout, feeder, program);
  job.start = [&group = *group_, call] { return std::make_unique<Executor>(group, Call(call)); };
}

Work Member::run_on_gpu(Call call, const collectives::Demand& demand, void* stream) {
  if (!attached_) attach(call.device);
  bool is_handed_over = false;
  try {
    return with_gpu(call.device, [&](cuda::Feeder& feeder) {
      DeviceCall ready{.program = {.captured = feeder.is_capturing(stream)}};
      prepare(ready, call, demand, feeder);
      is_handed_over = true;
      return enqueue(feeder, stream, ready.program, std::move(ready.job), true);
    });
  } catch (const Error& error) {
    // The other ranks must hear of a call that this one will never run.
    if (!is_handed_over && !group_->failed())
      take_place_of(call.signature.collective, error.what());
    throw;
  }
}

Work Member::run_on_gpu(std::vector<Transfer> transfers, std::chrono::milliseconds timeout,
                        void* stream) {
  return with_gpu(transfers.front().buffer.device, [&](cuda::Feeder& feeder) {
    DirectRing direct = find_direct_ring(*group_, feeder, transfers);
    const auto batch = std::make_shared<const DeviceTransfers>(
        *group_, std::move(transfers), kernels_ ? &kernels_->access() : nullptr, std::move(direct));
    cuda::Program program{.slices = batch->slices(),
                          .depth = DeviceTransfers::kDepth,
                          .fill = [&](std::uint32_t slice,
                                      cuda::SliceCopies& list) { batch->list_copies(slice, list); },
                          .captured = feeder.is_capturing(stream),
                          .timeout = timeout};
    DeviceJob job{.start = [&group = *group_, batch,
                            timeout] { return start_device_transfers(group, batch, timeout); },
                  .keeps = {kernels_}};
    return enqueue(feeder, stream, program, std::move(job), false);
  });
}

// Processes take turns on a GPU, so a kernel that spins there would delay the peer that it awaits.
bool Member::shares_gpu_with_process(std::uint64_t gpu) const {
  return group_->has_hidden_neighbour() ||
         std::ranges::any_of(group_->local_ranks(), [&](int rank) {
           const std::uint64_t theirs = group_->arena(rank).gpu();
           return group_->card(rank).process != endpoint_->card().process &&
                  (theirs == 0 || theirs == gpu);
         });
}

bool Member::shares_gpu_with_thread(std::uint64_t gpu) const {
  return std::ranges::any_of(group_->local_ranks(), [&](int rank) {
    return rank != group_->rank() && group_->card(rank).process == endpoint_->card().process &&
           group_->arena(rank).gpu() == gpu;
  });
}

Work Member::enqueue(cuda::Feeder& feeder, void* stream, cuda::Program& program, DeviceJob job,
                     bool paced) {
  const bool captured = program.captured;
  // Half of an earlier call may hold the gates for ever, and a stream behind it could not be freed.
  if (endpoint_->device_queue().spoiled()) {
    endpoint_->run([&] {
      if (!group_->failed()) group_->fail(endpoint_->device_queue().refusal_for(*group_), true);
    });
    std::rethrow_exception(group_->error());
  }
  Endpoint::Feeding& feeding = endpoint_->feeding();
  Pacer* pacer = paced && !captured ? pacer_.get() : nullptr;
  if (pacer != nullptr) {
    pacer->arrive();
    program.before_wait = [pacer](std::uint32_t point) { pacer->reach(point); };
  }
  program.may_spin = !program.alone && !shares_gpu_with_process(feeder.gpu().id);
  // A graph keeps its number, which eager calls must not come round to. Zero is no call's.
  const std::uint32_t number = program.call =
      captured ? 2 * ++feeding.captured_calls : (2 * feeding.calls++) + 1;

  job.group = group_;
  job.slices = program.alone ? 0 : program.slices;
  if (!captured) job.completion = std::make_shared<Completion>(group_);
  Work work(job.completion);
  // The endpoint lasts while its queue holds a job, so the graph's release may refer to it.
  Endpoint* endpoint = endpoint_.get();
  endpoint->engine().post([endpoint, number, job = std::move(job)]() mutable {
    endpoint->device_queue().add(number, std::move(job));
  });
  try {
    if (captured) {
      feeder.capture(program, stream, [endpoint, number] {
        endpoint->engine().post([endpoint, number] { endpoint->device_queue().remove(number); });
      });
    } else {
      feeder.enqueue(program, stream);
    }
  } catch (const Error& error) {
    // A stream may hold half of the call. A failed capture has run nothing.
    if (!captured) fail_group("a CUDA call", error, true);
    throw;
  }
  if (pacer != nullptr) pacer->leave();
  return work;
}

std::uint64_t Member::register_buffer(const Buffer& buffer) {
  const std::scoped_lock lock(endpoint_->feeding().mutex);
  return registry_->add(buffer);
}

// Neighbours unmap the buffer when they see it gone, so no kernel may still be using it.
void Member::deregister_buffer(std::uint64_t id) {
  endpoint_->check_process();
  if (!closed_ && !group_->failed()) synchronize();
  const std::scoped_lock lock(endpoint_->feeding().mutex);
  if (!registry_->remove(id)) {
    fail(ErrorCode::kInvalidArgument, group_->place("deregister_buffer"), ": ", id,
         " is not registered");
  }
}

}  // namespace accl::runtime
