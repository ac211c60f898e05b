#include "fiber.h"

#include <ucontext.h>

// swapcontext makes a system call at each switch, so a context only starts a fiber, and _longjmp
// does the rest.
namespace sim {
namespace {

std::jmp_buf resumer;
Fiber* starting = nullptr;

}  // namespace

Fiber::Fiber(void (*body)())
    : body_(body), stack_(std::make_unique_for_overwrite<std::byte[]>(kStackBytes)) {}

void Fiber::enter() {
  Fiber& self = *starting;
  while (true) {
    self.body_();
    self.suspend();
  }
}

void Fiber::resume() {
  if (_setjmp(resumer) != 0) return;
  if (started_) _longjmp(place_, 1);
  started_ = true;
  starting = this;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = stack_.get(), .ss_size = kStackBytes};
  makecontext(&start, enter, 0);
  setcontext(&start);
}

void Fiber::suspend() {
  if (_setjmp(place_) == 0) _longjmp(resumer, 1);
}

}  // namespace sim
