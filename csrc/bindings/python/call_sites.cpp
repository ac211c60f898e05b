// Tells the core where in a Python program each call is made, and where the main thread is.

#include <pybind11/pybind11.h>

#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>

#include "accl/call_site.h"
#include "bind.h"
#include "frames.h"

namespace accl::python {
namespace {

namespace py = pybind11;

using frames::Frame;
using frames::OtherStack;
using frames::OwnStack;

// Several, since a program often makes all its calls through a helper of its own.
constexpr std::size_t kFramesInSite = 3;
constexpr int kMostFramesWalked = 64;  // Which keeps the search under a microsecond.
constexpr std::size_t kMostCachedSites = 16384;

// Whose code a file is. A site has the innermost frames of the first of these that the stack has.
enum class Author : std::uint8_t { kUser, kPackage, kPlumbing, kInterpreter };

struct Folders {
  std::string start;  // Paths inside it are shortened.
  std::string standard_library;
  std::vector<std::string> plumbing;
};

const Folders* folders = nullptr;  // Set once, and kept for threads that outlast the module.
std::atomic<const PyThreadState*> main_thread;

// What follows the folder of installed packages. Empty for a file outside it.
std::string_view in_packages(std::string_view file) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    const std::size_t at = file.rfind(folder);
    if (at != std::string_view::npos) return file.substr(at + folder.size());
  }
  return {};
}

Author author_of(std::string_view file) {
  if (file.empty() || file == "<shim>" || file == "__init__") return Author::kInterpreter;
  const auto holds = [&](const std::string& folder) { return file.starts_with(folder); };
  if (std::ranges::any_of(folders->plumbing, holds)) return Author::kPlumbing;
  if (!in_packages(file).empty()) return Author::kPackage;
  const bool is_generated = file.starts_with("<frozen ") || file.starts_with("<eval_with_key>") ||
                            file.find("/torchinductor_") != std::string_view::npos;
  return is_generated || holds(folders->standard_library) ? Author::kPlumbing : Author::kUser;
}

// As "train.py:41 in step".
template <typename Stack>
std::string describe_frame(const Frame& frame) {
  std::string file = frames::text_of<Stack>(frames::read<Stack>(&frame.code->co_filename));
  if (const std::string_view inside = in_packages(file); !inside.empty()) {
    file = std::string(inside);
  } else if (file.starts_with(folders->start)) {
    file.erase(0, folders->start.size());
  }
  return file + ":" + std::to_string(frames::line_of<Stack>(frame)) + " in " +
         frames::text_of<Stack>(frames::read<Stack>(&frame.code->co_name));
}

template <typename Stack>
std::string describe_frames(std::span<const Frame> some) {
  std::string text;
  for (const Frame& frame : some) {
    text.append(text.empty() ? "" : kBetweenFrames).append(describe_frame<Stack>(frame));
  }
  return text;
}

std::uint64_t mixed(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e37'79b9'7f4a'7c15U;
  return hash ^ (hash >> 29);
}

// One thread's memory of the code that it has seen. Without the GIL it can hold no reference, so it
// knows a code object by its address together with those of its parts.
class SiteFinder {
 public:
  static SiteFinder& of_this_thread() {
    thread_local const auto kOwn = std::make_unique<SiteFinder>();
    return *kOwn;
  }

  struct Chosen {
    std::array<Frame, kFramesInSite> frames;
    std::size_t count = 0;
    std::uint64_t hash = 0;

    std::span<const Frame> all() const { return {frames.data(), count}; }
  };

