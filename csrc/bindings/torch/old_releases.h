#pragma once

#include <c10/core/Stream.h>
#include <dlfcn.h>

#include <string>

#include "errors.h"

// What torch 2.9 and 2.10 lack. These are templates, so that only one branch has to compile.
namespace accl::torch_adapter {

// The CUstream.
template <typename Stream>
void* native_handle(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    // c10::cuda::CUDAStream::stream(), whose header needs CUDA's, and whose library a CPU build
    // lacks. A CUDAStream holds nothing but a Stream.
    using Method = void* (*)(const Stream*);
    static const auto kMethod = [] {
      void* library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
      void* found = library ? dlsym(library, "_ZNK3c104cuda10CUDAStream6streamEv") : nullptr;
      if (!found) throw_backend_error("this torch has no libc10_cuda.so to ask for its streams");
      return reinterpret_cast<Method>(found);
    }();
    return kMethod(&stream);
  }
}

// What messages call the group that `options` are for.
template <typename Options>
std::string name_in(const Options& options) {
  if constexpr (requires { options.group_desc; }) {
    if (!options.group_desc.empty()) return options.group_desc;
  }
  return options.group_name;
}

}  // namespace accl::torch_adapter
