#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

// Stands between the transport and the real libraries. Every call goes through to the device; the
// spy counts them, can hold them to eRDMA's limits, and can misdirect connections.
namespace accl::test {

struct Counts {
  std::size_t registrations = 0;
  std::size_t signalled_writes = 0;
  std::size_t signalled_sends = 0;
  std::size_t sent_bytes = 0;  // In packets, which both ends copy.
  std::size_t written_bytes = 0;
  std::size_t reads = 0;
  std::size_t fences = 0;
  std::size_t cm_connections = 0;
  std::map<std::string, std::size_t> written_on;  // By device.
};

struct Spy {
  struct Registration {
    std::span<std::byte> bytes;
    int access = 0;
  };
  struct Write {
    std::uintptr_t source = 0;
    std::uintptr_t target = 0;
    std::size_t bytes = 0;
  };

  // Before any rank is made.
  static void install(bool as_erdma);
  void reset_counts();

  std::mutex mutex;
  Counts counts;
  std::vector<Write> writes;
  std::map<ibv_mr*, Registration> registered;
  std::vector<ibv_qp*> pairs;  // The oldest first.
  std::vector<std::string> beyond_erdma;
  int service_level = -1;  // Of the last queue pair that was connected out of band.

  bool calls_closed_port = false;
  bool calls_wrong_pair = false;  // Out of band.
  bool writes_too_little = false;
  std::span<std::byte> unregistrable;
  std::vector<void*> untouchable;  // Mappings with no access, which are opened to be registered.
};

Spy& spy();

}  // namespace accl::test
