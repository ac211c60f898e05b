#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "accl/types.h"

namespace accl::python {

// The two sides of one of the core's calls. A side that this rank does not use has no data.
struct Sides {
  Buffer input;
  Buffer output;
};

// Lets the short host arrays of a list share one call for each type.
class Fusion {
 public:
  // Copies in the inputs of those with at most `most_bytes`.
  Fusion(std::span<const Sides> arrays, std::size_t most_bytes);

  // The same on ranks whose lists have the same counts and types.
  const std::vector<Sides>& calls() const { return calls_; }
  // Once the calls have succeeded.
  void copy_out() const;

 private:
  struct Piece {
    Buffer output;
    const std::byte* packed;
  };

  void pack(std::span<const Sides> arrays);

  std::vector<Sides> calls_;
  std::vector<std::unique_ptr<std::byte[]>> packs_;  // NOLINT(*-c-arrays): left uninitialized.
  std::vector<Piece> pieces_;
};

// Refuses a list in which one array's output overlaps another's input or output, or a part of its
// own input. The core sees only one of the calls at a time.
void check_apart(std::span<const Sides> arrays);

}  // namespace accl::python
