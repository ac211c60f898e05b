#include "method.h"

#include <algorithm>

#include "arguments.h"

namespace accl::python {
namespace {

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

Method::Method(py::handle type, const char* name, const char* doc,
               std::vector<Parameter> positional, const std::vector<Parameter>& keyword_only,
               Entry entry)
    : parameters_(std::move(positional)), most_positional_(parameters_.size()) {
  parameters_.insert(parameters_.end(), keyword_only.begin(), keyword_only.end());
  // inspect.signature reads a docstring that starts in this form.
  doc_ = std::string(name) + "($self, /";
  for (const Parameter& parameter : parameters_) {
    doc_.append(names_.size() == most_positional_ ? ", *, " : ", ").append(parameter.name);
    if (parameter.fallback) doc_.append("=").append(std::string(py::repr(parameter.fallback)));
    names_.push_back(checked(PyUnicode_InternFromString(parameter.name)));
  }
  doc_.append(")\n--\n\n").append(doc);
  definition_ = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)),
                 METH_FASTCALL | METH_KEYWORDS, doc_.c_str()};
  type.attr(name) =
      checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition_));
}

std::size_t Method::index_of(PyObject* keyword) const {
  for (std::size_t i = 0; i < names_.size(); ++i) {
    if (names_[i].ptr() == keyword) return i;
  }
  for (std::size_t i = 0; i < names_.size(); ++i) {
    if (names_[i].equal(py::handle(keyword))) return i;
  }
  refuse("there is no argument " + std::string(py::repr(keyword)));
}

void Method::read(PyObject* const* arguments, Py_ssize_t positional, PyObject* keywords,
                  std::span<py::handle> values) const {
  if (static_cast<std::size_t>(positional) > most_positional_) {
    refuse("at most " + std::to_string(most_positional_) + " arguments may be positional");
  }
  std::copy_n(arguments, positional, values.begin());
  for (Py_ssize_t k = 0; keywords != nullptr && k < PyTuple_GET_SIZE(keywords); ++k) {
    const std::size_t i = index_of(PyTuple_GET_ITEM(keywords, k));
    if (values[i]) refuse(std::string(parameters_[i].name) + " is given twice");
    values[i] = arguments[positional + k];
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i]) values[i] = parameters_[i].fallback;
    if (!values[i]) refuse(std::string(parameters_[i].name) + " is missing");
  }
}

py::dict Method::by_name(std::span<const py::handle> values) const {
  py::dict named;
  for (std::size_t i = 0; i < values.size(); ++i) named[names_[i]] = values[i];
  return named;
}

void set_error(const Error& error) {
  const py::tuple classes = py::module_::import("accl.errors").attr("BY_CODE");
  // A message may quote a setting or a host name, which need not be UTF-8.
  const auto text = py::bytes(error.what()).attr("decode")("utf-8", "replace");
  const py::object kind = classes[static_cast<std::size_t>(error.code())];
  const py::object raised = kind(text);
  py::list ranks;
  for (const int rank : error.ranks()) ranks.append(rank);
  raised.attr("ranks") = py::tuple(ranks);
  py::list global_ranks;
  for (const int rank : error.global_ranks()) global_ranks.append(rank);
  raised.attr("global_ranks") = py::tuple(global_ranks);
  py::set_error(kind, raised);
}

}  // namespace accl::python
