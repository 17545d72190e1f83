// What the GPU's main loops share: a warp's operands from a stage, their products, and the accumulators.
//
// The weight is the tensor cores' first operand, which comes from registers. So it is widened on its way
// there, and few rows waste little: the second operand can be as narrow as eight.
#pragma once

#include "gemm/epilogue.h"
#include "gemm/fused_norm.cuh"
#include "gemm/stage.cuh"
#include "gemm/widening.cuh"

namespace fd {

// A slice is 32 bytes of a row of x: the K of one tensor-core instruction.
constexpr int kBlockSlices = kLineBytes / 32;
using Operands = uint32_t[kBlockSlices][4];

#if __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12040
constexpr bool kHasFp8Mma = true;
#else
constexpr bool kHasFp8Mma = false;
#endif

// Multiplies kRows rows of one block with `mma.sync`.
template <typename X, bool kWidensFp8>
struct WarpProducts {
  template <int kRows, bool kAdds, int kFragments, int kSums>
  static FD_DEVICE void Multiply(const char* x, Operands (&weights)[kFragments],
                                 float (&sums)[kFragments][kSums]) {
    const uint32_t lane = threadIdx.x % kWarp;
    if constexpr (!kAdds) {
      FD_UNROLL
      for (int i = 0; i < kFragments * kRows / 2; ++i) sums[i % kFragments][i / kFragments] = 0;
    }
    FD_UNROLL
    for (int slice = 0; slice < kBlockSlices; slice += 2) {
      FD_UNROLL
      for (int eight = 0; eight < kRows / 8; ++eight) {
        uint32_t rows[4];
        LoadMatrices<false>(x + SwizzledOffset(8 * eight + lane % 8, 2 * slice + lane / 8), rows);
        FD_UNROLL
        for (int i = 0; i < 2 * kFragments; ++i) {
          const int fragment = i % kFragments, next = i / kFragments;
          Accumulate(reinterpret_cast<float (&)[4]>(sums[fragment][4 * eight]),
                     weights[fragment][slice + next], rows[2 * next], rows[2 * next + 1]);
        }
      }
    }
  }

  static FD_DEVICE void Accumulate(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (std::is_same_v<X, Float8> && kWidensFp8) {
      FD_UNROLL
      for (const bool odd : {false, true}) {
        MmaAccumulate<Half>(
            sums, {WidenFp8(a[0], odd), WidenFp8(a[1], odd), WidenFp8(a[2], odd), WidenFp8(a[3], odd)},
            WidenFp8(b0, odd), WidenFp8(b1, odd));
      }
    } else {
      MmaAccumulate<X>(sums, a, b0, b1);
    }
  }
};

// Lane 4g + t has pair g of each of its warp's fragments, for rows 2t and 2t + 1 of each eight. So the pair's
// outputs are rows g and g + 8 of the operand.
template <typename Layout>
struct Tile : Layout {
  using Layout::kFragments, Layout::kHasGroups, Layout::kHasNorm, Layout::kIsFp8, Layout::kIsColumns,
      Layout::kM, Layout::kStageBlocks;
  using Layout::SlotOf;
  using typename Layout::Format, typename Layout::Stage, typename Layout::StageScales, typename Layout::T;
  static constexpr int kThreads = Layout::kWarps * kWarp;
  // The 16-byte pieces that one output has in a block.
  static constexpr int kOutputPieces = kLinePieces / Format::kLineRows;
  using Accumulators = float[kFragments][kM / 2];
  using Squares = RowSquares<kM, kThreads>;
  using PairEpilogue = Epilogue<T, Format>;

  static FD_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE uint32_t FirstPairOf(int fragment) {
    return 8 * (threadIdx.x / kWarp * kFragments + fragment);
  }
  static FD_DEVICE int RowOf(int eight, int second) { return 8 * eight + lane() % 4 * 2 + second; }

  // A transposing `ldmatrix` takes eight neighbouring outputs, so a lane gets outputs g and g + 8 of sixteen.
  // It trades one of them with the lane of the neighbouring g, once the sums are complete.
  static FD_DEVICE bool TradesOutputs(const GemmJob& job) { return kIsColumns && !Layout::IsInHalves(job); }
  // If each output has its own line, the banks of every second one conflict. So half the lanes swap their
  // pair's.
  static FD_DEVICE bool SwapsOutputs(const GemmJob& job, uint32_t g) {
    return Format::kLineRows == 1 && !kIsColumns && !Layout::IsInHalves(job) && g >= 4;
  }
  static FD_DEVICE int PairOf(const GemmJob& job, const TileWork& work, int fragment) {
    const uint32_t g = lane() / 4;
    return work.first_pair + FirstPairOf(fragment) + (TradesOutputs(job) ? g / 2 + g % 2 * 4 : g);
  }

