// Prefix reductions of host arrays. Rank r works out every prefix of the rth piece of the elements,
// between two all-to-alls, so a rank moves twice its array and holds one more, in any group.

#include <memory>
#include <string>
#include <vector>

#include "accl/reduce.h"
#include "bind.h"
#include "define.h"

namespace accl::python {
namespace {

Buffer part_of(const Buffer& whole, std::size_t first, std::size_t count) {
  return {static_cast<std::byte*>(whole.data) + (first * size_of(whole.type)), count, whole.type};
}

std::vector<Buffer> pieces_of(const Buffer& whole, std::size_t ranks) {
  std::vector<Buffer> pieces;
  for (std::size_t rank = 0, first = 0; rank < ranks; first += pieces[rank++].count) {
    pieces.push_back(part_of(whole, first, (whole.count + ranks - 1 - rank) / ranks));
  }
  return pieces;
}

// Row r becomes the reduction of rows 0 to r.
void accumulate(std::span<const Buffer> rows, const Reduction& reduction) {
  const DataType type = rows.front().type;
  const bool is_narrow = (type >= DataType::kFloat8E4M3 && type <= DataType::kBFloat16) ||
                         type == DataType::kComplex32;
  if (is_narrow || reduction.op == ReduceOp::kAverage) {
    // A prefix that has been rounded or divided is no start for the next.
    for (std::size_t end = rows.size(); end > 1; --end) {
      reduce_local(rows.first(end), rows[end - 1], reduction);
    }
    return;
  }
  for (std::size_t row = 1; row < rows.size(); ++row) {
    reduce_local(rows.subspan(row - 1, 2), rows[row], reduction);
  }
}

Work run_scan(Communicator& core, const Sides& sides, const Reduction& reduction, bool exclusive,
              const CallOptions& options) {
  const std::size_t ranks = core.size();
  const std::vector<Buffer> inputs = pieces_of(sides.input, ranks);
  const std::size_t width = inputs[core.rank()].count;
  Buffer table{.count = width * ranks, .type = sides.input.type};
  // NOLINTNEXTLINE(*-c-arrays): left uninitialized.
  const std::unique_ptr<std::byte[]> memory(new std::byte[table.bytes()]);
  table.data = memory.get();
  std::vector<Buffer> rows = pieces_of(table, ranks);
  core.all_to_all(inputs, rows, options);
  accumulate(rows, reduction);

  Buffer output = sides.output;
  if (exclusive) {
    rows.insert(rows.begin(), part_of(table, 0, 0));
    rows.pop_back();
    if (core.rank() == 0) output.count = 0;
  }
  return core.all_to_all(rows, pieces_of(output, ranks), options);
}

template <bool kExclusive>
auto scan(Group& /*group*/, Call& call, py::handle array, py::handle op, py::handle out) {
  const Reduction reduction{read_op(op)};
  const bool in_place = out.is_none() || out.is(array);
  Sides sides;
  sides.input = call.add(array, in_place ? Access::kReadWrite : Access::kRead, "array");
  // Rank 0's is left as it is by an exclusive scan, and so must its stand-in be.
  sides.output = in_place ? sides.input : call.add(out, Access::kReadWrite, "out");
  const std::string contents =
      std::to_string(sides.input.count) + " elements of " + std::string(name_of(sides.input.type));
  if (call.on_gpu()) refuse("a scan takes host arrays only");
  if (sides.output.count != sides.input.count || sides.output.type != sides.input.type) {
    refuse("out must have " + contents + ", as array has");
  }
  const std::string op_name(name_of(reduction.op));
  if (reduction.op == ReduceOp::kPremulSum || !supports(sides.input.type, reduction.op)) {
    refuse("a scan of " + contents + " cannot take op " + op_name);
  }
  call.must_block = true;
  call.terms = (kExclusive ? "exscan on " : "scan on ") + contents + " with op " + op_name;
  return [=](Communicator& core, const CallOptions& options) {
    return run_scan(core, sides, reduction, kExclusive, options);
  };
}

}  // namespace

void bind_scans(py::class_<Group>& type) {
  const std::vector<Parameter> parameters{
      {"array"}, {"op", py::str("sum")}, none_by_default("out")};
  define<scan<false>>(type, "scan", Collective::kAllReduce,
                      "Reduces the arrays of ranks 0 to r into rank r's out, or in place. Returns "
                      "the result for a scalar.",
                      parameters);
  define<scan<true>>(type, "exscan", Collective::kAllReduce,
                     "As scan, but without rank r's own array. Rank 0's out is left as it is.",
                     parameters);
  Binding<scan<false>>::reduces_scalars = Binding<scan<true>>::reduces_scalars = true;
}

}  // namespace accl::python
