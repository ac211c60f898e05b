#include "transport/socket/openssl.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <string>
#include <variant>
#include <vector>

#include "base/error.h"

namespace accl::transport::openssl {
namespace {

// Busy I/O threads must not keep a fork waiting.
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t users = kUnlocked;
bool has_freed_itself = false;

void before_it_frees_itself() {
  pthread_rwlock_wrlock(&users);
  has_freed_itself = true;
  pthread_rwlock_unlock(&users);
}

// A libssl may need the very libcrypto that it was built with. If the process has one already, as
// conda's Python does, the libssl beside that comes first.
std::vector<std::string> candidates() {
  std::vector<std::string> beside;
  std::vector<std::string> anywhere;
  for (const char* version : {"3", "4", "1.1"}) {
    anywhere.push_back(concat("libssl.so.", version));
    void* loaded = dlopen(concat("libcrypto.so.", version).c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (loaded == nullptr) continue;
    link_map* map = nullptr;
    if (dlinfo(loaded, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0) {
      const std::string path = map->l_name;
      beside.push_back(path.substr(0, path.rfind('/') + 1) + anywhere.back());
    }
    dlclose(loaded);
  }
  beside.insert(beside.end(), anywhere.begin(), anywhere.end());
  return beside;
}

// Returns the name of a function that it lacks, or null.
const char* find_functions(void* handle, Library& table) {
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) missing = name;
  };
#define ACCL_FIND(name, type) find(table.name, #name);
  ACCL_OPENSSL_FUNCTIONS(ACCL_FIND)
#undef ACCL_FIND
  return missing;
}

// It is never unloaded. The text says why there is none.
std::variant<Library, std::string> load() {
  // Another copy's global symbols, such as BoringSSL's in a framework, would take the place of its
  // own. Binding deeply prevents that, but sanitizers refuse it, so it is only for that case.
  const int deep = dlsym(RTLD_DEFAULT, "EVP_sha256") != nullptr ? RTLD_DEEPBIND : 0;
  std::string first_failure;
  for (const std::string& file : candidates()) {
    void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | deep);
    Library table{};
    std::string failure;
    if (handle == nullptr) {
      failure = dlerror();
    } else if (const char* missing = find_functions(handle, table)) {
      failure = concat(file, " lacks ", missing);
    } else if (table.OPENSSL_init_ssl(kInitNoAtExit, nullptr) != 1) {
      failure = concat(file, " fails to start");
    } else {
      // The option above counts only for its first user. Release 4 has neither it nor this hook.
      using AtExit = int(void (*)());
      if (auto* at_exit = reinterpret_cast<AtExit*>(dlsym(handle, "OPENSSL_atexit"))) {
        at_exit(before_it_frees_itself);
      }
      pthread_atfork([] { pthread_rwlock_wrlock(&users); }, [] { pthread_rwlock_unlock(&users); },
                     [] { users = kUnlocked; });
      return table;
    }
    if (first_failure.empty()) first_failure = failure;
  }
  return first_failure;
}

}  // namespace

const Library& library() {
  // Leaked, because threads use it while the process exits.
  static const auto& loaded = *new auto(load());
  if (const auto* table = std::get_if<Library>(&loaded)) return *table;
  fail(ErrorCode::kUnsupported, "cannot load OpenSSL, which every TCP connection needs (",
       std::get<std::string>(loaded), "); install libssl3 or openssl-libs, release 1.1.1 or later");
}

Guard::Guard() { pthread_rwlock_rdlock(&users); }
Guard::~Guard() { pthread_rwlock_unlock(&users); }
bool Guard::is_gone() { return has_freed_itself; }

}  // namespace accl::transport::openssl
