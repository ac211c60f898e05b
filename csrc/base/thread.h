#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace accl {

// A thread that blocks every signal, so that signals go to the program's own threads.
template <typename Body>
std::thread thread_without_signals(Body body) {
  struct Mask {
    sigset_t before{};
    Mask() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    Mask(const Mask&) = delete;
    Mask& operator=(const Mask&) = delete;
    ~Mask() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const inherited;
  return std::thread(std::move(body));
}

}  // namespace accl
