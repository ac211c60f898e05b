// The layouts, the properties and bad arguments, in every version.

#include <doctest/doctest.h>

#include <cstddef>
#include <cstdlib>

#include "abi/v10.h"
#include "abi/v11.h"
#include "abi/v8.h"
#include "abi/v9.h"
#include "nccl.h"
#include "setting.h"

namespace accl::plugin::test {
namespace {

using Offsets = std::vector<std::size_t>;

// Each list has the members that the version has, in NCCL's order, and then the size.
#define OFFSET(member) \
  if constexpr (requires(Struct one) { one.member; }) offsets.push_back(offsetof(Struct, member))

template <typename Struct>
Offsets property_offsets() {
  Offsets offsets;
  OFFSET(name);
  OFFSET(pci_path);
  OFFSET(guid);
  OFFSET(memory_kinds);
  OFFSET(registration_is_global);
  OFFSET(force_flush);
  OFFSET(megabits);
  OFFSET(port);
  OFFSET(latency);
  OFFSET(most_comms);
  OFFSET(most_grouped_receives);
  OFFSET(offload);
  OFFSET(offload_version);
  OFFSET(parts);
  OFFSET(most_transfer_bytes);
  OFFSET(most_collective_bytes);
  OFFSET(most_grouped_requests);
  OFFSET(rail);
  OFFSET(plane);
  offsets.push_back(sizeof(Struct));
  return offsets;
}

template <typename Struct>
Offsets table_offsets() {
  Offsets offsets;
  OFFSET(name);
  OFFSET(init);
  OFFSET(devices);
  OFFSET(get_properties);
  OFFSET(listen);
  OFFSET(connect);
  OFFSET(accept);
  OFFSET(register_memory);
  OFFSET(register_dma_buf);
  OFFSET(deregister_memory);
  OFFSET(send);
  OFFSET(receive);
  OFFSET(flush);
  OFFSET(test);
  OFFSET(close_sender);
  OFFSET(close_receiver);
  OFFSET(close_listener);
  OFFSET(get_device_region);
  OFFSET(receive_consumed);
  OFFSET(fuse_devices);
  OFFSET(finalize);
  OFFSET(set_hints);
  offsets.push_back(sizeof(Struct));
  return offsets;
}

Offsets pointers_up_to(std::size_t size) {
  Offsets offsets;
  for (std::size_t offset = 0; offset <= size; offset += 8) offsets.push_back(offset);
  return offsets;
}

// The numbers are what a compiler makes of NCCL 2.30's headers on a 64-bit machine.
TEST_CASE("the layouts are NCCL's") {
  CHECK(property_offsets<abi::v8::Properties>() ==
        Offsets{0, 8, 16, 24, 28, 32, 36, 40, 44, 48, 52, 56, 64});
  const Offsets v9{0, 8, 16, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64, 88, 96, 104};
  CHECK(property_offsets<abi::v9::Properties>() == v9);
  CHECK(property_offsets<abi::v10::Properties>() == v9);
  CHECK(property_offsets<abi::v11::Properties>() ==
        Offsets{0, 8, 16, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60, 64, 88, 96, 104, 112});
  CHECK(property_offsets<abi::v12::Properties>() == Offsets{0,   8,   16,  24,  28,  32, 36,
                                                            40,  44,  48,  52,  56,  60, 64,
                                                            104, 112, 120, 124, 126, 128});

  CHECK(table_offsets<abi::v8::Net>() == pointers_up_to(152));
  CHECK(table_offsets<abi::v9::Net>() == pointers_up_to(160));
  CHECK(table_offsets<abi::v10::Net>() == pointers_up_to(160));
  CHECK(table_offsets<abi::v11::Net>() == pointers_up_to(176));
  CHECK(table_offsets<abi::v12::Net>() == pointers_up_to(176));
}

TEST_CASE("the core's symbols are not exported, so another ACCL can share the process") {
  CHECK(find_symbol("ncclNetPlugin_v8") != nullptr);
  CHECK(find_symbol("_ZTIN4accl5ErrorE") == nullptr);
}

TEST_CASE("there is one device, with properties that NCCL accepts") {
  for (const int version : kVersions) {
    CAPTURE(version);
    const Nccl nccl(version);
    CHECK(std::string(nccl.raw.same.name) == "ACCL");
    int count = 0;
    check(nccl.raw.same.devices(&count));
    CHECK(count == 1);
    abi::v12::Properties own{};
    check(nccl.raw.get_properties(0, &own));
    CHECK(!std::string(own.name).empty());
    CHECK((own.pci_path == nullptr || std::string(own.pci_path).starts_with("/sys/")));
    CHECK(own.memory_kinds == abi::kHostMemory);
    CHECK(own.megabits > 0);
    CHECK(own.most_comms == 65536);
    CHECK(own.most_grouped_receives == 1);
    CHECK(own.offload == abi::Offload::kNone);
    if (version < 9) continue;
    CHECK((own.parts.count == 1 && own.parts.devices[0] == 0));
    CHECK((own.most_transfer_bytes == 1024 * kMiB && own.most_collective_bytes == 1024 * kMiB));
    if (version >= 11) CHECK(own.most_grouped_requests == 1);
    if (version >= 12) CHECK((own.rail == -1 && own.plane == -1));
  }
}

TEST_CASE("a bad argument is refused with its cause, and does no harm") {
  for (const int version : kVersions) {
    CAPTURE(version);
    Nccl nccl(version);
    const auto& raw = nccl.raw;
    const Nccl::Connection connection = nccl.connect_to_self();
    const auto refused = [](Result result, const char* words) {
      return fails(Result::kInvalidArgument, words, [&] { check(result); });
    };
    Handle handle{};
    abi::v12::Properties properties{};
    Bytes data = pattern(8, 1);
    std::array<void*, 2> buffers{data.data(), data.data()};
    void* out = nullptr;
    int done = 0;

    CHECK(refused(raw.same.devices(nullptr), "null"));
    CHECK(refused(raw.get_properties(1, &properties), "no device 1"));
    CHECK(refused(raw.get_properties(0, nullptr), "null"));
    CHECK(refused(raw.listen(-1, handle.data(), &out), "no device -1"));
    CHECK(refused(raw.listen(0, nullptr, &out), "the handle is null"));
    CHECK(refused(raw.listen(0, handle.data(), nullptr), "null"));
    CHECK(refused(raw.connect(2, handle.data(), &out), "no device 2"));
    CHECK(refused(raw.connect(0, nullptr, &out), "the handle is null"));
    CHECK(refused(raw.same.accept(nullptr, &out, nullptr), "the listener is null"));
    CHECK(refused(raw.same.register_memory(connection.sender, data.data(), 8, 2, &out),
                  "host memory"));
    CHECK(refused(raw.send(nullptr, data.data(), 8, &out), "the comm is null"));
    CHECK(refused(raw.send(connection.sender, nullptr, 8, &out), "the buffer is null"));
    CHECK(refused(raw.send(connection.sender, data.data(), -1, &out), "a size of -1"));
    CHECK(refused(raw.send(connection.sender, data.data(), 8, nullptr), "null"));
    CHECK(refused(raw.send(connection.receiver, data.data(), 8, &out), "other direction"));
    CHECK(refused(raw.receive(connection.sender, 1, buffers.data(), 8, &out), "other direction"));
    CHECK(refused(raw.receive(connection.receiver, 2, buffers.data(), 8, &out), "2 receives"));
    CHECK(refused(raw.receive(connection.receiver, 1, nullptr, 8, &out), "the buffer is null"));
    CHECK(refused(raw.same.test(nullptr, &done, nullptr), "the request is null"));
    CHECK(out == nullptr);

    void* sent = nccl.send(connection.sender, data);
    CHECK(refused(raw.same.test(sent, nullptr, nullptr), "null"));
    CHECK(nccl.wait(sent) == 8);
    CHECK(refused(raw.same.test(sent, &done, nullptr), "already"));
    Bytes got(8);
    CHECK(nccl.wait(nccl.receive(connection.receiver, got)) == 8);
    CHECK(got == data);
  }
}

TEST_CASE("LL128 is ruled out, or the plugin does not start") {
  for (const auto& [given, then] : {std::pair{"", "^LL128"},
                                    {"Simple", "Simple"},
                                    {"LL,Simple", "LL,Simple"},
                                    {"^ll128", "^ll128"},
                                    {"allreduce:LL", "^LL128;allreduce:LL"},
                                    {"^LL128;allreduce:LL", "^LL128;allreduce:LL"}}) {
    const Setting setting("NCCL_PROTO", given);
    const Nccl nccl;
    CHECK(std::string(std::getenv("NCCL_PROTO")) == then);
  }
  for (const char* unsafe : {"LL128", "simple,ll128", "^LL", "Simple;allreduce:^LL"}) {
    const Setting setting("NCCL_PROTO", unsafe);
    CHECK(fails(Result::kInvalidUsage, "allows LL128", [] { const Nccl nccl; }));
  }
}

TEST_CASE("a handle from another plugin or version is told apart") {
  Nccl nccl;
  Handle handle{};
  CHECK(fails(Result::kInvalidUsage, "NCCL_NET_PLUGIN", [&] { nccl.connect(handle); }));
  nccl.listen(handle);
  handle[2] ^= std::byte{0x80};
  CHECK(fails(Result::kInvalidUsage, "another version", [&] { nccl.connect(handle); }));
}

TEST_CASE("listen writes no more than a handle holds") {
  const Nccl nccl;
  Bytes room = pattern(2 * abi::kHandleBytes, 1);
  const Bytes before = room;
  void* listener = nullptr;
  check(nccl.raw.listen(0, room.data(), &listener));
  check(nccl.raw.same.close_listener(listener));
  CHECK(std::equal(room.begin() + abi::kHandleBytes, room.end(), &before[abi::kHandleBytes]));
}

}  // namespace
}  // namespace accl::plugin::test
