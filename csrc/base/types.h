#pragma once

#include <cstdint>

#include "accl/types.h"

namespace accl {

enum class TypeKind : std::uint8_t { kBool, kInteger, kFloat, kComplex };

TypeKind kind_of(DataType type);

// Whether the type is narrower than the fp32 that it is added in.
bool rounds_each_hop(DataType type);

bool is_rooted(Collective collective);
bool is_reduction(Collective collective);
// Whether one side of the call has a block for each rank, and every rank has all of them.
bool has_blocks(Collective collective);

}  // namespace accl
