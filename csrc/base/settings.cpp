#include "base/settings.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <ranges>

#include "accl/info.h"
#include "base/error.h"
#include "base/log.h"
#include "base/nccl_conf.h"

namespace accl {
namespace {

enum class Form : std::uint8_t {
  kChoice,
  kFlag,
  kCount,
  kSeconds,
  kPorts,
  kListen,
  kAdvertise,
  kSecret,
  kSecretFile,
  kText,
  // These take any text, and find in it what NCCL does.
  kNcclNumber,
  kNcclOnIfOne,
  kNcclOnUnlessZero,
  kNcclChoice,
  kNcclInterfaces
};
enum class Scope : std::uint8_t { kRank, kGroup };  // kGroup: all ranks must agree.

struct Row {
  std::string_view name;
  Form form;
  Scope scope;
  std::string_view values;  // For kChoice, the choices joined by ", ".
  std::string_view default_value;
  std::string_view help;
  int least = 1;  // For kCount.
};

constexpr std::array kRows{
    Row{"ACCL_ALGO", Form::kChoice, Scope::kGroup,
        "auto, direct, cpu_reduce, ntrees, ring, halving, tree, hybrid", "auto",
        "Forces an algorithm. ACCL still chooses for calls that this algorithm cannot run."},
    Row{"ACCL_TRANSPORT", Form::kChoice, Scope::kGroup, "auto, tcp, rdma", "auto",
        "With tcp or rdma, every rank counts as a host of its own, and uses only that transport."},
    Row{"ACCL_DETERMINISTIC", Form::kFlag, Scope::kGroup, "0, 1", "0",
        "Fixes the order of sums: by rank within each host, and then by host."},
    Row{"ACCL_TIME_LINKS", Form::kFlag, Scope::kGroup, "0, 1", "1",
        "With peer access over PCIe, each new group times the algorithms and uses the fastest."},
    Row{"ACCL_COMPRESSION", Form::kChoice, Scope::kGroup,
        "none, fp16, bf16, int8, powersgd, powersgd+fp16, powersgd+bf16, batched_powersgd, "
        "batched_powersgd+fp16, batched_powersgd+bf16",
        "none",
        "Compresses the gradients of torch's DDP and FSDP2, and nothing else. It is lossy."},
    Row{"ACCL_POWERSGD_RANK", Form::kCount, Scope::kGroup, "a whole number, from 1", "1",
        "The rank of PowerSGD's approximation. A higher one is more accurate, but sends more."},
    Row{"ACCL_POWERSGD_START", Form::kCount, Scope::kGroup, "a whole number, from 2", "1000",
        "How many steps go uncompressed before PowerSGD begins.", 2},
    Row{"ACCL_AUTOTUNE", Form::kFlag, Scope::kGroup, "0, 1", "0",
        "Tunes DDP's bucket size and its all_reduce during a job's first steps."},
    Row{"ACCL_TIMEOUT", Form::kSeconds, Scope::kRank, "seconds, above 0", "",
        "How long start-up or a call may go without progress. Overrides the program's timeout."},
    Row{"ACCL_SIMD", Form::kChoice, Scope::kRank, "auto, avx512, avx2, portable", "auto",
        "The widest instruction set that sums and compression may use. Read once in a process."},
    Row{"ACCL_ENABLE", Form::kFlag, Scope::kRank, "0, 1", "0",
        "Uses ACCL for torch groups that ask for nccl, gloo or no backend. `accl run` sets it."},
    Row{"ACCL_ACCELERATE", Form::kText, Scope::kRank,
        "none, all, or a list from compile, fused_optimizer, recompute, unpad, diffusion", "none",
        "The parts of accl.train to apply to an unedited torch job. Read when torch is imported."},
    Row{"ACCL_CACHE_DIR", Form::kText, Scope::kRank, "a folder", "",
        "Where the compiled torch adapter and the tuning profile are kept. Unset: "
        "$XDG_CACHE_HOME/accl or ~/.cache/accl."},
    Row{"ACCL_PROFILE", Form::kText, Scope::kRank, "a file, or none", "",
        "The profile that `accl tune` writes. All ranks use the one that rank 0 reads. Unset: "
        "profile.json in the cache folder."},
    Row{"ACCL_LOG", Form::kChoice, Scope::kRank, "none, warn, info", "warn",
        "What to print on standard error. Read once in a process."},
    Row{"ACCL_DUMP_DIR", Form::kText, Scope::kRank, "a folder", "",
        "Where each rank keeps its record of operations, for `accl verdict`."},
    Row{"ACCL_DUMP_SIGNAL", Form::kChoice, Scope::kRank, "sigurg, sigusr1, sigusr2, sigquit, none",
        "sigurg",
        "The signal that makes a rank print which ranks are late, unless the program handles it. "
        "With none, ACCL handles no signal, not even SIGTERM."},
    Row{"ACCL_TRACE_DIR", Form::kText, Scope::kRank, "a folder", "",
        "Where each rank writes a trace of its calls' stages, for Perfetto."},
    Row{"ACCL_METRICS", Form::kListen, Scope::kRank, "PORT or HOST:PORT, as 9700", "",
        "Python programs serve Prometheus metrics at this port plus their local rank, on loopback "
        "unless a host is given."},
    Row{"ACCL_PORT_RANGE", Form::kPorts, Scope::kRank, "LOW-HIGH, as 50000-50100", "",
        "The TCP ports to listen on: one for each rank of a host (four under the NCCL plugin), and "
        "one for each group that is starting. Unset: any."},
    Row{"ACCL_LOSSLESS", Form::kChoice, Scope::kRank, "auto, 0, 1", "auto",
        "Compresses floats between hosts without loss. With auto, ACCL does so when it is faster "
        "and the connection is not encrypted."},
    Row{"ACCL_ADVERTISE", Form::kAdvertise, Scope::kRank,
        "HOST, HOST:PORT, HOST:PORT,PORT,... or none", "",
        "This host's address from outside its NAT. The ports forward to those of ACCL_PORT_RANGE, "
        "in order. Use none if this rank can only make outgoing connections."},
    Row{"ACCL_SECRET", Form::kSecret, Scope::kRank, "random text, as from `openssl rand -hex 32`",
        "",
        "The key that authenticates the job's connections. It must be the same on all ranks, and "
        "is never sent or shown."},
    Row{"ACCL_SECRET_FILE", Form::kSecretFile, Scope::kRank, "a file", "",
        "Holds that key, in place of ACCL_SECRET."},
    Row{"ACCL_ENCRYPT", Form::kChoice, Scope::kRank, "auto, 0, 1", "auto",
        "Encrypts with TLS 1.3, which rules out RDMA. With auto, ACCL encrypts if there is a "
        "secret or the peer's address is not private. A connection is encrypted if either end "
        "asks."},
    Row{"ACCL_GPUDIRECT", Form::kFlag, Scope::kRank, "0, 1", "0",
        "CUDA sends and receives over RDMA skip host memory. It has never been run on real cards."},
    Row{"ACCL_TOPO_FILE", Form::kText, Scope::kRank, "a file that `accl topo` reads", "",
        "Plan as if the host were this machine, with its i-th rank on the file's i-th GPU."},
    Row{"ACCL_MACHINE", Form::kText, Scope::kRank, "what `accl topo --setting` prints", "",
        "Describes the host to programs without Python. `accl run` sets it."},
    Row{"NCCL_TOPO_FILE", Form::kText, Scope::kRank, "an NCCL topology XML file", "",
        "Corrects what the machine reports about its PCIe tree, NUMA nodes and NICs."},
    Row{"NCCL_P2P_DISABLE", Form::kNcclOnIfOne, Scope::kRank, "0, 1", "0",
        "Turns off peer access, so GPUs exchange data through host memory (CPU-Reduce). If any "
        "rank sets it, it applies to the whole group."},
    Row{"NCCL_P2P_LEVEL", Form::kNcclChoice, Scope::kRank,
        "loc, nvl, pix, pxb, phb, sys, 0, 1, 2, 3, 4, 5", "",
        "Limits peer access. LOC or 0 turns it off. NVL, PIX, PXB, 1 and 2 allow only NVLink. PHB "
        "or 3 also allows PCIe within a NUMA node. Other values set no limit. A group uses its "
        "ranks' strictest value."},
    Row{"NCCL_SOCKET_IFNAME", Form::kNcclInterfaces, Scope::kRank, "prefixes joined by commas", "",
        "The network interfaces to use. A leading ^ excludes them; a leading = makes names exact."},
    Row{"NCCL_SOCKET_FAMILY", Form::kNcclChoice, Scope::kRank, "af_inet, af_inet6", "",
        "Use only IPv4, or only IPv6."},
    Row{"GLOO_SOCKET_IFNAME", Form::kText, Scope::kRank, "names joined by commas", "",
        "Torch groups that asked for Gloo use these interfaces, and no RDMA. Unset: they use the "
        "same network as other groups."},
    Row{"NCCL_COMM_ID", Form::kText, Scope::kRank, "HOST:PORT or [IPV6]:PORT", "",
        "An address on rank 0's host where the ranks of ACCL's libnccl.so.2 meet, so that each can "
        "call ncclGetUniqueId itself."},
    Row{"NCCL_IB_DISABLE", Form::kNcclOnUnlessZero, Scope::kRank, "0, 1", "0",
        "This rank uses no RDMA device."},
    Row{"NCCL_IB_HCA", Form::kText, Scope::kRank,
        "prefixes joined by commas, each with an optional :PORT:RAIL:PLANE", "",
        "The RDMA devices to use. A leading ^ excludes them; a leading = makes names exact."},
    Row{"NCCL_IB_GID_INDEX", Form::kNcclNumber, Scope::kRank, "a whole number", "",
        "The GID to use on RoCE, which then connects without rdma_cm. Unset or -1: ACCL picks the "
        "one most likely to be routable."},
    Row{"NCCL_IB_TC", Form::kNcclNumber, Scope::kRank, "a whole number", "",
        "The traffic class of RDMA packets, up to 255. Unset or -1: the device's own."},
    Row{"NCCL_IB_SL", Form::kNcclNumber, Scope::kRank, "a whole number", "",
        "The service level on InfiniBand and RoCE. Unset or -1: 0."},
    Row{"NCCL_IB_PKEY", Form::kNcclNumber, Scope::kRank, "a whole number", "0",
        "The index of the partition key in the port's table."},
    Row{"NCCL_IB_PCI_RELAXED_ORDERING", Form::kNcclNumber, Scope::kRank, "0, 1, 2", "2",
        "With 1 or 2, RDMA writes use PCIe's relaxed ordering where the system has it."},
    Row{"NCCL_IB_TIMEOUT", Form::kNcclNumber, Scope::kRank, "a whole number", "20",
        "RoCE and InfiniBand wait 4 microseconds times 2 to this power before resending, and retry "
        "7 times. With 0, or above 31, they wait indefinitely."},
    Row{"NCCL_HOSTID", Form::kText, Scope::kRank, "any text", "",
        "Ranks with different values count as different hosts. It names the host in messages."},
    Row{"NCCL_SHM_DISABLE", Form::kNcclOnIfOne, Scope::kRank, "0, 1", "0",
        "This rank counts as a host of its own, and uses no shared memory."},
    Row{"NCCL_CONF_FILE", Form::kText, Scope::kRank, "a file of NAME=value lines", "",
        "Holds NCCL_ settings. Unset: ~/.nccl.conf."},
    Row{"NCCL_DEBUG", Form::kText, Scope::kRank, "NCCL's levels", "",
        "INFO or TRACE raises ACCL_LOG from warn to info."},
};

std::string trimmed(std::string_view text) {
  const auto first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1));
}

