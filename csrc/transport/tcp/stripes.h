#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "transport/core/compressor.h"
#include "transport/tcp/rate_estimator.h"
#include "transport/tcp/reconnector.h"
#include "transport/tcp/tcp_connection.h"

namespace accl::transport {

// One end's data on a TCP link. It is cut into pieces, and each goes to the connection that would
// deliver it first. The link owns the connections.
class Stripes {
 public:
  using Piece = TcpConnection::Piece;
  using Keep = std::function<TcpConnection&(std::unique_ptr<Socket>, TcpPurpose)>;

  // Data connections are opened only for a peer that is sent this much.
  static constexpr std::uint64_t kFromBytes = 512 * kKiB;

  Stripes(TcpTransport& transport, Reconnector& reconnector, Keep keep);
  Stripes(const Stripes&) = delete;
  Stripes& operator=(const Stripes&) = delete;
  ~Stripes();

  void write(std::uint64_t message, std::span<const std::byte> data);
  void withdraw(std::uint64_t message);
  // These go before all that waits.
  void resend(std::span<const Piece> pieces);
  bool has_work() const { return !waiting_.empty(); }

  // Opens the connections that are wanted, and replaces those that have ended.
  bool dial();
  void forget(const TcpConnection& connection);
  // `notes` takes the data while there is no other connection.
  bool deal(TcpConnection& notes);
  std::size_t in_use() const;
  void on_pass(bool moved);
  std::uint64_t saved_bytes() const { return compressor_.saved_bytes(); }

 private:
  struct Stripe {
    TcpConnection* connection = nullptr;
    RateEstimator rate_estimator;
    std::optional<Dialer> dialer;
    TcpPurpose purpose;
    Clock::time_point dialed_at;
    Clock::duration pause{};
    bool is_loaded = false;  // With bulk data, in this deal.
  };

  std::size_t wanted() const;
  void retire_all();
  bool dial(Stripe& stripe, std::size_t index);
  void choose(TcpConnection& notes, Clock::time_point now);
  void account(TcpConnection& connection);
  void watch_lag(TcpConnection& notes);
  std::size_t load(Stripe& stripe, std::size_t bytes, Clock::time_point now);

  TcpTransport& transport_;
  Reconnector& reconnector_;
  Keep keep_;

  std::deque<Piece> waiting_;
  std::uint64_t bytes_ = 0;
  std::deque<Stripe> stripes_;
  std::size_t connected_ = 0;
  std::size_t dialing_ = 0;
  std::size_t buffer_bytes_ = 0;
  Stripe fallback_;
  std::vector<Stripe*> chosen_;
  Growth growth_;
  Compressor compressor_;
  Clock::time_point last_look_;
  Clock::time_point last_deal_;
  bool was_backlogged_ = false;
};

}  // namespace accl::transport
