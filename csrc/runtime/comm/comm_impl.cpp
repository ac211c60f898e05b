#include "runtime/comm/comm_impl.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "base/settings.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/transfers.h"

namespace accl::runtime {
namespace {

// Containers on one machine may count as hosts, and the group may be only a part of the job.
int count_ranks_on_machine(const Membership& members, const plan::Machine& machine) {
  int ranks = 0;
  for (int rank = 0; rank < members.size(); ++rank) {
    if (members.is_local(rank) || members.info(rank).host_name == members.own_info().host_name)
      ++ranks;
  }
  return std::max(ranks, static_cast<int>(machine.gpus().size()));
}

}  // namespace
CommImpl::CommImpl(std::shared_ptr<Worker> worker, std::uint64_t id, Config config)
    : worker_(std::move(worker)),
      placement_{plan::Machine(config.machine.empty() ? setting("ACCL_MACHINE") : config.machine)} {
  const std::optional<std::chrono::milliseconds> timeout = duration_setting("ACCL_TIMEOUT");
  timeout_is_set_ = timeout.has_value();
  config.timeout = bounded(timeout.value_or(config.timeout));
  state_ = worker_->open_group(id, std::move(config));
}

CommImpl::~CommImpl() {
  try {
    close(
        {.occasion = CloseOptions::Occasion::kDestructor,
         .failure = std::uncaught_exceptions() > exceptions_ ? "leaving after an exception" : ""});
  } catch (const Error& error) {
    log_warning(concat("the program never saw this error: ", error.what()));
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, which has aborted the group.
  }
  device_calls_.reset();
  // Freeing would wait for the kernels of a sibling thread, which may be waiting for this one.
  if (!worker_->engine().inherited() && Worker::all().size() == 1) {
    worker_->channels().free_unused(state_->context(), 1);
  }
  Worker::release(std::move(worker_));
}

std::shared_ptr<collectives::Selector> CommImpl::make_selector(plan::Topology topology) const {
  return std::make_shared<collectives::Selector>(
      std::move(topology), members().rank(),
      collectives::Policy{setting("ACCL_ALGO"), flag_setting("ACCL_DETERMINISTIC")});
}

void CommImpl::form(int rank, std::vector<PeerInfo> infos, std::optional<int> gpu_index,
                    FixedTimeout timeout) {
  placement_.gpu_index =
      gpu_index.value_or(0);  // A shrunk group that fails to form hands it on to the next.
  const auto formed = std::make_shared<Completion>(status());
  worker_->engine().run([&] {
    state_->form(rank, std::move(infos), timeout.value_or(members().config().timeout), formed);
  });
  Work(formed).wait();
  state_->context().network.threads().limit_to(
      spare_cores(count_ranks_on_machine(members(), placement_.machine)));
  device_calls_.emplace(state_->context(), worker_->channels(), placement_);
  if (!gpu_index) placement_.gpu_index = members().local_index();
  selector_ = make_selector(members().topology());
  if (setting("ACCL_ALGO") == "ntrees")
    selector_ =
        make_selector(assume_links(members(), placement_, all_gather(Signature::kSetUp, timeout)));
  adopt_rules(profile_.emplace(members()).host_rules());
  if (rank == 0) {
    log_info(concat("group \"", members().config().name, "\" has ", members().size(), " ranks on ",
                    members().topology().host_count(), " hosts"));
  }
}

void CommImpl::check_usable() const {
  worker_->engine().check_process();
  if (closed_) {
    fail(ErrorCode::kInvalidArgument, "group \"", members().config().name, "\" is closed");
  }
  if (status().failed()) std::rethrow_exception(status().show_error());
}

void CommImpl::attach(int device) {
  const std::scoped_lock lock(attach_mutex_);
  if (attached_) return;
  try {
    const bool may_time = flag_setting("ACCL_TIME_LINKS") && setting("ACCL_ALGO") == "auto" &&
                          !flag_setting("ACCL_DETERMINISTIC");
    device_calls_->use(make_selector(device_calls_->attach(device, all_gather())), may_time,
                       all_gather());
    adopt_device_rules();
  } catch (const Error& error) {
    device_calls_->fail_group("set-up for CUDA calls", error);
    throw;
  }
  attached_ = true;
}

plan::Topology CommImpl::attached_topology(int device) {
  attach(device);
  return device_calls_->with_plans(
      [](collectives::Selector* selector, const KernelCalls* /*kernels*/) {
        return selector->topology();
      });
}

std::chrono::milliseconds CommImpl::timeout_of(const CallOptions& options) const {
  return timeout_is_set_ || !options.timeout ? members().config().timeout
                                             : bounded(*options.timeout);
}

Work CommImpl::run(Call&& call, const CallOptions& options, FixedTimeout timeout) {
  const Signature& signature = call.signature;
  const Collective planned = call.uneven() ? Collective::kAllToAll : signature.collective;
  auto demand = collectives::Demand::of(
      signature.rejected != 0 ? Collective::kBarrier : planned, signature.type, signature.op,
      call.uneven() ? 0 : std::max<int>(signature.root, 0), call.memory() == MemoryType::kDevice);
  demand.shape.in_place = call.in_place;
  if (signature.compression != Compression::kNone && members().topology().host_count() > 1) {
    demand.shape.compression = signature.compression;
    demand.rounds_each_hop = true;
  }
  call.timeout = timeout ? bounded(*timeout) : timeout_of(options);
  call.origin = worker_->monitor().next_origin();
  if (call.memory() == MemoryType::kDevice) {
    if (has_rejection_) settle_rejections();
    if (!attached_) attach(call.device);
    const auto on_rejected = [this, collective = signature.collective](const Error& error) {
      take_place_of(collective, error.what());
    };
    return device_calls_->run(std::move(call), demand, options, on_rejected);
  }
  {
    const std::scoped_lock lock(mutex_);
    std::tie(call.plan, call.knobs) =
        selector_->select(demand, call.uneven() ? 0 : call.block_bytes);
  }
  // On one host the ranks' own threads already share the sums.
  ExecContext& context = state_->context();
  ThreadPool* threads =
      members().topology().host_count() > 1 ? &context.network.threads() : nullptr;
  auto executor = std::make_unique<Executor>(context, std::move(call), threads);

  return options.async ? run_on_host(std::move(executor), true) : run_inline(std::move(executor));
}

Work CommImpl::run(std::vector<Transfer> transfers, const CallOptions& options) {
  const std::chrono::milliseconds timeout = timeout_of(options);
  const CallOrigin origin = worker_->monitor().next_origin();
  for (Transfer& transfer : transfers) transfer.origin = origin;
  if (transfers.front().buffer.device != kHostMemory) {
    return device_calls_->run(std::move(transfers), timeout, options.stream);
  }
  return run_on_host(start_host_transfers(state_->context(), std::move(transfers), timeout),
                     options.async);
}

void CommImpl::take_place_of(Collective collective, const std::string& reason) {
  if (device_calls_) device_calls_->flush();
  Call call{.signature = {.collective = collective, .rejected = 1}, .rejection = reason};
  const Work work = run(std::move(call), {.async = true});
  const std::scoped_lock lock(mutex_);
  rejection_ = work;
  has_rejection_ = true;
}

// A kernel does not ask the CPU before it pairs up with the other ranks' kernels, which may be the
// ones for the call that this rank rejected.
void CommImpl::settle_rejections() {
  std::unique_lock lock(mutex_);
  const Work work = rejection_;
  has_rejection_ = false;
  lock.unlock();
  work.wait();
}

AllGather CommImpl::all_gather(std::int16_t purpose, FixedTimeout timeout) {
  return {members().size(),
          [this, purpose, timeout](std::span<const std::byte> own, std::span<std::byte> all) {
            run({.signature = {.count = own.size(),
                               .root = purpose,
                               .collective = Collective::kAllGather},
                 .input = {const_cast<std::byte*>(own.data()), own.size()},
                 .output = {all.data(), own.size()},
                 .block_bytes = own.size()},
                {}, timeout);
          }};
}

// A short call among ranks that arrive together is over before the engine's queue would have paid.
Work CommImpl::run_inline(std::unique_ptr<Operation> operation) {
  Work work;
  if (const ProgressEngine::Turn turn(worker_->engine());
      turn && members().topology().host_count() == 1) {
    if (state_->try_to_finish(*operation)) {
      operation.reset();  // Only the engine may give back what it has borrowed.
      return work;
    }
    operation->completion = std::make_shared<Completion>(status());
    work = Work(operation->completion);
    state_->context().calls.submit(std::move(operation));
  }
  if (operation) return run_on_host(std::move(operation), false);
  work.wait();
  return work;
}

Work CommImpl::run_on_host(std::unique_ptr<Operation> operation, bool async) {
  operation->completion = std::make_shared<Completion>(status());
  Work work(operation->completion);
  // Plain pointers fit a std::function without an allocation. The worker keeps the group until it
  // is closed, which comes later in the same queue.
  worker_->engine().post(
      [calls = &state_->context().calls, owned = operation.release()] {
        calls->submit(std::unique_ptr<Operation>(owned));
      },
      !async);
  if (!async) work.wait();
  return work;
}

void CommImpl::drain(std::optional<CloseOptions> closing) {
  const auto drained = std::make_shared<Completion>(status());
  worker_->engine().post(
      [state = state_, drain = Drain{drained, std::move(closing)}] {
        state->context().calls.add_drain(drain);
      },
      true);
  Work(drained).wait();
}

// Neighbours unmap the buffer when they see it gone, so no kernel may still be using it.
void CommImpl::deregister_buffer(std::uint64_t id) {
  worker_->engine().check_process();
  if (!closed_ && !status().failed()) synchronize();
  if (!device_calls_ || !device_calls_->deregister_buffer(id)) {
    fail(ErrorCode::kInvalidArgument, members().place("deregister_buffer"), ": ", id,
         " is not registered");
  }
}

void CommImpl::synchronize() {
  check_usable();
  drain({});
}

void CommImpl::close(const CloseOptions& options) {
  if (worker_->engine().inherited() || closed_.exchange(true)) return;
  drain(options);
}

std::exception_ptr CommImpl::error() {
  if (state_->knows_of_death() && !status().failed() && !worker_->engine().inherited()) {
    worker_->engine().run([&] { state_->fail_if_bereft(); });
  }
  return status().show_error();
}

}  // namespace accl::runtime
