#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "accl/export.h"
#include "accl/types.h"

namespace accl {

namespace runtime {
class Completion;
}

// What a transfer's bytes stand for, if they are not elements of a DataType. Its buffer then has
// type kUInt8, and a send and its receive must have the same code.
struct Format {
  static constexpr std::uint32_t kNumbers = 0;
  static constexpr std::uint32_t kObject = 1;  // A serialized object.
  static constexpr std::uint32_t kCodes = 1U << 24;

  std::uint32_t code = kNumbers;  // Others are the caller's to choose, such as a type's hash.
  std::size_t item_bytes = 1;     // Messages are counted in items of this size.
};

// A host message, as its sender passed it.
struct Message {
  int source = 0;
  int tag = 0;
  std::size_t count = 0;
  std::size_t bytes = 0;
  DataType type = DataType::kUInt8;
  std::uint32_t format = Format::kNumbers;
  std::shared_ptr<void> data;  // Of a receive that had no buffer.
};

// A call that may still be running. Copies share it; dropping every copy does not cancel it, so
// its buffers must outlive it regardless. All methods may be called from any thread.
//
// A CUDA call completes once its stream has written the output, or as soon as it fails. One that
// was captured in a graph is complete from the start: replays report through Communicator::error.
class ACCL_API Work {
 public:
  Work() = default;  // Already complete.
  explicit Work(std::shared_ptr<runtime::Completion> completion);

  bool done() const;
  // Whether error() would give one. Unlike that, it does not count as having seen the error.
  bool failed() const;
  // Blocks until the call completes, and throws its error. A host transfer can time out only while
  // something waits for it.
  void wait() const;
  // As wait(), but returns false after `limit`, leaving the call running.
  bool wait_for(std::chrono::milliseconds limit) const;
  // Null while the call runs, and after it has succeeded.
  std::exception_ptr error() const;
  // The rank whose message a completed host receive took; otherwise -1.
  int source() const;
  // What a completed host receive or probe found. A batch has it if it holds only one of those.
  std::optional<Message> message() const;
  // Completes a call of host receives or probes that no message has matched, and leaves its buffers
  // as they were. Returns false for any other call, which goes on.
  bool cancel() const;
  bool cancelled() const;
  // Blocks until one of the calls is done, and returns the index of the first that is. Returns none
  // after `limit`, or if there are no calls. They may be of different groups. It throws no call's
  // error, and a transfer's timeout starts anew with each such wait.
  static std::optional<std::size_t> wait_any(std::span<const Work> works,
                                             std::optional<std::chrono::milliseconds> limit = {});

  // Runs `callback` with error() on completion: here if done(), otherwise on the thread that is
  // moving data. It must not block, throw, call CUDA or ACCL, or own the last reference to a
  // Communicator: hand such work to another thread. It counts as a wait, unless `waits` is false.
  void then(std::function<void(std::exception_ptr)> callback, bool waits = true) const;

 private:
  std::shared_ptr<runtime::Completion> completion_;
};

}  // namespace accl
