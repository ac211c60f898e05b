#include "transport/rdma/connection.h"

#include <algorithm>
#include <cerrno>

#include "transport/rdma/connector.h"

namespace accl::transport::rdma {
namespace {

constexpr auto kConnectTime = std::chrono::seconds(5);
// A longer gap between two looks means that this process was stopped, or busy elsewhere.
constexpr auto kLongestLook = std::chrono::milliseconds(200);
constexpr int kRouteMilliseconds = 2000;
// A link can do without data QPs, so they leave this much for the notes of links to come.
constexpr std::size_t kKeptForNotes = 3 * kMiB / 2;

rdma_conn_param parameters(std::span<const std::byte> private_data) {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<std::uint8_t>(private_data.size()),
          .responder_resources = 1,
          .initiator_depth = 1,
          .retry_count = QueuePair::kRetries,
          .rnr_retry_count = QueuePair::kReceiverRetries};
}

// iWARP and old kernels refuse these, and keep their own values.
void set_option(const CmId& cm_id, int option, std::uint8_t value) {
  cm().set_option(cm_id.id(), RDMA_OPTION_ID, option, &value, sizeof value);
}

constexpr const char* kRefused =
    "the connection was refused; see that no firewall or security group blocks it";

std::string explain(const CmId::Event& event) {
  if (event.status == -ECONNREFUSED) return kRefused;
  switch (event.type) {
    case RDMA_CM_EVENT_REJECTED:
      return kRefused;
    case RDMA_CM_EVENT_DISCONNECTED:
      return "the connection was closed";
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return "the device was removed";
    default:
      return concat(cm().event_str(event.type), " (",
                    event.status < 0 ? errno_text(-event.status) : concat(event.status),
                    "); check the path with rping, and see NCCL_IB_HCA");
  }
}

}  // namespace

template <typename Action>
void Connection::attempt(const Action& action) {
  try {
    if (!failed()) action();
  } catch (const Error& error) {
    fail_with(error.what());
  }
}

Connection::Connection(Connector& connector, const Opening& opening)
    : connector_(connector),
      opening_(opening),
      calls_(true),
      port_(connector.context().ports()[opening.rails.own]),
      peer_(connector.their_rails()[opening.rails.theirs]),
      is_by_cm_(port_.rail.cm_port != 0 && peer_.cm_port != 0 &&
                (fabric() == Fabric::kIwarp || !connector.avoids_cm())) {
  connector_.add(*this);
  attempt([&] {
    if (is_by_cm_) {
      cm_id_ = connector_.context().connection_manager().call(port_, peer_);
      return;
    }
    make_pair();
    opening_.identity = pair_->identity();
    connector_.signal(Signal::kOpen, opening_.number, bytes_of(opening_));
  });
}

Connection::Connection(Connector& connector, const Opening& opening, std::unique_ptr<CmId> cm_id)
    : connector_(connector),
      opening_(opening),
      calls_(false),
      port_(connector.context().ports()[opening.rails.theirs]),
      peer_(connector.their_rails()[opening.rails.own]),
      is_by_cm_(cm_id != nullptr),
      cm_id_(std::move(cm_id)) {
  connector_.add(*this);
  attempt([&] {
    make_pair();
    if (cm_id_) {
      rdma_conn_param answer = parameters({});
      if (cm().accept(cm_id_->id(), &answer) != 0) fail_errno("accept a connection");
    } else {
      pair_->connect(peer_, opening.identity);
      connector_.signal(Signal::kOpened, opening_.number, bytes_of(pair_->identity()));
    }
  });
}

Connection::~Connection() {
  if (!failed()) connector_.signal(Signal::kClose, opening_.number, {});
  connector_.remove(*this);
}

void Connection::make_pair() {
  if (cm_id_ && cm_id_->id()->verbs != device().context()) {
    fail(ErrorCode::kSystem, "the route leads through another device; give each its own subnet");
  }
  if (cm_id_) set_option(*cm_id_, RDMA_OPTION_ID_ACK_TIMEOUT, port_.timeout);
  Memory& memory = connector_.context().memory();
  memory.prepare(device());
  claim_ = memory.claim(QueuePair::memory_bytes(opening_.cell_bytes),
                        opening_.purpose == Opening::kDataQp ? kKeptForNotes : 0);
  pair_.emplace(port_, opening_.cell_bytes, cm_id_ ? cm_id_->id() : nullptr);
}

