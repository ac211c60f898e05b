#include "base/token.h"

#include <unistd.h>

#include "base/error.h"

namespace accl {

Token Token::random() {
  Token token;
  if (getentropy(token.words.data(), sizeof token.words) != 0) fail_errno("get random bytes");
  return token;
}

}  // namespace accl
