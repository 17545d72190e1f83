// How the warps of a chain share out the weights, and multiply them.
//
// A tile has sixteen outputs and all of K, so that even a small weight spreads evenly over the GPU, and no
// two thread blocks add up sums. In a step of K each warp has a unit, and each lane of a quad a run of that.
// The order of K within a product is free, so a lane multiplies its run as it lies.
#pragma once

#include "gemm/chain.h"
#include "gemm/stage.cuh"
#include "gemm/widening.cuh"

namespace fd {

template <typename Format>
constexpr int kChainStageBlocks = kChainStageBytes / (kOutputMultiple / Format::kLineRows * kLineBytes);

template <typename T, typename Format, bool kHasGroups>
struct ChainLayout
    : StageLayout<T, Format, kHasGroups, TileShape<kMostChainRows, 1, 1, kChainStageBlocks<Format>, 1>> {
  static constexpr int kUnitBlocks = std::is_same_v<Format, Int4> ? 2 : 1,
                       kUnitK = kUnitBlocks * Format::kBlockK;
  static constexpr int kStepK = kChainWarps * kUnitK, kRunK = kUnitK / 4, kRunPairs = kRunK / 2;
  // A step of a tile has one stage for all the warps, or one for each half of them.
  static constexpr int kStageWarps = ChainLayout::kStageBlocks / kUnitBlocks,
                       kStepStages = kChainWarps / kStageWarps;
  // The tensor cores get fp8 codes as the float16 numbers that they stand for.
  using Operand = std::conditional_t<ChainLayout::kIsFp8, Half, T>;

  // A lane's run of one row of x.
  struct Run {
    uint32_t pairs[kRunPairs];
    // For a packed weight: what codes of 1 would add to the sums of the lane's two rows in this unit.
    float of_ones[2];
  };

  struct alignas(8 * kLineBytes) Weights {
    char lines[kChainStageBytes];
  };

  static FD_DEVICE uint32_t warp() { return threadIdx.x / kWarp; }
  static FD_DEVICE uint32_t g() { return threadIdx.x % kWarp / 4; }
  static FD_DEVICE uint32_t t() { return threadIdx.x % 4; }
  static FD_DEVICE int FirstKOfRun(int step) { return step * kStepK + warp() * kUnitK + t() * kRunK; }
  static FD_HD int StepsOf(const GemmJob& job) { return (job.weight.k + uint32_t{kStepK - 1}) / kStepK; }

  // Multiplies a warp's unit of a stage. Lane 4g + t reads the outputs in slots g and g + 8.
  class Multiplier {
   public:
    FD_DEVICE explicit Multiplier(const GemmWeight& weight)
        : group_(weight.GroupOf(FirstBlock())), has_zero_points_(weight.zero_points.data) {
      FD_UNROLL
      for (int i = 0; i < 2 * kRunPieces; ++i) {
        const uint32_t slot = g() + i / kRunPieces * 8, piece = t() * kRunPieces + i % kRunPieces;
        const uint32_t block = FirstBlock() + piece / kOutputPieces;
        offsets_[i] = Kept(SwizzledOffset(block * ChainLayout::kLines + slot / Format::kLineRows,
                                          slot % Format::kLineRows * kOutputPieces + piece % kOutputPieces));
      }
    }

    FD_DEVICE void Add(const Weights& stage, const typename ChainLayout::StageScales& scales, const Run& x,
                       float (&sums)[4]) const {
      uint32_t words[2][4 * kRunPieces];
      FD_UNROLL
      for (int i = 0; i < 2 * kRunPieces; ++i)
        reinterpret_cast<uint4*>(words)[i] = *reinterpret_cast<const uint4*>(stage.lines + offsets_[i]);
      if constexpr (kIsPacked<Format>) {
        AddCodes(words, scales, x, sums);
      } else {
        FD_UNROLL
        for (int pair = 0; pair < kRunPairs; pair += 2) Multiply(words, x, pair, sums);
      }
    }

   private:
    static constexpr int kRunPieces = kRunK * Format::kBits / 128,
                         kOutputPieces = kLinePieces / Format::kLineRows;
    using Words = uint32_t[2][4 * kRunPieces];

    static FD_DEVICE uint32_t FirstBlock() { return warp() % kStageWarps * kUnitBlocks; }

    // Adds the products of this pair of the run, and of the next.
    static FD_DEVICE void Multiply(const Words& words, const Run& x, int first, float (&sums)[4]) {
      uint32_t weights[4];
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int pair = first + i / 2;
        if constexpr (kIsPacked<Format>) {
          weights[i] = RawCodes<Format>(words[i % 2][pair % 4], pair / 4);
        } else if constexpr (ChainLayout::kIsFp8) {
          weights[i] = WidenFp8Pair(words[i % 2][pair / 2] >> pair % 2 * 16);
        } else {
          weights[i] = words[i % 2][pair];
        }
      }
      MmaAccumulate<Operand>(sums, weights, x.pairs[first], x.pairs[first + 1]);
    }

    // The rows' sums stand in for the zero points, so each pair of codes costs about one instruction.
    FD_DEVICE void AddCodes(const Words& words, const typename ChainLayout::StageScales& scales, const Run& x,
                            float (&sums)[4]) const {
      float factors[] = {1, 1}, zero_points[] = {Format::kZeroCode, Format::kZeroCode};
      if constexpr (kHasGroups) {
        FD_UNROLL
        for (int half = 0; half < 2; ++half) factors[half] = ToFloat(scales.outputs[group_][g() + 8 * half]);
        if (has_zero_points_) {
          FD_UNROLL
          for (int half = 0; half < 2; ++half)
            zero_points[half] = min(scales.zero_points[group_][g() + 8 * half], Format::kLargestZeroPoint);
        }
      }
      float products[2][4] = {};
      FD_UNROLL
      for (int i = 0; i < kRunPairs / 2; ++i) {
        const int pair = i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2;
        Multiply(words, x, pair, products[i % 2]);
      }
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float of_codes = fmaf(products[1][i], kUnitOfOddPairs<Format>, products[0][i]);
        sums[i] = fmaf(fmaf(x.of_ones[i % 2], -zero_points[i / 2], of_codes), factors[i / 2], sums[i]);
      }
    }

    uint32_t offsets_[2 * kRunPieces], group_;
    bool has_zero_points_;
  };
};

}  // namespace fd
