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
  static constexpr int kUsualRun = kLanesPerRun * kCodePiece;
  int64_t block_size;
  bool use_ue8m0, is_padded;
  TypedCube<Float8> codes;
  TypedCube<AnyScale> scales;
  // Prepare sets these.
  uint32_t runs;
  int64_t expert_step, row_step, column_step;
  float range_factor, exponent_margin;

  DType ScaleDType() const { return use_ue8m0 ? DType::kInt32 : DType::kFloat32; }
  int64_t CodeColumns(const Device&) const { return width(); }
  int64_t ScaleRows(const Device&) const { return is_padded ? PaddedRows() : input.rows; }
  int64_t ScaleColumns(const Device&) const {
    CheckWidth("input");
    return CeilDiv(CeilDiv(width(), block_size), use_ue8m0 ? kExponentsInWord : 1);
  }
  // It is 0 if the scales' rows are contiguous.
  int64_t ColumnStride() const {
    if (is_padded || (counts.given && use_ue8m0)) return PaddedRows();
    return counts.given ? input.rows : 0;
  }
  int64_t PaddedRows() const { return CeilDiv(input.rows, kRowMultiple) * kRowMultiple; }

  void Prepare();
  void Run(const Device& device) const;

  // What the largest code stands for, from the largest magnitude of a run.
  FD_HD float RangeOf(float largest) const { return Max(largest, 1e-10f) * range_factor; }
  // The biased exponent of the scale, rounded up to a power of two. The floor and the margin are
  // FastDeploy's.
  FD_HD uint32_t ExponentOf(float range) const {
    return (BitCast<uint32_t>(Max(range / kLargestFp8, 1e-10f) + exponent_margin) + 0x7fffffu) >> 23;
  }

  template <int kWidth>
  FD_HD void StoreCodes(Float8* to, Piece<float, kWidth> numbers, float range) const {
    if (use_ue8m0) {
      const float inverse = 1 / BitCast<float>(ExponentOf(range) << 23);
      FD_UNROLL
      for (float& number : numbers.at) number *= inverse;
    } else {
      ScaleToRange(numbers, range);
    }
    StoreFloat8(to, numbers);
  }

  FD_HD uint32_t* ScalesOf(int expert, int64_t row) const {
    return reinterpret_cast<uint32_t*>(scales.data) + expert * expert_step + row * row_step;
  }
  // `of_row` is what ScalesOf gives.
  FD_HD void StoreScale(uint32_t* of_row, bool is_last_row, uint32_t run, float range) const {
    uint32_t* const word = of_row + (use_ue8m0 ? run / kExponentsInWord : run) * column_step;
    if (use_ue8m0) {
      uint8_t* const bytes = reinterpret_cast<uint8_t*>(word);
      bytes[run % kExponentsInWord] = ExponentOf(range);
      for (int i = run % kExponentsInWord + 1; run == runs - 1 && i < kExponentsInWord; ++i) bytes[i] = 0;
    } else {
      *word = BitCast<uint32_t>(range / kLargestFp8);
    }
    if (!is_last_row) return;
    FD_UNROLL
    for (int i = 1; i < kRowMultiple; ++i) {
      if (input.rows + i <= scales.rows) word[i] = 0;
    }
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
    "Raise each scale to 1e-10, add 5e-7, and round it up to a power of two. The scales are then int32, each "
    "with the exponent bytes of four "
    "runs.";

}  // namespace fd
