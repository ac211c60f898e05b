#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "codec/lossless.h"
#include "transport/core/link.h"
#include "transport/core/poller.h"
#include "transport/socket/address.h"
#include "transport/tcp/tcp_wire.h"

namespace accl::transport {

// Frames over one TCP stream. It outlives its socket, to tell which data must be sent again.
//
// To move bulk data it is lent to a helper thread. Methods that change it first wait for that
// thread. Of those that read it, only idle(), has_pieces() and is_over() may be called meanwhile.
class TcpConnection {
 public:
  // Part of a granted message.
  struct Piece {
    std::uint64_t message = 0;
    std::uint64_t offset = 0;
    std::span<const std::byte> data;
  };
  // Takes every frame but kData.
  class Reader {
   public:
    virtual ~Reader() = default;
    virtual void on_frame(TcpConnection& from, const Frame& frame,
                          std::span<const std::byte> payload) = 0;
  };

  struct Coding {
    std::size_t saved_bytes = 0;
    Clock::duration time{};
  };

  // Moving this much is worth another thread's turn.
  static constexpr std::size_t kBulkBytes = 64 * kKiB;

  TcpConnection(std::unique_ptr<Socket> socket, TcpPurpose purpose, bool is_ours,
                ThreadPool& threads);
  TcpConnection(const TcpConnection&) = delete;
  TcpConnection& operator=(const TcpConnection&) = delete;
  ~TcpConnection() { threads_.finish(bulk_); }

  const TcpPurpose& purpose() const { return purpose_; }
  bool is_ours() const { return is_ours_; }  // This end opened it.
  const std::optional<Address>& far_address() const { return far_address_; }

  // Queues bytes that hold whole frames.
  void queue(std::span<const std::byte> frames);
  // Only when idle(). With a width, the next send() codes it.
  void start(const Piece& piece, std::optional<codec::Width> width, Clock::time_point now);
  // If a piece of this message is half sent, the rest goes from a copy.
  void withdraw(std::uint64_t message);
  // As Link::await_writers().
  void await_writer(std::uint64_t message);
  // Whether the kernel has taken everything so far.
  bool idle() const {
    return !is_lent_ && pending_.empty() && piece_.data.empty() &&
           (!socket_ || socket_->held() == 0);
  }

  // Both return whether anything moved. Only a frame that breaks the protocol throws. They leave
  // data of kBulkBytes or more to lend(), and receive() may not be called while it is lent.
  bool send();
  bool receive(Reader& reader, LinkListener& listener);

  // Has a helper move such data, if there is any.
  void lend(LinkListener& listener);
  bool is_lent() const { return is_lent_; }
  // Ends the loan if the helper is done, and returns whether it has moved anything. What came after
  // the data is left for receive().
  bool take_back(LinkListener& listener);

  // Since the last call.
  Coding take_coding() { return std::exchange(coding_, {}); }
  // How long the oldest piece that is not among the first `arrived` bytes has been under way.
  Clock::duration lag(std::uint64_t arrived, Clock::time_point now) const;
  // Whether the peer's receive window has stopped the kernel from sending, since the last call.
  bool was_held_by_reader();
  bool has_pieces() const { return is_lent_ || !dispatches_.empty(); }
  bool is_encrypted() const { return socket_->is_encrypted(); }
  // Frees the buffers for coding that are not in use.
  void trim();

  // Whether the stream has failed, and all that came before has been read.
  bool is_over() const { return !is_lent_ && is_over_; }
  const std::string& failure() const { return failure_; }
  // Whether it ended in good order. Links reset what they end, so the peer's process has gone.
  bool was_closed() const { return was_closed_; }
  // Asks the kernel whether what it sends goes unanswered. A frozen peer's host still answers.
  bool is_stalled();
  // A record whose length was raised on its way never ends, and nor does a frozen peer's. So after
  // a silence within one, the peer is to be asked for a word. If that comes and ends no record, the
  // connection is broken.
  enum class Record : std::uint8_t { kSound, kInDoubt, kEndless };
  Record check_record();
  // Resets the stream. After this, only withdraw(), was_closed() and the next three may be called.
  void close();
  bool is_open() const { return socket_ != nullptr; }
  // The bytes of the stream that have been acted on.
  std::uint64_t taken() const { return taken_; }
  // What is missing of the messages not withdrawn, if the other end has taken that many bytes.
  std::vector<Piece> pieces_after(std::uint64_t taken) const;

