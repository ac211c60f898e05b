#pragma once

#include <optional>
#include <string>

#include "accl/communicator.h"
#include "transport/core/link.h"

// What the two sides of a transfer compare: the count, the tag, the format and the type.
namespace accl::runtime {

transport::Label label_of(const Transfer& transfer);
// All but the source. None if a message of that many bytes cannot have this label.
std::optional<Message> read_label(const transport::Label& label, std::size_t bytes);
// As "4 elements of int32".
std::string describe_contents(const transport::Label& label);
int tag_in(const transport::Label& label);

}  // namespace accl::runtime
