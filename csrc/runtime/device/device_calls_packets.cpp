// The part of DeviceCalls that enqueues small calls, alone or fused.

#include <algorithm>
#include <utility>

#include "runtime/device/device_calls.h"
#include "runtime/device/kernel_op.h"

namespace accl::runtime {

void DeviceCalls::fuse(const std::function<void()>& calls) {
  std::thread::id nobody;
  if (!fusing_.compare_exchange_strong(nobody, std::this_thread::get_id())) return calls();
  std::exception_ptr error;
  try {
    calls();
  } catch (...) {
    error = std::current_exception();  // Other ranks are counting on the calls before it.
  }
  fusing_ = std::thread::id();
  flush();
  if (error) std::rethrow_exception(error);
}

Work DeviceCalls::run_in_packets(Call&& call, cuda::StreamLauncher& launcher, void* stream,
                                 bool captured) {
  const plan::Plan& plan = *call.plan;
  const int device = call.device;
  if (!fused_.calls.empty() && (fused_.stream != stream || fused_.calls.front().device != device ||
                                call.uneven() || !packets_->has_room_for(call, plan))) {
    flush(launcher, device);
  }
  if (fused_.calls.empty()) {
    fused_.stream = stream;
    fused_.captured = captured;
    fused_.completion = fused_.captured ? nullptr : std::make_shared<Completion>(context_.status);
  }
  Work work(fused_.completion);
  packets_->add(call, plan);
  const bool may_wait = fusing_ == std::this_thread::get_id() && !call.uneven();
  fused_.calls.push_back(std::move(call));
  if (!may_wait) flush(launcher, device);
  return work;
}

void DeviceCalls::flush() {
  std::unique_lock lock(channels_.mutex);
  if (fused_.calls.empty()) return;
  const int device = fused_.calls.front().device;
  lock.unlock();
  channels_.with_gpu(device, [&](cuda::StreamLauncher& launcher) { flush(launcher, device); });
}

void DeviceCalls::flush(cuda::StreamLauncher& launcher, int current_device) {
  if (fused_.calls.empty()) return;
  if (const int device = fused_.calls.front().device; device != current_device) {
    {
      const auto scope = launcher.enter(device);
      flush(launcher, device);
    }
    launcher.enter(current_device);  // The launcher keeps to the device that it entered last.
    return;
  }
  std::vector<Call> calls = std::exchange(fused_.calls, {});
  cuda::Program program{.captured = fused_.captured,
                        .timeout = std::ranges::max_element(calls, {}, &Call::timeout)->timeout};
  DeviceJob job{.parts = calls.size(),
                .keeps = {selector_, kernels_},
                .completion = std::exchange(fused_.completion, nullptr)};
  try {
    packets_->finish(launcher, program);
  } catch (const Error& error) {
    fail_group("set-up for CUDA calls", error);
    if (job.completion) {
      context_.status.engine().run(
          [&] { job.completion->finish(context_.status, context_.status.error()); });
    }
    throw;
  }
  job.start = [&context = context_, log = cuda::KernelLog(group_.channel->flags()),
               calls = std::move(calls)](std::size_t part) {
    return std::make_unique<KernelOp>(context, log, calls[part], 0, part + 1 == calls.size());
  };
  launch(fused_.stream, program, std::move(job));
}

}  // namespace accl::runtime
