// The 4-bit form of cached tokens. Each group of 64 channels has a scale, a minimum and 16 words of codes.
#pragma once

#include <cmath>

#include "kv_cache/paged.h"

namespace fd {

constexpr int kGroupChannels = 64, kGroupWords = 16, kLargestCode = 15;

// The 16-bit word and the bit where a channel's code is. In this order, one `ldmatrix` word unpacks into
// four tensor-core operands, for keys and for values alike.
FD_HD constexpr int CodeWord(int channel) { return channel / 32 * 8 + channel % 8; }
FD_HD constexpr int CodeShift(int channel) { return channel % 32 / 8 * 4; }

// `word` is the one that holds the channel's code.
template <typename T>
FD_HD T DequantizedFrom(uint16_t word, const T* range, int channel) {
  return FromFloat<T>(ToFloat(range[0]) * (word >> CodeShift(channel) & kLargestCode) + ToFloat(range[1]));
}

template <typename T>
FD_HD T Dequantized(const uint16_t* codes, const T* range, int channel) {
  return DequantizedFrom(codes[CodeWord(channel)], range, channel);
}

inline void CheckInt4Widths(const char* source, int64_t head_size, int64_t codes, int64_t ranges) {
  if (head_size % kGroupChannels != 0) {
    throw ArgumentError(source, "a head size that is a multiple of 64, for a 4-bit cache",
                        std::to_string(head_size));
  }
  const auto check_width = [&](const char* name, int64_t width, int divisor) {
    if (width == head_size / divisor) return;
    throw ArgumentError(
        name, "D / " + std::to_string(divisor) + " = " + std::to_string(head_size / divisor) + " columns",
        std::to_string(width));
  };
  check_width("packed_codes", codes, 4);
  check_width("packed_ranges", ranges, 16);
}

// A row of either pool holds the key's groups, then the value's.
template <typename Word, typename Element>
struct Int4Cache {
  TypedCube<Word> codes;
  TypedCube<Element> ranges;
  TypedCube<const int32_t> int4_tables;
  Rows<const int32_t> int4_lens;

  FD_HD PagedHead Int4Head(int64_t slot, int64_t head) const {
    return codes.given ? PagedHead::In(codes, int4_tables[slot][head], int4_lens[slot][head]) : PagedHead{};
  }
  FD_HD auto* CodesOf(int64_t row, int64_t group) const {
    using Code = std::conditional_t<std::is_const_v<Word>, const uint16_t, uint16_t>;
    return reinterpret_cast<Code*>(codes.Flat()[row].data) + group * kGroupWords;
  }
  template <typename T>
  FD_HD T* RangeOf(int64_t row, int64_t group) const {
    return ranges.template Flat<T>()[row].data + 2 * group;
  }

  void CheckInt4(int64_t head_size) const {
    const std::pair<const char*, bool> parts[] = {{"packed_codes", codes.given},
                                                  {"packed_ranges", ranges.given},
                                                  {"packed_tables", int4_tables.given},
                                                  {"packed_lens", int4_lens.given}};
    if (!codes.given && !ranges.given && !int4_tables.given && !int4_lens.given) return;
    for (const auto& [name, given] : parts) {
      if (!given) throw ArgumentError(name, "a tensor, since other packed arguments are set", "None");
    }
    CheckInt4Widths("key_cache", head_size, codes.width, ranges.width);
    CheckTableWidth("packed_tables", int4_tables.width, codes.rows);
  }
};

// An op that only reads 4-bit tokens takes these by keyword, and works without them.
template <typename Op>
void DeclareInt4Cache(Declare<Op>& op) {
  constexpr bool kIsOptional = std::is_const_v<std::remove_pointer_t<decltype(Op::codes.data)>>;
  const auto add = [&](const char* name, auto field, const char* shape, const char* meaning) {
    op.Arg(name, field, shape, meaning);
    if (kIsOptional) op.StartsKeywords().OrNone();
  };
  add("packed_codes", &Op::codes, "[Q, S, W]", "A pool of 4-bit blocks. W is D / 4.");
  add("packed_ranges", &Op::ranges, "[Q, S, G]", "Their scales and minima. G is D / 16.");
  add("packed_tables", &Op::int4_tables, "[>=B, H, K]", "Each head's blocks in that pool.");
  add("packed_lens", &Op::int4_lens, "[>=B, H]", "Each head's packed tokens, which precede its others.");
}

}  // namespace fd
