// Communicator's collectives. comm/_core.pyi has their types, and docs/reference/python.md their
// meaning.

#include <algorithm>
#include <utility>
#include <vector>

#include "bind.h"
#include "define.h"
#include "lists.h"

namespace accl::python {
namespace {

using py::handle;
using enum Access;

// The core takes a single buffer as equal blocks, which a list of one must not be mistaken for.
Buffers add_blocks(const Group& group, Call& call, handle arrays, Access access, const char* name,
                   handle splits = Py_None) {
  Buffers blocks = call.add_blocks(arrays, access, name, splits);
  const bool whole = splits.is_none() && !is_list(arrays);
  if (!whole && std::ssize(blocks) != group.size()) {
    refuse(std::string(name) + " has " + std::to_string(blocks.size()) + " blocks for " +
           std::to_string(group.size()) + " ranks");
  }
  // The core would cut such an array's bytes in the middle of an element.
  if (whole && call.format().code != Format::kNumbers) {
    const std::size_t count = blocks.begin()->count / call.format().item_bytes;
    if (count % group.size() != 0) {
      refuse(std::string(name) + " has " + std::to_string(count) + " elements, which " +
             std::to_string(group.size()) + " ranks cannot share equally");
    }
  }
  return blocks;
}

bool are_uneven(const Buffers& blocks) {
  return std::ranges::adjacent_find(blocks, std::not_equal_to(), &Buffer::count) != blocks.end();
}

CallOptions with_uneven(CallOptions options, bool uneven) {
  options.uneven = uneven;
  return options;
}

auto all_reduce(Group& group, Call& call, handle array, handle op, handle out, handle factor,
                handle compression, handle feedback) {
  Reduction reduction = read_reduction(op, factor, compression);
  reduction.feedback = read_feedback(feedback);
  if (reduction.feedback && is_list(array)) refuse("feedback goes with one array, not a list");
  return [=, calls = add_arrays(group, call, array, out, kReadWrite, &reduction)](
             Communicator& core, const CallOptions& options) {
    return in_turn(calls.size(), [&](std::size_t index) {
      return core.all_reduce(calls[index].input, calls[index].output, reduction, options);
    });
  };
}

auto all_gather(Group& group, Call& call, handle array, handle out, handle splits) {
  call.allow(Contents::kOneType);
  const Buffer input = call.add(array, kRead, "array");
  return [=, output = add_blocks(group, call, out, kWrite, "out", splits)](
             Communicator& core, const CallOptions& options) {
    return core.all_gather(input, output, with_uneven(options, are_uneven(output)));
  };
}

// Uneven blocks take a reduce each, so all that the core could refuse is checked before the first.
void check_reduces(int rank, const Buffers& blocks, const Buffer& output) {
  std::vector<Sides> calls;
  for (const Buffer& block : blocks) {
    if (block.type != output.type || block.device != output.device) {
      refuse("the blocks of array and out must all have one dtype, and be on one device");
    }
    calls.push_back({block});
  }
  if (blocks[rank].count != output.count) {
    refuse("out has " + std::to_string(output.count) + " elements, but this rank's block has " +
           std::to_string(blocks[rank].count));
  }
  calls[rank].output = output;
  check_apart(calls);
}

auto reduce_scatter(Group& group, Call& call, handle array, handle out, handle op, handle splits,
                    handle factor, handle compression, handle feedback) {
  Reduction reduction = read_reduction(op, factor, compression);
  reduction.feedback = read_feedback(feedback);
  Buffers input = add_blocks(group, call, array, kRead, "array", splits);
  const Buffer output = call.add(out, kWrite, "out");
  if (are_uneven(input)) check_reduces(group.rank(), input, output);
  return [=, input = std::move(input)](Communicator& core, const CallOptions& options) {
    if (!are_uneven(input)) return core.reduce_scatter(input, output, reduction, options);
    return in_turn(input.size(), [&](std::size_t root) {
      return core.reduce(input[root], output, static_cast<int>(root), reduction, options);
    });
  };
}

auto broadcast(Group& group, Call& call, handle array, handle root_argument) {
  const int root = read_root(root_argument, group.size());
  call.allow(is_list(array) ? Contents::kAnyTypes : Contents::kOneType);
  const bool is_root = root == group.rank();
  return [=, calls = add_arrays(group, call, array, Py_None, is_root ? kRead : kWrite)](
             Communicator& core, const CallOptions& options) {
    return in_turn(calls.size(), [&](std::size_t index) {
      const Buffer& buffer = is_root ? calls[index].input : calls[index].output;
      return core.broadcast(buffer, buffer, root, options);
    });
  };
}

auto reduce(Group& group, Call& call, handle array, handle root_argument, handle op, handle out,
            handle factor) {
  const int root = read_root(root_argument, group.size());
  const Reduction reduction = read_reduction(op, factor);
  const bool is_root = root == group.rank();
  return [=, calls = add_arrays(group, call, array, is_root ? out : handle(Py_None),
                                is_root ? kReadWrite : kRead, &reduction)](
             Communicator& core, const CallOptions& options) {
    return in_turn(calls.size(), [&](std::size_t index) {
      return core.reduce(calls[index].input, calls[index].output, root, reduction, options);
    });
  };
}

// In these two only the root sees whether the blocks are even, so the program must say if they are.
auto gather(Group& group, Call& call, handle array, handle out, handle root_argument, handle splits,
            handle even) {
  const int root = read_root(root_argument, group.size());
  call.allow(Contents::kOneType);
  const Buffer input = call.add(array, kRead, "array");
  Buffers output =
      root == group.rank() ? add_blocks(group, call, out, kWrite, "out", splits) : Buffers();
  return [=, output = std::move(output), uneven = !read_flag(even)](Communicator& core,
                                                                    const CallOptions& options) {
    return core.gather(input, output, root, with_uneven(options, uneven));
  };
}

auto scatter(Group& group, Call& call, handle array, handle out, handle root_argument,
             handle splits, handle even) {
  const int root = read_root(root_argument, group.size());
  call.allow(Contents::kOneType);
  Buffers input =
      root == group.rank() ? add_blocks(group, call, array, kRead, "array", splits) : Buffers();
  const Buffer output = call.add(out, kWrite, "out");
  return [=, input = std::move(input), uneven = !read_flag(even)](Communicator& core,
                                                                  const CallOptions& options) {
    return core.scatter(input, output, root, with_uneven(options, uneven));
  };
}

auto all_to_all(Group& group, Call& call, handle array, handle out, handle splits,
                handle out_splits) {
  call.allow(Contents::kOneType);
  const bool in_place = out.is_none();
  if (in_place && !out_splits.is_none()) refuse("out_splits needs out");
  Buffers input = add_blocks(group, call, array, in_place ? kReadWrite : kRead, "array", splits);
  Buffers output = in_place ? input : add_blocks(group, call, out, kWrite, "out", out_splits);
  return [input = std::move(input), output = std::move(output)](Communicator& core,
                                                                const CallOptions& options) {
    return core.all_to_all(input, output, options);
  };
}

auto all_to_all_counted(Group& /*group*/, Call& call, handle array, handle out, handle counts,
                        handle out_counts) {
  const Call::Array input = call.read(array, kRead, "array");
  const Call::Array output = call.read(out, kReadWrite, "out");  // Its last rows are kept.
  if (output.buffer.count == 0) refuse("out has no elements");
  const std::size_t row = output.buffer.count / output.rows;
  if (input.buffer.count != input.rows * row) refuse("array and out have rows of different sizes");
  return [row, sent = Counted{input.buffer, call.add(counts, kRead, "counts")},
          received = Counted{output.buffer, call.add(out_counts, kWrite, "out_counts")}](
             Communicator& core, const CallOptions& options) {
    return core.all_to_all_counted(sent, received, row, options);
  };
}

auto barrier(Group&, Call&) {
  return [](Communicator& core, const CallOptions& options) { return core.barrier(options); };
}

}  // namespace

void bind_collectives(py::class_<Group>& type) {
  using enum Collective;
  const Parameter array{"array"};
  const Parameter out{"out"};
  const Parameter optional_out = none_by_default("out");
  const Parameter op{"op", py::str("sum")};
  const Parameter root{"root", py::int_(0)};
  const Parameter splits = none_by_default("splits");
  const Parameter even{"even", py::bool_(false)};
  const Parameter factor = none_by_default("factor");
  const Parameter compression = none_by_default("compression");
  const Parameter feedback = none_by_default("feedback");

  define<all_reduce>(type, "all_reduce", kAllReduce,
                     "Reduces every rank's array, or each of a list, into every rank's out, or in "
                     "place. Returns the result for a scalar.",
                     {array, op, optional_out}, {factor, compression, feedback});
  define<all_gather>(type, "all_gather", kAllGather,
                     "Puts rank r's array in block r of every rank's out.", {array, out}, {splits});
  define<reduce_scatter>(type, "reduce_scatter", kReduceScatter,
                         "Reduces block r of every rank's array into rank r's out.",
                         {array, out, op}, {splits, factor, compression, feedback});
  define<broadcast>(type, "broadcast", kBroadcast,
                    "Copies the root's array, or each of a list, into the others'.", {array, root});
  define<reduce>(type, "reduce", kReduce,
                 "Reduces every rank's array, or each of a list, into the root's out, or in place. "
                 "Returns the result for a scalar.",
                 {array, root, op, optional_out}, {factor});
  define<gather>(type, "gather", kGather, "Puts rank r's array in block r of the root's out.",
                 {array, optional_out, root}, {splits, even});
  define<scatter>(type, "scatter", kScatter, "Puts block r of the root's array in rank r's out.",
                  {array, out, root}, {splits, even});
  define<all_to_all>(
      type, "all_to_all", kAllToAll,
      "Puts block j of rank i's array in block i of rank j's out, or exchanges in place.",
      {array, optional_out, splits, none_by_default("out_splits")});
  define<all_to_all_counted>(type, "all_to_all_counted", kAllToAll,
                             "Sends rank r the next counts[r] rows of array. Packs the rows that "
                             "arrive at the start of out, and fills in out_counts.",
                             {array, out, {"counts"}, {"out_counts"}});
  define<barrier>(type, "barrier", kBarrier, "Waits until every rank has called it.", {});
  Binding<all_reduce>::reduces_scalars = Binding<reduce>::reduces_scalars = true;
}

}  // namespace accl::python
