#include "accl/monitor.h"

#include <string>
#include <vector>

#include "bind.h"
#include "gil.h"

namespace accl::python {
namespace {

py::dict read_stats() {
  using py::literals::operator""_a;
  Stats found;
  without_gil([&] { found = stats(); });
  py::list calls;
  for (const CallStats& row : found.calls) {
    py::list latency;
    for (const std::uint64_t count : row.latency) latency.append(count);
    calls.append(py::dict("group"_a = lenient_text(row.group), "operation"_a = row.operation,
                          "memory"_a = row.on_device ? "cuda" : "host", "calls"_a = row.calls,
                          "bytes"_a = row.bytes, "seconds"_a = row.seconds,
                          "failures"_a = row.failures, "latency"_a = latency));
  }
  py::list peers;
  for (const PeerStats& row : found.peers) {
    peers.append(py::dict("rank"_a = row.rank, "host"_a = lenient_text(row.host),
                          "collective_wait_seconds"_a = row.collective_wait_seconds,
                          "transfer_wait_seconds"_a = row.transfer_wait_seconds,
                          "sent_bytes"_a = row.sent_bytes, "received_bytes"_a = row.received_bytes,
                          "saved_bytes"_a = row.saved_bytes, "reconnects"_a = row.reconnects,
                          "link_bytes"_a = row.link_bytes, "link_seconds"_a = row.link_seconds));
  }
  return py::dict("rank"_a = found.rank < 0 ? py::object(py::none()) : py::int_(found.rank),
                  "open_groups"_a = found.open_groups,
                  "oldest_call_seconds"_a = found.oldest_call_seconds, "calls"_a = calls,
                  "peers"_a = peers);
}

py::list take_dumps() {
  std::vector<Dump> found;
  without_gil([&] { found = dump(); });
  py::list dumps;
  for (const Dump& one : found)
    dumps.append(py::make_tuple(py::bytes(one.text), py::bytes(one.json)));
  return dumps;
}

py::list read_records() {
  std::vector<std::string> found;
  without_gil([&] { found = records(); });
  py::list texts;
  for (const std::string& one : found) texts.append(py::bytes(one));
  return texts;
}

}  // namespace

void bind_monitor(py::module_& module) {
  module.def("stats", read_stats);
  module.def("dump", take_dumps);
  module.def("records", read_records);
  bind_call_sites(module);
  module.attr("LATENCY_BUCKETS") = kLatencyBuckets;
}

}  // namespace accl::python
