// What the GPU's main loops share: a stage in shared memory, a warp's operands from it, and the accumulators.
//
// The weight is the tensor cores' first operand, which comes from registers. So it is widened on its way
// there, and few rows waste little: the second operand can be as narrow as eight.
#pragma once

#include "gemm/heuristics.h"
#include "gemm/schedule.h"
#include "primitives/async_copy.cuh"
#include "primitives/mma.cuh"

namespace fd {

// Where a line's 16-byte piece is in shared memory. This is TMA's swizzle, and `ldmatrix` has no conflicts in
// it.
FD_DEVICE uint32_t SwizzledOffset(uint32_t line, uint32_t piece) {
  return line * kLineBytes + 16 * (piece ^ line % 8);
}

// The launch must ask for `alignof(Buffers)` spare bytes.
template <typename Buffers>
FD_DEVICE Buffers& AlignedShared() {
  return *reinterpret_cast<Buffers*>(DynamicShared() + -SharedAddress(DynamicShared()) % alignof(Buffers));
}

// Gives two codes of a word as 16-bit floats, exactly. Each is put in the low bits of a power of two, which
// is then subtracted.
template <typename T, typename Format>
FD_DEVICE uint32_t WidenPair(uint32_t word, int pair) {
  constexpr uint32_t kBoth = 0x10001, kPower = (std::is_same_v<T, Half> ? 0x6400 : 0x4300) * kBoth;
  constexpr uint32_t kZero = (kPower + Format::kZeroCode * kBoth) | kSignBits;
  const uint32_t codes = word >> pair * Format::kBits;
  if constexpr (Format::kBits < 8 || std::is_same_v<T, Half>) {
    return FmaPairs<T>(MaskAndSet(codes, ((1 << Format::kBits) - 1) * kBoth, kPower), kPairOfOnes<T>, kZero);
  } else {
    // Only seven bits fit in bfloat16. The eighth chooses whether 256 or 128 is subtracted.
    uint32_t subtrahend;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(subtrahend) : "r"(codes), "r"(0x80 * kBoth), "r"(kZero));
    return FmaPairs<T>(MaskAndSet(codes, 0x7f * kBoth, kPower), kPairOfOnes<T>, subtrahend);
  }
}

// A thread block multiplies kM rows by kN outputs. Each of its kWarps has kFragments of 16 outputs. A stage
// has kStageBlocks blocks of K. A multiprocessor holds kBlocksPerSm such thread blocks.
template <int kRows, int kWarpCount, int kWarpFragments, int kBlocksOfStage, int kResidentBlocks>
struct TileShape {
  static constexpr int kM = kRows, kWarps = kWarpCount, kFragments = kWarpFragments;
  static constexpr int kN = 16 * kFragments * kWarps, kStageBlocks = kBlocksOfStage;
  static constexpr int kBlocksPerSm = kResidentBlocks;
};

template <typename Element, typename WeightFormat, bool kScalesGroups, typename Shape>
struct Tile : Shape {
  using T = Element;
  using Format = WeightFormat;
  using Shape::kFragments, Shape::kM, Shape::kN, Shape::kStageBlocks, Shape::kWarps;
  static constexpr bool kHasGroups = kScalesGroups;
  static constexpr int kLines = kN / Format::kLineRows, kSlices = kBlockK / 16, kThreads = kWarps * kWarp;
  static_assert(kLines % 8 == 0 && kM % 8 == 0);

  static FD_HD int ScaleRows(const PackedWeight& weight) {
    return Max(kStageBlocks >> weight.group_shift, 1);
  }

  // Whatever lies past the end of K or M is zeros. The scales start with those of the first block's group.
  struct alignas(8 * kLineBytes) Stage {
    char x[kStageBlocks][kM * kLineBytes], codes[kStageBlocks][kLines * kLineBytes];
  };
  struct alignas(kLineBytes) StageScales {
    T rows[kHasGroups ? kStageBlocks : 1][kHasGroups ? kN : 1];
  };
  // Lane 4g + t has outputs g and g + 8 of each fragment, for rows 2t and 2t + 1 of each eight.
  using Accumulators = float[kFragments][kM / 2];
  using Operands = uint32_t[kSlices][4];
  // The padding keeps the stores free of bank conflicts.
  using Sums = float[kM][kN + 4];
  static constexpr int kPieceWidth = 4, kRowPieces = kN / kPieceWidth;

