#include "runtime/member.h"

#include <algorithm>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "base/settings.h"
#include "runtime/executor.h"
#include "runtime/transfers.h"

namespace accl::runtime {
namespace {

// A longer timeout would overflow the clock's arithmetic.
std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, std::chrono::milliseconds(1),
                                               std::chrono::years(10));
}

}  // namespace

Member::Member(std::shared_ptr<Endpoint> endpoint, std::uint64_t id, Config config)
    : endpoint_(std::move(endpoint)) {
  const std::optional<std::chrono::milliseconds> timeout = duration_setting("ACCL_TIMEOUT");
  timeout_is_set_ = timeout.has_value();
  config.timeout = bounded(timeout.value_or(config.timeout));
  group_ = std::make_shared<Group>(endpoint_, id, std::move(config));
  endpoint_->run([&] { endpoint_->add(group_); });
}

Member::~Member() {
  try {
    close();
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, which has aborted the group.
  }
  Endpoint::release(std::move(endpoint_));
}

void Member::form(int rank, std::vector<Card> cards) {
  const auto formed = std::make_shared<Completion>(group_);
  endpoint_->run([&] { group_->form(rank, std::move(cards), formed); });
  Work(formed).wait();
  selector_ = std::make_shared<collectives::Selector>(
      group_->topology(), rank,
      collectives::Policy{setting("ACCL_ALGO"), flag_setting("ACCL_DETERMINISTIC")});
  pacer_ = Pacer::of(*group_);
  if (rank == 0) {
    log_info(concat("group \"", group_->config().name, "\" has ", group_->size(), " ranks on ",
                    group_->topology().host_count(), " hosts"));
  }
}

void Member::check_usable() const {
  endpoint_->check_process();
  if (closed_) {
    fail(ErrorCode::kInvalidArgument, "group \"", group_->config().name, "\" is closed");
  }
  if (group_->failed()) std::rethrow_exception(group_->error());
}

std::chrono::milliseconds Member::timeout_of(const CallOptions& options) const {
  return timeout_is_set_ || !options.timeout ? group_->config().timeout : bounded(*options.timeout);
}

Work Member::run(Call call, const CallOptions& options) {
  const Signature& signature = call.signature;
  auto demand = collectives::Demand::of(
      signature.rejected != 0 ? Collective::kBarrier : signature.collective, signature.type,
      signature.op, signature.root, call.lane() == Lane::kDevice);
  demand.shape.in_place = call.in_place;
  call.timeout = timeout_of(options);
  {
    const std::scoped_lock lock(mutex_);
    call.plan = &selector_->select(demand, call.uneven() ? 0 : call.block_bytes);
  }
  if (call.lane() == Lane::kHost) {
    auto executor = std::make_unique<Executor>(*group_, std::move(call));
    return options.async ? run_on_host(std::move(executor), true) : run_inline(std::move(executor));
  }

  const Layout layout(*group_, call, Staging::kDeviceRing);
  const cuda::Program program{
      .slices = layout.slicing().slices,
      .depth = layout.slicing().depth,
      .fill = [&](std::uint32_t slice,
                  cuda::SliceCopies& list) { layout.list_copies(slice, list); },
      .timeout = call.timeout};
  // The selector owns the plan, and a graph may outlive this member.
  DeviceJob job{.start = [&group = *group_, call, plans = selector_] {
    return std::make_unique<Executor>(group, call);
  }};
  return run_on_device(call.device, options.stream, program, std::move(job), true);
}

Work Member::run(std::vector<Transfer> transfers, const CallOptions& options) {
  const std::chrono::milliseconds timeout = timeout_of(options);
  const int device = transfers.front().buffer.device;
  if (device == kHostMemory) {
    return run_on_host(start_host_transfers(*group_, std::move(transfers), timeout), options.async);
  }
  const auto batch = std::make_shared<const DeviceTransfers>(*group_, std::move(transfers));
  const cuda::Program program{
      .slices = batch->slices(),
      .depth = DeviceTransfers::kDepth,
      .fill = [&](std::uint32_t slice,
                  cuda::SliceCopies& list) { batch->list_copies(slice, list); },
      .timeout = timeout};
  DeviceJob job{.start = [&group = *group_, batch, timeout] {
    return start_device_transfers(group, batch, timeout);
  }};
  return run_on_device(device, options.stream, program, std::move(job), false);
}