  // Where in a stage a lane finds a fragment's weights, and the scales of its pair.
  struct Places {
    uint32_t weights[kFragments], slots[kFragments][2];

    FD_DEVICE explicit Places(const GemmJob& job) {
      // The shuffle keeps the compiler from working a place out again in every turn of the main loop.
      const auto kept = [](uint32_t place) { return __shfl_sync(kAllLanes, place, lane()); };
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        weights[fragment] = kept(OffsetOfWeights(job, FirstPairOf(fragment)));
        FD_UNROLL
        for (int half = 0; half < 2 * kHasGroups; ++half)
          slots[fragment][half] = kept(SlotOf(job, FirstPairOf(fragment) + lane() / 4, half));
      }
    }
  };

  static FD_DEVICE uint32_t OffsetOfWeights(const GemmJob& job, uint32_t first_pair) {
    const uint32_t half = lane() / 8 % 2;
    if constexpr (kIsColumns) {
      const uint32_t slot =
          Layout::IsInHalves(job) ? SlotOf(job, first_pair, half) : 2 * first_pair + 8 * half;
      const uint32_t k = lane() / 16 * 8 + lane() % 8;
      return SwizzledOffset(slot / Columns16::kPanelOutputs * Columns16::kBlockK + k, slot / 8 % kLinePieces);
    } else {
      const uint32_t slot = SlotOf(job, first_pair + lane() % 8, half ^ SwapsOutputs(job, lane() % 8));
      return SwizzledOffset(slot / Format::kLineRows, slot % Format::kLineRows * kOutputPieces + lane() / 16);
    }
  }

  static FD_DEVICE void LoadWeights(const char* lines, uint32_t offset,
                                    uint32_t (&words)[2 * kOutputPieces]) {
    FD_UNROLL
    for (int piece = 0; piece < kOutputPieces; piece += 2)
      LoadMatrices<kIsColumns>(lines + (kIsColumns ? offset + 8 * piece * kLineBytes : offset ^ 16 * piece),
                               words + 2 * piece);
  }

