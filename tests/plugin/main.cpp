// The plugin takes its settings from the environment, so these tests run over any transport.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>
#include <cstring>

namespace accl::plugin::test {
int act_as_peer();
}

int main(int count, char** arguments) {
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (count == 2 && std::strcmp(arguments[1], "--peer") == 0) {
    return accl::plugin::test::act_as_peer();
  }
  return doctest::Context(count, arguments).run();
}
