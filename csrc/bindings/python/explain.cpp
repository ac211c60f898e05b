#include "accl/explain.h"

#include "arguments.h"
#include "bind.h"
#include "gil.h"

namespace accl::python {
namespace {

using py::literals::operator""_a;

Question read_question(const std::string& collective, std::size_t block_bytes,
                       const std::string& dtype, const std::string& machine, int ranks_per_host,
                       int hosts, bool on_device, const py::object& compression) {
  return {collective_named(collective),
          block_bytes,
          type_named(dtype),
          machine,
          ranks_per_host,
          hosts,
          on_device,
          read_reduction(py::str("sum"), py::none(), compression).compression};
}

py::dict answer(const std::string& collective, std::size_t block_bytes, const std::string& dtype,
                const std::string& machine, int ranks_per_host, int hosts, bool on_device,
                const py::object& compression, double network, double memory, double pcie,
                double lane, double gpu, double cache, double cache_bytes, double socket,
                double conversion, double call_seconds, bool check) {
  Question question = read_question(collective, block_bytes, dtype, machine, ranks_per_host, hosts,
                                    on_device, compression);
  question.rates = {network, memory,      pcie,   lane,       gpu,
                    cache,   cache_bytes, socket, conversion, call_seconds};
  Explanation found;
  std::size_t checked_steps = 0;
  without_gil([&] {
    found = explain(question);
    if (check) checked_steps = check_plan(question);
  });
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
                  "checked_steps"_a = checked_steps,
                  "busiest_link"_a = py::dict("kind"_a = link.kind, "source"_a = link.source,
                                              "target"_a = link.target, "lanes"_a = link.lanes,
                                              "bytes"_a = link.bytes));
}

py::dict count_needs(const std::string& collective, std::size_t block_bytes,
                     const std::string& dtype, const std::string& machine, int ranks_per_host,
                     int hosts, bool on_device) {
  const Question question = read_question(collective, block_bytes, dtype, machine, ranks_per_host,
                                          hosts, on_device, py::none());
  Footprint found;
  without_gil([&] { found = footprint(question); });
  return py::dict("peers"_a = found.peers, "connections"_a = found.connections,
                  "messages"_a = found.messages, "staging_bytes"_a = found.staging_bytes,
                  "plan_bytes"_a = found.plan_bytes, "table_bytes"_a = found.table_bytes,
                  "link_bytes"_a = found.link_bytes);
}

}  // namespace

void bind_explain(py::module_& module) {
  module.def("explain", answer, "collective"_a, "block_bytes"_a, "dtype"_a, "machine"_a,
             "ranks_per_host"_a, "hosts"_a, "on_device"_a, py::kw_only(),
             "compression"_a = py::none(), "network"_a = 0.0, "memory"_a = 0.0, "pcie"_a = 0.0,
             "lane"_a = 0.0, "gpu"_a = 0.0, "cache"_a = 0.0, "cache_bytes"_a = 0.0,
             "socket"_a = 0.0, "conversion"_a = 0.0, "call_seconds"_a = 0.0, "check"_a = false);
  module.def("footprint", count_needs, "collective"_a, "block_bytes"_a, "dtype"_a, "machine"_a,
             "ranks_per_host"_a, "hosts"_a, "on_device"_a);
}

}  // namespace accl::python
