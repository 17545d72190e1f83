// Quantisation to fp8 with a scale for each token and run of channels.
#pragma once

#include "primitives/float8.h"
#include "quantization/masked_rows.h"
#include "runtime/device.h"

namespace fd {

using AnyScale = DTypeVariable<1, float, int32_t>;

struct BlockQuant : MaskedRows {
  // DeepGEMM loads 16 bytes of a column of scales at once.
  static constexpr int kRowMultiple = 4, kExponentsInWord = 4;
  int64_t block_size;
  bool use_ue8m0, is_padded;
  TypedCube<Float8> codes;
  TypedCube<AnyScale> scales;
  // Prepare sets these.
  int runs;
  float range_factor;

  DType ScaleDType() const { return use_ue8m0 ? DType::kInt32 : DType::kFloat32; }
  int64_t CodeColumns(const Device&) const { return width(); }
  int64_t ScaleRows(const Device&) const { return is_padded ? PaddedRows() : input.rows; }
  int64_t ScaleColumns(const Device&) const {
    CheckWidth("input");
    return CeilDiv(CeilDiv(width(), block_size), use_ue8m0 ? kExponentsInWord : 1);
  }
  // It is 0 if the scales' rows are contiguous.
  FD_HD int64_t ColumnStride() const {
    if (is_padded || (counts.given && use_ue8m0)) return PaddedRows();
    return counts.given ? input.rows : 0;
  }
  FD_HD int64_t PaddedRows() const { return CeilDiv(input.rows, kRowMultiple) * kRowMultiple; }

  void Prepare();
  void Run(const Device& device) const;

  // What the largest code stands for, from the largest magnitude of a run.
  FD_HD float RangeOf(float largest) const { return Max(largest, 1e-10f) * range_factor; }
  // The biased exponent of the scale, rounded up to a power of two.
  static FD_HD uint32_t ExponentOf(float range) {
    return (BitCast<uint32_t>(range / kLargestFp8) + 0x7fffffu) >> 23;
  }

  template <int kWidth>
  FD_HD void StoreCodes(int64_t expert, int64_t row, int64_t column, Piece<float, kWidth> numbers,
                        float range) const {
    if (use_ue8m0) {
      const float inverse = 1 / BitCast<float>(ExponentOf(range) << 23);
      FD_UNROLL
      for (float& number : numbers.at) number *= inverse;
    } else {
      ScaleToRange(numbers, range);
    }
    StoreFloat8(&codes[expert][row][column], numbers);
  }

  FD_HD void StoreScale(int64_t expert, int64_t row, int run, float range) const {
    const int64_t column = use_ue8m0 ? run / kExponentsInWord : run, stride = ColumnStride();
    uint32_t* const word =
        reinterpret_cast<uint32_t*>(scales.data) +
        (stride ? (expert * scales.width + column) * stride + row : row * scales.width + column);
    if (use_ue8m0) {
      uint8_t* const bytes = reinterpret_cast<uint8_t*>(word);
      bytes[run % kExponentsInWord] = ExponentOf(range);
      for (int i = run % kExponentsInWord + 1; run == runs - 1 && i < kExponentsInWord; ++i) bytes[i] = 0;
    } else {
      *word = BitCast<uint32_t>(range / kLargestFp8);
    }
    for (int64_t i = 1; row == input.rows - 1 && row + i < scales.rows; ++i) word[i] = 0;
  }

 private:
  // (x * 448) / range, correctly rounded.
  template <int kWidth>
  static FD_HD void ScaleToRange(Piece<float, kWidth>& numbers, float range) {
#ifdef __CUDA_ARCH__
    // A shared reciprocal and one correction give the same bits as a division, if nothing overflows.
    if (range < 1e30f) {
      const float inverse = 1 / range;
      FD_UNROLL
      for (float& number : numbers.at) {
        const float scaled = number * kLargestFp8, estimate = scaled * inverse;
        number = fmaf(-fmaf(estimate, range, -scaled), inverse, estimate);
      }
      return;
    }
#endif
    FD_UNROLL
    for (float& number : numbers.at) number = number * kLargestFp8 / range;
  }
};

constexpr char kUe8m0Meaning[] =
    "Round each scale up to a power of two. The scales are then int32, each with the exponent bytes of four "
    "runs.";

}  // namespace fd
