#include "runtime/card.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "accl/info.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "runtime/cluster_shape.h"

namespace accl::runtime {
namespace {

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Host names repeat across machines, and differ between containers on one.
std::uint64_t machine_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return hash_text(boot_id.empty() ? host_name() : boot_id);
}

// Abstract Unix sockets, through which ranks pass their memory, reach only this far.
std::uint64_t network_namespace() {
  struct stat status{};
  return stat("/proc/thread-self/ns/net", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Card Card::of_this_thread() {
  static const std::uint64_t kImage = Token::random().words[0];
  Card card{.machine = machine_id(),
            .process = hash_of(kImage, getpid()),
            .host_name = runtime::host_name(),
            .pid = static_cast<std::uint32_t>(getpid()),
            .cpu = describe_cpu()};
  const std::string host_id = setting("NCCL_HOSTID");
  card.host = hash_text(host_id, hash_of(card.machine, network_namespace()));
  if (!host_id.empty()) card.host_name = host_id;
  const std::string transport = setting("ACCL_TRANSPORT");
  if (transport != "auto" || flag_setting("NCCL_SHM_DISABLE")) {
    card.host = hash_of(card.host, card.process, gettid(), hash_text(transport));
  }
  return card;
}

Card Card::read(WireReader& reader) {
  return {.endpoint = reader.get<std::uint64_t>(),
          .secret = reader.get<Token>(),
          .host = reader.get<std::uint64_t>(),
          .machine = reader.get<std::uint64_t>(),
          .process = reader.get<std::uint64_t>(),
          .host_name = reader.get_text(),
          .pid = reader.get<std::uint32_t>(),
          .contact = transport::Contact::read(reader),
          .cpu = reader.get_text(),
          .profile = reader.get_text()};
}

void Card::write(WireWriter& writer) const {
  writer.put(endpoint).put(secret).put(host).put(machine).put(process).put_text(host_name);
  contact.write(writer.put(pid));
  writer.put_text(cpu).put_text(profile);
}

std::string describe_rank(int rank, const Card& card) {
  return concat("rank ", rank, " (host ", card.host_name, ", pid ", card.pid, ")");
}

}  // namespace accl::runtime