std::string lowered(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

// In C's notation, as NCCL reads its numbers.
std::optional<int> parse_number(const std::string& text) {
  char* end = nullptr;
  const long number = std::strtol(text.c_str(), &end, 0);
  if (text.empty() || *end != 0 || !std::in_range<int>(number)) return {};
  return number;
}

template <typename Number>
std::optional<Number> parse_decimal(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return {};
  return number;
}

std::optional<double> parse_seconds(const std::string& text) {
  constexpr double kLongest = 1e9;
  const double seconds = parse_decimal<double>(text).value_or(0);
  return seconds > 0 ? std::optional(std::min(seconds, kLongest)) : std::nullopt;
}

std::optional<std::pair<std::uint16_t, std::uint16_t>> parse_ports(const std::string& text) {
  const auto dash = text.find_first_of("-:");
  if (dash == std::string::npos) return {};
  const auto low = parse_decimal<std::uint16_t>(trimmed(text.substr(0, dash))).value_or(0);
  const auto high = parse_decimal<std::uint16_t>(trimmed(text.substr(dash + 1))).value_or(0);
  if (low == 0 || high < low) return {};
  return std::pair(low, high);
}

// With the ports as they are listed.
std::optional<Advertisement> parse_advertisement(const std::string& text) {
  if (lowered(text) == "none") return Advertisement{.is_none = true};
  std::size_t end = text.find(':');
  Advertisement parsed{.host = text.substr(0, end)};
  if (text.starts_with('[')) {
    end = text.find(']');
    if (end == std::string::npos) return {};
    parsed.host = text.substr(1, end++ - 1);
  } else if (std::ranges::count(text, ':') > 1) {
    return Advertisement{.host = text};  // An IPv6 address alone.
  }
  if (parsed.host.empty() || parsed.host.find_first_of(" ,/") != std::string::npos) return {};
  if (end >= text.size()) return parsed;
  if (text[end] != ':' || end + 1 == text.size()) return {};
  for (const auto word : std::views::split(std::string_view(text).substr(end + 1), ',')) {
    const auto port = parse_decimal<std::uint16_t>(trimmed(std::string(word.begin(), word.end())));
    if (port.value_or(0) == 0) return {};
    parsed.ports.push_back(*port);
  }
  return parsed;
}

// Its errors leave out the path, which may be a secret that was put in the wrong variable.
std::string read_secret_file(const std::string& path) {
  constexpr std::size_t kMostBytes = 4096;
  const auto refuse = [](const std::string& why) {
    fail(ErrorCode::kInvalidArgument, "the file that ACCL_SECRET_FILE names ", why);
  };
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) refuse("cannot be read: " + errno_text(errno));
  if (!S_ISREG(status.st_mode)) refuse("is not a regular file; it is read for each new group");
  std::ifstream file(path, std::ios::binary);
  if (!file) refuse("cannot be read: " + errno_text(errno));
  std::string text(kMostBytes + 1, 0);
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (text.size() > kMostBytes) refuse(concat("is longer than ", kMostBytes, " bytes"));
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);  // As Windows marks UTF-8.
  text = trimmed(text);
  if (text.empty()) refuse("is empty");
  return text;
}

