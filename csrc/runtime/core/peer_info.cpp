#include "runtime/core/peer_info.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "accl/info.h"
#include "base/host.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "runtime/core/cpu_model.h"

namespace accl::runtime {

PeerInfo PeerInfo::of_this_thread() {
  static const std::uint64_t kImage = Token::random().words[0];
  PeerInfo info{.machine = machine_id(),
                .process = hash_of(kImage, getpid()),
                .host_name = accl::host_name(),
                .pid = static_cast<std::uint32_t>(getpid()),
                .cpu = describe_cpu()};
  info.host = hash_text(setting("NCCL_HOSTID"), hash_of(info.machine, network_namespace()));
  const std::string transport = setting("ACCL_TRANSPORT");
  if (transport != "auto" || flag_setting("NCCL_SHM_DISABLE")) {
    info.host = hash_of(info.host, info.process, syscall(SYS_gettid), hash_text(transport));
  }
  return info;
}

PeerInfo PeerInfo::read(WireReader& reader) {
  PeerInfo info{.worker = reader.get<std::uint64_t>(),
                .secret = reader.get<Token>(),
                .host = reader.get<std::uint64_t>(),
                .machine = reader.get<std::uint64_t>(),
                .process = reader.get<std::uint64_t>(),
                .host_name = reader.get_text(),
                .pid = reader.get<std::uint32_t>(),
                .contact = transport::Contact::read(reader),
                .cpu = reader.get_text(),
                .profile = reader.get_text(),
                .global_rank = reader.get<std::int32_t>()};
  info.contact.secret = info.secret;
  return info;
}

void PeerInfo::write(WireWriter& writer) const {
  writer.put(worker).put(secret).put(host).put(machine).put(process).put_text(host_name);
  contact.write(writer.put(pid));
  writer.put_text(cpu).put_text(profile).put(global_rank);
}

std::string describe_rank(int rank, const PeerInfo& info) {
  return concat("rank ", rank, " (host ", info.host_name, ", pid ", info.pid, ")");
}

}  // namespace accl::runtime
