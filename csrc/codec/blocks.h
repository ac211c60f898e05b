#pragma once

#include <cstddef>
#include <cstdint>

#include "codec/block_coder.h"

// The coder of blocks, for vectors of any size. All write the same bytes.
//
// A block's 256 values are taken apart into *planes* of 256 bytes. The exponent plane has the eight
// bits below each sign. The next has the sign and the seven bits after the exponent, and 4-byte
// values have two more. A plane lists the values in the order 0, 128, 1, 129 and so on, or for
// 4-byte values 0, 64, 128, 192, 1 and so on, so that no byte has to cross a vector's lanes.
//
//   1 byte      the top exponent
//   1 byte      below, the bits of an offset: 0 to 6, or 8. Bits 4 to 6 say which planes follow
//   32 a bit    each exponent's offset below the top, as a bitmap for each bit, the lowest first.
//               With 8 bits this is the exponent plane itself, and nothing escapes
//   1 each      the exponents whose offset has all its bits set, which is the escape
//   256 each    the other planes, but for those that are all zeros
//
// This file is compiled once for each instruction set. The unnamed namespace keeps the copies
// apart, and for the same reason nothing here may call into the standard library.
namespace accl::codec {
namespace {  // NOLINT(misc-anonymous-namespace-in-header, google-build-namespaces)

template <typename Lane, std::size_t kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = Lane;
};

// Turns the top bits of a vector's bytes into a bitmap, and a bitmap into bytes of 0 or 255.
template <std::size_t kSize>
struct PortableBitmaps {
  static constexpr std::size_t kBytes = kSize;
  using Bytes = typename VectorOf<std::uint8_t, kBytes>::Type;
  using Words = typename VectorOf<std::uint64_t, kBytes>::Type;

  static std::uint64_t gather(Bytes bytes) {
    const Words words = __builtin_bit_cast(Words, bytes) & 0x8080808080808080;
    std::uint64_t bitmap = 0;
    for (std::size_t word = 0; word < kBytes / 8; ++word) {
      bitmap |= words[word] * 0x0002040810204081 >> 56 << (8 * word);
    }
    return bitmap;
  }

  static Bytes spread(std::uint64_t bitmap) {
    Words words{};
    for (std::size_t word = 0; word < kBytes / 8; ++word) {
      words[word] = (bitmap >> (8 * word) & 0xff) * 0x0101010101010101;
    }
    return __builtin_bit_cast(Bytes, __builtin_bit_cast(Bytes, words & 0x8040201008040201) != 0);
  }
};

template <typename Bitmaps>
class Blocks {
 public:
  static std::size_t encode(unsigned width, const std::byte* data, std::size_t blocks,
                            std::byte* code) {
    const std::size_t block_bytes = width * kBlockValues;
    const std::size_t room = blocks * block_bytes;
    std::size_t used = 0;
    for (; blocks > 0; --blocks, data += block_bytes) {
      Planes planes;
      width == 2 ? split_halves(data, planes) : split_singles(data, planes);
      if (room - used >= kHeaderBytes + block_bytes) {
        used = encode_block(planes, width, code + used) - code;
        continue;
      }
      std::byte spare[kHeaderBytes + sizeof planes];
      const std::size_t bytes = encode_block(planes, width, spare) - spare;
      if (bytes >= room - used) return room;
      __builtin_memcpy(code + used, spare, bytes);
      used += bytes;
    }
    return used;
  }

  static bool decode(unsigned width, const std::byte* code, std::size_t code_bytes,
                     std::size_t blocks, std::byte* data) {
    for (; blocks > 0; --blocks, data += width * kBlockValues) {
      Planes planes;
      const std::size_t used = decode_block(code, code_bytes, width, planes);
      if (used == 0) return false;
      code += used;
      code_bytes -= used;
      width == 2 ? join_halves(planes, data) : join_singles(planes, data);
    }
    return code_bytes == 0;
  }

 private:
  static constexpr std::size_t kBytes = Bitmaps::kBytes;
  static constexpr std::size_t kVectors = kBlockValues / kBytes;  // In a plane.
  static constexpr std::size_t kBitmapBytes = kBlockValues / 8;
  static constexpr std::size_t kHeaderBytes = 2;
  static constexpr unsigned kWholeExponents = 8;
  static constexpr unsigned kFirstPlaneBit = 3;  // The bit before that of plane 1.

