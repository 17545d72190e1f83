// A stage of the GPU's main loops in shared memory.
#pragma once

#include "gemm/schedule.h"
#include "primitives/async_copy.cuh"
#include "primitives/pieces.h"

namespace fd {

constexpr int kLinePieces = kLineBytes / 16;

// Where a line's 16-byte piece is in shared memory. This is TMA's swizzle, and `ldmatrix` has no conflicts in
// it.
FD_DEVICE uint32_t SwizzledOffset(uint32_t line, uint32_t piece) {
  return line * kLineBytes + 16 * (piece ^ line % 8);
}

// The shuffle keeps the compiler from working a place out again in every turn of a main loop.
FD_DEVICE uint32_t Kept(uint32_t place) { return __shfl_sync(kAllLanes, place, threadIdx.x % kWarp); }

// Waits at a named barrier.
template <int kThreads>
FD_DEVICE void SyncAt(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// The launch must ask for `alignof(Buffers)` spare bytes. The shuffle keeps the compiler from working the
// address out again in every turn of the main loop.
template <typename Buffers>
FD_DEVICE Buffers& AlignedShared() {
  const uint32_t start = SharedAddress(DynamicShared());
  const uint32_t aligned = __shfl_sync(kAllLanes, start + -start % alignof(Buffers), 0);
  return *static_cast<Buffers*>(__cvta_shared_to_generic(aligned));
}

// A thread block multiplies kM rows by kN outputs. Each of its kWarps has kFragments of 16 outputs. A stage
// has kStageBlocks blocks of K, which kPartitions sets of such warps share out. A multiprocessor holds
// kBlocksPerSm such thread blocks.
template <int kRows, int kWarpCount, int kWarpFragments, int kBlocksOfStage, int kResidentBlocks,
          int kPartitionCount = 1>
struct TileShape {
  static constexpr int kM = kRows, kWarps = kWarpCount, kFragments = kWarpFragments;
  static constexpr int kN = 16 * kFragments * kWarps, kStageBlocks = kBlocksOfStage;
  static constexpr int kBlocksPerSm = kResidentBlocks, kPartitions = kPartitionCount;
};

// A stage's scales are those of a quantised weight's groups, or the norm's weight beside an unquantised one.
template <typename Element, typename TheFormat, bool kStagesHaveScales, typename TheShape>
struct StageLayout : TheShape {
  using T = Element;
  using Format = TheFormat;
  using Shape = TheShape;
  using Shape::kM, Shape::kN, Shape::kStageBlocks;
  static constexpr bool kHasScales = kStagesHaveScales;
  static constexpr bool kHasGroups = kHasScales && kIsQuantized<Format>, kHasNorm = kHasScales && !kHasGroups;
  static constexpr bool kIsFp8 = std::is_same_v<Format, Fp8>, kIsColumns = std::is_same_v<Format, Columns16>;
  using X = std::conditional_t<kIsFp8, Float8, T>;
  static constexpr int kLines = kN / Format::kLineRows, kPairs = kN / 2;
  static_assert(kM % 8 == 0 && (!kIsColumns || kPairs == Columns16::kPanelOutputs));

  // Past the end of K, x and the scales are zeros. Rows and outputs that do not exist may hold anything.
  struct alignas(8 * kLineBytes) Stage {
    char x[kStageBlocks][kM * kLineBytes], weights[kStageBlocks][kLines * kLineBytes];
  };
  struct NoScales {};
  // The first row is that of the first block's group.
  struct alignas(16) PackedScales {
    T outputs[kStageBlocks][kN];
    uint8_t zero_points[kStageBlocks][kN];
  };
  // This many neighbouring slots are always in one block of fp8 weights.
  static constexpr int kScaleRun = 8;
  struct alignas(16) BlockScales {
    float runs[kStageBlocks][kN / kScaleRun], rows[kStageBlocks][kM];
  };
  struct alignas(16) NormScales {
    char gains[kStageBlocks * kLineBytes];
  };
  using GroupScales = std::conditional_t<kIsFp8, BlockScales, PackedScales>;
  using StageScales =
      std::conditional_t<kHasGroups, GroupScales, std::conditional_t<kHasNorm, NormScales, NoScales>>;

  // A stage has a slot for each of the tile's outputs. Those of a pair are neighbours, or half the tile
  // apart.
  static FD_HD bool IsInHalves(const GemmJob& job) { return job.gate == Gate::kSwiglu; }
  static FD_DEVICE uint32_t SlotOf(const GemmJob& job, uint32_t pair, uint32_t half) {
    return IsInHalves(job) ? half * kPairs + pair : 2 * pair + half;
  }
  // It is N or more if the output does not exist.
  static FD_DEVICE int OutputIn(const GemmJob& job, const TileWork& work, uint32_t slot) {
    const int pair = work.first_pair + (IsInHalves(job) ? slot % kPairs : slot / 2);
    return pair < job.pairs() ? job.OutputOf(pair, IsInHalves(job) ? slot / kPairs : slot % 2) : job.weight.n;
  }
};

}  // namespace fd
