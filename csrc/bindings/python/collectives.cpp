// Communicator's calls. comm/_core.pyi has their types, and docs/python.md their meaning.

#include <array>
#include <utility>
#include <vector>

#include "bind.h"
#include "group.h"
#include "method.h"

namespace accl::python {
namespace {

using py::handle;
using enum Access;

// The core takes a single buffer as equal blocks, which a list of one must not be mistaken for.
Buffers add_blocks(const Group& group, Call& call, handle arrays, Access access, const char* name,
                   handle splits = Py_None) {
  Buffers blocks = call.add_blocks(arrays, access, name, splits);
  const bool whole =
      splits.is_none() && !PyList_Check(arrays.ptr()) && !PyTuple_Check(arrays.ptr());
  if (!whole && std::ssize(blocks) != group.size()) {
    refuse(std::string(name) + " has " + std::to_string(blocks.size()) + " blocks for " +
           std::to_string(group.size()) + " ranks");
  }
  return blocks;
}

// Read first, as it decides which other arguments matter.
int read_root(const Group& group, handle value) {
  const int root = read_int(value, "root");
  if (root < 0 || root >= group.size()) {
    refuse("root " + std::to_string(root) + " is out of range for " + std::to_string(group.size()) +
           " ranks");
  }
  return root;
}

std::pair<Buffer, Buffer> add_input_and_output(Call& call, handle array, handle out) {
  if (out.is_none() || out.is(array)) {
    const Buffer both = call.add(array, kReadWrite, "array");
    return {both, both};
  }
  return {call.add(array, kRead, "array"), call.add(out, kWrite, "out")};
}

auto all_reduce(Group&, Call& call, handle array, handle op, handle out, handle factor,
                handle compression) {
  const Reduction reduction = read_reduction(op, factor, compression);
  const auto buffers = add_input_and_output(call, array, out);
  return [=](Communicator& core, const CallOptions& options) {
    return core.all_reduce(buffers.first, buffers.second, reduction, options);
  };
}

auto all_gather(Group& group, Call& call, handle array, handle out) {
  return [input = call.add(array, kRead, "array"),
          output = add_blocks(group, call, out, kWrite, "out")](Communicator& core,
                                                                const CallOptions& options) {
    return core.all_gather(input, output, options);
  };
}

auto reduce_scatter(Group& group, Call& call, handle array, handle out, handle op, handle factor,
                    handle compression) {
  const Reduction reduction = read_reduction(op, factor, compression);
  Buffers input = add_blocks(group, call, array, kRead, "array");
  const Buffer output = call.add(out, kWrite, "out");
  return [=, input = std::move(input)](Communicator& core, const CallOptions& options) {
    return core.reduce_scatter(input, output, reduction, options);
  };
}

auto broadcast(Group& group, Call& call, handle array, handle root_argument) {
  const int root = read_root(group, root_argument);
  const Buffer buffer = call.add(array, root == group.rank() ? kRead : kWrite, "array");
  return [=](Communicator& core, const CallOptions& options) {
    return core.broadcast(buffer, buffer, root, options);
  };
}

auto reduce(Group& group, Call& call, handle array, handle root_argument, handle op, handle out,
            handle factor) {
  const int root = read_root(group, root_argument);
  const Reduction reduction = read_reduction(op, factor);
  std::pair<Buffer, Buffer> buffers;
  if (root == group.rank()) {
    buffers = add_input_and_output(call, array, out);
  } else {
    buffers.first = buffers.second = call.add(array, kRead, "array");
  }
  return [=](Communicator& core, const CallOptions& options) {
    return core.reduce(buffers.first, buffers.second, root, reduction, options);
  };
}

auto gather(Group& group, Call& call, handle array, handle out, handle root_argument) {
  const int root = read_root(group, root_argument);
  const Buffer input = call.add(array, kRead, "array");
  Buffers output = root == group.rank() ? add_blocks(group, call, out, kWrite, "out") : Buffers();
  return [=, output = std::move(output)](Communicator& core, const CallOptions& options) {
    return core.gather(input, output, root, options);
  };
}

auto scatter(Group& group, Call& call, handle array, handle out, handle root_argument) {
  const int root = read_root(group, root_argument);
  Buffers input = root == group.rank() ? add_blocks(group, call, array, kRead, "array") : Buffers();
  const Buffer output = call.add(out, kWrite, "out");
  return [=, input = std::move(input)](Communicator& core, const CallOptions& options) {
    return core.scatter(input, output, root, options);
  };
}

auto all_to_all(Group& group, Call& call, handle array, handle out, handle splits,
                handle out_splits) {
  const bool in_place = out.is_none();
  if (in_place && !out_splits.is_none()) refuse("out_splits needs out");
  Buffers input = add_blocks(group, call, array, in_place ? kReadWrite : kRead, "array", splits);
  Buffers output = in_place ? input : add_blocks(group, call, out, kWrite, "out", out_splits);
  return [input = std::move(input), output = std::move(output)](Communicator& core,
                                                                const CallOptions& options) {
    return core.all_to_all(input, output, options);
  };
}

auto barrier(Group&, Call&) {
  return [](Communicator& core, const CallOptions& options) { return core.barrier(options); };
}

Transfer add_transfer(Call& call, bool sends, handle array, handle peer, handle tag) {
  const bool any_source = !sends && peer.is_none();
  const int rank = any_source ? kAnySource : read_int(peer, "peer");
  if (!any_source && rank < 0) refuse("peer " + std::to_string(rank) + " is not a rank");
  return {sends ? Transfer::Direction::kSend : Transfer::Direction::kReceive,
          call.add(array, sends ? kRead : kWrite, "array"), rank, read_int(tag, "tag")};
}

template <bool kSends>
auto transfer(Group&, Call& call, handle array, handle peer, handle tag) {
  return [one = add_transfer(call, kSends, array, peer, tag)](Communicator& core,
                                                              const CallOptions& options) {
    return core.transfer({&one, 1}, options);
  };
}

auto batch(Group&, Call& call, handle transfers) {
  const auto module = py::module_::import("accl.transfers");
  std::vector<Transfer> list;
  for (const handle item : transfers) {
    const bool sends = py::isinstance(item, module.attr("Send"));
    if (!sends && !py::isinstance(item, module.attr("Recv"))) {
      refuse("a batch holds only accl.Send and accl.Recv, not " + std::string(py::repr(item)));
    }
    list.push_back(
        add_transfer(call, sends, item.attr("array"), item.attr("peer"), item.attr("tag")));
  }
  return [list = std::move(list)](Communicator& core, const CallOptions& options) {
    return core.transfer(list, options);
  };
}

template <typename Start, typename... Handles>
constexpr std::size_t count_arguments(Start (*)(Group&, Call&, Handles...)) {
  return sizeof...(Handles);
}

// Python has checked the type, which pybind11's cast would look up again in two tables.
Group& group_of(PyObject* self) {
  const auto* instance = reinterpret_cast<const py::detail::instance*>(self);
  if (instance->simple_layout && instance->simple_holder_constructed) {
    return *static_cast<Group*>(instance->simple_value_holder[0]);
  }
  return handle(self).cast<Group&>();
}

// The method that calls kPrepare with its own arguments, and also takes the common Keywords.
template <auto kPrepare>
struct Binding {
  static constexpr std::size_t kOwn = count_arguments(kPrepare);
  static inline const Method* method = nullptr;
  static inline std::optional<Collective> collective;

