#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "accl/types.h"
#include "job.h"
#include "team.h"

namespace accl::bench {

// One rank's arguments. A buffer that the rank has no use for is empty.
struct Arguments {
  Call call = Call::kAllReduce;
  Buffer input;
  Buffer output;
  std::vector<Buffer> input_blocks;  // One for each rank, in the uneven all-to-all.
  std::vector<Buffer> output_blocks;
  Reduction reduction;
  int root = 0;
  void* stream = nullptr;
};

// One rank's handle on the library that is measured.
class Library {
 public:
  Library() = default;
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  virtual ~Library() = default;

  // Returns what makes the call once. `arguments` must outlive it.
  virtual std::function<void()> bind(const Arguments& arguments) = 0;
  // Makes those calls as one group.
  virtual void group(const std::function<void()>& calls) = 0;
  // For as long as the library lasts.
  virtual void register_buffer(const Buffer& buffer) = 0;
  // Throws what went wrong on the stream, if anything did.
  virtual void check() = 0;
};

// Joins the group. Every rank calls it, on its own thread.
using Connect = std::function<std::unique_ptr<Library>(Team& team, int thread)>;

Connect load_accl(const Job& job);
Connect load_nccl(const Job& job);

}  // namespace accl::bench
