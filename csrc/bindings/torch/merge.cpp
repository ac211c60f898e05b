// The part of Backend that makes a group with ranks of other groups.

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "old_releases.h"

namespace accl::torch_adapter {

c10::intrusive_ptr<c10d::Backend> Backend::merge(
    const c10::intrusive_ptr<c10d::Store>& store,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts, const int& rank, const int& size) {
  if (last_store_.lock() == store) return last_made_.lock();
  c10::intrusive_ptr<c10d::Backend> result;
  {
    const py::gil_scoped_acquire gil;
    const py::object join = py::module_::import("accl.torch.backend").attr("join_merged");
    result = join(store, rank, size, name_in(*opts), opts->timeout, like_gloo_)
                 .cast<c10::intrusive_ptr<Backend>>();
  }
  last_store_ = c10::weak_intrusive_ptr<c10d::Store>(store);
  last_made_ = c10::weak_intrusive_ptr<c10d::Backend>(result);
  return result;
}

}  // namespace accl::torch_adapter
