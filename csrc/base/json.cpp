#include "base/json.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <set>
#include <utility>

#include "base/error.h"

namespace accl {
namespace {

class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : rest_(text) {}

  Json document() {
    if (rest_.starts_with("\xff\xfe") || rest_.starts_with("\xfe\xff")) {
      refuse("the file is in UTF-16; save it as UTF-8");
    }
    take("\xef\xbb\xbf");
    Json root = value(0);
    skip_space();
    if (!rest_.empty()) refuse("there is more after the end");
    return root;
  }

 private:
  static constexpr int kMostDepth = 16;

  [[noreturn]] void refuse(std::string_view what) const {
    fail(ErrorCode::kInvalidArgument, "line ", line_, ": ", what);
  }
  [[noreturn]] void miss(std::string_view what) const {
    refuse(rest_.empty() ? "it is cut short" : concat("expected ", what));
  }

  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  std::string_view take_while(std::string_view letters) {
    const std::string_view taken = rest_.substr(0, rest_.find_first_not_of(letters));
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_space() { line_ += static_cast<int>(std::ranges::count(take_while(" \t\r\n"), '\n')); }
  bool take_mark(std::string_view mark) {
    skip_space();
    return take(mark);
  }

  Json value(int depth) {  // NOLINT(misc-no-recursion): the depth is bounded.
    if (depth > kMostDepth) refuse("it is nested too deeply");
    skip_space();
    Json json{.line = line_};
    const char* start = rest_.data();
    if (take("\"")) {
      json.kind = Json::Kind::kText;
      json.text = text();
    } else if (const bool is_list = take("["); is_list || take("{")) {
      json.kind = is_list ? Json::Kind::kList : Json::Kind::kObject;
      const std::string_view end = is_list ? "]" : "}";
      std::set<std::string> keys;
      while (!take_mark(end)) {
        if (!json.items.empty() && !take(",")) miss(concat(", or ", end));
        std::string name = is_list ? "" : key(keys);
        json.items.emplace_back(value(depth + 1)).key = std::move(name);
      }
    } else {
      json.kind = word();
      json.text.assign(start, rest_.data() - start);
    }
    return json;
  }

  std::string key(std::set<std::string>& earlier) {
    if (!take_mark("\"")) miss("a key in double quotes");
    std::string name = text();
    if (!earlier.insert(name).second) refuse("a key is repeated");
    if (!take_mark(":")) miss("a colon");
    return name;
  }

  Json::Kind word() {
    if (take("null")) return Json::Kind::kNull;
    if (take("true") || take("false")) return Json::Kind::kBool;
    const auto digits = [&] {
      if (take_while("0123456789").empty()) miss("a value");
    };
    take("-");
    if (!take("0")) digits();
    if (take(".")) digits();
    if (take("e") || take("E")) {
      if (!take("+")) take("-");
      digits();
    }
    return Json::Kind::kNumber;
  }

  // What follows an opening quote.
  std::string text() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    constexpr std::string_view kEscaped = "\"\\/\b\f\n\r\t";
    std::string found;
    while (!take("\"")) {
      if (take("\\u")) {
        append_utf8(found, code_point());
        continue;
      }
      const bool escapes = take("\\");
      if (rest_.empty() || static_cast<unsigned char>(rest_.front()) < ' ') miss("a closing quote");
      const std::size_t place = kEscapes.find(rest_.front());
      if (escapes && place == std::string_view::npos) refuse("a backslash starts no escape");
      found += escapes ? kEscaped[place] : rest_.front();
      rest_.remove_prefix(1);
    }
    return found;
  }

  unsigned code_unit() {
    unsigned unit = 0;
    const std::string_view digits = rest_.substr(0, 4);
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), unit, 16).ptr;
    if (end - digits.data() != 4) miss("four hexadecimal digits");
    rest_.remove_prefix(4);
    return unit;
  }

  unsigned code_point() {
    const unsigned first = code_unit();
    if (first < 0xd800 || first >= 0xe000) return first;
    const unsigned second = first < 0xdc00 && take("\\u") ? code_unit() : 0;
    if (second < 0xdc00 || second >= 0xe000) refuse("half of a surrogate pair stands alone");
    return 0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00);
  }

  static void append_utf8(std::string& text, unsigned point) {
    int trailing = 0;
    for (const unsigned limit : {0x80U, 0x800U, 0x10000U}) trailing += point >= limit ? 1 : 0;
    const unsigned lead = trailing == 0 ? 0 : 0xff80U >> trailing;
    text += static_cast<char>(lead | (point >> (6 * trailing)));
    while (trailing-- > 0) text += static_cast<char>(0x80 | ((point >> (6 * trailing)) & 0x3f));
  }

  std::string_view rest_;
  int line_ = 1;
};

}  // namespace

Json Json::parse(std::string_view text) { return JsonReader(text).document(); }

const Json* Json::find(std::string_view name) const {
  const auto found = std::ranges::find(items, name, &Json::key);
  return kind != Kind::kObject || found == items.end() ? nullptr : &*found;
}

}  // namespace accl