// NCCL takes the digits that a value starts with, and 0 if there are none.
std::string read_as_nccl(const Row& row, const std::string& text) {
  const long number = std::strtol(text.c_str(), nullptr, 0);
  if (row.form == Form::kNcclOnIfOne) return number == 1 ? "1" : "0";
  if (row.form == Form::kNcclOnUnlessZero) return number != 0 ? "1" : "0";
  return std::in_range<int>(number) ? concat(number) : std::string(row.default_value);
}

// The value in its standard spelling, or nothing if the row does not accept it.
std::optional<std::string> normalize(const Row& row, const std::string& text) {
  std::string word = lowered(text);
  const auto among = [&](std::string_view choices) {
    return word.find(',') == std::string::npos &&
           concat(", ", choices, ",").find(concat(", ", word, ",")) != std::string::npos;
  };
  switch (row.form) {
    case Form::kChoice:
      if (among(row.values)) return word;
      break;
    case Form::kFlag:
      if (among("1, true, yes, on")) return "1";
      if (among("0, false, no, off")) return "0";
      break;
    case Form::kNcclNumber:
    case Form::kNcclOnIfOne:
    case Form::kNcclOnUnlessZero:
      return read_as_nccl(row, text);
    case Form::kNcclChoice:
      return among(row.values) ? word : "";
    case Form::kNcclInterfaces:
      return text.size() > 1 ? text : "";
    case Form::kCount:
      if (const auto count = parse_decimal<int>(text); count >= row.least) return concat(*count);
      break;
    case Form::kSeconds:
      if (parse_seconds(text)) return text;
      break;
    case Form::kPorts:
      if (parse_ports(text)) return text;
      break;
    case Form::kListen:
      if (const std::string port = text.substr(text.rfind(':') + 1);
          parse_ports(port + ":" + port) && port.find('-') == std::string::npos) {
        return text;
      }
      break;
    case Form::kAdvertise:
      if (parse_advertisement(text)) return text;
      break;
    case Form::kSecretFile:
      read_secret_file(text);
      [[fallthrough]];
    case Form::kSecret:
      return "(set)";
    case Form::kText:
      return text;
  }
  return {};
}

