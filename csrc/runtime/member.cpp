#include "runtime/member.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "accl/info.h"
#include "base/log.h"
#include "base/settings.h"
#include "runtime/executor.h"
#include "runtime/transfers.h"

namespace accl::runtime {
namespace {

// Counts an endpoint's members, and returns how many endpoints have any.
int count_rank(const Endpoint* endpoint, int change) {
  static std::mutex mutex;
  static auto& members = *new std::map<const Endpoint*, int>;
  const std::scoped_lock lock(mutex);
  members[endpoint] += change;
  if (members[endpoint] == 0) members.erase(endpoint);
  return static_cast<int>(members.size());
}

}  // namespace

int Member::ranks_in_process() { return count_rank(nullptr, 0); }

Member::Member(std::shared_ptr<Endpoint> endpoint, std::uint64_t id, Config config)
    : endpoint_(std::move(endpoint)),
      machine_(config.machine.empty() ? setting("ACCL_MACHINE") : config.machine) {
  const std::optional<std::chrono::milliseconds> timeout = duration_setting("ACCL_TIMEOUT");
  timeout_is_set_ = timeout.has_value();
  config.timeout = bounded(timeout.value_or(config.timeout));
  group_ = std::make_shared<Group>(endpoint_, id, std::move(config));
  registry_ = std::make_shared<Registry>(*group_);
  endpoint_->run([&] { endpoint_->add(group_); });
  count_rank(endpoint_.get(), 1);
}

Member::~Member() {
  try {
    close(
        {.occasion = CloseOptions::Occasion::kDestructor,
         .failure = std::uncaught_exceptions() > exceptions_ ? "leaving after an exception" : ""});
  } catch (const Error& error) {
    log_warning(concat("the program never saw this error: ", error.what()));
  } catch (...) {  // NOLINT(bugprone-empty-catch): an interrupt, which has aborted the group.
  }
  if (!endpoint_->inherited()) count_rank(endpoint_.get(), -1);
  Endpoint::release(std::move(endpoint_));
}

std::shared_ptr<collectives::Selector> Member::make_selector(plan::Topology topology) const {
  return std::make_shared<collectives::Selector>(
      std::move(topology), group_->rank(),
      collectives::Policy{setting("ACCL_ALGO"), flag_setting("ACCL_DETERMINISTIC")});
}

void Member::form(int rank, std::vector<Card> cards, std::optional<int> seat) {
  seat_ = seat.value_or(0);  // A shrunk group that fails to form hands it on to the next.
  const auto formed = std::make_shared<Completion>(group_);
  endpoint_->run([&] { group_->form(rank, std::move(cards), formed); });
  Work(formed).wait();
  if (!seat) seat_ = group_->local_index();
  selector_ = make_selector(group_->topology());
  if (setting("ACCL_ALGO") == "ntrees") selector_ = make_selector(assume_links(*this));
  adopt_rules(profile_.emplace(*group_).host_rules());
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
  if (group_->failed()) std::rethrow_exception(group_->show_error());
}

std::chrono::milliseconds Member::timeout_of(const CallOptions& options) const {
  return timeout_is_set_ || !options.timeout ? group_->config().timeout : bounded(*options.timeout);
}

Work Member::run(Call&& call, const CallOptions& options) {
  const Signature& signature = call.signature;
  auto demand = collectives::Demand::of(
      signature.rejected != 0 ? Collective::kBarrier : signature.collective, signature.type,
      signature.op, std::max<int>(signature.root, 0), call.lane() == Lane::kDevice);
  demand.shape.in_place = call.in_place;
  if (signature.compression != Compression::kNone && group_->topology().host_count() > 1) {
    demand.shape.compression = signature.compression;
    demand.rounds_each_hop = true;
  }
  call.timeout = timeout_of(options);
  if (call.lane() == Lane::kDevice) {
    if (has_rejection_) settle_rejections();
    return run_on_gpu(std::move(call), demand, options.stream);
  }
  {
    const std::scoped_lock lock(mutex_);
    std::tie(call.plan, call.knobs) =
        selector_->select(demand, call.uneven() ? 0 : call.block_bytes);
  }
  auto executor = std::make_unique<Executor>(*group_, std::move(call));

  return options.async ? run_on_host(std::move(executor), true) : run_inline(std::move(executor));
}

Work Member::run(std::vector<Transfer> transfers, const CallOptions& options) {
  const std::chrono::milliseconds timeout = timeout_of(options);
  if (transfers.front().buffer.device != kHostMemory) {
    return run_on_gpu(std::move(transfers), timeout, options.stream);
  }
  return run_on_host(start_host_transfers(*group_, std::move(transfers), timeout), options.async);
}

void Member::take_place_of(Collective collective, const std::string& reason) {
  Call call{.signature = {.collective = collective, .rejected = 1}, .rejection = reason};
  const Work work = run(std::move(call), {.async = true});
  const std::scoped_lock lock(mutex_);
  rejection_ = work;
  has_rejection_ = true;
}

// A kernel does not ask the CPU before it pairs up with the other ranks' kernels, which may be the
// ones for the call that this rank rejected.
void Member::settle_rejections() {
  std::unique_lock lock(mutex_);
  const Work work = rejection_;
  has_rejection_ = false;
  lock.unlock();
  work.wait();
}

void Member::exchange_bytes(std::span<const std::byte> own, std::span<std::byte> all,
                            std::int16_t purpose) {
  run({.signature = {.count = own.size(), .root = purpose, .collective = Collective::kAllGather},
       .input = {const_cast<std::byte*>(own.data()), own.size()},
       .output = {all.data(), own.size()},
       .block_bytes = own.size()},
      {});
}

// A short call among ranks that arrive together is over before the engine's queue would have paid.
Work Member::run_inline(std::unique_ptr<Operation> operation) {
  Work work;
  if (const Engine::Turn turn(endpoint_->engine()); turn && group_->topology().host_count() == 1) {
    if (group_->try_to_finish(*operation)) {
      operation.reset();  // Only the driver may give back what it has borrowed.
      return work;
    }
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

void Member::drain(std::optional<CloseOptions> closing) {
  const auto drained = std::make_shared<Completion>(group_);
  endpoint_->engine().post([group = group_, drained, closing] { group->drain(drained, closing); },
                           true);
  Work(drained).wait();
}

void Member::synchronize() {
  check_usable();
  drain({});
}

void Member::close(const CloseOptions& options) {
  if (endpoint_->inherited() || closed_.exchange(true)) return;
  drain(options);
}

std::exception_ptr Member::error() {
  if (group_->knows_of_death() && !group_->failed() && !endpoint_->inherited()) {
    endpoint_->run([&] { group_->fail_if_bereft(); });
  }
  return group_->show_error();
}

}  // namespace accl::runtime
