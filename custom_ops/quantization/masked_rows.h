// The rows of a batch [experts, capacity, channels] in which each expert has only its first few.
#pragma once

#include "primitives/divisor.h"
#include "primitives/pieces.h"
#include "primitives/sigmoid.h"
#include "quantization/tuning.h"
#include "runtime/errors.h"

namespace fd {

using AnyCount = DTypeVariable<2, int32_t, int64_t>;
constexpr char kCountsMeaning[] = "Each expert's rows. Its later ones are neither read nor written.";

struct MaskedRows {
  TypedCube<const AnyFloat> input;
  Span<const AnyCount> counts;  // Without it, all rows count.
  bool is_gated;                // A row's numbers are silu(first half) * second half.
  Divisor parts, slots;

  FD_HD int64_t width() const { return is_gated ? input.width / 2 : input.width; }

  void CheckWidth(const char* argument) const {
    if (is_gated && input.width % 2 != 0)
      throw ArgumentError(argument, "an even number of channels", std::to_string(input.width));
  }

  // An item is one part of some rows of an expert. Returns how many there are.
  int64_t PlanItems(const char* argument, int64_t row_parts, int team) {
    if (input.count * row_parts > INT32_MAX)
      throw ArgumentError(argument, "fewer than 2^31 numbers in a row of all the experts",
                          std::to_string(input.count * input.width));
    parts = Divisor(row_parts);
    slots = Divisor(
        Clamp((counts.given ? kMaskedThreads / team : INT32_MAX) / (input.count * row_parts), 1, input.rows));
    return input.count * slots * parts;
  }

  // Calls `visit(expert, row, part)`.
  template <typename Visit>
  FD_HD void ForRowsOf(int item, const Visit& visit) const {
    const int slot = parts.Quotient(item), expert = slots.Quotient(slot);
    int64_t rows = input.rows;
    if (counts.given) {
      const bool is_wide = counts.dtype == DType::kInt64;
      rows = Min(rows, is_wide ? counts.As<const int64_t>()[expert] : counts.As<const int32_t>()[expert]);
    }
    for (int64_t row = slots.Remainder(slot); row < rows; row += slots)
      visit(expert, row, parts.Remainder(item));
  }

  // They are rounded to T, as if they had been stored.
  template <typename T, int kWidth>
  static FD_HD Piece<float, kWidth> Gated(const Piece<T, kWidth>& gates, const Piece<T, kWidth>& ups) {
    auto numbers = ToFloats(gates);
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j)
      numbers.at[j] = TimesSigmoid(numbers.at[j], numbers.at[j]) * ToFloat(ups.at[j]);
    return ToFloats(FromFloats<T>(numbers));
  }

  template <typename T, int kWidth>
  FD_HD Piece<float, kWidth> Load(int64_t expert, int64_t row, int64_t column) const {
    const T* const from = &input.Flat<const T>()[expert * input.rows + row][column];
    const auto piece = LoadPiece<kWidth>(from);
    return is_gated ? Gated(piece, LoadPiece<kWidth>(from + width())) : ToFloats(piece);
  }
};

}  // namespace fd
