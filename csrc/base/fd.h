#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

namespace accl {

// Counts the forks between the first process and this one. An object made at another count belongs
// to an ancestor: its threads and mappings do not exist here, so it must not be used or destroyed.
std::uint32_t fork_generation();

// An owned descriptor. A forked child closes all of them at once, since a copy held there would
// hide the parent's death from its peers.
class Fd {
 public:
  Fd() = default;
  // Takes what `open` returns, with no fork in between. Empty if that is negative; errno is kept.
  static Fd try_open(const std::function<int()>& open);
  // The same, but throws "cannot <action>: ...".
  static Fd open(std::string_view action, const std::function<int()>& open);

  Fd(Fd&& other) noexcept
      : number_(std::exchange(other.number_, -1)), generation_(other.generation_) {}
  Fd& operator=(Fd&& other) noexcept;
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  std::uint32_t generation_ = 0;
};

// Whether the process has used three quarters of the descriptors that it may have.
bool descriptors_are_scarce();

// A process that has run out of descriptors needs a few to tell its peers so. This sets them aside,
// for as long as any copy of the result lives.
std::shared_ptr<void> reserve_descriptors();
// Frees them, if descriptors are scarce. The next call of reserve_descriptors() takes them back.
void release_reserved_descriptors();

}  // namespace accl
