#pragma once

#include <span>
#include <sstream>
#include <string_view>

namespace accl::bench {

// Keeps standard output for records, and points what libraries print there at standard error.
void reserve_output();

// A line of JSON for `accl bench`. An empty one only says that the run is alive.
class Record {
 public:
  Record& add(std::string_view key, double value);
  Record& add(std::string_view key, std::string_view value);
  Record& add(std::string_view key, std::span<const double> values);
  void send() const;

 private:
  std::ostream& field(std::string_view key);

  std::ostringstream fields_;
};

}  // namespace accl::bench
