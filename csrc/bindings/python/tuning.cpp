#include "accl/tuning.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bind.h"
#include "group.h"

// Each function takes a Group, or the capsule in which the torch adapter lends its Communicator.
namespace accl::python {
namespace {

using py::literals::operator""_a;

template <typename Action>
void use_core(py::handle target, const Action& action) {
  if (py::isinstance<Group>(target)) {
    target.cast<Group&>().use(action);
    return;
  }
  auto* lent = static_cast<Communicator*>(PyCapsule_GetPointer(target.ptr(), "accl.Communicator"));
  if (lent == nullptr) throw py::error_already_set();
  without_gil([&] { action(*lent); });
}

template <typename Number>
void read_field(py::handle rule, const char* name, Number& number, Number least) {
  const py::object value = rule.attr(name);
  if (value.is_none()) return;
  const std::int64_t count = read_count(value, name);
  if (std::cmp_less(count, least) || !std::in_range<Number>(count)) {
    refuse(std::string(name) + " cannot be " + std::to_string(count));
  }
  number = static_cast<Number>(count);
}

Rule rule_from(py::handle object) {
  Rule rule{.collective = collective_named(std::string(py::str(object.attr("collective")))),
            .on_device = read_flag(object.attr("cuda"))};
  if (const py::object name = object.attr("algorithm"); !name.is_none()) {
    rule.algorithm = py::str(name);
  }
  read_field<std::size_t>(object, "min_bytes", rule.min_bytes, 0);
  read_field<std::size_t>(object, "max_bytes", rule.max_bytes, 0);
  read_field<std::size_t>(object, "slice_bytes", rule.knobs.slice_bytes, 1);
  read_field<std::uint32_t>(object, "channels", rule.knobs.channels, 1);
  read_field<std::uint32_t>(object, "connections", rule.knobs.connections, 1);
  read_field<std::size_t>(object, "socket_buffer_bytes", rule.knobs.socket_buffer_bytes, 1);
  return rule;
}

template <typename Value>
py::object none_if(const Value& value, const Value& unset = {}) {
  return value == unset ? py::none() : py::cast(value);
}

py::list list_rules(const std::vector<Rule>& rules) {
  py::list listed;
  for (const auto& [collective, on_device, min_bytes, max_bytes, algorithm, knobs] : rules) {
    listed.append(py::dict(
        "collective"_a = name_of(collective), "cuda"_a = on_device, "min_bytes"_a = min_bytes,
        "max_bytes"_a = none_if(max_bytes, Rule::kNoLimit), "algorithm"_a = none_if(algorithm),
        "slice_bytes"_a = none_if(knobs.slice_bytes), "channels"_a = none_if(knobs.channels),
        "connections"_a = none_if(knobs.connections),
        "socket_buffer_bytes"_a = none_if(knobs.socket_buffer_bytes)));
  }
  return listed;
}

py::dict shape_fields(const ClusterShape& shape) {
  return py::dict("hosts"_a = shape.hosts, "cpu"_a = shape.cpu, "transport"_a = shape.transport,
                  "gpus"_a = shape.gpus);
}

py::list list_candidates(py::handle target, const std::string& collective, py::handle nbytes,
                         bool cuda, const std::string& dtype, py::handle op) {
  const Collective named = collective_named(collective);
  const std::int64_t bytes = read_count(nbytes, "nbytes");
  const DataType type = type_named(dtype);
  const ReduceOp reduction = read_op(op);
  std::vector<Candidate> found;
  use_core(target, [&](Communicator& core) {
    found = core.candidates(named, bytes, cuda, type, reduction);
  });
  py::list listed;
  for (const Candidate& one : found) {
    listed.append(py::dict("algorithm"_a = one.algorithm, "seconds"_a = one.seconds,
                           "slice_bytes"_a = one.slice_bytes, "channels"_a = one.channels,
                           "most_channels"_a = one.most_channels, "in_kernel"_a = one.in_kernel,
                           "uses_tcp"_a = one.uses_tcp));
  }
  return listed;
}

void set_rules_of(py::handle target, py::handle objects) {
  std::vector<Rule> rules;
  std::optional<std::string> fault;
  try {
    for (const py::handle object : objects) rules.push_back(rule_from(object));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fault = py::str(error.value());
  } catch (const Error& error) {
    fault = error.what();
  }
  use_core(target, [&](Communicator& core) {
    // The call that the other ranks' set_rules begins with.
    if (fault) core.reject(Collective::kAllGather, "set_rules: " + *fault);
    core.set_rules(std::move(rules));
  });
}

}  // namespace

void bind_tuning(py::module_& module) {
  module.def("candidates", list_candidates);
  module.def("set_rules", set_rules_of);
  module.def("rules", [](py::handle target) {
    std::vector<Rule> rules;
    use_core(target, [&](Communicator& core) { rules = core.rules(); });
    return list_rules(rules);
  });
  module.def("cluster_shape", [](py::handle target, py::handle device) {
    const int ordinal = device.is_none() ? kHostMemory : read_int(device, "device");
    ClusterShape shape;
    use_core(target, [&](Communicator& core) { shape = core.cluster_shape(ordinal); });
    return shape_fields(shape);
  });
  module.def("parse_profile", [](const py::bytes& bytes) {
    const Profile profile = parse_profile(std::string_view(bytes));
    py::list clusters;
    for (const auto& [shape, rules] : profile.clusters) {
      clusters.append(py::make_tuple(shape_fields(shape), list_rules(rules)));
    }
    return clusters;
  });
  module.def("profile_path", [] { return py::bytes(profile_path()); });
  module.attr("PROFILE_VERSION") = Profile::kVersion;
  module.attr("MOST_PROFILE_BYTES") = Profile::kMostBytes;
}

}  // namespace accl::python
