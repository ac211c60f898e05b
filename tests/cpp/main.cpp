#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>

int main(int count, char** arguments) {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  return doctest::Context(count, arguments).run();
}
