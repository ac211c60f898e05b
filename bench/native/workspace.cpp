#include "workspace.h"

#include <algorithm>
#include <cstring>

namespace accl::bench {
namespace {

std::vector<Buffer> split(Buffer block, std::span<const std::size_t> counts) {
  std::vector<Buffer> blocks;
  for (const std::size_t count : counts) {
    block.count = count;
    blocks.push_back(block);
    block.data = static_cast<std::byte*>(block.data) + block.bytes();
  }
  return blocks;
}

}  // namespace

Workspace::Workspace(const Job& job, int thread, Device& device)
    : job_(job), thread_(thread), device_(device) {
  std::size_t input_bytes = 1;
  std::size_t output_bytes = 1;
  for (const Trial& trial : job.trials) {
    const Layout& layout = trial.layouts[thread];
    const std::size_t element = size_of(trial.type);
    if (!trial.in_place) input_bytes = std::max(input_bytes, layout.input_count * element);
    output_bytes = std::max(output_bytes, (layout.extent + job.guard) * element);
  }
  input_ = device.allocate(input_bytes);
  output_ = device.allocate(output_bytes);
  const int gpu = job.placements[thread].gpu;
  allocations_ = {{{input_, input_bytes, DataType::kUInt8, gpu},
                   {output_, output_bytes, DataType::kUInt8, gpu}}};
}

Arguments Workspace::arguments(const Trial& trial) const {
  const Layout& layout = trial.layouts[thread_];
  const auto buffer = [&](std::byte* base, std::size_t offset, std::size_t count) {
    return Buffer{base + offset * size_of(trial.type), count, trial.type,
                  job_.placements[thread_].gpu};
  };
  const Buffer input =
      buffer(trial.in_place ? output_ : input_, layout.input_offset, layout.input_count);
  const Buffer output = buffer(output_, layout.output_offset, layout.output_count);
  return {.call = job_.call,
          .input = input,
          .output = output,
          .input_blocks = split(input, layout.send_counts),
          .output_blocks = split(output, layout.receive_counts),
          .reduction = {.op = trial.op, .factor = layout.factor, .compression = job_.compression},
          .root = trial.root,
          .stream = device_.stream()};
}

void Workspace::fill(const Trial& trial, std::size_t shift) {
  const std::size_t used = trial.layouts[thread_].extent + job_.guard;
  device_.set(output_, job_.poison, used * size_of(trial.type));

  const Buffer input = arguments(trial).input;
  auto* data = static_cast<std::byte*>(input.data);
  const std::vector<std::byte> first = period(trial, job_.rank_of(thread_), shift);
  std::size_t done = std::min(first.size(), input.bytes());
  if (done > 0) device_.write(data, std::span(first).first(done));
  for (; done < input.bytes(); done *= 2) {
    device_.copy(data + done, data, std::min(done, input.bytes() - done));
  }
  device_.synchronize();
}

std::size_t Workspace::count_wrong(const Trial& trial, std::size_t shift) {
  const Layout& layout = trial.layouts[thread_];
  const std::size_t element = size_of(trial.type);
  const std::vector<std::byte> poison(element, static_cast<std::byte>(job_.poison));
  std::size_t wrong =
      count_differing(output_ + layout.extent * element, job_.guard, element, poison);
  const std::byte* data = output_ + layout.output_offset * element;
  for (const Segment& segment : layout.expected) {
    wrong += count_differing(data, segment.count, element,
                             period(trial, segment.row, segment.phase + shift));
    data += segment.count * element;
  }
  return wrong;
}

std::vector<std::byte> Workspace::period(const Trial& trial, std::size_t row,
                                         std::size_t phase) const {
  const std::size_t element = size_of(trial.type);
  std::vector<std::byte> bytes(job_.period * element);
  const std::byte* start = job_.patterns.data() + trial.pattern_offset + row * bytes.size();
  std::rotate_copy(start, start + phase % job_.period * element, start + bytes.size(),
                   bytes.begin());
  return bytes;
}

std::size_t Workspace::count_differing(const std::byte* data, std::size_t count,
                                       std::size_t element, std::span<const std::byte> period) {
  const std::size_t total = count * element;
  const std::size_t window = Device::kMostBytesMoved / period.size() * period.size();
  std::size_t wrong = 0;
  for (std::size_t done = 0; done < total; done += window) {
    auto rest = device_.read(data + done, std::min(window, total - done));
    while (!rest.empty()) {
      const std::size_t bytes = std::min(rest.size(), period.size());
      if (std::memcmp(rest.data(), period.data(), bytes) != 0) {
        for (std::size_t at = 0; at < bytes; at += element) {
          wrong += std::memcmp(&rest[at], &period[at], element) != 0 ? 1 : 0;
        }
      }
      rest = rest.subspan(bytes);
    }
  }
  return wrong;
}

}  // namespace accl::bench
