// A tuning profile.

#include "accl/error.h"
#include "accl/tuning.h"
#include "fuzz.h"

accl::fuzz::Seeds accl::fuzz::seeds() {
  const std::string profile = R"({"format": "accl-profile", "version": 1, "clusters": [{
    "shape": {"hosts": "1 of 2 ranks", "cpu": "x\u00e9\ud83d\ude00\n", "transport": "shm", "gpus": ""},
    "note": [true, false, null, -1.5e3],
    "rules": [{"collective": "all_reduce", "min_bytes": 1024, "max_bytes": 4095,
               "algorithm": "hybrid:ring+one_shot", "slice_bytes": 65536, "channels": 2,
               "connections": 4, "socket_buffer_bytes": 1048576}]}]})";
  std::string utf16 = "\xff\xfe";
  for (const char character : profile) utf16 += {character, '\0'};
  return {profile, "\xef\xbb\xbf" + profile, utf16};
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  accl::Profile profile;
  try {
    profile = accl::parse_profile(accl::fuzz::text_of(data, size));
  } catch (const accl::Error& error) {
    accl::fuzz::require(error.code() != accl::ErrorCode::kInternal);
  }
  for (const auto& cluster : profile.clusters) {
    for (const auto& rule : cluster.rules) accl::check_rule(rule);
  }
  return 0;
}
