#include "lists.h"

#include <string>
#include <vector>

#include "accl/reduce.h"

namespace accl::python {
namespace {

// Up to here, copying an array in and out costs less than a call of its own.
constexpr std::size_t kMostFusedOnOneHost = std::size_t{32} << 10;
constexpr std::size_t kMostFusedBetweenHosts = std::size_t{512} << 10;

Sides add_array(Call& call, py::handle array, py::handle out, Access access) {
  if (!out.is_none() && !out.is(array)) {
    return {call.add(array, Access::kRead, "array"), call.add(out, Access::kWrite, "out")};
  }
  const Buffer buffer = call.add(array, access, "array");
  Sides sides{buffer, buffer};
  if (access == Access::kWrite) sides.input.data = nullptr;
  if (access == Access::kRead) sides.output.data = nullptr;
  return sides;
}

void check_entry(const Sides& entry, const Sides& first, const Reduction* reduction) {
  const auto& [input, output] = entry;
  if (input.device != first.input.device || output.device != first.input.device) {
    refuse("the arrays of a list must all be on the host, or all on one GPU");
  }
  if (input.count != output.count || input.type != output.type) {
    refuse("out has " + std::to_string(output.count) + " elements of " +
           std::string(name_of(output.type)) + ", but array has " + std::to_string(input.count) +
           " of " + std::string(name_of(input.type)));
  }
  if (reduction == nullptr) return;
  if (!supports(input.type, reduction->op)) {
    refuse("op " + std::string(name_of(reduction->op)) + " has no meaning for " +
           std::string(name_of(input.type)));
  }
  if (reduction->op == ReduceOp::kPremulSum) {  // For the check of its factor against the type.
    const Buffer nothing{.type = input.type};
    reduce_local({&nothing, 1}, nothing, *reduction);
  }
}

}  // namespace

SidesList add_arrays(const Group& group, Call& call, py::handle arrays, py::handle out,
                     Access access, const Reduction* reduction) {
  SidesList calls;
  if (!is_list(arrays)) {
    calls.push_back(add_array(call, arrays, out, access));
    return calls;
  }
  const py::tuple inputs(py::reinterpret_borrow<py::object>(arrays));
  if (!out.is_none() && (!is_list(out) || py::len(out) != inputs.size())) {
    refuse("out must be a list of " + std::to_string(inputs.size()) + " arrays, as array is");
  }
  const py::tuple outputs(
      py::reinterpret_borrow<py::object>(out.is_none() ? py::handle(inputs) : out));

  constexpr std::uint64_t kPrime = 0x100000001b3;
  std::uint64_t digest = 0;
  std::size_t elements = 0;
  std::vector<Sides> entries;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    try {
      entries.push_back(add_array(call, inputs[index], outputs[index], access));
      check_entry(entries.back(), entries.front(), reduction);
    } catch (const std::exception&) {
      refuse("in entry " + std::to_string(index) + " of the list, " + current_reason());
    }
    const Buffer& input = entries.back().input;
    elements += input.count / call.format().item_bytes;
    for (const std::uint64_t fact :
         {std::uint64_t{input.count}, static_cast<std::uint64_t>(input.type),
          std::uint64_t{call.format().code}}) {
      digest = (digest ^ fact ^ (digest >> 32)) * kPrime;
    }
  }
  check_apart(entries);
  if (!call.on_gpu()) {
    // Lists that differ may fuse into calls that agree.
    call.terms = "on a list of " + std::to_string(entries.size()) + " arrays with " +
                 std::to_string(elements) + " elements, whose sizes and types hash to " +
                 std::to_string(digest >> 32);
    entries =
        call.fuse(entries, group.spans_hosts() ? kMostFusedBetweenHosts : kMostFusedOnOneHost);
  }
  for (const Sides& entry : entries) calls.push_back(entry);
  return calls;
}

}  // namespace accl::python