  // Bytes that the kernel holds: until they are acknowledged, and until they are first sent.
  std::size_t unacknowledged() const;
  std::size_t unsent() const;
  std::uint64_t written() const { return written_; }
  // Bytes that the kernel has yet to take.
  std::size_t held() const {
    return pending_.size() - pending_sent_ + piece_.data.size() + behind_.size();
  }
  // The least round trip that the kernel has seen, in seconds.
  double round_trip() const;
  // Each does nothing for 0, or for more than the kernel allows.
  void fix_send_buffer(std::size_t bytes);
  void fix_receive_buffer(std::size_t bytes);

  std::uint64_t next_note = 0;  // The position of the next to arrive.
  bool is_retired = false;

 private:
  struct Dispatch {
    Piece piece;
    std::uint64_t end = 0;  // Where in the stream its frame ends.
    bool is_coded = false;
    Clock::time_point started;
  };

  void on_failure(int error);
  void take_events();
  void await_helper();
  void move_bulk();

  // In tcp_send.cpp.
  bool sends_bulk() const { return piece_.data.size() >= kBulkBytes; }
  void frame_piece();
  bool send_all();

  // In tcp_receive.cpp.
  bool arrives_coded() const { return arriving_.link_bits != 0; }
  // Data that is no longer wanted is skipped in small reads.
  bool receives_bulk() const {
    return arriving_.length != 0 && !is_unwanted_ &&
           (arrives_coded() ? arriving_.tag : arriving_.length) >= kBulkBytes;
  }
  void expect(const Frame& frame);
  std::span<std::byte> landing(LinkListener& listener) const;
  void aim(LinkListener& listener);
  void read();
  void fill(std::size_t bytes);
  void land(LinkListener& listener);
  void parse(Reader& reader, LinkListener& listener);

  std::unique_ptr<Socket> socket_;
  TcpPurpose purpose_;
  bool is_ours_;
  std::optional<Address> far_address_;
  std::string failure_;
  bool is_over_ = false;
  bool was_closed_ = false;
  // The socket's flags move here, since the poller may raise them while a helper lowers these.
  bool readable_ = true;
  bool writable_ = true;
  bool hung_up_ = false;

  ThreadPool& threads_;
  ThreadPool::Task bulk_{[this] { move_bulk(); }};
  bool is_lent_ = false;
  std::vector<std::uint64_t> withdrawn_;  // Meanwhile, and so still among the dispatches.

  // Sent in this order. Frames queued while a piece is under way wait behind it.
  std::vector<std::byte> pending_;
  std::size_t pending_sent_ = 0;
  Piece piece_;                       // What is left of it, or of its code.
  std::optional<Dispatch> unframed_;  // Until that piece's header is in pending_.
  codec::Width width_ = codec::Width::kTwoBytes;
  std::vector<std::byte> code_out_;
  Coding coding_;
  std::vector<std::byte> behind_;
  std::uint64_t written_ = 0;
  std::uint64_t window_limited_us_ = 0;
  std::uint64_t known_to_be_through_ = 0;
  PartialRecord doubted_;
  std::vector<Dispatch> dispatches_;

  std::vector<std::byte> inbox_;
  std::size_t inbox_filled_ = 0;
  std::uint64_t taken_ = 0;
  // The data frame that is arriving. Its length is what is left, and so is its offset unless it is
  // coded.
  Frame arriving_;
  std::vector<std::byte> code_in_;
  // From aim() to land(): where the data goes, where the stream's next bytes go, and how many have.
  std::span<std::byte> target_;
  std::span<std::byte> place_;
  std::size_t filled_ = 0;
  bool is_unwanted_ = false;
  bool is_decoded_ = false;
  bool is_aimed_ = false;
  bool has_moved_ = false;
};

}  // namespace accl::transport
