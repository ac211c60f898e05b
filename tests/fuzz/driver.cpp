// Linked into every fuzz target.

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>

#include "fuzz.h"

void accl::fuzz::require(bool condition, const char* file, int line) {
  if (condition) return;
  std::fprintf(stderr, "%s:%d: a requirement does not hold\n", file, line);
  std::abort();
}

#ifdef ACCL_LIBFUZZER

// `--seeds=FOLDER` puts the seeds there before libFuzzer, which ignores that flag, reads it.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  constexpr std::string_view kFlag = "--seeds=";
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  for (const std::string_view argument : std::span(*arguments, *count)) {
    if (!argument.starts_with(kFlag)) continue;
    const std::string stem = std::string(argument.substr(kFlag.size())) + "/seed-";
    int number = 0;
    for (const std::string& seed : accl::fuzz::seeds()) {
      std::ofstream file(stem + std::to_string(number++), std::ios::binary);
      accl::fuzz::require((file << seed).good());
    }
  }
  return 0;
}

#else

namespace {

void replay(std::string_view input) {
  const std::vector<std::uint8_t> bytes(input.begin(), input.end());
  LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
}

}  // namespace

// Runs the files that are named, or else the seeds, whole and cut short.
int main(int count, char** arguments) {
  constexpr std::size_t kCuts = 200;
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  for (const char* path : std::span(arguments, count).subspan(1)) {
    std::ifstream file(path, std::ios::binary);
    accl::fuzz::require(file.good());
    replay(std::string(std::istreambuf_iterator<char>(file), {}));
  }
  if (count > 1) return 0;
  const accl::fuzz::Seeds seeds = accl::fuzz::seeds();
  accl::fuzz::require(!seeds.empty());
  for (const std::string_view seed : seeds) {
    replay(seed);
    for (std::size_t size = 0; size < seed.size(); size += 1 + (seed.size() / kCuts)) {
      replay(seed.substr(0, size));
    }
  }
}

#endif
