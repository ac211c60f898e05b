#pragma once

#include <compare>
#include <span>
#include <string>

#include "base/error.h"
#include "plan/plan.h"
#include "plan/topology.h"

namespace accl::plan::checker {

// A step of a rank. Step -1 is the start of the slice.
struct Event {
  int rank = 0;
  int step = -1;

  bool operator==(const Event&) const = default;
};

// A chunk of the message, named alike on all ranks. A flow is the blocks that share their data, and
// so their size: one for all_reduce, one a rank for all_gather, one a pair for all_to_all.
struct Piece {
  int flow = 0;
  int chunk = 0;

  Piece after(int chunks) const { return {flow, chunk + chunks}; }
  auto operator<=>(const Piece&) const = default;
};

// The plans under check, and what the collective means.
struct Subject {
  std::span<const Shape> shapes;
  const Topology& topology;
  std::span<const Plan> plans;
  bool aliased = false;  // Whether input and output share memory wherever a caller may let them.

  const Shape& shape() const { return shapes.front(); }
  int ranks() const { return topology.size(); }
  int chunks() const { return plans.front().chunks; }
  int step_count(int rank) const { return static_cast<int>(plans[rank].steps.size()); }
  const Step& step(Event event) const { return plans[event.rank].steps[event.step]; }
  std::span<const Ref> sources(Event event) const {
    return plans[event.rank].sources_of(step(event));
  }

  // The blocks that an extent may name.
  int blocks(int rank, Space space) const;
  // False for a broadcast's input and a reduce's output, except on the root.
  bool has_memory(int rank, Space space) const;
  Piece piece(int rank, const Ref& ref) const;
  Piece first_piece(Event event) const { return piece(event.rank, step(event).extent.first); }
  // The rank whose input makes a piece, in a collective that does not reduce.
  int origin(const Piece& piece) const;

  // Numbers every chunk and cell of memory. Aliases get the same number.
  int location(int rank, Ref ref) const;
  int location_count() const { return ranks() * locations_per_rank(); }

  template <typename... Parts>
  [[noreturn]] void reject(Event event, const Parts&... parts) const {
    fail(ErrorCode::kInternal, "faulty plan", aliased ? " in place: " : ": ", name(event), " ",
         parts...);
  }
  // As "rank 3, step 7 (send)".
  std::string name(Event event) const;

 private:
  bool has_block_per_rank(Space space) const;
  int buffer_locations(Space space) const;
  int locations_per_rank() const;
};

// As "chunk 2 of input block 0".
std::string describe(const Ref& ref);

}  // namespace accl::plan::checker
