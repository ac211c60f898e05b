#include "collectives/builder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace accl::collectives {

using plan::Action;
using plan::Engine;
using plan::Ref;
using plan::Step;

Region Region::part(int first, int count) const {
  return {advanced(place, first), {advanced(extent.first, first), count}};
}

bool Region::runs_into(const Region& next) const {
  return advanced(place, chunks()) == next.place &&
         advanced(extent.first, chunks()) == next.extent.first;
}

Builder::Builder(const plan::Shape& shape, int rank, int chunks, int fixed_cells, int scratch_cells)
    : shape_(shape), rank_(rank), next_cell_(fixed_cells) {
  plan_.chunks = chunks;
  plan_.cells = std::max(1, fixed_cells + scratch_cells);
  if (shape.compression != Compression::kNone) {
    plan_.narrow = {shape.compression, fixed_cells, plan_.cells};
  }
}

Region Builder::whole(plan::Space space, int block) const {
  const Ref start{space, block, 0};
  return {start, {start, plan_.chunks}};
}

Region Builder::scratch(const Region& like) {
  const int cell = std::exchange(next_cell_, next_cell_ + like.chunks());
  require(next_cell_ <= plan_.cells, "an algorithm stays within the scratch cells it asked for");
  return like.in_cells(rank_, cell);
}

Step& Builder::add(Action action, std::span<const Region> sources, const Region& target) {
  plan_.steps.push_back({.action = action,
                         .engine = kernel_.value_or(Engine::kCpu),
                         .extent = target.extent,
                         .target = target.place,
                         .first_source = static_cast<std::uint32_t>(plan_.sources.size()),
                         .source_count = static_cast<std::uint32_t>(sources.size())});
  for (const Region& source : sources) plan_.sources.push_back(source.place);
  return plan_.steps.back();
}

void Builder::stage(const Region& input, const Region& cells) {
  if (input.empty()) return;
  const bool in_one_pass = alters_input() && (kernel_ || !shape_.on_device);
  if (!in_one_pass) copy(input, cells);
  const std::span source(in_one_pass ? &input : &cells, 1);
  if (shape_.premultiply) add(Action::kScale, source, cells);
  if (divides_input_) reduce(source, cells, plan::Division::kEarly);
}

void Builder::copy(const Region& source, const Region& target) {
  if (target.empty() || source.place == target.place) return;
  Step& step = add(Action::kCopy, {&source, 1}, target);
  if (kernel_ || !shape_.on_device) return;
  if (!source.in_slot()) {
    step.engine = Engine::kFromDevice;
  } else if (!target.in_slot()) {
    step.engine = Engine::kToDevice;
  }
}

void Builder::reduce(std::span<const Region> sources, const Region& target,
                     plan::Division division) {
  if (target.empty()) return;
  Step& step = add(Action::kReduce, sources, target);
  step.division = division;
  if (!kernel_ && shape_.on_device && !target.in_slot()) step.engine = Engine::kToDevice;
}

void Builder::signal(int channel) { add(Action::kSignal, {}, {}).channel = channel; }

void Builder::wait(int peer, int channel, const plan::Extent& extent) {
  if (peer == rank_) return;
  Step& step = add(Action::kWait, {}, {{}, extent});
  step.peer = peer;
  step.channel = channel;
}

void Builder::send(int peer, const Region& source) {
  if (source.empty()) return;
  Step& step = add(Action::kSend, {&source, 1}, {{}, source.extent});
  step.engine = Engine::kNetwork;
  step.peer = peer;
  step.channel = sends_to_[peer]++;
}

void Builder::receive(int peer, const Region& target) {
  if (target.empty()) return;
  Step& step = add(Action::kReceive, {}, target);
  step.engine = Engine::kNetwork;
  step.peer = peer;
  step.channel = receives_from_[peer]++;
}

// A copy engine pays for each copy, so neighbours in memory become one.
void Builder::join_copies() {
  std::vector<Step> joined;
  for (const Step& step : plan_.steps) {
    const auto follows = [&](const Step& last) {
      const auto source = [&](const Step& of) { return plan_.sources[of.first_source]; };
      return last.action == Action::kCopy && last.engine == step.engine &&
             Region{last.target, last.extent}.runs_into({step.target, step.extent}) &&
             advanced(source(last), last.extent.chunks) == source(step);
    };
    if (step.action == Action::kCopy && !joined.empty() && follows(joined.back())) {
      joined.back().extent.chunks += step.extent.chunks;
    } else {
      joined.push_back(step);
    }
  }
  plan_.steps = std::move(joined);
}

plan::Plan Builder::finish(bool hears_all_hosts) {
  std::ranges::stable_sort(plan_.steps, {}, [](const Step& step) { return batch_of(step.engine); });
  join_copies();
  plan_.hears_all_hosts = hears_all_hosts;
  return std::move(plan_);
}

}  // namespace accl::collectives