bool is_secret(const Row& row) {
  return row.form == Form::kSecret || row.form == Form::kSecretFile;
}

// A variable of the environment hides that of a file, even if it is empty.
std::string given_text(const Row& row) {
  const std::string name(row.name);
  if (const char* raw = std::getenv(name.c_str())) {
    std::string text = trimmed(raw);
    // As after ACCL_SECRET=$(cat missing), which must not leave the job open.
    if (text.empty() && is_secret(row)) {
      fail(ErrorCode::kInvalidArgument, name, " is set but empty; give it a value, or unset it");
    }
    return text;
  }
  const bool may_be_in_file = name.starts_with("NCCL_") && name != "NCCL_CONF_FILE";
  return may_be_in_file ? trimmed(nccl_conf_value(name)) : "";
}

std::string value_of(const Row& row) {
  const std::string text = given_text(row);
  if (text.empty()) return std::string(row.default_value);
  if (auto value = normalize(row, text)) return *value;
  fail(ErrorCode::kInvalidArgument, row.name, "=", text, " is not valid; it takes: ", row.values);
}

void warn_if_misread(const Row& row, const std::string& value) {
  const std::string text = given_text(row);
  const std::optional<int> number = parse_number(text);
  if (row.form < Form::kNcclNumber || text.empty() || lowered(text) == lowered(value) ||
      (number && concat(*number) == value)) {
    return;
  }
  log_warning_once(concat(row.name, "=", text,
                          value.empty() ? " is ignored" : " counts as " + value,
                          ", as in NCCL; it takes: ", row.values));
}

