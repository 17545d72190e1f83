// The GEMM's main loop on GPUs without `wgmma`, from sm_80 on.
//
// All warps fill a ring of stages with `cp.async`, and multiply them by `mma.sync`. The thread blocks of a
// split tile leave their sums in scratch memory, and a second kernel adds them up in a fixed order.
#pragma once

#include "gemm/copiers.cuh"
#include "gemm/heuristics.h"
#include "gemm/tile.cuh"
#include "runtime/for_each.h"

namespace fd {

// An item is a pair of outputs in one row of a dense GEMM.
template <typename T, typename Format>
struct SumOfSplits {
  GemmJob job;
  Cube<Piece<float, 2>> parts;
  Rows<float> squares;  // With a norm, of each split and row.

  FD_HD void operator()(int64_t item) const {
    const int row = item / parts.width, pair = item % parts.width;
    Piece<float, 2> sums = {};
    for (int split = 0; split < parts.count; ++split) AddScaledTo(sums, parts[split][row][pair], 1);
    if (job.norm_weight.given) {
      float all_squares = 0;
      for (int split = 0; split < parts.count; ++split) all_squares += squares[split][row];
      for (float& sum : sums.at) sum *= NormFactor(job, all_squares);
    }
    Epilogue<T, Format>(job, 0, pair).Finish(job, row, sums);
  }
};

template <typename Tile>
struct GemmSm80 {
  using Format = typename Tile::Format;
  using Stage = typename Tile::Stage;
  using Accumulators = typename Tile::Accumulators;
  static constexpr int kThreads = Tile::kThreads, kBlocksPerSm = Tile::kBlocksPerSm;
  static constexpr int kStages = Clamp(kGemmStagesBytesPerBlock / sizeof(Stage), 2, kMostGemmStages);
  // Hopper runs this loop only in tests, which thus cover the widening. Its own loop covers `mma.sync` on
  // fp8.
#if __CUDA_ARCH__ == 900
  using Products = WarpProducts<typename Tile::X, true>;
#else
  using Products = WarpProducts<typename Tile::X, !kHasFp8Mma>;
#endif

  struct Buffers {
    Stage stages[kStages];
    typename Tile::StageScales scales[kStages];
    alignas(8) float row_numbers[Tile::kM];
  };

  GemmJob job;
  Schedule<typename Tile::Shape> schedule;
  Cube<Piece<float, 2>> parts;
  Rows<float> split_squares;

  static void Launch(const Device& device, const GemmJob& job, int splits) {
    const Schedule<typename Tile::Shape> schedule(job, job.tiles.given() ? 1 : splits, false);
    const int64_t pairs = job.out.count * job.pairs();
    Cube<Piece<float, 2>> parts{nullptr, schedule.splits(), job.out.count, job.pairs()};
    Rows<float> squares{nullptr, parts.count, job.out.count, job.out.count};
    if (parts.count > 1) {
      parts.data = device.Scratch<Piece<float, 2>>(parts.count * pairs).data;
      if (Tile::kHasNorm) squares.data = device.Scratch<float>(squares.count * squares.width).data;
    }
    fd::Launch(device, {schedule.items(), 1, sizeof(Buffers) + alignof(Buffers)},
               GemmSm80{job, schedule, parts, squares});
    if (parts.count > 1) ForEach(device, pairs, SumOfSplits<typename Tile::T, Format>{job, parts, squares});
  }

  FD_DEVICE void Run() const {
    Buffers& buffers = AlignedShared<Buffers>();
    const TileWork work = schedule.WorkOf(job, blockIdx.x);
    if (work.rows == 0) return;
    const RowCopier<Tile, kThreads> rows(job, work, threadIdx.x);
    const ScaleCopier<Tile, kThreads> scales(job, work, threadIdx.x);
    const typename Tile::Places places(job);
    Accumulators sums = {};
    typename Tile::RowNumbers row_numbers(job, work);
#pragma unroll 1
    for (int turn = 1 - kStages; turn < work.stages; ++turn) {
      // After this, the turn's stage has arrived, and no warp reads the one before it.
      AwaitCopies<kStages - 2>();
      __syncthreads();
      if (const int later = turn + kStages - 1; later < work.stages) {
        const int block = work.first_block + later * Tile::kStageBlocks;
        CopyWeights(work, block, buffers.stages[later % kStages]);
        rows.Copy(job, block, buffers.stages[later % kStages]);
        scales.Copy(job, block, buffers.scales[later % kStages]);
      }
      CommitCopies();
      if (turn < 0) continue;
      Tile::WithHeightFor(work.rows, [&](auto height) {
        Tile::template Multiply<Products, height()>(job, places, buffers.stages[turn % kStages],
                                                    buffers.scales[turn % kStages], sums, row_numbers, [] {});
      });
    }
    if constexpr (Tile::kScalesRows) {
      row_numbers.Store(buffers.row_numbers);
      __syncthreads();
    }
    if (parts.count == 1)
      return Tile::Finish(job, work, typename Tile::Epilogues(job, work), buffers.row_numbers, sums);
    StoreParts(work, sums);
    if (Tile::kHasNorm && work.first_pair == 0) {
      for (int row = threadIdx.x; row < work.rows; row += kThreads)
        split_squares[schedule.RankOf(blockIdx.x)][work.first_row + row] = buffers.row_numbers[row];
    }
  }

  // Whatever lies past the end of K or N becomes zeros.
  FD_DEVICE void CopyWeights(const TileWork& work, int first_block, Stage& stage) const {
    const GemmWeight& weight = job.weight;
    const int piece = threadIdx.x % kLinePieces;
    FD_UNROLL
    for (int i = 0; i < Tile::kStageBlocks * Tile::kLines; i += kThreads / kLinePieces) {
      const int block = first_block + i / Tile::kLines, line = i % Tile::kLines + threadIdx.x / kLinePieces;
      const char* from;
      bool exists;
      if constexpr (Tile::kIsColumns) {
        const int output = Tile::OutputIn(
            job, work, line / Columns16::kBlockK * Columns16::kPanelOutputs + kWidePiece * piece);
        const int k = block * Columns16::kBlockK + line % Columns16::kBlockK;
        from = weight.data + 2 * ((int64_t{work.expert} * weight.k + k) * weight.n + output);
        exists = output < weight.n && k < weight.k;
      } else {
        const int output = Tile::OutputIn(job, work, line * Format::kLineRows);
        from = weight.LineAt<Format>(work.expert, output, block) + 16 * piece;
        exists =
            output < weight.n && block * Format::kBlockK + piece * Format::kBlockK / kLinePieces < weight.k;
      }
      CopyAsync(stage.weights[i / Tile::kLines] + SwizzledOffset(line, piece), exists ? from : weight.data,
                16 * exists);
    }
  }

  FD_DEVICE void StoreParts(const TileWork& work, const Accumulators& sums) const {
    FD_UNROLL
    for (int fragment = 0; fragment < Tile::kFragments; ++fragment) {
      const int pair = Tile::PairOf(job, work, fragment);
      Piece<float, 2> pairs[Tile::kM / 4];
      Tile::TakePairs(job, sums[fragment], pairs);
      FD_UNROLL
      for (int i = 0; i < Tile::kM / 4; ++i) {
        const int row = Tile::RowOf(i / 2, i % 2);
        if (row < work.rows && pair < parts.width)
          parts[schedule.RankOf(blockIdx.x)][work.first_row + row][pair] = pairs[i];
      }
    }
  }
};

}  // namespace fd
