#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <unordered_map>

#include "plan/plan.h"

namespace accl::collectives {

// Some chunks of the message, and where they are.
struct Region {
  plan::Ref place;
  plan::Extent extent;

  int chunks() const { return extent.chunks; }
  bool empty() const { return extent.chunks == 0; }
  bool in_slot() const { return is_slot(place.space); }
  Region part(int first, int count) const;
  // The same chunks, in `owner`'s slot from `cell` on.
  Region in_cells(int owner, int cell) const { return {{plan::Space::kSlot, owner, cell}, extent}; }
  Region on_gpu(int owner, int cell) const {
    return {{plan::Space::kGpuSlot, owner, cell}, extent};
  }
  // The same chunks of `owner`'s registered buffer.
  Region of(int owner) const { return {{place.space, place.index, place.chunk, owner}, extent}; }
  // Whether `next` holds the chunks that follow these, in the memory that follows.
  bool runs_into(const Region& next) const;
};

// Writes one rank's plan. Steps on empty regions are left out.
class Builder {
 public:
  // A slot has `fixed_cells` that the algorithm numbers itself, then `scratch_cells`. If the shape
  // has a compression, those are narrow.
  Builder(const plan::Shape& shape, int rank, int chunks, int fixed_cells, int scratch_cells);

  const plan::Shape& shape() const { return shape_; }
  int rank() const { return rank_; }
  int cells() const { return plan_.cells; }
  // For a plan that finds out late how many cells its busiest rank needs.
  void widen(int cells) { plan_.cells = std::max(plan_.cells, cells); }

  Region input(int block) const { return whole(plan::Space::kInput, block); }
  Region output(int block) const { return whole(plan::Space::kOutput, block); }
  // Cells of this rank's slot that nothing else uses, for the chunks of `like`.
  Region scratch(const Region& like);

  // The steps from here on are a kernel's.
  void use_kernel(plan::Engine engine) { kernel_ = engine; }
  // If the shape guards its range, staging divides the input, so that any partial sum fits.
  void divide_input() { divides_input_ = shape_.guard_range; }
  bool divides_input() const { return divides_input_; }
  plan::Division last_division() const {
    return divides_input_ ? plan::Division::kLate : plan::Division::kWhole;
  }

  bool alters_input() const { return shape_.premultiply || divides_input_; }
  // Whether the input has to pass through a slot before the CPU or the network may read it.
  bool stages_input() const { return shape_.on_device || alters_input(); }
  // Copies input into cells, and alters it if it must.
  void stage(const Region& input, const Region& cells);

  // Does nothing if the two are the same place.
  void copy(const Region& source, const Region& target);
  void reduce(std::span<const Region> sources, const Region& target, plan::Division division);
  // Says that the reduce step just written is a duplicate (plan::Step).
  void mark_duplicate() { plan_.steps.back().duplicate = true; }
  void signal(int channel);
  // With an extent, the wait is skipped for slices that hold none of it.
  void wait(int peer, int channel, const plan::Extent& extent = {});
  void send(int peer, const Region& source);
  void receive(int peer, const Region& target);

  plan::Plan finish(bool hears_all_hosts);

 private:
  Region whole(plan::Space space, int block) const;
  plan::Step& add(plan::Action action, std::span<const Region> sources, const Region& target);
  void join_copies();

  plan::Shape shape_;
  int rank_;
  int next_cell_;
  std::optional<plan::Engine> kernel_;
  bool divides_input_ = false;
  plan::Plan plan_;
  std::unordered_map<int, int> sends_to_;
  std::unordered_map<int, int> receives_from_;
};

}  // namespace accl::collectives
