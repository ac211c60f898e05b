#include "accl/explain.h"

#include "arguments.h"
#include "bind.h"
#include "gil.h"

namespace accl::python {
namespace {

using py::literals::operator""_a;

py::dict answer(const std::string& collective, std::size_t block_bytes, const std::string& dtype,
                const std::string& machine, int ranks_per_host, int hosts, bool on_device) {
  const Question question{collective_named(collective),
                          block_bytes,
                          type_named(dtype),
                          machine,
                          ranks_per_host,
                          hosts,
                          on_device};
  Explanation found;
  without_gil([&] { found = explain(question); });
  py::list bids;
  for (const Explanation::Bid& bid : found.bids) {
    bids.append(py::dict("algorithm"_a = bid.algorithm, "description"_a = bid.description,
                         "seconds"_a = bid.seconds));
  }
  py::list trees;
  for (const Explanation::Tree& tree : found.trees) {
    py::list edges;
    for (const auto& [parent, child] : tree.edges)
      edges.append(py::list(py::make_tuple(parent, child)));
    trees.append(py::dict("share"_a = tree.share, "root"_a = tree.root, "edges"_a = edges));
  }
  const Explanation::Link& link = found.busiest_link;
  return py::dict("bids"_a = bids, "bound_seconds"_a = found.bound_seconds, "trees"_a = trees,
                  "busiest_link"_a = py::dict("kind"_a = link.kind, "source"_a = link.source,
                                              "target"_a = link.target, "lanes"_a = link.lanes,
                                              "bytes"_a = link.bytes));
}

}  // namespace

void bind_explain(py::module_& module) {
  module.def("explain", answer, "collective"_a, "block_bytes"_a, "dtype"_a, "machine"_a,
             "ranks_per_host"_a, "hosts"_a, "on_device"_a);
}

}  // namespace accl::python
