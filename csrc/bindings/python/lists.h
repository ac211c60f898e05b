#pragma once

#include "group.h"

// One call from Python that takes several of the core's.
namespace accl::python {

using SidesList = ShortList<Sides, 1>;

// Reads an array or a list of them, and `out`, which is None or has the same form. `access` is the
// arrays' if there is no `out`. Returns the calls to make. A list is checked whole, with the
// `reduction` if it has one, so that a bad entry is found before any data moves.
SidesList add_arrays(const Group& group, Call& call, py::handle arrays, py::handle out,
                     Access access, const Reduction* reduction = nullptr);

// Makes `start(index)` for each index. Calls end in order, so the last stands for all.
template <typename Start>
Work in_turn(std::size_t count, const Start& start) {
  Work last;
  try {
    for (std::size_t index = 0; index < count; ++index) last = start(index);
  } catch (const Error&) {
    last.wait();  // The caller is about to let go of the arrays.
    throw;
  }
  return last;
}

}  // namespace accl::python
