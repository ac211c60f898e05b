#include "plan/machine.h"

#include <algorithm>
#include <charconv>
#include <memory>
#include <span>

#include "base/error.h"

namespace accl::plan {
namespace {

constexpr int kMostListed = 256;
constexpr int kLargestNumber = 4095;

[[noreturn]] void refuse(std::string_view part, std::string_view why) {
  constexpr std::size_t kMostShown = 80;
  fail(ErrorCode::kInvalidArgument, "the description of the machine (ACCL_MACHINE) has \"",
       part.substr(0, kMostShown), "\", ", why, "; `accl topo --setting` prints a good one");
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

int number(std::string_view text, int least, int most) {
  int value = 0;
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  if (error != std::errc() || end != last || value < least || value > most) {
    refuse(text, concat("which is not a number from ", least, " to ", most));
  }
  return value;
}

}  // namespace

Machine::Machine(std::string_view text) {
  if (text.empty()) return;
  const std::vector<std::string_view> items = split(text, ';');
  if (items[0] != "v1") refuse(items[0], "which is not a version that this ACCL reads");
  for (const std::string_view item : std::span(items).subspan(1)) {
    if (item == "assumed") {
      assumed_ = true;
    } else if (item.starts_with("gpu=")) {
      read_gpu(item.substr(item.find('=') + 1));
    } else if (item.starts_with("link=")) {
      read_link(item.substr(item.find('=') + 1));
    } else {
      refuse(item, "which is not a GPU or a link");
    }
  }
}

void Machine::read_gpu(std::string_view fields) {
  const std::vector<std::string_view> parts = split(fields, ',');
  if (parts.size() != 4) refuse(fields, "which is not BUS,NUMA,SWITCH_LANES,NICS");
  if (gpus_.size() == kMostListed)
    refuse(fields, concat("past the limit of ", kMostListed, " GPUs"));
  Gpu gpu{std::string(parts[0]), number(parts[1], -1, kLargestNumber),
          number(parts[2], 0, kLargestNumber)};
  for (const std::string_view nic : split(parts[3], '+')) {
    if (!nic.empty()) gpu.nics.emplace_back(nic);
  }
  gpus_.push_back(std::move(gpu));
  lanes_.emplace_back(kMostListed);
}

void Machine::read_link(std::string_view fields) {
  const std::vector<std::string_view> parts = split(fields, ':');
  const std::vector<std::string_view> ends = split(parts[0], '-');
  if (parts.size() != 2 || ends.size() != 2) refuse(fields, "which is not A-B:LANES");
  const int last = static_cast<int>(gpus_.size()) - 1;
  const int a = number(ends[0], 0, last);
  const int b = number(ends[1], 0, last);
  lanes_[a][b] = lanes_[b][a] = number(parts[1], 1, kLargestNumber);
}

std::optional<int> Machine::find(std::string_view bus) const {
  const auto found = std::ranges::find(gpus_, bus, &Gpu::bus);
  if (bus.empty() || found == gpus_.end()) return {};
  return static_cast<int>(found - gpus_.begin());
}

Wire Machine::wire(int a, int b) const {
  const int through_switch = std::min(gpus_[a].switch_lanes, gpus_[b].switch_lanes);
  const int lanes = through_switch != 0 ? through_switch : lanes_[a][b];
  return {true, static_cast<std::uint8_t>(std::min(lanes, kMostLanes)), through_switch != 0,
          lanes == 0 && are_far(gpus_[a].numa_node, gpus_[b].numa_node)};
}

}  // namespace accl::plan
