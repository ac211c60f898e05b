// Collectives of byte strings whose lengths only their senders know, for comm/objects.py: one call
// for the lengths, and one for the bytes. They are here so that no signal handler runs in between.

#include <algorithm>
#include <numeric>
#include <vector>

#include "bind.h"
#include "group.h"

namespace accl::python {
namespace {

using enum Collective;

// `inputs` and `outputs` have a buffer for each rank that this one sends to or hears from.
void run_exchange(Communicator& core, Collective collective, int root, Blocks inputs,
                  Blocks outputs, const CallOptions& options) {
  if (collective == kAllGather) {
    core.all_gather(inputs.front(), outputs, options);
  } else if (collective == kGather) {
    core.gather(inputs.front(), outputs, root, options);
  } else if (collective == kScatter) {
    core.scatter(inputs, outputs.front(), root, options);
  } else if (collective == kBroadcast) {
    core.broadcast(inputs.empty() ? Buffer() : inputs.front(), outputs.front(), root, options);
  } else {
    core.all_to_all(inputs, outputs, options);
  }
}

std::vector<Buffer> one_each(std::vector<std::uint64_t>& lengths) {
  std::vector<Buffer> buffers;
  buffers.reserve(lengths.size());
  for (std::uint64_t& length : lengths) buffers.push_back({&length, 1, DataType::kUInt64});
  return buffers;
}

// An uneven all_gather connects every pair of ranks, which costs more than some padding.
std::size_t padded_length(const std::vector<std::uint64_t>& lengths) {
  constexpr std::size_t kAlwaysWorthIt = 1024;
  const std::size_t longest = std::ranges::max(lengths);
  const std::size_t mean = std::reduce(lengths.begin(), lengths.end()) / lengths.size();
  return longest <= kAlwaysWorthIt + mean + (mean / 4) ? longest : 0;
}

// `pack(root)` gives the list of bytes objects that this rank sends. Returns those that it gets.
py::list exchange(Group& group, const std::string& name, py::handle pack, py::handle root_argument,
                  py::handle timeout) {
  const Collective collective = collective_named(name);
  CallOptions options;
  int root = 0;
  py::list payloads;
  try {
    options.timeout = read_timeout(timeout);
    root = read_root(root_argument, group.size());
    payloads = pack(root);
  } catch (...) {
    group.reject(collective);
  }
  std::vector<Buffer> inputs;
  std::vector<std::uint64_t> sent;
  for (const py::handle payload : payloads) {
    const auto owner = py::reinterpret_borrow<py::bytes>(payload);
    const std::string_view bytes = owner;
    inputs.push_back({const_cast<char*>(bytes.data()), bytes.size()});
    sent.push_back(bytes.size());
  }
  std::size_t senders = collective == kBroadcast || collective == kScatter ? 1 : group.size();
  if (collective == kGather && group.rank() != root) senders = 0;
  std::vector<std::uint64_t> lengths(senders);
  group.use([&](Communicator& core) {
    run_exchange(core, collective, root, one_each(sent), one_each(lengths), options);
  });

  const std::size_t padded = collective == kAllGather ? padded_length(lengths) : 0;
  std::vector<char> own;
  if (padded != 0) {
    own.resize(padded);
    std::copy_n(static_cast<const char*>(inputs.front().data), sent.front(), own.data());
    inputs.front() = {own.data(), padded};
  }
  py::list received;
  std::vector<Buffer> outputs;
  for (const std::uint64_t length : lengths) {
    const std::size_t room = std::max<std::size_t>(padded, length);
    const py::bytes bytes(nullptr, room);  // Unpickling ignores what follows a pickle.
    outputs.push_back({PyBytes_AS_STRING(bytes.ptr()), room});
    received.append(bytes);
  }
  options.uneven = padded == 0;
  group.use(
      [&](Communicator& core) { run_exchange(core, collective, root, inputs, outputs, options); });
  return received;
}

}  // namespace

void bind_exchange(py::class_<Group>& type) { type.def("_exchange", exchange); }

}  // namespace accl::python
