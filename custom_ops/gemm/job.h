// One GEMM: M rows of K numbers, times a weight of N outputs, and an epilogue.
#pragma once

#include "gemm/formats.h"
#include "gemm/row_tiles.h"

namespace fd {

// A quantised weight's N is a multiple of this.
constexpr int kOutputMultiple = 16;
// Kernels count rows, outputs, K and strides in 32 bits.
constexpr int64_t kMaxGemmSize = 1 << 30;

// A number for each expert, row and group along K. A step of 0 shares one. A weight's rows are its outputs.
struct Scales {
  const void* data = nullptr;
  int64_t expert_step = 0, row_step = 0, group_step = 0;
  int row_shift = 0;  // 2^row_shift neighbouring rows share a number.

  template <typename Number>
  FD_HD const Number& At(int expert, int row, int group) const {
    return static_cast<const Number*>(
        data)[expert * expert_step + (row >> row_shift) * row_step + group * group_step];
  }
};

struct GemmWeight {
  static constexpr int kOneGroupShift = 30;

  WeightFormat format;
  DType dtype;
  int experts, n, k;
  const char* data;
  // Scales have x's dtype for int4 and int8, and are float32 for fp8. Zero points are uint8.
  Scales scales, zero_points;
  // With groups, the main loop applies the scales. Otherwise the epilogue does.
  bool has_groups = false;
  int group_shift = kOneGroupShift;  // A group has 2^group_shift blocks.

  FD_HD bool is_quantized() const { return IsQuantized(format); }
  FD_HD int blocks() const {
    return format == WeightFormat::kFp8 ? CeilDiv(k, Fp8::kBlockK) : CeilDiv(k, Int8::kBlockK);
  }
  int64_t bytes() const {
    return int64_t{experts} * n * k * SizeOf(dtype) / (format == WeightFormat::kInt4 ? 2 : 1);
  }
  FD_HD int GroupOf(int block) const { return block >> group_shift; }
  FD_HD int groups() const { return GroupOf(blocks() - 1) + 1; }

  // The bytes of all the lines of outputs that share them.
  template <typename Format>
  FD_HD int64_t LineRowBytes() const {
    return int64_t{k} * (Format::kLineRows * Format::kBits / 8);
  }
  template <typename Format>
  FD_HD const char* LineAt(int expert, int output, int block) const {
    const uint64_t row = int64_t{expert} * n + output;
    return data + row / Format::kLineRows * LineRowBytes<Format>() + int64_t{block} * kLineBytes;
  }
  template <typename Format>
  FD_HD int ZeroPointAt(int expert, int output, int group) const {
    if (!zero_points.data) return Format::kZeroCode;
    return Min(zero_points.At<uint8_t>(expert, output, group), Format::kLargestZeroPoint);
  }
};

enum class Gate : uint8_t {
  kNone,
  kSwiglu,         // The gates are the first half of the weight's outputs.
  kClampedSwiglu,  // gpt-oss's. Each gate is followed by its partner.
};

struct GemmJob {
  // For an fp8 weight these are fp8 codes with `x_scales`, or 16-bit numbers that `Gemm` quantises.
  // The CPU also takes float32 numbers, as they are.
  Rows<const AnyFloat> x;
  GemmWeight weight;
  Rows<AnyFloat> out;
  Span<const AnyFloat> bias;  // N for each expert.
  Gate gate = Gate::kNone;
  Rows<const AnyFloat> residual;
  Scales x_scales;
  // With a weight, the rows of a dense GEMM go through `rms_norm` first.
  Span<const AnyFloat> norm_weight;
  float epsilon = 0;
  // FastDeploy's experts store their sums before the gate.
  bool rounds_before_gate = false;
  RowTiles tiles;
  RowSources sources;  // Only if `GemmGathers`.
  // An earlier GEMM has used these tiles, so they can be read while the previous kernel runs.
  bool follows_same_tiles = false;
  // The previous kernel neither writes what this one reads nor touches its results, and lets this one start
  // only once its own predecessor has ended. So both can run at once. This one still ends after it.
  bool overlaps_previous = false;
  // The next kernel overlaps this one, so it may start as soon as this one's operands are there.
  bool is_overlapped = false;
  // No kernel that may still run writes the weight, its scales and zero points, or the norm's weight.
  bool has_settled_weight = false;
  // The bytes of a later GEMM's weight, if this one leaves the memory time to fetch some of them.
  Span<const char> next_weight;

  FD_HD bool knows_tiles_early() const { return !tiles.given() || follows_same_tiles || overlaps_previous; }
  // An fp8 row's, if the weight has no blocks.
  FD_HD float RowScale(int row) const { return x_scales.At<float>(0, sources[row], 0); }

  // Kernels take the outputs in pairs: a gate and its partner, or two neighbours.
  FD_HD int pairs() const { return (weight.n + 1) / 2; }
  FD_HD int OutputOf(int pair, int half) const {
    return gate == Gate::kSwiglu ? half * pairs() + pair : 2 * pair + half;
  }

  FD_HD int RowTileCount(int tile_rows) const {
    return tiles.given() ? tiles.list.size : CeilDiv(out.count, tile_rows);
  }
  FD_HD RowTile RowTileAt(int index, int tile_rows) const {
    if (tiles.given()) return tiles[index];
    return {0, index * tile_rows, Min(static_cast<int>(out.count) - index * tile_rows, tile_rows)};
  }
};

void GemmOnHost(const GemmJob& job);
void RowsGemmOnHost(const GemmJob& job);
void ColumnsGemmOnHost(const GemmJob& job);

}  // namespace fd
