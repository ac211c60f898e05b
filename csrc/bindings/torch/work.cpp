#include "work.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>

#include "callback_pool.h"
#include "errors.h"

namespace accl::torch_adapter {
namespace {

template <typename Getter>
auto joined(const BatchWork::Parts& parts, Getter getter) {
  std::remove_cvref_t<std::invoke_result_t<Getter, TorchWork&>> all;
  for (const auto& part : parts) {
    const auto& some = std::invoke(getter, *part);
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

}  // namespace

bool all_done(const std::vector<Work>& works) { return std::ranges::all_of(works, &Work::done); }

std::exception_ptr first_error(const std::vector<Work>& works) {
  for (const Work& work : works) {
    if (std::exception_ptr error = work.error()) return error;
  }
  return nullptr;
}

FuturePtr make_future(std::vector<c10::Device> devices) {
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

TorchWork::TorchWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results)
    : c10d::Work(rank, type), works_(std::move(works)), results_(std::move(results)) {}

bool TorchWork::isSuccess() const { return !first_error(works_); }

std::exception_ptr TorchWork::exception() const { return to_torch_error(first_error(works_)); }

int TorchWork::sourceRank() const {
  const int source = works_.size() == 1 ? works_.front().source() : -1;
  if (source < 0) throw_backend_error("only a completed receive of a CPU tensor has a source rank");
  return source;
}

Tensors TorchWork::result() {
  if (blocks()) {
    if (!all_done(works_)) throw_backend_error("the call is still running: wait() for it first");
    wait(kNoTimeout);
  }
  return results_;
}

void TorchWork::synchronize() { wait(kNoTimeout); }

void TorchWork::block(std::chrono::milliseconds timeout) const {
  using Clock = std::chrono::steady_clock;
  using std::chrono::milliseconds;
  // Capped so that timedelta.max does not overflow the clock.
  const auto deadline = Clock::now() + std::min<milliseconds>(timeout, std::chrono::years(10));
  for (const accl::Work& work : works_) {
    try {
      if (timeout <= kNoTimeout) {
        work.wait();
      } else if (const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now());
                 !work.wait_for(std::max(left, milliseconds(0)))) {
        throw_backend_error(
            c10::str("wait() timed out after ", timeout.count(), " ms; the call is still running"));
      }
    } catch (const Error&) {
      if (!work.error()) throw;
    }
  }
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  with_torch_errors([&] {
    if (blocks() || timeout > kNoTimeout) block(timeout);
    hand_over();
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(WorkPtr::unsafe_reclaim_from_nonowning(this));
      if (const WorkPtr stand_in = stand_in_.lock()) c10d::unregister_work(stand_in);
    }
    if (const std::exception_ptr error = first_error(works_)) std::rethrow_exception(error);
  });
  return true;
}

FuturePtr TorchWork::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  CallbackPool::instance().run_after(works_, [future, works = works_] {
    auto result = c10d::WorkResult::SUCCESS;
    if (const std::exception_ptr error = first_error(works)) {
      result = is_timeout(error) ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
    }
    future->markCompleted(c10::IValue(static_cast<std::int64_t>(result)));
  });
  return future;
}

BatchWork::BatchWork(int rank, Parts parts)
    : TorchWork(rank, c10d::OpType::COALESCED, joined(parts, &TorchWork::works),
                joined(parts, &TorchWork::results)),
      parts_(std::move(parts)) {}

bool BatchWork::isCompleted() {
  return std::ranges::all_of(parts_, [](const auto& part) { return part->isCompleted(); });
}

void BatchWork::hand_over() {
  // The first error is thrown by wait(), once no part uses its buffers any more.
  for (const auto& part : parts_) {
    try {
      part->wait(kNoTimeout);
    } catch (const c10::DistBackendError&) {
      if (part->isSuccess()) throw;
    }
  }
}

FuturePtr BatchWork::getFuture() {
  std::vector<FuturePtr> futures;
  std::vector<c10::Device> devices;
  for (const auto& part : parts_) {
    const FuturePtr& future = futures.emplace_back(part->getFuture());
    devices.insert(devices.end(), future->devices().begin(), future->devices().end());
  }
  FuturePtr whole = make_future(std::move(devices));
  const auto left = std::make_shared<std::atomic<std::size_t>>(futures.size() + 1);
  const auto count = [futures, whole, left, tensors = results()](c10::ivalue::Future&) {
    if (--*left > 0) return;
    for (const FuturePtr& future : futures) {
      if (future->hasError()) return whole->setError(future->exception_ptr());
      future->wait();  // Orders the streams on which `whole` is about to record its events.
    }
    whole->markCompleted(c10::IValue(tensors));
  };
  for (const FuturePtr& future : futures) future->addCallback(count);
  count(*whole);
  return whole;
}

void StandInWork::stand_for(c10::intrusive_ptr<TorchWork> batch) {
  batch_ = std::move(batch);
  batch_->registered_as(WorkPtr::unsafe_reclaim_from_nonowning(this));
}

bool StandInWork::wait(std::chrono::milliseconds timeout) {
  if (!batch_) throw_backend_error("the transfer's batch is still open, or could not start");
  return batch_->wait(timeout);
}

}  // namespace accl::torch_adapter
