#include "record.h"

#include <unistd.h>

#include <cstdio>
#include <iomanip>

namespace accl::bench {
namespace {

int output = STDOUT_FILENO;

}  // namespace

void reserve_output() {
  output = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // A log must survive a kill.
}

Record& Record::add(std::string_view key, double value) {
  field(key) << value;
  return *this;
}

Record& Record::add(std::string_view key, std::string_view value) {
  field(key) << std::quoted(value);
  return *this;
}

Record& Record::add(std::string_view key, std::span<const double> values) {
  field(key) << '[';
  for (const double& value : values) fields_ << (&value == values.data() ? "" : ",") << value;
  fields_ << ']';
  return *this;
}

void Record::send() const { dprintf(output, "{%s}\n", fields_.str().c_str()); }

std::ostream& Record::field(std::string_view key) {
  if (!fields_.view().empty()) fields_ << ',';
  return fields_ << std::setprecision(15) << std::quoted(key) << ':';
}

}  // namespace accl::bench