  using Bytes = typename VectorOf<std::uint8_t, kBytes>::Type;
  using Halves = typename VectorOf<std::uint16_t, kBytes>::Type;
  using Singles = typename VectorOf<std::uint32_t, kBytes>::Type;
  using Words = typename VectorOf<std::uint64_t, kBytes>::Type;
  using Plane = Bytes[kVectors];
  using Planes = Plane[4];

  struct Window {
    unsigned drop;  // Of its top below the largest exponent.
    unsigned bits;
    unsigned bytes;  // Of the offsets and the escapes.
  };

  template <typename To, typename From>
  [[gnu::always_inline]] static To as(From from) {
    return __builtin_bit_cast(To, from);
  }
  // Vector `index` of the block's part `part`, where each part is as long as a plane.
  template <typename Vector>
  [[gnu::always_inline]] static Vector load(const std::byte* data, unsigned part,
                                            std::size_t index) {
    Vector vector;
    __builtin_memcpy(&vector, data + (part * kBlockValues) + (index * kBytes), kBytes);
    return vector;
  }
  template <typename Vector>
  [[gnu::always_inline]] static void store(std::byte* data, unsigned part, std::size_t index,
                                           Vector vector) {
    __builtin_memcpy(data + (part * kBlockValues) + (index * kBytes), &vector, kBytes);
  }

  // Each of these two undoes itself.
  [[gnu::always_inline]] static void transpose(Halves& one, Halves& other) {
    const Halves low = (one & 0xff) | other << 8;
    other = one >> 8 | (other & 0xff00);
    one = low;
  }
  [[gnu::always_inline]] static void transpose(Singles& one, Singles& other) {
    const Singles low = (one & 0xffff) | other << 16;
    other = one >> 16 | (other & 0xffff0000);
    one = low;
  }

  // Rotating moves the sign to the bottom, which leaves the exponent in a byte of its own.
  [[gnu::always_inline]] static void split_top(Halves one, Halves other, std::size_t index,
                                               Planes& planes) {
    one = one << 1 | one >> 15;
    other = other << 1 | other >> 15;
    transpose(one, other);
    planes[0][index] = as<Bytes>(other);
    planes[1][index] = as<Bytes>(one);
  }
  [[gnu::always_inline]] static void join_top(const Planes& planes, std::size_t index, Halves& one,
                                              Halves& other) {
    one = as<Halves>(planes[1][index]);
    other = as<Halves>(planes[0][index]);
    transpose(one, other);
    one = one >> 1 | one << 15;
    other = other >> 1 | other << 15;
  }

  static void split_halves(const std::byte* data, Planes& planes) {
    for (std::size_t index = 0; index < kVectors; ++index) {
      split_top(load<Halves>(data, 0, index), load<Halves>(data, 1, index), index, planes);
    }
  }
  static void join_halves(const Planes& planes, std::byte* data) {
    for (std::size_t index = 0; index < kVectors; ++index) {
      Halves one;
      Halves other;
      join_top(planes, index, one, other);
      store(data, 0, index, one);
      store(data, 1, index, other);
    }
  }

  static void split_singles(const std::byte* data, Planes& planes) {
    for (std::size_t index = 0; index < kVectors; ++index) {
      Singles parts[4];
      for (unsigned part = 0; part < 4; ++part) parts[part] = load<Singles>(data, part, index);
      transpose(parts[0], parts[2]);
      transpose(parts[1], parts[3]);
      split_top(as<Halves>(parts[2]), as<Halves>(parts[3]), index, planes);
      auto low = as<Halves>(parts[0]);
      auto high = as<Halves>(parts[1]);
      transpose(low, high);
      planes[2][index] = as<Bytes>(high);
      planes[3][index] = as<Bytes>(low);
    }
  }
  static void join_singles(const Planes& planes, std::byte* data) {
    for (std::size_t index = 0; index < kVectors; ++index) {
      auto low = as<Halves>(planes[3][index]);
      auto high = as<Halves>(planes[2][index]);
      transpose(low, high);
      Halves one;
      Halves other;
      join_top(planes, index, one, other);
      Singles parts[4] = {as<Singles>(low), as<Singles>(high), as<Singles>(one),
                          as<Singles>(other)};
      transpose(parts[0], parts[2]);
      transpose(parts[1], parts[3]);
      for (unsigned part = 0; part < 4; ++part) store(data, part, index, parts[part]);
    }
  }

