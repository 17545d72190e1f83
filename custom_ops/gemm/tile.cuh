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
constexpr int kSliceBytes = 32, kBlockSlices = kLineBytes / kSliceBytes;
template <int kSlices>
using Operands = uint32_t[kSlices][4];

#if __CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12040
constexpr bool kHasFp8Mma = true;
#else
constexpr bool kHasFp8Mma = false;
#endif

// Multiplies kRows rows of one block with `mma.sync`. The products are complete once they have started.
template <typename X, bool kWidensFp8>
struct WarpProducts {
  static constexpr bool kAreAsync = false;

  template <int kRows, int kPending, typename Sums>
  static FD_DEVICE void Await(Sums&) {}

  template <int kRows, bool kAdds, int kFragments, int kSums>
  static FD_DEVICE void Start(const char* x, int, Operands<kBlockSlices> (&weights)[kFragments],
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

// The scales of a tile's fp8 rows. A thread asks for one before the main loop, so nothing waits for it.
template <int kM, bool kIsNeeded>
class RowScales {
 public:
  FD_DEVICE RowScales(const GemmJob& job, const TileWork& work) {
    if (kIsNeeded && threadIdx.x < work.rows) scale_ = job.RowScale(work.first_row + threadIdx.x);
  }
  FD_DEVICE void Store(float* of_rows) const {
    if (threadIdx.x < kM) of_rows[threadIdx.x] = scale_;
  }

 private:
  float scale_ = 0;
};

// Lane 4g + t has pair g of each of its warp's fragments, for rows 2t and 2t + 1 of each eight. So the pair's
// outputs are rows g and g + 8 of the operand.
template <typename Layout>
struct Tile : Layout {
  using Layout::kFragments, Layout::kHasGroups, Layout::kHasNorm, Layout::kIsFp8, Layout::kIsColumns,
      Layout::kM, Layout::kStageBlocks;
  using Layout::SlotOf;
  using typename Layout::Format, typename Layout::Stage, typename Layout::StageScales, typename Layout::T;
  // These are a partition's.
  static constexpr int kThreads = Layout::kWarps * kWarp, kBlocks = kStageBlocks / Layout::kPartitions;
  static constexpr bool kScalesProducts = kIsFp8 && kHasGroups;
  static constexpr bool kScalesRows = kHasNorm || (kIsFp8 && !kHasGroups);
  static_assert(Layout::kLines % 16 == 0);
  static_assert(!kScalesRows || (Layout::kPartitions == 1 && kM <= kThreads));
  // Where many warps share a multiprocessor, each has few registers for its epilogue.
  static constexpr bool kIsCrowded = Layout::kWarps * Layout::kPartitions * Layout::kBlocksPerSm > 8;
  static constexpr int kEpilogueRows = Min(kM, kMostEpilogueRows / (kIsCrowded ? 2 : 1));
  // The 16-byte pieces that one output has in a block.
  static constexpr int kOutputPieces = kLinePieces / Format::kLineRows;
  using Accumulators = float[kFragments][kM / 2];
  // With kScalesRows, each row has a number in shared memory, from which its factor follows.
  using RowNumbers = std::conditional_t<kHasNorm, RowSquares<kM, kThreads>, RowScales<kM, kScalesRows>>;
  using Pair = Piece<float, 2>;
  using PairEpilogue = Epilogue<T, Format>;

  static FD_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE uint32_t warp() { return threadIdx.x / kWarp % Layout::kWarps; }
  static FD_DEVICE uint32_t FirstPairOf(int fragment) { return 8 * (warp() * kFragments + fragment); }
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
    int first_block = 0;  // That of the lane's partition.

    FD_DEVICE explicit Places(const GemmJob& job) {
      if (Layout::kPartitions > 1) first_block = __shfl_sync(kAllLanes, threadIdx.x / kThreads, 0) * kBlocks;
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        weights[fragment] = Kept(OffsetOfWeights(job, FirstPairOf(fragment)));
        FD_UNROLL
        for (int half = 0; half < 2 * kHasGroups; ++half)
          slots[fragment][half] = Kept(SlotOf(job, FirstPairOf(fragment) + lane() / 4, half));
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

  // A fragment's weights in one block, which become operands a few slices at a time.
  template <bool kAppliesScales>
  class BlockWeights {
   public:
    FD_DEVICE void ReadScales(const GemmJob& job, const StageScales& scales, int block,
                              const uint32_t (&slots)[2]) {
      const uint32_t group = job.weight.GroupOf(block);
      // Without zero points their place holds anything. A branch around it would hold up the later loads.
      const uint32_t limit = job.weight.zero_points.data ? Format::kLargestZeroPoint : 0;
      const uint32_t otherwise = job.weight.zero_points.data ? 0 : kZeroCode;
      FD_UNROLL
      for (int half = 0; half < 2; ++half) {
        factors_[half] = scales.outputs[group][slots[half]].bits * kBothHalves;
        zero_points_[half] = min(uint32_t{scales.zero_points[group][slots[half]]}, limit) + otherwise;
      }
    }

    // The slices must be taken in order.
    FD_DEVICE void Take(const char* lines, uint32_t offset, int slice, uint32_t (&operand)[4]) {
      // One `ldmatrix` brings as many slices as a line has outputs.
      const int piece = slice / Format::kLineRows * 2, in_words = slice % Format::kLineRows;
      if (in_words == 0)
        LoadMatrices<kIsColumns>(lines + (kIsColumns ? offset + 8 * piece * kLineBytes : offset ^ 16 * piece),
                                 words_);
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (kIsPacked<Format>) {
          constexpr int kWordSlices = Format::kWordPairs / 2;
          const int half = i % 2;
          const Widener<T, Format, kAppliesScales> widen(zero_points_[half]);
          operand[i] = widen(words_[in_words / kWordSlices * 2 + half], in_words % kWordSlices * 2 + i / 2);
          if (kAppliesScales) operand[i] = MultiplyPairs<T>(operand[i], factors_[half]);
        } else {
          operand[i] = words_[i];
        }
      }
    }

   private:
    static constexpr uint32_t kZeroCode = 1 << (Format::kBits - 1);
    uint32_t words_[4], factors_[2], zero_points_[2] = {kZeroCode, kZeroCode};
  };

  // Adds a stage's products to the accumulators of the first kRows rows. Asynchronous products take half a
  // block at a time, and the next half is widened meanwhile. So the last may still run at the return.
  // `after_first` is called once those of earlier stages are complete.
  template <typename Products, int kRows, typename AfterFirst>
  static FD_DEVICE void Multiply(const GemmJob& job, const Places& places, const Stage& stage,
                                 const StageScales& scales, Accumulators& sums, RowNumbers& row_numbers,
                                 const AfterFirst& after_first) {
    constexpr int kSlices = Products::kAreAsync && !kScalesProducts ? kBlockSlices / 2 : kBlockSlices;
    FD_UNROLL
    for (int turn = 0; turn < kBlocks; ++turn) {
      const int block = places.first_block + turn;
      BlockWeights<kHasGroups> sources[kFragments];
      if constexpr (kIsPacked<Format> && kHasGroups) {
        FD_UNROLL
        for (int fragment = 0; fragment < kFragments; ++fragment)
          sources[fragment].ReadScales(job, scales, block, places.slots[fragment]);
      }
      FD_UNROLL
      for (int first = 0; first < kBlockSlices; first += kSlices) {
        Operands<kSlices> weights[kFragments];
        FD_UNROLL
        for (int i = 0; i < kFragments * kSlices; ++i) {
          const int fragment = i / kSlices, slice = i % kSlices;
          sources[fragment].Take(stage.weights[block], places.weights[fragment], first + slice,
                                 weights[fragment][slice]);
        }
        if constexpr (kHasNorm) {
          ApplyGains(scales.gains + block * kLineBytes + first * kSliceBytes, weights);
          if (first + kSlices == kBlockSlices) row_numbers.template Add<kRows>(stage.x[block]);
        }
        if constexpr (kScalesProducts) {
          MultiplyAndScale<Products, kRows>(places, stage.x[block], weights, scales.runs[block],
                                            scales.rows[block], sums);
        } else {
          Products::template Start<kRows, true>(stage.x[block], first, weights, sums);
          Products::template Await<kRows, 1>(sums);
        }
        if (turn == 0 && first == 0) after_first();
      }
    }
  }

  // A short tile has fewer sums than weights. So if its groups have two blocks and no zero points, their
  // scales cost less on the sums.
  static constexpr bool kCanScaleSums = kIsPacked<Format> && kHasGroups && kM <= 32 && kBlocks % 2 == 0;
  static FD_DEVICE bool ScalesSums(const GemmJob& job) {
    return kCanScaleSums && job.weight.group_shift == 1 && !job.weight.zero_points.data;
  }

  // This then stands in for `Multiply`. The products are complete at the return.
  template <typename Products, int kRows>
  static FD_DEVICE void MultiplyGroups(const Places& places, const Stage& stage, const StageScales& scales,
                                       Accumulators& sums) {
    static_assert(kFragments == 1);
    FD_UNROLL
    for (int turn = 0; turn < kBlocks; turn += 2) {
      const int block = places.first_block + turn;
      const T* const of_group = scales.outputs[places.first_block / 2 + turn / 2];
      const float factors[] = {ToFloat(of_group[places.slots[0][0]]), ToFloat(of_group[places.slots[0][1]])};
      float products[1][kRows / 2];
      Operands<kBlockSlices> weights[2][1];
      FD_UNROLL
      for (int second = 0; second < 2; ++second) {
        BlockWeights<false> source;
        FD_UNROLL
        for (int slice = 0; slice < kBlockSlices; ++slice)
          source.Take(stage.weights[block + second], places.weights[0], slice, weights[second][0][slice]);
        if (second == 0) Products::template Start<kRows, false>(stage.x[block], 0, weights[0], products);
      }
      Products::template Start<kRows, true>(stage.x[block + 1], 0, weights[1], products);
      Products::template Await<kRows, 0>(products);
      FD_UNROLL
      for (int i = 0; i < kRows / 2; ++i) sums[0][i] += products[0][i] * factors[i / 2 % 2];
    }
  }

  // A block's products need spare accumulators before their scales apply, so the rows go in parts. The
  // factors are worked out while the products run.
  template <typename Products, int kRows>
  static FD_DEVICE void MultiplyAndScale(const Places& places, const char* x,
                                         Operands<kBlockSlices> (&weights)[kFragments],
                                         const float* output_scales, const float* row_scales,
                                         Accumulators& sums) {
    constexpr bool kHasRoomForAll = kM == 128 && Layout::kN == 128;
    constexpr int kPart = kHasRoomForAll ? kRows : Min(kRows, kScaledPartRows / kFragments),
                  kSums = kPart / 2;
    float of_outputs[kFragments][2];
    FD_UNROLL
    for (int i = 0; i < 2 * kFragments; ++i)
      of_outputs[i / 2][i % 2] = output_scales[places.slots[i / 2][i % 2] / Layout::kScaleRun];
    FD_UNROLL
    for (int first = 0; first < kRows; first += kPart) {
      float products[kFragments][kSums], factors[kFragments][kSums];
      Products::template Start<kPart, false>(x + first * kLineBytes, 0, weights, products);
      FD_UNROLL
      for (int i = 0; i < kFragments * kSums; i += 2) {
        const int fragment = i / kSums, at = i % kSums;
        const float2 of_rows = *reinterpret_cast<const float2*>(row_scales + first + RowOf(at / 4, 0));
        factors[fragment][at] = of_rows.x * of_outputs[fragment][at / 2 % 2];
        factors[fragment][at + 1] = of_rows.y * of_outputs[fragment][at / 2 % 2];
      }
      Products::template Await<kPart, 0>(products);
      FD_UNROLL
      for (int i = 0; i < kFragments * kSums; ++i) {
        const int fragment = i / kSums, at = i % kSums;
        sums[fragment][first / 2 + at] += products[fragment][at] * factors[fragment][at];
      }
    }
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
  static FD_DEVICE void TakePairs(const GemmJob& job, const float* sums, Pair (&pairs)[kCount]) {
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

  // Multiplies a lane's accumulators of eight rows by the factors of its two.
  static FD_DEVICE void ScaleRows(const GemmJob& job, const Pair& row_numbers, float* four) {
    FD_UNROLL
    for (int second = 0; second < 2; ++second) {
      const float factor = kHasNorm ? NormFactor(job, row_numbers.at[second]) : row_numbers.at[second];
      four[second] *= factor;
      four[second + 2] *= factor;
    }
  }

  // Each lane stores its own results.
  struct DirectStores {
    template <int kCount>
    FD_DEVICE void operator()(const GemmJob& job, const TileWork& work, const PairEpilogue& epilogue,
                              int first_eight, const Pair (&results)[kCount]) const {
      const int row = RowOf(first_eight, 0);
      epilogue.Store(job, work.first_row + row, work.rows - row, results);
      __syncwarp();
    }
  };

  // Finishes a tile whose accumulators have all of K. They take turns at the front, since unrolled code would
  // wait longer for its instructions than it runs.
  template <typename Stores = DirectStores>
  static FD_DEVICE void Finish(const GemmJob& job, const TileWork& work, const Epilogues& epilogues,
                               const float* row_numbers, Accumulators& sums, const Stores& store = {}) {
    constexpr int kEights = kEpilogueRows / 8;
#pragma unroll 1
    for (int first = 0; 8 * first < Min(work.rows, kM); first += kEights) {
      const int row = RowOf(first, 0);
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        float* const front = sums[fragment];
        FD_UNROLL
        for (int eight = 0; kScalesRows && eight < kEights; ++eight)
          ScaleRows(job, LoadPiece<2>(row_numbers + row + 8 * eight), front + 4 * eight);
        Pair pairs[2 * kEights];
        TakePairs(job, front, pairs);
        epilogues.of[fragment].Apply(job, work.first_row + row, work.rows - row, pairs);
        store(job, work, epilogues.of[fragment], first, pairs);
        FD_UNROLL
        for (int i = 4 * kEights; i < kM / 2; ++i) front[i - 4 * kEights] = front[i];
      }
      if (kEpilogueRows == kM) break;
    }
  }
};

}  // namespace fd
