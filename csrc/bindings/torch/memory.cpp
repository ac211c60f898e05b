// The part of Backend that counts GPU memory and hands out registered memory. Torch's memory pools
// are within reach only of CUDA's headers and of Python, so accl.torch.memory does the work.

#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace accl::torch_adapter {

struct Backend::Memory {
  py::object object;
};

pybind11::object Backend::memory() {
  if (memory_) return memory_->object;
  py::object made = py::module_::import("accl.torch.memory").attr("Memory")();
  if (!memory_) {  // Importing lets other threads run.
    memory_.reset(new Memory{std::move(made)}, [](const Memory* memory) {
      if (Py_IsInitialized() == 0) return;
      const py::gil_scoped_acquire gil;
      delete memory;
    });
  }
  return memory_->object;
}

// NCCL's four figures. "suspend" is what suspend() could free, and "suspended" whether it has.
std::unordered_map<std::string, std::uint64_t> Backend::getMemoryStats() {
  const auto group = group_.get();
  const std::uint64_t bytes = group ? group->communicator().gpu_memory_bytes() : 0;
  return {{"suspend", 0}, {"suspended", 0}, {"persist", bytes}, {"total", bytes}};
}

void Backend::suspend() {
  throw_backend_error(
      c10::str("suspend() is not supported, because ACCL cannot free GPU memory that other ranks "
               "have mapped. This group holds ",
               getMemoryStats().at("total") >> 20,
               " MiB on this rank's GPU. With NCCL_P2P_DISABLE=1, groups hold none"));
}

void Backend::resume() {
  throw_backend_error("resume() is not supported, because an ACCL group cannot be suspended");
}

bool Backend::supportsTensorAlloc(c10::DeviceIndex device) {
  return device >= 0 && c10::impl::hasDeviceGuardImpl(c10::kCUDA);
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  // Calls on host memory are as quick on any of it.
  if (!options.device().is_cuda()) return at::empty({size}, options);
  const py::gil_scoped_acquire gil;
  const auto self = c10::intrusive_ptr<Backend>::unsafe_reclaim_from_nonowning(this);
  return memory().attr("allocate")(self, size, at::empty({0}, options)).cast<at::Tensor>();
}

}  // namespace accl::torch_adapter
