#pragma once

#include <dlfcn.h>

#include <string>

#include "accl/error.h"

// Loads NVIDIA's driver at run time, so that one build also runs where there is none. It needs no
// toolkit and is all inline, because the drop-in and the benchmark use it too, in any build.
namespace accl::cuda::loader {

struct Library {
  void* handle = nullptr;
  std::string failure;  // Why there is no handle.
};

inline std::string error_text(void* handle, int result) {
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(dlsym(handle, "cuGetErrorString"))(result, &text);
  return text != nullptr ? text : "unknown CUDA error";
}

// The first call loads and starts the driver.
inline const Library& library() {
  // Never destroyed, since programs call us from their destructors.
  static const Library& kLibrary = *new Library([]() -> Library {
    void* handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      return {.failure = std::string("a GPU buffer needs NVIDIA's driver: ") + dlerror()};
    }
    const int result = reinterpret_cast<int (*)(unsigned)>(dlsym(handle, "cuInit"))(0);
    if (result != 0) return {.failure = "cannot start CUDA: " + error_text(handle, result)};
    return {.handle = handle};
  }());
  return kLibrary;
}

inline bool has_gpu() { return library().handle != nullptr; }

// Null if the driver is too old to have it. Throws kUnsupported if there is no driver, or no GPU.
inline void* find(const char* symbol) {
  if (!has_gpu()) throw Error(ErrorCode::kUnsupported, library().failure);
  return dlsym(library().handle, symbol);
}

inline void* require_found(void* function, const char* name) {
  if (function != nullptr) return function;
  throw Error(ErrorCode::kUnsupported,
              std::string("NVIDIA's driver lacks ") + name + "; ACCL needs CUDA 12 or later");
}

inline std::string error_text(int result) { return error_text(library().handle, result); }

class CallFailed : public Error {
 public:
  CallFailed(const char* function, int result)
      : Error(ErrorCode::kSystem, function + (" failed: " + error_text(result))) {}
};

// A driver function, for code that is built without cuda.h.
template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* symbol)
      : symbol_(symbol),
        function_(reinterpret_cast<int (*)(Arguments...)>(require_found(find(symbol), symbol))) {}

  int unchecked(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    if (const int result = unchecked(arguments...); result != 0) throw CallFailed(symbol_, result);
  }

 private:
  const char* symbol_;
  int (*function_)(Arguments...);
};

}  // namespace accl::cuda::loader