void Connection::on_event(const CmId::Event& event) {
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
    if (port_.traffic_class) set_option(*cm_id_, RDMA_OPTION_ID_TOS, *port_.traffic_class);
    if (cm().resolve_route(cm_id_->id(), kRouteMilliseconds) != 0) fail_errno("find a route");
  } else if (event.type == RDMA_CM_EVENT_ROUTE_RESOLVED) {
    make_pair();
    WireWriter data;
    data.put(connector_.proof(Connector::Step::kCall, opening_, true)).put(opening_);
    rdma_conn_param call = parameters(data.bytes());
    if (cm().connect(cm_id_->id(), &call) == 0) return;
    if (errno == ECONNREFUSED) fail(ErrorCode::kSystem, kRefused);
    fail_errno("connect");
  } else if (event.type == RDMA_CM_EVENT_ESTABLISHED) {
    if (calls_) send_probe();  // On iWARP the caller must send first.
  } else if (event.type != RDMA_CM_EVENT_TIMEWAIT_EXIT && event.type != RDMA_CM_EVENT_ADDR_CHANGE) {
    fail_with(explain(event));
  }
}

void Connection::on_opened(QueuePair::Identity other) {
  attempt([&] {
    if (!calls_ || cm_id_) fail(ErrorCode::kPeerLost, "the peer answered a call that was not made");
    pair_->connect(peer_, other);
    send_probe();
  });
}

void Connection::on_closed(const std::string& why) {
  their_failure_ = why;
  if (!failed()) failure_ = "the connection was closed";
}

void Connection::send_probe() {
  const auto step = calls_ ? Connector::Step::kCallersProbe : Connector::Step::kCalleesProbe;
  pair_->send(bytes_of(connector_.proof(step, opening_, calls_)), 0);
}

bool Connection::await_probe() {
  const auto packet = pair_ ? pair_->peek() : std::nullopt;
  if (!packet) {
    const Clock::time_point now = Clock::now();
    waited_ += std::min<Clock::duration>(now - std::exchange(last_look_, now), kLongestLook);
    // The caller gives up first, so that it is the one to say why.
    if (waited_ < (calls_ ? kConnectTime : 4 * kConnectTime)) return false;
    fail(ErrorCode::kTimeout, "no answer in ", kConnectTime.count(),
         " s; check the path with ib_write_bw, and see NCCL_IB_HCA and NCCL_IB_GID_INDEX");
  }
  const auto step = calls_ ? Connector::Step::kCalleesProbe : Connector::Step::kCallersProbe;
  if (packet->size() != sizeof(Token) ||
      WireReader(*packet).get<Token>() != connector_.proof(step, opening_, calls_)) {
    fail(ErrorCode::kPeerLost, "the first packet arrived with the wrong bytes");
  }
  pair_->release();
  if (!calls_) send_probe();
  return was_ready_ = true;
}

bool Connection::progress() {
  const bool had_failed = failed();
  bool moved = pair_ && pair_->poll();
  while (cm_id_ && !cm_id_->events.empty()) {
    attempt([&] { on_event(cm_id_->events.front()); });
    cm_id_->events.pop_front();
    moved = true;
  }
  if (pair_ && !pair_->failure().empty()) fail_with(pair_->failure());
  if (!was_ready_) attempt([&] { moved |= await_probe(); });
  return moved || failed() != had_failed;
}

void Connection::flush(QueuePair::Remote last_byte) {
  // iWARP lands a read only in memory that a peer may write to.
  Slots& landing = connector_.context().memory().landing();
  pair_->read(landing.spare(), *landing.region().find(device()), last_byte);
}

bool Connection::arm() {
  if (!pair_) return false;
  pair_->arm();
  return pair_->poll();  // What came before it was armed raises no event.
}

void Connection::fail_with(const std::string& what) {
  if (failed()) return;
  const std::string outage = port_.outage();
  failure_ = outage.empty() ? what : concat(port_.rail.name(), " ", outage);
  connector_.signal(Signal::kClose, opening_.number, std::as_bytes(std::span(failure_)));
}

std::string Connection::describe() const {
  return concat(port_.rail.describe(), " to ", peer_.describe(),
                is_by_cm_ ? " by rdma_cm" : " out of band");
}

std::string Connection::failure() const {
  const bool adds = !their_failure_.empty() && their_failure_ != failure_;
  return concat(describe(), ": ", failure_, adds ? "; at the other end, " + their_failure_ : "");
}

}  // namespace accl::transport::rdma