  [[gnu::always_inline]] static Bytes larger(Bytes one, Bytes other) {
    return one > other ? one : other;
  }

  static std::uint8_t largest(const Plane& plane) {
    Bytes most = plane[0];
    for (std::size_t index = 1; index < kVectors; ++index) most = larger(most, plane[index]);
    most = larger(most, as<Bytes>(as<Words>(most) >> 32));
    most = larger(most, as<Bytes>(as<Words>(most) >> 16));
    most = larger(most, as<Bytes>(as<Words>(most) >> 8));
    std::uint8_t result = 0;
    for (std::size_t byte = 0; byte < kBytes; byte += 8) {
      result = most[byte] > result ? most[byte] : result;
    }
    return result;
  }

  // The largest exponent itself is never counted, so the count fits in a byte.
  [[gnu::always_inline]] static unsigned count_beyond(const Plane& offsets, std::uint8_t limit) {
    Bytes counts{};
    for (const Bytes some : offsets) counts -= as<Bytes>(some > limit);
    std::uint64_t sums = 0;
    for (std::size_t word = 0; word < kBytes / 8; ++word) sums += as<Words>(counts)[word];
    return sums * 0x0101010101010101 >> 56;
  }

  // A window that starts lower lets a few large values escape, and keeps many small ones.
  static Window choose_window(const Plane& exponents, std::uint8_t most) {
    Plane offsets;
    for (std::size_t index = 0; index < kVectors; ++index) offsets[index] = most - exponents[index];
    const unsigned below_top = count_beyond(offsets, 0);
    if (below_top == 0) return {0, 0, 0};
    Window best{0, kWholeExponents, kBlockValues};
    const auto consider = [&](unsigned drop, unsigned bits, unsigned above) {
      const unsigned least = (bits * kBitmapBytes) + above;
      if (least >= best.bytes) return;
      const unsigned bytes = least + count_beyond(offsets, drop + (1U << bits) - 2);
      if (bytes < best.bytes) best = {drop, bits, bytes};
    };
    consider(0, 3, 0);
    consider(1, 3, kBlockValues - below_top);
    if (best.drop == 1) consider(2, 3, kBlockValues - count_beyond(offsets, 1));
    if (best.bytes == 3 * kBitmapBytes) consider(0, 2, 0);
    for (unsigned bits = 4; bits <= 6; ++bits) consider(0, bits, 0);
    return best;
  }

  // Has a bit for each value of the block.
  struct Bitmap {
    std::uint64_t words[kBitmapBytes / 8];

    [[gnu::always_inline]] void add(std::size_t index, Bytes tops) {
      words[index * kBytes / 64] |= Bitmaps::gather(tops) << (index * kBytes % 64);
    }
    template <typename Visit>
    [[gnu::always_inline]] void for_each(const Visit& visit) const {
      for (unsigned word = 0; word < kBitmapBytes / 8; ++word) {
        for (std::uint64_t rest = words[word]; rest != 0; rest &= rest - 1) {
          visit((64 * word) + __builtin_ctzll(rest));
        }
      }
    }
  };

  static std::byte* encode_offsets(const Plane& exponents, std::uint8_t top, unsigned bits,
                                   std::byte* code) {
    const Bytes escape = Bytes{} + static_cast<std::uint8_t>((1U << bits) - 1);
    Plane offsets;
    Bitmap escapes{};
    for (std::size_t index = 0; index < kVectors; ++index) {
      const Bytes offset = top - exponents[index];
      offsets[index] = offset < escape ? offset : escape;
      escapes.add(index, as<Bytes>(offsets[index] == escape));
    }
    for (unsigned bit = 0; bit < bits; ++bit) {
      for (const Bytes some : offsets) {
        const std::uint64_t bitmap = Bitmaps::gather(as<Bytes>(as<Words>(some) << (7 - bit)));
        __builtin_memcpy(code, &bitmap, kBytes / 8);
        code += kBytes / 8;
      }
    }
    const auto* values = reinterpret_cast<const std::byte*>(exponents);
    escapes.for_each([&](unsigned value) { *code++ = values[value]; });
    return code;
  }

