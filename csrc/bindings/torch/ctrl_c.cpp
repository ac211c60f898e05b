#include "ctrl_c.h"

#include <pthread.h>
#include <pybind11/pybind11.h>
#include <semaphore.h>
#include <torch/csrc/Exceptions.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <mutex>
#include <thread>
#include <unordered_set>
#include <utility>

#include "work.h"

namespace accl::torch_adapter {
namespace {

namespace py = pybind11;

thread_local bool is_ending_calls = false;

// Torch asks for its type when it reaches Python. It then takes the signal with it, or Python would
// raise a second KeyboardInterrupt.
struct CtrlC final : torch::PyTorchError {
  CtrlC() { msg = "interrupted by Ctrl-C"; }

  PyObject* python_type() override {
    PyOS_InterruptOccurred();
    return PyExc_KeyboardInterrupt;
  }
};

// As in other waits, a program that has a handler of its own gets the first Ctrl-C for itself.
int presses_that_interrupt() {
  const py::gil_scoped_acquire gil;
  const py::module_ signal = py::module_::import("signal");
  return signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler")) ? 1 : 2;
}

}  // namespace

class CtrlCWatch {
 public:
  // Never destroyed, since its thread is detached. A forked child has no such thread.
  static CtrlCWatch& instance() {
    static CtrlCWatch* watch = [] {
      pthread_atfork(nullptr, nullptr, [] { watch = new CtrlCWatch; });
      return new CtrlCWatch;
    }();
    return *watch;
  }

  void add(Interruptible& calls) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(has_thread_, true)) std::thread([this] { serve(); }).detach();
    listen();
    pending_.insert(&calls);
  }

  void remove(Interruptible& calls) {
    const std::lock_guard lock(mutex_);
    pending_.erase(&calls);
  }

 private:
  // Calls that are moving end within this, and their group goes on.
  static constexpr auto kGrace = std::chrono::milliseconds(200);

  CtrlCWatch() { sem_init(&pressed_, 0, 0); }

  static void on_sigint(int number) {
    const int saved = errno;
    pythons_handler.load()(number);
    sem_post(&instance().pressed_);
    errno = saved;
  }

  // Goes in front of Python's C handler, which every signal.signal() puts back. Any other handler
  // is left alone, since it may be calling ours.
  static void listen() {
    struct sigaction action{};
    sigaction(SIGINT, nullptr, &action);
    const auto handler = action.sa_handler;
    if ((action.sa_flags & SA_SIGINFO) != 0 || handler == SIG_DFL || handler == SIG_IGN) return;
    if (pythons_handler == nullptr) pythons_handler = handler;
    if (handler != pythons_handler) return;
    action.sa_handler = on_sigint;
    sigaction(SIGINT, &action, nullptr);
  }

  // Returns whether any call is pending.
  bool count_press() {
    const std::lock_guard lock(mutex_);
    bool any = false;
    for (Interruptible* calls : pending_) {
      ++calls->presses_;
      any = any || !all_done(calls->works_);
    }
    return any;
  }

  std::vector<Work> mark_interrupted(int presses) {
    const std::lock_guard lock(mutex_);
    std::vector<Work> works;
    for (Interruptible* calls : pending_) {
      if (calls->presses_ < presses || all_done(calls->works_)) continue;
      calls->interrupted_ = true;
      works.insert(works.end(), calls->works_.begin(), calls->works_.end());
    }
    return works;
  }

  void serve() {
    pthread_setname_np(pthread_self(), "accl-ctrl-c");
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    is_ending_calls = true;
    for (;;) {
      if (sem_wait(&pressed_) != 0 || !count_press() || Py_IsInitialized() == 0) continue;
      const int presses = presses_that_interrupt();
      std::this_thread::sleep_for(kGrace);
      for (const Work& work : mark_interrupted(presses)) {
        try {
          work.wait();                     // On this thread, ctrl_c_check() aborts it.
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the future has it.
        }
      }
    }
  }

  static inline std::atomic<void (*)(int)> pythons_handler = nullptr;

  sem_t pressed_{};
  std::mutex mutex_;
  std::unordered_set<Interruptible*> pending_;
  bool has_thread_ = false;
};

std::function<void()> ctrl_c_check() {
  const py::object main_thread = py::module_::import("threading").attr("main_thread")();
  // Never released, since the core may drop the function without the GIL.
  const py::handle check =
      py::module_::import("accl._core").attr("check_ctrl_c").cast<py::object>().release();
  return [check, ident = main_thread.attr("ident").cast<unsigned long>()] {
    if (is_ending_calls) throw CtrlC();
    if (PyThread_get_thread_ident() != ident || Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    check();
  };
}

Interruptible::Interruptible(std::vector<Work> works) : works_(std::move(works)) {
  CtrlCWatch::instance().add(*this);
}

Interruptible::~Interruptible() { CtrlCWatch::instance().remove(*this); }

std::exception_ptr Interruptible::error() const {
  return interrupted_ && first_error(works_) ? std::make_exception_ptr(CtrlC()) : nullptr;
}

}  // namespace accl::torch_adapter