void warn_about_unknown_names() {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    if (name.starts_with("ACCL_") && std::ranges::find(kRows, name, &Row::name) == kRows.end()) {
      log_warning(concat(name, " is not a setting, and is ignored; `accl info` lists them all"));
    }
  }
}

const Row& row_of(std::string_view name) {
  const auto* row = std::ranges::find(kRows, name, &Row::name);
  if (row == kRows.end()) fail(ErrorCode::kInvalidArgument, name, " is not a setting");
  return *row;
}

}  // namespace

std::string setting(std::string_view name) { return value_of(row_of(name)); }

std::string secret_setting() {
  std::string secret = given_text(row_of("ACCL_SECRET"));
  const std::string path = given_text(row_of("ACCL_SECRET_FILE"));
  if (path.empty()) return secret;
  std::string filed = read_secret_file(path);
  if (!secret.empty() && secret != filed) {
    fail(ErrorCode::kInvalidArgument,
         "ACCL_SECRET and ACCL_SECRET_FILE give different secrets; unset one of them");
  }
  return filed;
}

std::uint16_t Advertisement::outer_port(std::uint16_t port) const {
  if (ports.empty()) return port;
  if (port < lowest_port || std::cmp_greater_equal(port - lowest_port, ports.size())) {
    fail(ErrorCode::kInvalidArgument, "port ", port, " is not in ACCL_PORT_RANGE");
  }
  return ports[port - lowest_port];
}

Advertisement advertise_setting() {
  const std::string text = setting("ACCL_ADVERTISE");
  Advertisement given = parse_advertisement(text).value_or(Advertisement());
  if (given.ports.empty()) return given;
  const auto refuse = [&](const auto&... why) {
    fail(ErrorCode::kInvalidArgument, "ACCL_ADVERTISE=", text, why...);
  };
  const auto [low, high] = port_range_setting("ACCL_PORT_RANGE").value_or(std::pair(0, 0));
  if (low == 0) refuse(" names a port, so ACCL_PORT_RANGE must say which ones it leads to");
  given.lowest_port = low;
  const std::size_t count = high - low + 1;
  if (given.ports.size() == 1) {
    if (given.ports[0] + count - 1 > UINT16_MAX) refuse(" has no room for ", count, " ports");
    while (given.ports.size() < count) given.ports.push_back(given.ports.back() + 1);
  }
  if (given.ports.size() != count) {
    refuse(" lists ", given.ports.size(), " ports, and ACCL_PORT_RANGE has ", count);
  }
  return given;
}

std::vector<SettingInfo> list_settings() {
  check_settings();
  std::vector<SettingInfo> settings;
  settings.reserve(kRows.size());
  for (const Row& row : kRows) {
    settings.push_back({std::string(row.name), std::string(row.values),
                        std::string(row.default_value), std::string(row.help), value_of(row)});
  }
  return settings;
}

void check_settings_but_trust() {
  for (const Row& row : kRows) {
    if (!is_secret(row) && row.name != "ACCL_ENCRYPT") warn_if_misread(row, value_of(row));
  }
  advertise_setting();
}

void check_settings() {
  check_settings_but_trust();
  setting("ACCL_ENCRYPT");
  constexpr std::size_t kLeastSecretBytes = 16;
  if (const std::size_t size = secret_setting().size(); size != 0 && size < kLeastSecretBytes) {
    log_warning_once(
        "the job's secret is short enough to be guessed from recorded traffic; make one with "
        "`openssl rand -hex 32`");
  }
  static std::once_flag warned;
  std::call_once(warned, warn_about_unknown_names);
}

std::string shared_settings() {
  std::string text;
  for (const Row& row : kRows) {
    if (row.scope != Scope::kGroup) continue;
    text += concat(text.empty() ? "" : " ", row.name, "=", value_of(row));
  }
  return text;
}

bool flag_setting(std::string_view name) { return setting(name) == "1"; }

std::optional<int> number_setting(std::string_view name) { return parse_number(setting(name)); }

std::optional<std::pair<std::uint16_t, std::uint16_t>> port_range_setting(std::string_view name) {
  return parse_ports(setting(name));
}

std::optional<std::chrono::milliseconds> duration_setting(std::string_view name) {
  const std::optional<double> seconds = parse_seconds(setting(name));
  if (!seconds) return {};
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(*seconds));
}

}  // namespace accl
