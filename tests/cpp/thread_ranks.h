#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "accl/communicator.h"
#include "scoped_setting.h"

namespace accl::test {

// Sets an environment variable until it is destroyed. No rank may be running meanwhile.
// Runs `body` on a thread for each rank. Returns each rank's error message, or "".
inline std::vector<std::string> try_ranks(
    int size, const std::function<void(Communicator&)>& body,
    std::chrono::milliseconds timeout = std::chrono::seconds(30)) {
  const UniqueId id = UniqueId::create();
  std::vector<std::string> errors(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        Communicator communicator(id, rank, size, {.timeout = timeout});
        body(communicator);
      } catch (const Error& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

inline void run_ranks(int size, const std::function<void(Communicator&)>& body) {
  for (const std::string& error : try_ranks(size, body)) CHECK(error == "");
}

inline Buffer buffer_of(std::vector<std::int32_t>& values) {
  return {values.data(), values.size(), DataType::kInt32};
}

}  // namespace accl::test