// A short call among ranks that arrive together is over before the engine's queue would have paid.
Work Member::run_inline(std::unique_ptr<Operation> operation) {
  Work work;
  if (const Engine::Turn turn(endpoint_->engine()); turn && group_->topology().host_count() == 1) {
    if (group_->try_to_finish(*operation)) return work;
    operation->completion = std::make_shared<Completion>(group_);
    work = Work(operation->completion);
    group_->submit(std::move(operation));
  }
  if (operation) return run_on_host(std::move(operation), false);
  work.wait();
  return work;
}

Work Member::run_on_host(std::unique_ptr<Operation> operation, bool async) {
  operation->completion = std::make_shared<Completion>(group_);
  Work work(operation->completion);
  // Plain pointers fit a std::function without an allocation. The endpoint keeps the group until it
  // is closed, which comes later in the same queue.
  endpoint_->engine().post(
      [group = group_.get(), owned = operation.release()] {
        group->submit(std::unique_ptr<Operation>(owned));
      },
      !async);
  if (!async) work.wait();
  return work;
}

void Member::check_device(int device) {
  if (device == checked_device_) return;
  Endpoint::Feeding& feeding = endpoint_->feeding();
  const std::scoped_lock lock(feeding.mutex);
  if (!feeding.feeder) feeding.feeder = cuda::Feeder::open(endpoint_->gates());
  const auto scope = feeding.feeder->enter(device);
  prepare(*feeding.feeder);
  checked_device_ = device;
}

void Member::prepare(cuda::Feeder& feeder) {
  group_->arena(group_->rank()).gpu() = feeder.gpu_id();
  if (pinned_) return;
  for (const int rank : group_->local_ranks()) {
    feeder.pin(group_->arena(rank).pinned(), group_->neighbour(rank));
  }
  pinned_ = true;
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

Work Member::run_on_device(int device, void* stream, cuda::Program program, DeviceJob job,
                           bool paced) {
  Endpoint::Feeding& feeding = endpoint_->feeding();
  const std::scoped_lock lock(feeding.mutex);
  cuda::Feeder& feeder = *feeding.feeder;
  const auto scope = feeder.enter(device);
  const bool captured = feeder.is_capturing(stream);
  Pacer* pacer = paced && !captured ? pacer_.get() : nullptr;
  if (pacer != nullptr) {
    pacer->arrive();
    program.before_wait = [pacer](std::uint32_t slice) { pacer->reach(slice); };
  }
  program.may_spin = !shares_gpu_with_process(feeder.gpu_id());
  if (++feeding.last_call == 0) ++feeding.last_call;
  const std::uint32_t number = program.call = feeding.last_call;

  job.group = group_;
  job.slices = program.slices;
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
    if (captured) throw;
    endpoint->run([&] {
      endpoint->device_queue().spoil();
      group_->fail(
          Error(error.code(), concat(group_->place("a CUDA call"), " failed on ",
                                     group_->describe(group_->rank()), ": ", error.what())),
          true);
    });
    throw;
  }
  if (pacer != nullptr) pacer->leave();
  return work;
}

void Member::drain(bool closing) {
  const auto drained = std::make_shared<Completion>(group_);
  endpoint_->engine().post([group = group_, drained, closing] { group->drain(drained, closing); },
                           true);
  Work(drained).wait();
}

void Member::synchronize() {
  check_usable();
  drain(false);
}

void Member::close() {
  if (endpoint_->inherited() || closed_.exchange(true)) return;
  drain(true);
}

}  // namespace accl::runtime
