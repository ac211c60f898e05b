#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace accl {

// A JSON value, as read from a file.
struct Json {
  enum class Kind : std::uint8_t { kNull, kBool, kNumber, kText, kList, kObject };

  // Takes standard JSON in UTF-8, after any byte order mark. Throws kInvalidArgument, as
  // "line 3: ...", for anything else, for a key that is repeated, and for deep nesting.
  static Json parse(std::string_view text);

  // An object's member, or null.
  const Json* find(std::string_view name) const;

  Kind kind = Kind::kNull;
  int line = 1;
  std::string key;          // Of an object's member.
  std::string text;         // A text's value, or how a number or a word is written.
  std::vector<Json> items;  // Of a list or an object.
};

}  // namespace accl