  static PyObject* enter(PyObject* self, PyObject* const* arguments, Py_ssize_t positional,
                         PyObject* keywords) {
    return call_from_python([&] {
      auto& group = group_of(self);
      std::array<handle, kOwn + 3> values;
      try {
        method->read(arguments, positional, keywords, values);
      } catch (...) {
        group.reject(collective);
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
void define(handle type, const char* name, std::optional<Collective> collective, const char* doc,
            std::vector<Parameter> positional, std::vector<Parameter> keyword_only = {}) {
  keyword_only.insert(
      keyword_only.end(),
      {{"async_op", py::bool_(false)}, {"stream", py::none()}, {"timeout", py::none()}});
  Binding<kPrepare>::collective = collective;
  Binding<kPrepare>::method =
      new Method(type, name, doc, std::move(positional), keyword_only, Binding<kPrepare>::enter);
}

}  // namespace

void bind_calls(py::class_<Group>& type) {
  using enum Collective;
  const auto optional = [](const char* name) { return Parameter{name, py::none()}; };
  const Parameter array{"array"};
  const Parameter out{"out"};
  const Parameter op{"op", py::str("sum")};
  const Parameter root{"root", py::int_(0)};
  const Parameter tag{"tag", py::int_(0)};
  const Parameter factor = optional("factor");
  const Parameter compression = optional("compression");

  define<all_reduce>(type, "all_reduce", kAllReduce,
                     "Reduces every rank's array into every rank's out, or in place.",
                     {array, op, optional("out")}, {factor, compression});
  define<all_gather>(type, "all_gather", kAllGather,
                     "Puts rank r's array in block r of every rank's out.", {array, out});
  define<reduce_scatter>(type, "reduce_scatter", kReduceScatter,
                         "Reduces block r of every rank's array into rank r's out.",
                         {array, out, op}, {factor, compression});
  define<broadcast>(type, "broadcast", kBroadcast, "Copies the root's array into the others'.",
                    {array, root});
  define<reduce>(type, "reduce", kReduce,
                 "Reduces every rank's array into the root's out, or in place.",
                 {array, root, op, optional("out")}, {factor});
  define<gather>(type, "gather", kGather, "Puts rank r's array in block r of the root's out.",
                 {array, optional("out"), root});
  define<scatter>(type, "scatter", kScatter, "Puts block r of the root's array in rank r's out.",
                  {array, out, root});
  define<all_to_all>(
      type, "all_to_all", kAllToAll,
      "Puts block j of rank i's array in block i of rank j's out, or exchanges in place.",
      {array, optional("out"), optional("splits"), optional("out_splits")});
  define<barrier>(type, "barrier", kBarrier, "Waits until every rank has called it.", {});
  define<transfer<true>>(type, "send", {}, "Sends the array to one rank.", {array, {"peer"}, tag});
  define<transfer<false>>(
      type, "recv", {},
      "Fills the array from one rank, or from any. Returns the sender of a host array.",
      {array, optional("peer"), tag});
  define<batch>(type, "batch", {},
                "Starts Sends and Recvs together, so that their order cannot deadlock.",
                {Parameter{"transfers"}});
}

}  // namespace accl::python