  static FD_DEVICE void Widen(const GemmJob& job, const uint32_t* words, const StageScales& scales, int block,
                              const uint32_t (&slots)[2], Operands& operands) {
    constexpr int kWordSlices = Format::kWordPairs / 2;
    FD_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t factors = 0, zero_point = Format::kZeroCode;
      if constexpr (kHasGroups) {
        const uint32_t group = job.weight.GroupOf(block);
        factors = scales.outputs[group][slots[half]].bits * kBothHalves;
        if (job.weight.zero_points.data)
          zero_point = Min(scales.zero_points[group][slots[half]], Format::kLargestZeroPoint);
      }
      const Widener<T, Format, kHasGroups> widen(zero_point);
      FD_UNROLL
      for (int i = 0; i < 2 * kBlockSlices; ++i) {
        const int slice = i / 2;
        const uint32_t values = widen(words[slice / kWordSlices * 2 + half], slice % kWordSlices * 2 + i % 2);
        operands[slice][i % 2 * 2 + half] = kHasGroups ? MultiplyPairs<T>(values, factors) : values;
      }
    }
  }

  // Adds a stage's products to the accumulators of the first kRows rows.
  template <typename Products, int kRows>
  static FD_DEVICE void Multiply(const GemmJob& job, const Places& places, const Stage& stage,
                                 const StageScales& scales, Accumulators& sums, Squares& squares) {
    FD_UNROLL
    for (int block = 0; block < kStageBlocks; ++block) {
      Operands weights[kFragments];
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        uint32_t words[2 * kOutputPieces];
        LoadWeights(stage.weights[block], places.weights[fragment], words);
        if constexpr (kIsPacked<Format>) {
          Widen(job, words, scales, block, places.slots[fragment], weights[fragment]);
        } else {
          FD_UNROLL
          for (int i = 0; i < 4 * kBlockSlices; ++i) weights[fragment][i / 4][i % 4] = words[i];
        }
      }
      if constexpr (kHasNorm) {
        ApplyGains(scales.gains + block * kLineBytes, weights);
        squares.template Add<kRows>(stage.x[block]);
      }
      if constexpr (kIsFp8 && kHasGroups) {
        MultiplyAndScale<Products, 0, kRows>(places, stage.x[block], weights, scales.runs[block],
                                             scales.rows[block], sums);
      } else {
        Products::template Multiply<kRows, true>(stage.x[block], weights, sums);
      }
    }
  }

  // A block's products need spare accumulators before their scales apply, so a tall tile takes its rows in
  // parts.
  template <typename Products, int kFirst, int kEnd>
  static FD_DEVICE void MultiplyAndScale(const Places& places, const char* x, Operands (&weights)[kFragments],
                                         const float* output_scales, const float* row_scales,
                                         Accumulators& sums) {
    constexpr int kRows = Min(kEnd - kFirst, kMostSpareRows / kFragments);
    float products[kFragments][kRows / 2];
    Products::template Multiply<kRows, false>(x + kFirst * kLineBytes, weights, products);
    float factors[kFragments][2];
    FD_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i)
      factors[i / 2][i % 2] = output_scales[places.slots[i / 2][i % 2] / Layout::kScaleRun];
    FD_UNROLL
    for (int eight = 0; eight < kRows / 8; ++eight) {
      const float2 of_rows = *reinterpret_cast<const float2*>(row_scales + kFirst + RowOf(eight, 0));
      FD_UNROLL
      for (int i = 0; i < 4 * kFragments; ++i) {
        const int fragment = i / 4, at = 4 * eight + i % 4;
        sums[fragment][kFirst / 2 + at] +=
            products[fragment][at] * (i % 2 ? of_rows.y : of_rows.x) * factors[fragment][i / 2 % 2];
      }
    }
    if constexpr (kFirst + kRows < kEnd)
      MultiplyAndScale<Products, kFirst + kRows, kEnd>(places, x, weights, output_scales, row_scales, sums);
  }

  // Calls `loop(height)` with the least of a few constant heights that covers the rows.
  template <int kHeight = kM, typename Loop>
  static FD_DEVICE void WithHeightFor(int rows, const Loop& loop) {
    constexpr int kLower = kHeight > 128 ? kHeight - 64 : kHeight / 2;
    if constexpr (kLower >= Max(kM / 4, 8)) {
      if (rows <= kLower) return WithHeightFor<kLower>(rows, loop);
    }
    loop(std::integral_constant<int, kHeight>{});
  }

  // Sorts the accumulators of some runs of eight rows into the lane's pair for each row. The whole warp must
  // call it.
  template <int kCount>
  static FD_DEVICE void TakePairs(const GemmJob& job, const float* sums, Piece<float, 2> (&pairs)[kCount]) {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float upper = sums[i / 2 * 4 + i % 2], lower = sums[i / 2 * 4 + i % 2 + 2];
      const bool swaps = SwapsOutputs(job, lane() / 4);
      pairs[i].at[0] = swaps ? lower : upper;
      pairs[i].at[1] = swaps ? upper : lower;
    }
    if (!TradesOutputs(job)) return;
    const bool is_odd = lane() / 4 % 2;
    FD_UNROLL
    for (auto& [pair] : pairs) {
      const float traded = __shfl_xor_sync(kAllLanes, is_odd ? pair[0] : pair[1], 4);
      pair[0] = is_odd ? traded : pair[0];
      pair[1] = is_odd ? pair[1] : traded;
    }
  }

  struct Epilogues {
    PairEpilogue of[kFragments];

    FD_DEVICE Epilogues(const GemmJob& job, const TileWork& work) {
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment)
        of[fragment] = PairEpilogue(job, work.expert, PairOf(job, work, fragment));
    }
  };

  // `sums` are a fragment's, from `first_eight` on.
  template <int kEights>
  static FD_DEVICE void FinishEights(const GemmJob& job, const TileWork& work, const PairEpilogue& epilogue,
                                     int first_eight, const float* sums) {
    Piece<float, 2> pairs[2 * kEights];
    TakePairs(job, sums, pairs);
    epilogue.Finish(job, work.first_row + RowOf(first_eight, 0), work.rows - RowOf(first_eight, 0), pairs);
    __syncwarp();
  }

  // Stores the results of a tile whose K was not split, straight from the accumulators.
  static FD_DEVICE void Finish(const GemmJob& job, const TileWork& work, const Epilogues& epilogues,
                               const float* row_squares, Accumulators& sums) {
    if constexpr (kHasNorm) {
      FD_UNROLL
      for (int i = 0; i < kFragments * kM / 8; ++i) {
        const int fragment = i % kFragments, eight = i / kFragments;
        Normalize(job, LoadPiece<2>(row_squares + RowOf(eight, 0)), sums[fragment] + 4 * eight);
      }
    }
    constexpr int kEights = Min(kM, kEpilogueRows) / 8;
    FD_UNROLL
    for (int eight = 0; eight < kM / 8; eight += kEights) {
      if (8 * eight >= work.rows) break;
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment)
        FinishEights<kEights>(job, work, epilogues.of[fragment], eight, sums[fragment] + 4 * eight);
    }
  }
};

}  // namespace fd
