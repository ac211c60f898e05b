#include "host_work.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <atomic>
#include <utility>

#include "callback_pool.h"
#include "ctrl_c.h"
#include "errors.h"

namespace accl::torch_adapter {

void copy_back(const std::vector<CopyBack>& copies) {
  if (copies.empty()) return;
  // Like a write through the data pointer, this must work on parameters and inference tensors.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (const CopyBack& copy : copies) copy.output.copy_(copy.stand_in);
}

HostState::HostState(std::vector<Work> works, Storages held, std::vector<CopyBack> copies)
    : works_(std::move(works)), held_(std::move(held)), copies_(std::move(copies)) {}

bool HostState::settle() {
  if (!all_done(works_)) return false;
  if (!copies_.empty() && !first_error(works_)) std::call_once(copied_, copy_back, copies_);
  return true;
}

// Completes the future once, on whichever comes first of the pool and a thread in wait().
class HostWork::Promise {
 public:
  explicit Promise(const HostWork& work)
      : works_(work.works()), results_(work.results()), state_(work.state_) {}

  const FuturePtr& future() const { return future_; }

  // The works must be done.
  void keep() {
    if (claimed_.exchange(true)) return;
    std::exception_ptr error = interruptible_.error();
    if (!error) error = to_torch_error(first_error(works_));
    try {
      state_->settle();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (error) return future_->setError(error);
    future_->markCompleted(c10::IValue(results_));
  }

 private:
  const std::vector<accl::Work> works_;
  Interruptible interruptible_{works_};
  const Tensors results_;
  const std::shared_ptr<HostState> state_;
  const FuturePtr future_ = make_future();
  std::atomic<bool> claimed_ = false;
};

HostWork::HostWork(int rank, c10d::OpType type, std::vector<accl::Work> works, Tensors results,
                   std::shared_ptr<HostState> state)
    : TorchWork(rank, type, std::move(works), std::move(results)), state_(std::move(state)) {}

HostWork::~HostWork() {
  if (promise_ || all_done(works())) return;
  CallbackPool::instance().run_after(
      works(), [state = state_] { state->settle(); }, /*waits=*/false);
}

bool HostWork::isCompleted() { return state_->settle(); }

FuturePtr HostWork::getFuture() {
  // Made outside the lock, since copying a tensor can wait for the GIL.
  const auto promise = std::make_shared<Promise>(*this);
  {
    const std::lock_guard lock(mutex_);
    if (promise_) return promise_->future();
    promise_ = promise;
  }
  if (all_done(works())) {
    promise->keep();
  } else {
    CallbackPool::instance().run_after(works(), [promise] { promise->keep(); });
  }
  return promise->future();
}

void HostWork::hand_over() {
  state_->settle();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Promise> promise = promise_;
  lock.unlock();
  if (!promise) return;
  // Callers expect the future to have its value once wait() has returned.
  promise->keep();
  promise->future()->wait();
}

}  // namespace accl::torch_adapter