  static FD_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE uint32_t FirstOutputOf(int fragment) {
    return 16 * (threadIdx.x / kWarp * kFragments + fragment);
  }

  static FD_DEVICE void LoadWeights(const char* codes, const T* scales, int fragment, Operands& operands) {
    constexpr int kPieces = Format::kRowWords / 4, kWordSlices = Format::kWordPairs / 2;
    const uint32_t output = FirstOutputOf(fragment) + lane() % 16;
    uint32_t words[2 * kPieces];
    FD_UNROLL
    for (int piece = 0; piece < kPieces; piece += 2) {
      const uint32_t in_line = output % Format::kLineRows * kPieces + piece + lane() / 16;
      LoadMatrices<false>(codes + SwizzledOffset(output / Format::kLineRows, in_line), words + 2 * piece);
    }
    uint32_t factors[2];
    if constexpr (kHasGroups) {
      FD_UNROLL
      for (int half = 0; half < 2; ++half)
        factors[half] = scales[FirstOutputOf(fragment) + 8 * half + lane() / 4].bits * 0x10001u;
    }
    FD_UNROLL
    for (int i = 0; i < 4 * kSlices; ++i) {
      const int slice = i / 4, half = i % 2, pair = slice % kWordSlices * 2 + i / 2 % 2;
      operands[slice][i % 4] = WidenPair<T, Format>(words[slice / kWordSlices * 2 + half], pair);
      if constexpr (kHasGroups)
        operands[slice][i % 4] = MultiplyPairs<T>(operands[slice][i % 4], factors[half]);
    }
  }

  // Multiplies one block with `mma.sync`.
  static FD_DEVICE void MultiplyInWarp(const char* x, const Operands (&weights)[kFragments],
                                       Accumulators& sums) {
    FD_UNROLL
    for (int slice = 0; slice < kSlices; slice += 2) {
      FD_UNROLL
      for (int eight = 0; eight < kM / 8; ++eight) {
        uint32_t rows[4];
        LoadMatrices<false>(x + SwizzledOffset(8 * eight + lane() % 8, 2 * slice + lane() / 8), rows);
        FD_UNROLL
        for (int i = 0; i < 2 * kFragments; ++i) {
          const int fragment = i % kFragments, next = i / kFragments;
          MmaAccumulate<T>(reinterpret_cast<float (&)[4]>(sums[fragment][4 * eight]),
                           weights[fragment][slice + next], rows[2 * next], rows[2 * next + 1]);
        }
      }
    }
  }

  // Calls `multiply(x, weights)` for each block of a stage.
  template <typename Multiply>
  static FD_DEVICE void ForEachBlock(const PackedWeight& weight, const Stage& stage,
                                     const StageScales& scales, const Multiply& multiply) {
    FD_UNROLL
    for (int block = 0; block < kStageBlocks; ++block) {
      Operands weights[kFragments];
      FD_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        LoadWeights(stage.codes[block], scales.rows[kHasGroups ? block >> weight.group_shift : 0], fragment,
                    weights[fragment]);
      }
      multiply(stage.x[block], weights);
    }
  }

  static FD_DEVICE void Spill(const Accumulators& accumulators, Sums& sums) {
    FD_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      FD_UNROLL
      for (int i = 0; i < kM / 2; ++i) {
        sums[i / 4 * 8 + lane() % 4 * 2 + i % 2][FirstOutputOf(fragment) + i / 2 % 2 * 8 + lane() / 4] =
            accumulators[fragment][i];
      }
    }
  }

  // After `Spill`, each thread finishes one piece of the outputs, in every kRowStep-th row.
  static constexpr int kRowStep = kThreads / kRowPieces;
  static FD_DEVICE int first_row() { return threadIdx.x / kRowPieces; }
  static FD_DEVICE int piece_start() { return threadIdx.x % kRowPieces * kPieceWidth; }
};

}  // namespace fd
