#pragma once

#include <Python.h>
#include <frameobject.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

// Reads CPython's frames without the GIL. Torch makes its calls without it, taking it back could
// cost milliseconds, and a rank that is late may never let go of it. No public function does this,
// so the layout of a frame, which is fixed within a minor version, is spelt out here.
namespace accl::python::frames {

#if PY_VERSION_HEX < 0x030f0000 && !defined(Py_GIL_DISABLED)
inline constexpr bool kKnowsLayout = true;
#else
inline constexpr bool kKnowsLayout = false;
#endif

// For the calling thread's frames, which stand still while it is in C++.
struct OwnStack {
  static bool copy(void* to, const void* from, std::size_t bytes) {
    std::memcpy(to, from, bytes);
    return true;
  }
};

// For another thread's, which may be freed at any moment. The kernel refuses a bad address.
struct OtherStack {
  static bool copy(void* to, const void* from, std::size_t bytes) {
    const iovec target{to, bytes};
    const iovec source{const_cast<void*>(from), bytes};
    return process_vm_readv(getpid(), &target, 1, &source, 1, 0) == static_cast<ssize_t>(bytes);
  }
};

// Zero if it cannot be read. The value may itself be a pointer.
template <typename Stack, typename Value>
Value read(const Value* from) {
  Value value{};
  // NOLINTNEXTLINE(bugprone-sizeof-expression,bugprone-multi-level-implicit-pointer-conversion)
  return Stack::copy(&value, from, sizeof value) ? value : Value{};
}

struct Frame {
  const PyCodeObject* code = nullptr;  // Some of the interpreter's own frames have another object.
  std::ptrdiff_t offset = 0;           // Of its instruction, in bytes.
  const void* caller = nullptr;
};

template <typename Stack>
const void* innermost(const PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030d0000
  return read<Stack>(&thread->current_frame);
#elif PY_VERSION_HEX >= 0x030b0000
  const auto* loop = read<Stack>(&thread->cframe);
  return loop != nullptr ? read<Stack>(&loop->current_frame) : nullptr;
#else
  return read<Stack>(&thread->frame);
#endif
}

template <typename Stack>
Frame frame_at(const void* address) {
#if PY_VERSION_HEX >= 0x030b0000
  // Places in _PyInterpreterFrame. From 3.14 the lowest bits of a reference are tags.
  constexpr bool kIs311 = PY_VERSION_HEX < 0x030c0000;
  const auto words = read<Stack>(static_cast<const std::array<std::uintptr_t, 8>*>(address));
  const std::uintptr_t code = words[kIs311 ? 4 : 0] & ~std::uintptr_t{3};
  return {reinterpret_cast<const PyCodeObject*>(code),
          static_cast<std::ptrdiff_t>(words[7] - code - offsetof(PyCodeObject, co_code_adaptive)),
          reinterpret_cast<const void*>(words[kIs311 ? 6 : 1])};
#else
  const auto* frame = static_cast<const PyFrameObject*>(address);
  return {read<Stack>(&frame->f_code), std::ptrdiff_t{2} * read<Stack>(&frame->f_lasti),
          read<Stack>(&frame->f_back)};
#endif
}

template <typename Stack>
bool has_type(const void* object, const PyTypeObject& type) {
  return object != nullptr && read<Stack>(&static_cast<const PyObject*>(object)->ob_type) == &type;
}

// In UTF-8, and no more than the last thousand characters.
template <typename Stack>
std::string text_of(const PyObject* string) {
  if (!has_type<Stack>(string, PyUnicode_Type)) return {};
  const auto head = read<Stack>(reinterpret_cast<const PyASCIIObject*>(string));
  const std::size_t width = head.state.kind;
  if (head.state.compact == 0 || head.length <= 0 || width == 0 || width > 4) return {};
  const std::size_t count = std::min<Py_ssize_t>(head.length, 1000);
  const char* data = reinterpret_cast<const char*>(string) +
                     (head.state.ascii != 0 ? sizeof head : sizeof(PyCompactUnicodeObject));
  std::string raw(count * width, 0);
  if (!Stack::copy(raw.data(), data + ((head.length - count) * width), raw.size())) return {};
  if (head.state.ascii != 0) return raw;
  std::string text;
  for (std::size_t index = 0; index < count; ++index) {
    std::uint32_t point = 0;
    std::memcpy(&point, &raw[index * width], width);
    const int more = (point > 0x7f ? 1 : 0) + (point > 0x7ff ? 1 : 0) + (point > 0xffff ? 1 : 0);
    text += static_cast<char>(more == 0 ? point : (0xff80U >> more) | (point >> (6 * more)));
    for (int shift = 6 * (more - 1); shift >= 0; shift -= 6) {
      text += static_cast<char>(0x80U | ((point >> shift) & 0x3fU));
    }
  }
  return text;
}

// For the calling thread's code. Freed code's successor often has all the same addresses, as in a
// notebook, and differs only in these.
inline std::array<std::string_view, 3> contents_of(const PyCodeObject& code) {
  const auto bytes_of = [](PyObject* text) {
    return std::string_view(static_cast<const char*>(PyUnicode_DATA(text)),
                            PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text));
  };
  constexpr std::size_t kMostTableBytes = 128;
  const std::string_view table(PyBytes_AS_STRING(code.co_linetable),
                               PyBytes_GET_SIZE(code.co_linetable));
  return {bytes_of(code.co_filename), bytes_of(code.co_name), table.substr(0, kMostTableBytes)};
}

// Python's own function decodes a copy of the table, which no other thread can free. Negative if
// there is no line.
template <typename Stack>
int line_of(const Frame& frame) {
  constexpr Py_ssize_t kMostTableBytes = 1 << 22;
  auto code = read<Stack>(frame.code);
  if (!has_type<Stack>(code.co_linetable, PyBytes_Type)) return -1;
  const Py_ssize_t size = read<Stack>(&reinterpret_cast<PyVarObject*>(code.co_linetable)->ob_size);
  if (size < 0 || size > kMostTableBytes || frame.offset > kMostTableBytes) return -1;
  // The zeros after it end any entry that was read while it changed.
  std::vector<PyBytesObject> table(3 + (size / sizeof(PyBytesObject)));
  if (!Stack::copy(table.data(), code.co_linetable, offsetof(PyBytesObject, ob_sval) + size)) {
    return -1;
  }
  table.front().ob_base.ob_size = size;
  code.co_linetable = reinterpret_cast<PyObject*>(table.data());
#if PY_VERSION_HEX >= 0x030c0000
  code._co_monitoring = nullptr;
#elif PY_VERSION_HEX >= 0x030b0000
  code._co_linearray = nullptr;
#endif
  return PyCode_Addr2Line(&code, static_cast<int>(std::max<std::ptrdiff_t>(frame.offset, -1)));
}

}  // namespace accl::python::frames
