#include "runtime/tuning/group_profile.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "accl/info.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "runtime/tuning/cluster_shape.h"

namespace accl {
namespace {

std::string variable_or_empty(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string with_home(const std::string& path) {
  if (path != "~" && !path.starts_with("~/")) return path;
  const std::string home = variable_or_empty("HOME");
  return home.empty() ? "" : home + path.substr(1);
}

void warn_about_profile(const std::string& path, const std::string& what) {
  log_warning_once(concat("the profile ", path, " is ignored, because it ", what));
}

// Empty if there is none at the default place. Throws as parse_profile does.
std::string read_profile_file(const std::string& path) {
  if (path.empty()) return {};
  const auto refuse = [](const std::string& why) {
    fail(ErrorCode::kInvalidArgument, "cannot be read: ", why);
  };
  // Opening a pipe must not hold up start-up.
  const Fd file =
      Fd::try_open([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  const int problem = errno;
  if (!file && (problem == ENOENT || problem == ENOTDIR) && setting("ACCL_PROFILE").empty()) {
    return {};
  }
  if (!file) refuse(errno_text(problem));
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) refuse("it is not a file");
  const bool is_ours = status.st_uid == geteuid() || status.st_uid == 0;
  if ((!is_ours || (status.st_mode & S_IWOTH) != 0) && setting("ACCL_PROFILE").empty()) {
    fail(ErrorCode::kInvalidArgument,
         "can be changed by another user; to use it anyway, name it in ACCL_PROFILE");
  }
  std::string text(std::min<std::size_t>(status.st_size, Profile::kMostBytes + 1), '\0');
  std::size_t filled = 0;
  while (filled < text.size()) {
    const ssize_t more = read(file.get(), &text[filled], text.size() - filled);
    if (more == 0) break;
    if (more < 0 && errno != EINTR) refuse(errno_text(errno));
    filled += std::max<ssize_t>(more, 0);
  }
  text.resize(filled);
  parse_profile(text);
  return text;
}

bool has_same_hosts(const Profile::Cluster& cluster, ClusterShape shape) {
  shape.gpus = cluster.shape.gpus;
  return cluster.shape == shape;
}

// Whoever tuned would otherwise never learn that the profile is on the wrong host.
void warn_if_only_here(const std::string& path, const runtime::Membership& members) {
  try {
    const std::string text = read_profile_file(path);
    if (text.empty()) return;
    const ClusterShape shape = runtime::host_shape(members);
    const auto fits = [&](const Profile::Cluster& one) { return has_same_hosts(one, shape); };
    if (std::ranges::none_of(parse_profile(text).clusters, fits)) return;
    warn_about_profile(path, concat("is on the host of ", members.describe(members.rank()),
                                    ", while all ranks follow ", members.describe(0),
                                    ", which has none; copy it there"));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it would not have served anyway.
  }
}

}  // namespace

std::string profile_path() {
  const std::string chosen = setting("ACCL_PROFILE");
  if (chosen == "none") return {};
  if (!chosen.empty()) return with_home(chosen);
  std::string folder = setting("ACCL_CACHE_DIR");
  if (folder.empty()) {
    const std::string caches = variable_or_empty("XDG_CACHE_HOME");
    folder = (caches.empty() ? "~/.cache" : caches) + "/accl";
  }
  return with_home(folder + "/profile.json");
}

namespace runtime {

// What a thread's first group used. It lasts while that group or a later one does.
struct GroupProfile::Job {
  std::string path;
  bool led_here = false;
  std::string text;
};

std::weak_ptr<const GroupProfile::Job>& GroupProfile::job_of_this_thread() {
  thread_local std::weak_ptr<const Job> job;
  return job;
}

std::string GroupProfile::offer() {
  const std::string path = profile_path();
  const std::shared_ptr<const Job> job = job_of_this_thread().lock();
  if (job && !job->led_here && job->path == path) return job->text;
  try {
    return read_profile_file(path);
  } catch (const Error& error) {
    warn_about_profile(path, error.what());
    return {};
  }
}

GroupProfile::GroupProfile(const Membership& members) : job_(job_of_this_thread().lock()) {
  if (members.size() == 1) return;
  const std::string& text = members.info(0).profile;
  if (const std::string path = profile_path(); !job_ || job_->path != path) {
    job_of_this_thread() = job_ = std::make_shared<const Job>(Job{path, members.rank() == 0, text});
    // A job's later groups are parts of the first, and are seldom tuned.
    warns_ = members.rank() == 0;
    if (text.empty() && members.local_index() == 0 && !warns_) warn_if_only_here(path, members);
  }
  if (text.empty()) return;

  const ClusterShape shape = host_shape(members);
  bool is_foreign = true;
  Profile profile = parse_profile(text);
  for (Profile::Cluster& cluster : profile.clusters) {
    if (!has_same_hosts(cluster, shape)) continue;
    is_foreign = false;
    if (cluster.shape.gpus.empty()) {
      host_rules_ = std::move(cluster.rules);
    } else {
      device_clusters_.push_back(std::move(cluster));
    }
  }
  if (is_foreign) {
    report_foreign(shape);
  } else if (members.rank() == 0) {
    log_info(concat("group \"", members.config().name, "\" uses the profile ", job_->path));
  }
}

std::vector<Rule> GroupProfile::device_rules(const ClusterShape& shape) const {
  const auto found = std::ranges::find(device_clusters_, shape, &Profile::Cluster::shape);
  if (found != device_clusters_.end()) return found->rules;
  report_foreign(shape);
  return {};
}

void GroupProfile::report_foreign(const ClusterShape& shape) const {
  if (!warns_) return;
  warn_about_profile(job_->path + (shape.gpus.empty() ? "" : ", for CUDA calls,"),
                     concat("is foreign: it was made on other clusters than this one (",
                            describe_shape(shape), "); `accl tune` adds this one to it"));
}

}  // namespace runtime
}  // namespace accl
