#pragma once

#include <cstddef>
#include <cstdint>

// OpenSSL's own names for its opaque types.
// NOLINTBEGIN(readability-identifier-naming)
struct bio_method_st;
struct bio_st;
struct evp_md_st;
struct ossl_init_settings_st;
struct ssl_ctx_st;
struct ssl_method_st;
struct ssl_st;
struct x509_store_ctx_st;
// NOLINTEND(readability-identifier-naming)

// The part of OpenSSL that ACCL calls, which is the same from release 1.1.1 on. It is loaded at run
// time, so a build needs no headers. tests/cpp/openssl_test.cpp holds all of this against them.
namespace accl::transport::openssl {

using Bio = bio_st;
using Context = ssl_ctx_st;
using Ssl = ssl_st;
using ClientKeyCallback = unsigned (*)(Ssl*, const char*, char*, unsigned, unsigned char*,
                                       unsigned);
using ServerKeyCallback = unsigned (*)(Ssl*, const char*, unsigned char*, unsigned);
using AlpnCallback = int (*)(Ssl*, const unsigned char**, unsigned char*, const unsigned char*,
                             unsigned, void*);

// clang-format off
#define ACCL_OPENSSL_FUNCTIONS(X)                                                                  \
  X(BIO_get_data, void*(Bio*))                                                                     \
  X(BIO_meth_new, bio_method_st*(int, const char*))                                                \
  X(BIO_meth_set_ctrl, int(bio_method_st*, long (*)(Bio*, int, long, void*)))                      \
  X(BIO_meth_set_read, int(bio_method_st*, int (*)(Bio*, char*, int)))                             \
  X(BIO_meth_set_write, int(bio_method_st*, int (*)(Bio*, const char*, int)))                      \
  X(BIO_new, Bio*(const bio_method_st*))                                                           \
  X(BIO_set_data, void(Bio*, void*))                                                               \
  X(BIO_set_flags, void(Bio*, int))                                                                \
  X(BIO_set_init, void(Bio*, int))                                                                 \
  X(ERR_clear_error, void())                                                                       \
  X(ERR_peek_last_error, unsigned long())                                                          \
  X(ERR_reason_error_string, const char*(unsigned long))                                           \
  X(EVP_sha256, const evp_md_st*())                                                                \
  X(HMAC, unsigned char*(const evp_md_st*, const void*, int, const unsigned char*, std::size_t,    \
                         unsigned char*, unsigned*))                                               \
  X(OPENSSL_init_ssl, int(std::uint64_t, const ossl_init_settings_st*))                            \
  X(OpenSSL_version, const char*(int))                                                             \
  X(SSL_CTX_ctrl, long(Context*, int, long, void*))                                                \
  X(SSL_CTX_new, Context*(const ssl_method_st*))                                                   \
  X(SSL_CTX_set_alpn_select_cb, void(Context*, AlpnCallback, void*))                               \
  X(SSL_CTX_set_ciphersuites, int(Context*, const char*))                                          \
  X(SSL_CTX_set_num_tickets, int(Context*, std::size_t))                                           \
  X(SSL_CTX_set_psk_client_callback, void(Context*, ClientKeyCallback))                            \
  X(SSL_CTX_set_psk_server_callback, void(Context*, ServerKeyCallback))                            \
  X(SSL_do_handshake, int(Ssl*))                                                                   \
  X(SSL_free, void(Ssl*))                                                                          \
  X(SSL_get0_alpn_selected, void(const Ssl*, const unsigned char**, unsigned*))                    \
  X(SSL_get_rbio, Bio*(const Ssl*))                                                                \
  X(SSL_key_update, int(Ssl*, int))                                                                \
  X(SSL_new, Ssl*(Context*))                                                                       \
  X(SSL_read_ex, int(Ssl*, void*, std::size_t, std::size_t*))                                      \
  X(SSL_session_reused, int(const Ssl*))                                                           \
  X(SSL_set_accept_state, void(Ssl*))                                                              \
  X(SSL_set_alpn_protos, int(Ssl*, const unsigned char*, unsigned))                                \
  X(SSL_set_bio, void(Ssl*, Bio*, Bio*))                                                           \
  X(SSL_set_connect_state, void(Ssl*))                                                             \
  X(SSL_set_verify, void(Ssl*, int, int (*)(int, x509_store_ctx_st*)))                             \
  X(SSL_write_ex, int(Ssl*, const void*, std::size_t, std::size_t*))                               \
  X(TLS_method, const ssl_method_st*())
// clang-format on

inline constexpr int kBioFlush = 11;
inline constexpr int kBioRetryRead = 0x01 | 0x08;
inline constexpr int kBioSourceSink = 0x0400;
inline constexpr std::uint64_t kInitNoAtExit = 0x00080000;
inline constexpr int kSetSessionCacheMode = 44;
inline constexpr int kSetLeastVersion = 123;
inline constexpr int kSetMostVersion = 124;
inline constexpr int kTls13 = 0x0304;
inline constexpr int kVerifyPeer = 1;
inline constexpr int kAlpnChosen = 0;
inline constexpr int kAlpnFatal = 2;
inline constexpr int kUpdateOwnKey = 0;

template <typename Function>
using Pointer = Function*;

struct Library {
#define ACCL_DECLARE(name, type) Pointer<type> name;  // NOLINT(bugprone-macro-parentheses)
  ACCL_OPENSSL_FUNCTIONS(ACCL_DECLARE)
#undef ACCL_DECLARE
};

// Throws kUnsupported with what to say of this host, as "cannot load OpenSSL (...)".
const Library& library();

// Hold one around all calls, and never two. OpenSSL frees itself when the process exits, and a
// forked child inherits its locks as they are, so both wait until no thread holds one.
class Guard {
 public:
  Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard();

  // If so, the process is exiting, and nothing may be called.
  static bool is_gone();
};

}  // namespace accl::transport::openssl
