// A stage of the GPU's main loops in shared memory, and how `cp.async` fills its parts.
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

// The launch must ask for `alignof(Buffers)` spare bytes.
template <typename Buffers>
FD_DEVICE Buffers& AlignedShared() {
  return *reinterpret_cast<Buffers*>(DynamicShared() + -SharedAddress(DynamicShared()) % alignof(Buffers));
}

// A thread block multiplies kM rows by kN outputs. Each of its kWarps has kFragments of 16 outputs. A stage
// has kStageBlocks blocks of K. A multiprocessor holds kBlocksPerSm such thread blocks.
template <int kRows, int kWarpCount, int kWarpFragments, int kBlocksOfStage, int kResidentBlocks>
struct TileShape {
  static constexpr int kM = kRows, kWarps = kWarpCount, kFragments = kWarpFragments;
  static constexpr int kN = 16 * kFragments * kWarps, kStageBlocks = kBlocksOfStage;
  static constexpr int kBlocksPerSm = kResidentBlocks;
};

template <typename Element, typename TheFormat, bool kScalesGroups, typename TheShape>
struct StageLayout : TheShape {
  using T = Element;
  using Format = TheFormat;
  using Shape = TheShape;
  using Shape::kM, Shape::kN, Shape::kStageBlocks;
  static constexpr bool kHasGroups = kScalesGroups;
  static constexpr bool kIsFp8 = std::is_same_v<Format, Fp8>, kIsPlain = std::is_same_v<Format, Plain>;
  using X = std::conditional_t<kIsFp8, Float8, T>;
  static constexpr int kLines = kN / Format::kLineRows, kPairs = kN / 2;
  static_assert(kLines % 16 == 0 && kM % 8 == 0 && (!kIsPlain || kPairs == Plain::kPanelOutputs));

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
  struct alignas(16) BlockScales {
    float outputs[kStageBlocks][kN], rows[kStageBlocks][kM];
  };
  using StageScales =
      std::conditional_t<!kHasGroups, NoScales, std::conditional_t<kIsFp8, BlockScales, PackedScales>>;

  // A stage has a slot for each of the tile's outputs. Those of a pair are neighbours, or half the tile
  // apart. With fp8, neighbours would make `ldmatrix` read every second line, whose banks conflict.
  static FD_HD bool IsInHalves(const GemmJob& job) { return kIsFp8 || job.gate == Gate::kSwiglu; }
  static FD_DEVICE uint32_t SlotOf(const GemmJob& job, uint32_t pair, uint32_t half) {
    return IsInHalves(job) ? half * kPairs + pair : 2 * pair + half;
  }
  // It is N or more if the output does not exist.
  static FD_DEVICE int OutputIn(const GemmJob& job, const TileWork& work, uint32_t slot) {
    const int pair = work.first_pair + (IsInHalves(job) ? slot % kPairs : slot / 2);
    return pair < job.pairs() ? job.OutputOf(pair, IsInHalves(job) ? slot / kPairs : slot % 2) : job.weight.n;
  }

  // Copies the rows of x that a tile has, with kThreads threads.
  template <int kThreads>
  class RowCopier {
   public:
    FD_DEVICE RowCopier(const GemmJob& job, const TileWork& work, uint32_t rank)
        : first_row_(rank / kRowPieces), piece_(rank % kRowPieces), rows_(work.rows) {
      FD_UNROLL
      for (int pass = 0; pass < kPasses; ++pass)
        sources_[pass] = job.sources[work.first_row + Min(first_row_ + pass * kPassRows, rows_ - 1)];
    }

    FD_DEVICE void Copy(const GemmJob& job, int first_block, Stage& stage) const {
      const uint32_t k = (first_block * kLinePieces + piece_) * (16 / sizeof(X));
      const bool exists = k < job.weight.k;
      const char* const from = reinterpret_cast<const char*>(job.x.As<const X>().data + (exists ? k : 0));
      const uint32_t stride = job.x.stride * sizeof(X);
      FD_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first_row_ + pass * kPassRows;
        if (row >= rows_) break;
        CopyAsync(stage.x[piece_ / kLinePieces] + SwizzledOffset(row, piece_ % kLinePieces),
                  from + uint64_t{sources_[pass]} * stride, 16 * exists);
      }
    }

   private:
    static constexpr int kRowPieces = kStageBlocks * kLinePieces, kPassRows = kThreads / kRowPieces;
    static constexpr int kPasses = CeilDiv(kM, kPassRows);
    int first_row_;
    uint32_t piece_;
    int rows_;
    uint32_t sources_[kPasses];
  };

  template <int kThreads>
  static FD_DEVICE void CopyScales(const GemmJob& job, const TileWork& work, int first_block, uint32_t rank,
                                   StageScales& to) {
    const GemmWeight& weight = job.weight;
    if constexpr (kHasGroups && kIsFp8) {
      FD_UNROLL
      for (int block = 0; block < kStageBlocks; ++block) {
        const int group = Min(first_block + block, weight.blocks() - 1);
        for (uint32_t slot = rank; slot < kN; slot += kThreads) {
          const int output = Min(OutputIn(job, work, slot), weight.n - 1);
          CopyWordAsync(&to.outputs[block][slot], &weight.scales.At<float>(work.expert, output, group));
        }
        for (int row = rank; row < work.rows; row += kThreads)
          CopyWordAsync(&to.rows[block][row],
                        &job.x_scales.At<float>(0, job.sources[work.first_row + row], group));
      }
    } else if constexpr (kHasGroups) {
      const uint32_t pieces = Max(kStageBlocks >> weight.group_shift, 1) * kN / kWidePiece;
      for (uint32_t piece = rank; piece < pieces; piece += kThreads) {
        const uint32_t row = piece * kWidePiece / kN, slot = piece * kWidePiece % kN;
        const int output = OutputIn(job, work, slot), group = weight.GroupOf(first_block) + row;
        const bool exists = output < weight.n && group < weight.groups();
        const T* const from = &weight.scales.At<T>(work.expert, exists ? output : 0, exists ? group : 0);
        CopyAsync(reinterpret_cast<char*>(&to.outputs[row][slot]), reinterpret_cast<const char*>(from),
                  16 * exists);
        if (!exists || !weight.zero_points.data) continue;
        const uint8_t* const zero_points = &weight.zero_points.At<uint8_t>(work.expert, output, group);
        CopyWordAsync(&to.zero_points[row][slot], zero_points);
        CopyWordAsync(&to.zero_points[row][slot + 4], zero_points + 4);
      }
    }
  }
};

}  // namespace fd