  static bool is_zero(const Plane& plane) {
    Bytes any{};
    for (const Bytes some : plane) any |= some;
    return Bitmaps::gather(as<Bytes>(any != 0)) == 0;
  }

  [[gnu::always_inline]] static std::byte* write(const Plane& plane, std::byte* code) {
    for (std::size_t index = 0; index < kVectors; ++index) store(code, 0, index, plane[index]);
    return code + kBlockValues;
  }
  [[gnu::always_inline]] static void read(const std::byte* code, Plane& plane) {
    for (std::size_t index = 0; index < kVectors; ++index)
      plane[index] = load<Bytes>(code, 0, index);
  }

  static std::byte* encode_block(const Planes& planes, unsigned width, std::byte* header) {
    const std::uint8_t most = largest(planes[0]);
    const Window window = choose_window(planes[0], most);
    const auto top = static_cast<std::uint8_t>(most - window.drop);
    std::byte* code = header + kHeaderBytes;
    if (window.bits == kWholeExponents) {
      code = write(planes[0], code);
    } else if (window.bits != 0) {
      code = encode_offsets(planes[0], top, window.bits, code);
    }
    unsigned form = window.bits;
    for (unsigned plane = 1; plane < width; ++plane) {
      if (is_zero(planes[plane])) continue;
      form |= 1U << (kFirstPlaneBit + plane);
      code = write(planes[plane], code);
    }
    header[0] = static_cast<std::byte>(top);
    header[1] = static_cast<std::byte>(form);
    return code;
  }

  // Returns which of them escape.
  static Bitmap decode_offsets(const std::byte* code, std::uint8_t top, unsigned bits,
                               Plane& exponents) {
    Plane offsets{};
    Bitmap escapes{};
    for (std::uint64_t& word : escapes.words) word = bits == 0 ? 0 : ~std::uint64_t{0};
    for (unsigned bit = bits; bit-- > 0;) {
      Bitmap bitmap;
      __builtin_memcpy(&bitmap, code + (bit * kBitmapBytes), kBitmapBytes);
      for (unsigned word = 0; word < kBitmapBytes / 8; ++word)
        escapes.words[word] &= bitmap.words[word];
      for (std::size_t index = 0; index < kVectors; ++index) {
        const std::uint64_t some = bitmap.words[index * kBytes / 64] >> (index * kBytes % 64);
        offsets[index] += offsets[index] - Bitmaps::spread(some);
      }
    }
    for (std::size_t index = 0; index < kVectors; ++index) exponents[index] = top - offsets[index];
    return escapes;
  }

  // Returns the size of the block's code, or 0 if it is none.
  static std::size_t decode_block(const std::byte* header, std::size_t code_bytes, unsigned width,
                                  Planes& planes) {
    if (code_bytes < kHeaderBytes) return 0;
    const auto form = static_cast<unsigned>(header[1]);
    const unsigned bits = form & 0xf;
    if ((bits > 6 && bits != kWholeExponents) || form >> (kFirstPlaneBit + width) != 0) return 0;
    std::size_t size =
        kHeaderBytes + (bits * kBitmapBytes) + (__builtin_popcount(form >> 4) * kBlockValues);
    if (size > code_bytes) return 0;
    const std::byte* code = header + kHeaderBytes + (bits * kBitmapBytes);
    if (bits == kWholeExponents) {
      read(header + kHeaderBytes, planes[0]);
    } else {
      const Bitmap escapes = decode_offsets(header + kHeaderBytes,
                                            static_cast<std::uint8_t>(header[0]), bits, planes[0]);
      for (const std::uint64_t word : escapes.words) size += __builtin_popcountll(word);
      if (size > code_bytes) return 0;
      auto* values = reinterpret_cast<std::byte*>(planes[0]);
      escapes.for_each([&](unsigned value) { values[value] = *code++; });
    }
    for (unsigned plane = 1; plane < width; ++plane) {
      if ((form >> (kFirstPlaneBit + plane) & 1) != 0) {
        read(code, planes[plane]);
        code += kBlockValues;
      } else {
        for (Bytes& some : planes[plane]) some = Bytes{};
      }
    }
    return size;
  }
};

template <typename Bitmaps>
constexpr BlockCoder make_coder() {
  return {Blocks<Bitmaps>::encode, Blocks<Bitmaps>::decode};
}

}  // namespace
}  // namespace accl::codec
