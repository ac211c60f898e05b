#include "base/nccl_conf.h"

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>

#include "base/error.h"

namespace accl {
namespace {

struct NcclConf {
  std::string user_file;
  std::map<std::string, std::string> values;
  const NcclConf* previous = nullptr;  // Never freed, since another thread may be reading it.

  // As in NCCL, the first line that names a variable wins, and nothing is unquoted.
  void read(const std::string& path) {
    std::ifstream file(path);
    if (!file && errno == EMFILE) fail_errno("read " + path);
    for (std::string line; std::getline(file, line);) {
      const std::size_t equals = line.find('=');
      if (equals != std::string::npos)
        values.emplace(line.substr(0, equals), line.substr(equals + 1));
    }
  }
};

std::string user_conf_file() {
  const char* chosen = std::getenv("NCCL_CONF_FILE");
  if (chosen != nullptr && *chosen != 0) return chosen;
  const char* home = std::getenv("HOME");
  return home == nullptr ? "" : std::string(home) + "/.nccl.conf";
}

}  // namespace

std::string nccl_conf_value(const std::string& name) {
  static std::atomic<const NcclConf*> latest = nullptr;  // No lock, which a fork could inherit.
  const std::string user_file = user_conf_file();
  const NcclConf* conf = latest;
  if (conf == nullptr || conf->user_file != user_file) {
    auto fresh = std::make_unique<NcclConf>(NcclConf{.user_file = user_file, .previous = conf});
    fresh->read(user_file);
    fresh->read("/etc/nccl.conf");
    if (latest.compare_exchange_strong(conf, fresh.get())) conf = fresh.release();
  }
  const auto found = conf->values.find(name);
  return found == conf->values.end() ? "" : found->second;
}

}  // namespace accl
