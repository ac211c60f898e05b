// Which transport and devices two ranks end up with, and what they say when RDMA is not to be had.

#include <sys/resource.h>

#include "guest.h"
#include "transport/rdma/connector.h"

namespace accl::test {
namespace {

using doctest::Contains;

class LockedMemoryLimit {
 public:
  explicit LockedMemoryLimit(rlim_t bytes) { set({bytes, RLIM_INFINITY}); }
  LockedMemoryLimit(const LockedMemoryLimit&) = delete;
  LockedMemoryLimit& operator=(const LockedMemoryLimit&) = delete;
  ~LockedMemoryLimit() { set({RLIM_INFINITY, RLIM_INFINITY}); }

 private:
  static void set(const rlimit& limit) { CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0); }
};

using Action = std::function<void()>;

// The ranks must fall back to TCP with one line, or with ACCL_TRANSPORT=rdma both fail, saying all
// of `words`. `spoil` runs once they exist.
void check_without_rdma(const std::vector<std::string>& words, const Action& spoil = {},
                        const Action& mend = {}) {
  for (const bool is_required : {false, true}) {
    CAPTURE(is_required);
    const Setting transport("ACCL_TRANSPORT", is_required ? "rdma" : "auto");
    const Log log;
    Cluster cluster;
    Node& a = cluster.add();
    Node& b = cluster.add();
    spy().reset_counts();
    if (spoil) spoil();
    const Message& message = cluster.start(a, b, {100 * kKiB});
    std::vector<std::string> said;
    if (is_required) {
      cluster.turn_until([&] { return !a.departures.empty() && !b.departures.empty(); });
      CHECK(is_blank(message.received.data));
      said = {a.departures[b.id], b.departures[a.id]};
      CHECK(said[0].c_str() == Contains("ACCL_TRANSPORT=rdma forbids TCP"));
    } else {
      cluster.finish(message);
      cluster.turn_until([&] { return !log.text().empty(); });
      cluster.deliver(b, a, {100 * kKiB});
      said = {log.text()};
      CHECK(said[0].starts_with("ACCL warning: using TCP, because "));
      CHECK(std::ranges::count(said[0], '\n') == 1);
    }
    for (const std::string& text : said) {
      for (const std::string& word : words) CHECK(text.c_str() == Contains(word.c_str()));
    }
    CHECK(spy().counts.written_bytes == 0);
    if (mend) mend();
  }
}

void check_with_rdma(Cluster& cluster, Node& a, Node& b, std::size_t bytes = 100 * kKiB) {
  spy().reset_counts();
  cluster.deliver(a, b, {bytes});
  CHECK(spy().counts.written_bytes == bytes);
}

void check_with_rdma() {
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  Cluster cluster;
  Node& a = cluster.add();
  check_with_rdma(cluster, a, cluster.add());
}

TEST_CASE("either end's wish rules out a rail with a public address") {
  using namespace transport;
  Poller poller;
  rdma::Context context(poller);
  for (const bool ours : {false, true}) {
    for (const bool theirs : {false, true}) {
      rdma::Connector connector(context, false, [](auto...) {}, {.needs_private_rails = ours});
      Rail rail = context.advertise().front();
      WireWriter greeting;
      greeting.put(Token()).put(context.packet_bytes()).put(std::uint32_t{theirs});
      rail.write(greeting.put(std::uint32_t{2}));
      rail.address = resolve("203.0.113.5").front();  // It is never called.
      rail.write(greeting);
      connector.on_signal(rdma::Signal::kGreeting, 0, greeting.bytes());
      CHECK(connector.may_use({0, 0}));
      CHECK(connector.may_use({0, 1}) == (!ours && !theirs));
    }
  }
}

TEST_CASE("with no settings, ranks move to RDMA and say nothing") {
  const Setting automatic("ACCL_TRANSPORT", "auto");
  const Log log;
  Cluster cluster;
  Node& a = cluster.add();
  Node& b = cluster.add();
  CHECK(a.network.describe() ==
        concat("RDMA on ", device(), ":1 (", is_iwarp() ? "iWARP" : "RoCE", ", 198.18.0.1)"));
  spy().reset_counts();
  cluster.turn_until([&] {
    cluster.deliver(a, b, {8});
    return spy().counts.signalled_sends != 0;
  });
  CHECK(spy().counts.cm_connections == 2);
  check_with_rdma(cluster, a, b);
  check_with_rdma(cluster, b, a);
  CHECK(log.text() == "");
}

TEST_CASE("a rank that has turned RDMA off is reached by TCP, whoever calls") {
  const Setting automatic("ACCL_TRANSPORT", "auto");
  const Log log;
  Cluster cluster;
  Node& a = cluster.add();
  const Setting off("NCCL_IB_DISABLE", "1");
  Node& b = cluster.add();
  Node& c = cluster.add();
  cluster.deliver(a, b, {100 * kKiB});
  cluster.deliver(c, a, {100 * kKiB});
  CHECK(b.network.describe() == "TCP on lo");
  CHECK(log.text() == "ACCL warning: using TCP, because the peer has NCCL_IB_DISABLE=1\n");
  CHECK(spy().registered.empty());
}

TEST_CASE("NCCL_IB_HCA picks devices") {
  for (const std::string& filter : {driver(), "=" + device() + ":1", std::string("^mlx5")}) {
    const Setting hca("NCCL_IB_HCA", filter);
    check_with_rdma();
  }
  const Setting hca("NCCL_IB_HCA", "^" + device());
  check_without_rdma({device() + ":1 is excluded by NCCL_IB_HCA=^" + device()});
}

TEST_CASE("a port that is down is named") {
  const auto down = [] { shell("ip link set net0 down"); };
  const auto up = [] { shell("ip link set net0 up; sleep 0.3"); };
  const std::vector<std::string> words{device() + ":1", "is down: check its cable"};
  SUBCASE("from the start") {
    down();
    check_without_rdma(words);
    up();
  }
  SUBCASE("when it is first needed") { check_without_rdma(words, down, up); }
  check_with_rdma();
}

TEST_CASE("a low locked-memory limit is named") {
  const LockedMemoryLimit limit(64 * kKiB);
  check_without_rdma({"memory with " + device(), "limit is 64 KiB", "ulimit -l unlimited"});
}

TEST_CASE("a locked-memory limit that holds the slots alone costs a copy") {
  const LockedMemoryLimit limit(12 * kMiB);
  const Log log;
  WarmPair pair;
  pair.deliver(pair.a, pair.b, {100 * kKiB, Place::kArena, Place::kArena});
  CHECK(log.text().c_str() == Contains("one more copy"));
  CHECK(log.text().c_str() == Contains("ulimit -l unlimited"));
}

TEST_CASE("a refused connection is named, or on RoCE made out of band") {
  const Override misdirected(spy().calls_closed_port, true);
  if (is_iwarp()) {
    check_without_rdma({"siw0:1", "the connection was refused", "firewall"});
    return;
  }
  WarmPair pair;
  check_with_rdma(pair, pair.a, pair.b);
  check_with_rdma(pair, pair.b, pair.a);
}

TEST_CASE("ACCL_PORT_RANGE holds iWARP's port too" * doctest::skip(!is_iwarp())) {
  {
    const Setting range("ACCL_PORT_RANGE", "50000-50004");
    check_with_rdma();
  }
  const Setting range("ACCL_PORT_RANGE", "50010-50011");
  check_without_rdma({"siw0:1", "allow two ports of ACCL_PORT_RANGE for each rank"});
}

TEST_CASE("NCCL_IB_GID_INDEX picks the GID, and connects out of band" * doctest::skip(is_iwarp())) {
  const Setting index("NCCL_IB_GID_INDEX", "1");
  check_with_rdma();
  CHECK(spy().counts.cm_connections == 0);
  const Setting missing("NCCL_IB_GID_INDEX", "9");
  check_without_rdma({"rxe0:1 has no GID at NCCL_IB_GID_INDEX=9"});
}

TEST_CASE("a silent fabric delays no call" * doctest::skip(is_iwarp())) {
  const Setting automatic("ACCL_TRANSPORT", "auto");
  const Setting index("NCCL_IB_GID_INDEX", "1");
  const Override misdirected(spy().calls_wrong_pair, true);
  const Log log;
  Cluster cluster;
  Node& a = cluster.add();
  cluster.deliver(a, cluster.add(), {100 * kKiB});
  CHECK(log.text() == "");
  cluster.turn_until([&] { return !log.text().empty(); });
  CHECK(log.text().c_str() == Contains("no answer in 5 s"));
}

TEST_CASE("NCCL_IB_TC and NCCL_IB_TIMEOUT reach the queue pairs" * doctest::skip(is_iwarp())) {
  const auto query = verbs_function<decltype(ibv_query_qp)>("ibv_query_qp");
  const Setting traffic_class("NCCL_IB_TC", "0x60");
  const Setting timeout("NCCL_IB_TIMEOUT", "17");
  for (const char* gid : {"-1", "1"}) {
    const Setting index("NCCL_IB_GID_INDEX", gid);
    const WarmPair pair;
    for (ibv_qp* queue_pair : spy().pairs) {
      ibv_qp_attr state{.path_mtu = IBV_MTU_256};
      ibv_qp_init_attr wish{.qp_type = IBV_QPT_RC};
      REQUIRE(query(queue_pair, &state, IBV_QP_AV | IBV_QP_TIMEOUT, &wish) == 0);
      CHECK(state.ah_attr.grh.traffic_class == 0x60);
      CHECK(state.timeout == 17);
    }
  }
}

TEST_CASE("NCCL_IB_SL, NCCL_IB_PKEY and NCCL_IB_PCI_RELAXED_ORDERING take effect" *
          doctest::skip(is_iwarp())) {
  const Setting level("NCCL_IB_SL", "3");
  for (const char* mode : {"0", "2"}) {
    const Setting ordering("NCCL_IB_PCI_RELAXED_ORDERING", mode);
    const WarmPair pair;
    CHECK(spy().service_level == 3);
    REQUIRE_FALSE(spy().registered.empty());
    for (const auto& [region, made] : spy().registered) {
      const bool is_writable = (made.access & IBV_ACCESS_REMOTE_WRITE) != 0;
      CHECK(((made.access & IBV_ACCESS_RELAXED_ORDERING) != 0) == (is_writable && *mode == '2'));
    }
  }
  const Setting partition("NCCL_IB_PKEY", "4000");
  Cluster cluster;
  CHECK(cluster.add().network.contact().no_rdma.c_str() == Contains("NCCL_IB_PKEY=4000"));
}

TEST_CASE("data is spread over two NICs, or kept to the preferred one") {
  const std::string second = driver() + "1";
  // The device stays: librdmacm never closes one, so its removal would wait for this process.
  const Change nic(
      concat("(ip link add net1 type dummy && ip addr add 198.19.0.1/24 dev net1) 2>/dev/null;",
             "ip link set net1 up; rdma link add ", second, " type ", driver(),
             " netdev net1 2>/dev/null; sleep 0.3"),
      "ip link set net1 down");
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  Cluster cluster;
  Node& a = cluster.add();
  Node& b = cluster.add();
  SUBCASE("both") {
    cluster.deliver(a, b, {kMiB});
    cluster.turn_for(std::chrono::milliseconds(300));
    check_with_rdma(cluster, a, b, kMiB);
    CHECK(spy().counts.written_on[device()] != 0);
    CHECK(spy().counts.written_on[second] != 0);
  }
  SUBCASE("preferred") {
    a.network.prefer({"net1", second});
    b.network.prefer({"net1", second});
    check_with_rdma(cluster, a, b, kMiB);
    CHECK(spy().counts.written_on[second] == kMiB);
  }
  SUBCASE("preferred for TCP") {
    const Setting nics("NCCL_SOCKET_IFNAME", "net");
    const Setting family("NCCL_SOCKET_FAMILY", "AF_INET");
    transport::TcpTransport tcp(a.poller, 1, {}, {});
    tcp.listen(transport::Reach::kNetwork);
    const auto first_routes = [&] {
      return concat(tcp.routes_for_stripe(tcp.contact(), 0).front().to.text(), " ",
                    tcp.routes_for_stripe(tcp.contact(), 1).front().to.text());
    };
    CHECK(first_routes() == "198.18.0.1 198.19.0.1");
    tcp.prefer({"net1"});
    CHECK(first_routes() == "198.19.0.1 198.19.0.1");
    CHECK(tcp.routes_to(tcp.contact()).size() == 2);
  }
}

// These two run in processes that are given a broken copy of a library.
TEST_CASE("without libibverbs" * doctest::skip()) {
  check_without_rdma({"cannot load libibverbs.so.1", "install libibverbs1"});
}

TEST_CASE("without librdmacm" * doctest::skip()) {
  if (is_iwarp()) {
    check_without_rdma({"siw0:1 is iWARP and needs rdma_cm", "install librdmacm1"});
    return;
  }
  const Setting only_rdma("ACCL_TRANSPORT", "rdma");
  Cluster cluster;
  Node& a = cluster.add();
  cluster.deliver(a, cluster.add(), {100 * kKiB});
}

}  // namespace
}  // namespace accl::test
