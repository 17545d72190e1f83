// Rotary position encoding in place, from one table of cosines and sines.
#include "primitives/divisor.h"
#include "primitives/pieces.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// An item is kWidth pairs of one head of one token.
template <typename T, int kWidth>
struct RotatePairs {
  Rows<T> query, key;
  const int32_t* positions;
  Rows<const T> table;
  int64_t head_size;
  bool is_neox;
  Divisor pieces, heads;
  int query_heads;

  FD_HD void operator()(int64_t item) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int pair = pieces.Remainder(item) * kWidth, pairs = pieces * kWidth;
    const int head = heads.Remainder(pieces.Quotient(item)), token = heads.Quotient(pieces.Quotient(item));
    T* const own =
        head < query_heads ? &query[token][head * head_size] : &key[token][(head - query_heads) * head_size];
    T* const low = own + (is_neox ? pair : 2 * pair);
    T* const high = low + (is_neox ? pairs : kWidth);
    Piece<float, kWidth> halves[2] = {LoadFloats<kWidth>(low), LoadFloats<kWidth>(high)};
    const int position = positions[token];
    if (!InRange(position, table.count)) return;
    const auto cos = LoadFloats<kWidth>(&table[position][pair]),
               sin = LoadFloats<kWidth>(&table[position][pairs + pair]);
    const auto rotate = [&](int j, float& x, float& y) {
      const float turned = x * cos.at[j] - y * sin.at[j];
      y = y * cos.at[j] + x * sin.at[j];
      x = turned;
    };
    if (is_neox) {
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j) rotate(j, halves[0].at[j], halves[1].at[j]);
    } else {
      FD_UNROLL
      for (int j = 0; j < 2 * kWidth; j += 2)
        rotate(j / 2, halves[j / kWidth].at[j % kWidth], halves[(j + 1) / kWidth].at[(j + 1) % kWidth]);
    }
    StoreFloats(low, halves[0]);
    StoreFloats(high, halves[1]);
  }
};

struct RotaryEncoding {
  Array<AnyFloat> query, key;
  Span<const int32_t> positions;
  Rows<const AnyFloat> table;
  int64_t head_size;
  bool is_neox;

  Rows<AnyFloat> ByToken(const char* argument, const Array<AnyFloat>& heads) const {
    const int64_t tokens = positions.size, *const sizes = heads.sizes;
    const bool is_flat = heads.omitted_axes > 0;
    if (sizes[is_flat] != tokens || (is_flat ? sizes[2] % head_size != 0 : sizes[2] != head_size)) {
      const auto text = [](int64_t size) { return std::to_string(size); };
      throw ArgumentError(
          argument,
          "shape [T, heads, head_size] or [T, heads * head_size], with T = " + text(tokens) +
              " from 'position_ids' and 'head_size' = " + text(head_size),
          "[" + (is_flat ? "" : text(sizes[0]) + ", ") + text(sizes[1]) + ", " + text(sizes[2]) + "]");
    }
    const int64_t width = is_flat ? sizes[2] : sizes[1] * sizes[2];
    return {heads.data, tokens, width, width, heads.dtype};
  }

  void Run(const Device& device) const {
    const Rows<AnyFloat> queries = ByToken("query", query), keys = ByToken("key", key);
    if (table.width % 2 != 0 || table.width > head_size) {
      throw ArgumentError("cos_sin_cache",
                          "an even number of columns, at most 'head_size' = " + std::to_string(head_size),
                          std::to_string(table.width));
    }
    const int64_t heads = (queries.width + keys.width) / head_size, pairs = table.width / 2;
    if (positions.size == 0 || heads * pairs == 0) return;
    if (heads * pairs > INT32_MAX)
      throw ArgumentError("query", "fewer than 2^31 pairs for a token", std::to_string(heads * pairs));
    const bool are_wide =
        HaveWidePieces(queries, keys, table) && head_size % kWidePiece == 0 && pairs % kWidePiece == 0;
    DispatchPieces(table.dtype, are_wide, [&](auto zero, auto width) {
      using T = decltype(zero);
      RotatePairs<T, width()> body{
          queries.As<T>(),          keys.As<T>(),   positions.data,
          table.As<const T>(),      head_size,      is_neox,
          Divisor(pairs / width()), Divisor(heads), static_cast<int>(queries.width / head_size)};
      // A launch counts its items in 32 bits.
      const int64_t token_items = heads * body.pieces, most_tokens = INT32_MAX / token_items;
      for (int64_t first = 0; first < positions.size; first += most_tokens) {
        body.query.data = queries.As<T>()[first].data;
        body.key.data = keys.As<T>()[first].data;
        body.positions = positions.data + first;
        ForEach(device, Min(positions.size - first, most_tokens) * token_items, body);
      }
    });
  }
};

PD_BUILD_STATIC_OP(fused_rotary_position_encoding, RotaryEncoding)
    .Doc(R"(Rotate the first R channels of each query and key head, in float32.

A pair (x, y) becomes `(x cos - y sin, y cos + x sin)`. A token whose position is outside the table stays as it is.)")
    .Arg("query", &RotaryEncoding::query, "[A?, Q, C]", "[T, heads, head_size] or [T, heads * head_size].")
    .Arg("key", &RotaryEncoding::key, "[B?, K, D]", "The same, with its own number of heads.")
    .Arg("position_ids", &RotaryEncoding::positions, "[T]")
    .Arg("cos_sin_cache", &RotaryEncoding::table, "[L, R]",
         "For each position, R / 2 cosines and then the sines.")
    .Arg("head_size", &RotaryEncoding::head_size)
    .Range(1, INT32_MAX)
    .Arg("is_neox", &RotaryEncoding::is_neox, "",
         "A pair is channels j and j + R / 2, and not 2j and 2j + 1.");

}  // namespace
}  // namespace fd
