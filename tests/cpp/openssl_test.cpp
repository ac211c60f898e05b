// ACCL declares what it uses of OpenSSL by itself. This holds that against OpenSSL's own headers.

#include "transport/socket/openssl.h"

#if __has_include(<openssl/ssl.h>)

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include <type_traits>

namespace accl::transport::openssl {

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ACCL_CHECK(name, type) static_assert(std::is_same_v<decltype(&::name), Pointer<type>>);
ACCL_OPENSSL_FUNCTIONS(ACCL_CHECK)
#undef ACCL_CHECK

// NOLINTBEGIN(misc-redundant-expression)
static_assert(kBioFlush == BIO_CTRL_FLUSH);
static_assert(kBioRetryRead == (BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY));
static_assert(kBioSourceSink == BIO_TYPE_SOURCE_SINK);
static_assert(kInitNoAtExit == OPENSSL_INIT_NO_ATEXIT);
static_assert(kSetSessionCacheMode == SSL_CTRL_SET_SESS_CACHE_MODE);
static_assert(kSetLeastVersion == SSL_CTRL_SET_MIN_PROTO_VERSION);
static_assert(kSetMostVersion == SSL_CTRL_SET_MAX_PROTO_VERSION);
static_assert(kTls13 == TLS1_3_VERSION);
static_assert(kVerifyPeer == SSL_VERIFY_PEER);
static_assert(kAlpnChosen == SSL_TLSEXT_ERR_OK);
static_assert(kAlpnFatal == SSL_TLSEXT_ERR_ALERT_FATAL);
static_assert(kUpdateOwnKey == SSL_KEY_UPDATE_NOT_REQUESTED);
// NOLINTEND(misc-redundant-expression)

}  // namespace accl::transport::openssl

#endif
