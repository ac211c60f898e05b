#pragma once

#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "group.h"
#include "method.h"

// Makes a Communicator's method from a function that reads its arguments, as Group::run describes.
namespace accl::python {

template <typename Start, typename... Handles>
constexpr std::size_t count_arguments(Start (*)(Group&, Call&, Handles...)) {
  return sizeof...(Handles);
}

// Python has checked the type, which pybind11's cast would look up again in two tables.
inline Group& group_of(PyObject* self) {
  const auto* instance = reinterpret_cast<const py::detail::instance*>(self);
  if (instance->simple_layout && instance->simple_holder_constructed) {
    return *static_cast<Group*>(instance->simple_value_holder[0]);
  }
  return py::handle(self).cast<Group&>();
}

// The method that calls kPrepare with its own arguments, and also takes the common Keywords.
template <auto kPrepare>
struct Binding {
  static constexpr std::size_t kOwn = count_arguments(kPrepare);
  static inline const Method* method = nullptr;
  static inline std::optional<Collective> collective;
  static inline bool reduces_scalars = false;

  static PyObject* enter(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                         PyObject* keywords) {
    return call_from_python([&] {
      auto& group = group_of(self);
      std::array<py::handle, kOwn + 3> values;
      try {
        method->read(arguments, positional, keywords, values);
      } catch (...) {
        group.reject(collective);
      }
      if (reduces_scalars && is_scalar(values[0])) {
        const py::dict named = method->by_name(values);
        // Only the root of a reduce sees `out`, so that cannot decide between the two ways.
        const bool has_root = collective == Collective::kReduce;
        if (named["out"].is_none() ||
            (has_root && named["factor"].is_none() && named["async_op"].ptr() == Py_False)) {
          return py::handle(self).attr("_reduce_scalar")(method->name(), **named);
        }
      }
      const auto prepare = [&]<std::size_t... kIndex>(Call& call, std::index_sequence<kIndex...>) {
        return kPrepare(group, call, values[kIndex]...);
      };
      return group.run(collective, {values[kOwn], values[kOwn + 1], values[kOwn + 2]},
                       [&](Call& call) { return prepare(call, std::make_index_sequence<kOwn>()); });
    });
  }
};

template <auto kPrepare>
void define(py::handle type, const char* name, std::optional<Collective> collective,
            const char* doc, std::vector<Parameter> positional,
            std::vector<Parameter> keyword_only = {}) {
  keyword_only.insert(
      keyword_only.end(),
      {{"async_op", py::bool_(false)}, {"stream", py::none()}, {"timeout", py::none()}});
  Binding<kPrepare>::collective = collective;
  Binding<kPrepare>::method =
      new Method(type, name, doc, std::move(positional), keyword_only, Binding<kPrepare>::enter);
}

inline Parameter none_by_default(const char* name) { return {name, py::none()}; }

}  // namespace accl::python
