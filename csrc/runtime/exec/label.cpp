#include "runtime/exec/label.h"

#include "base/error.h"

namespace accl::runtime {
namespace {

constexpr int kFormatShift = 8;
constexpr int kTagShift = 32;

DataType type_in(const transport::Label& label) { return static_cast<DataType>(label[1] & 0xff); }

std::uint32_t format_in(const transport::Label& label) {
  return static_cast<std::uint32_t>(label[1]) >> kFormatShift;
}

}  // namespace

transport::Label label_of(const Transfer& transfer) {
  return {transfer.buffer.count / transfer.format.item_bytes,
          (std::uint64_t{static_cast<std::uint32_t>(transfer.tag)} << kTagShift) |
              (transfer.format.code << kFormatShift) |
              static_cast<std::uint8_t>(transfer.buffer.type)};
}

int tag_in(const transport::Label& label) {
  return static_cast<std::int32_t>(label[1] >> kTagShift);
}

std::optional<Message> read_label(const transport::Label& label, std::size_t bytes) {
  const DataType type = type_in(label);
  if (static_cast<int>(type) >= kDataTypeCount || bytes % size_of(type) != 0) return {};
  if (format_in(label) == Format::kNumbers && label[0] != bytes / size_of(type)) return {};
  return Message{.tag = tag_in(label),
                 .count = label[0],
                 .bytes = bytes,
                 .type = type,
                 .format = format_in(label)};
}

std::string describe_contents(const transport::Label& label) {
  const std::uint32_t format = format_in(label);
  if (format == Format::kObject) return "an object";
  if (format != Format::kNumbers)
    return concat(label[0], " elements of non-numeric type #", format);
  if (static_cast<int>(type_in(label)) >= kDataTypeCount) return "elements of an unknown type";
  return concat(label[0], " elements of ", name_of(type_in(label)));
}

}  // namespace accl::runtime