  // `innermost` gets the first frame of any author.
  template <typename Stack>
  Chosen choose(const PyThreadState* thread, Frame& innermost) {
    Chosen chosen;
    Author best = Author::kPlumbing;
    const void* address = frames::innermost<Stack>(thread);
    for (int depth = 0; address != nullptr && depth < kMostFramesWalked; ++depth) {
      const Frame frame = frames::frame_at<Stack>(address);
      address = frame.caller;
      if (!frames::has_type<Stack>(frame.code, PyCode_Type)) continue;
      const Known& known = look_up<Stack>(frame.code);
      if (known.author > best) continue;
      if (innermost.code == nullptr) innermost = frame;
      if (known.author < std::exchange(best, known.author)) chosen = {};
      if (chosen.count == kFramesInSite) continue;
      chosen.frames[chosen.count++] = frame;
      chosen.hash = mixed(mixed(chosen.hash, known.identity), frame.offset);
      if (chosen.count == kFramesInSite && best == Author::kUser) break;
    }
    return chosen;
  }

  CallSite site_of(const Chosen& chosen) {
    if (sites_.size() == kMostCachedSites) sites_.clear();
    std::uint64_t hash = chosen.hash;
    for (const Frame& frame : chosen.all()) {
      for (const std::string_view part : frames::contents_of(*frame.code)) {
        hash = mixed(hash, std::hash<std::string_view>()(part));
      }
    }
    const auto [site, is_new] = sites_.try_emplace(hash);
    if (is_new) site->second = make_call_site(describe_frames<OwnStack>(chosen.all()));
    return site->second;
  }

 private:
  struct Known {
    std::uint64_t identity = 0;
    Author author = Author::kInterpreter;
  };

  template <typename Stack>
  const Known& look_up(const PyCodeObject* code) {
    const auto bits = [](const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
    const PyObject* file = frames::read<Stack>(&code->co_filename);
    const auto length = frames::read<Stack>(&reinterpret_cast<const PyASCIIObject*>(file)->length);
    const auto first_line = frames::read<Stack>(&code->co_firstlineno);
    const std::uint64_t identity =
        mixed(bits(code) + (3 * bits(file)) + (5 * bits(frames::read<Stack>(&code->co_linetable))),
              static_cast<std::uint64_t>((length * 251) + first_line) << 47);
    Known& known = known_[(identity >> 32) % known_.size()];
    if (known.identity != identity) known = {identity, author_of(frames::text_of<Stack>(file))};
    return known;
  }

  std::array<Known, 4096> known_;
  std::unordered_map<std::uint64_t, CallSite> sites_;
};

CallSite find_current_site() {
  // From then on, the frames of daemon threads are freed under them.
  if (Py_IsInitialized() == 0) return CallSite::kUnknown;
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == nullptr) return CallSite::kUnknown;
  SiteFinder& finder = SiteFinder::of_this_thread();
  Frame innermost;
  return finder.site_of(finder.choose<OwnStack>(thread, innermost));
}

// What it is doing matters too, so a library's frame may come before the user's.
std::string find_main_thread() {
  if (Py_IsInitialized() == 0 || main_thread == nullptr) return {};
  Frame innermost;
  const auto chosen = SiteFinder::of_this_thread().choose<OtherStack>(main_thread, innermost);
  std::vector<Frame> shown(chosen.all().begin(), chosen.all().end());
  if (!shown.empty() && shown.front().code != innermost.code)
    shown.insert(shown.begin(), innermost);
  return describe_frames<OtherStack>(shown);
}

void set_main_thread(unsigned long ident) {
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (thread != nullptr && thread->thread_id != ident) thread = PyThreadState_Next(thread);
  main_thread = thread;
}

void record_call_sites(const py::bytes& start, const py::bytes& standard_library,
                       const py::iterable& plumbing) {
  static constexpr CallSiteSource kSource{find_current_site, find_main_thread};
  if (!frames::kKnowsLayout || folders != nullptr) return;
  auto given = std::make_unique<Folders>(Folders{start, standard_library, {}});
  for (const py::handle folder : plumbing) given->plumbing.push_back(folder.cast<std::string>());
  folders = given.release();
  set_call_site_source(kSource);
}

}  // namespace

void bind_call_sites(py::module_& module) {
  module.def("record_call_sites", record_call_sites);
  module.def("set_main_thread", set_main_thread);
}

}  // namespace accl::python
