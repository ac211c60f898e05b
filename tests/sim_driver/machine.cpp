#include "machine.h"

#include <cstdlib>
#include <sstream>
#include <string_view>
#include <utility>

namespace sim {
namespace {

std::string variable(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
  return parts;
}

Machine read_machine() {
  Machine machine{.links = split_at_commas(variable("SIM_CUDA_LINKS", "X")),
                  .multiprocessors = std::stoi(variable("SIM_CUDA_SMS", "12")),
                  .hardware_queues = std::stoul(variable("CUDA_DEVICE_MAX_CONNECTIONS", "8")),
                  .seed = static_cast<unsigned>(std::stoul(variable("SIM_CUDA_SEED", "0")))};
  std::string all;
  for (std::size_t gpu = 0; gpu < machine.links.size(); ++gpu) all += std::to_string(gpu) + ',';
  for (const std::string& word : split_at_commas(variable("CUDA_VISIBLE_DEVICES", all))) {
    const int gpu = std::stoi(word);
    if (gpu < 0 || std::cmp_greater_equal(gpu, machine.links.size())) break;
    machine.visible.push_back(gpu);
  }
  return machine;
}

}  // namespace

const Machine& Machine::get() {
  static const Machine& machine = *new Machine(read_machine());
  return machine;
}

bool Machine::has_peer_access(int gpu, int other) const {
  return std::string_view("NPL").find(links[gpu][other]) != std::string_view::npos;
}

}  // namespace sim
