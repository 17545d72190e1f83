// The GEMM's main loop on GPUs without `wgmma`, from sm_80 on.
//
// All warps fill a ring of stages with `cp.async`, and multiply them by `mma.sync`. The thread blocks of a
// split tile leave their sums in scratch memory, and a second kernel adds them up in a fixed order.
#pragma once

#include "gemm/tile.cuh"
#include "primitives/async_copy.cuh"
#include "runtime/for_each.h"

namespace fd {

template <typename T, int kWidth>
struct SumOfSplits {
  GemmJob job;
  Cube<float> parts;

  FD_HD void operator()(int64_t piece) const {
    const int64_t row = piece * kWidth / parts.width, first = piece * kWidth % parts.width;
    Piece<float, kWidth> sums = {};
    for (int split = 0; split < parts.count; ++split)
      AddScaledTo(sums, LoadPiece<kWidth>(&parts[split][row][first]), 1);
    Epilogue<T, kWidth>(job, first).Store(row, sums);
  }
};

template <typename Tile>
struct GemmSm80 {
  using T = typename Tile::T;
  using Stage = typename Tile::Stage;
  static constexpr int kThreads = Tile::kThreads, kBlocksPerSm = Tile::kBlocksPerSm,
                       kWidth = Tile::kPieceWidth;
  static constexpr int kStages = Min(kGemmStagesBytesPerBlock / sizeof(Stage), kMostGemmStages);
  static constexpr int kLinePieces = kLineBytes / 16;

  struct Buffers {
    union {
      Stage stages[kStages];
      typename Tile::Sums sums;
    };
    typename Tile::StageScales scales[kStages];
  };

  GemmJob job;
  DenseSchedule schedule;
  Cube<float> parts;

  static void Launch(const Device& device, const GemmJob& job, const GemmPlan& plan) {
    const DenseSchedule schedule(job, Tile::kM, Tile::kN, Tile::kStageBlocks, plan.splits);
    const int64_t results = job.out.count * job.out.width;
    Cube<float> parts{nullptr, schedule.splits(), job.out.count, job.out.width};
    if (parts.count > 1) parts.data = device.Scratch<float>(parts.count * results).data;
    fd::Launch(device, {schedule.thread_blocks(), 1, sizeof(Buffers) + alignof(Buffers)},
               GemmSm80{job, schedule, parts});
    if (parts.count > 1) ForEach(device, results / kWidth, SumOfSplits<T, kWidth>{job, parts});
  }

  FD_DEVICE void Run() const {
    Buffers& buffers = AlignedShared<Buffers>();
    const TileWork work = schedule.WorkOf(blockIdx.x);
    typename Tile::Accumulators accumulators = {};
#pragma unroll 1
    for (int turn = 1 - kStages; turn < work.stages; ++turn) {
      // After this, the turn's stage has arrived, and no warp reads the one before it.
      AwaitCopies<kStages - 2>();
      __syncthreads();
      if (const int later = turn + kStages - 1; later < work.stages) StartCopies(work, later, buffers);
      CommitCopies();
      if (turn < 0) continue;
      Tile::ForEachBlock(
          job.weight, buffers.stages[turn % kStages], buffers.scales[turn % kStages],
          [&](const char* x, auto& weights) { Tile::MultiplyInWarp(x, weights, accumulators); });
    }
    __syncthreads();
    Tile::Spill(accumulators, buffers.sums);
    __syncthreads();
    Finish(work, buffers.sums);
  }

  // Copies kLines lines that are `stride` apart. Those from `existing` on become zeros.
  template <int kLines>
  FD_DEVICE void CopyLines(char* to, const char* from, int64_t stride, int64_t existing) const {
    FD_UNROLL
    for (int first = 0; first < kLines; first += kThreads / kLinePieces) {
      const int line = first + threadIdx.x / kLinePieces, piece = threadIdx.x % kLinePieces;
      const bool exists = line < existing;
      CopyAsync(to + SwizzledOffset(line, piece),
                exists ? from + line * stride + 16 * piece : job.weight.codes, 16 * exists);
    }
  }

  FD_DEVICE void StartCopies(const TileWork& work, int turn, Buffers& buffers) const {
    constexpr int kLineRows = Tile::Format::kLineRows;
    const PackedWeight& weight = job.weight;
    const int first_block = work.first_block + turn * Tile::kStageBlocks;
    Stage& stage = buffers.stages[turn % kStages];
    FD_UNROLL
    for (int i = 0; i < Tile::kStageBlocks; ++i) {
      const int block = first_block + i;
      const bool exists = block < weight.blocks();
      const T* const x = job.x.As<const T>()[work.first_m].data + block * kBlockK;
      CopyLines<Tile::kM>(stage.x[i], reinterpret_cast<const char*>(x), job.x.stride * sizeof(T),
                          exists ? job.x.count - work.first_m : 0);
      CopyLines<Tile::kLines>(stage.codes[i], weight.LineAt(work.first_n / kLineRows, block),
                              weight.OffsetOf(1, 0), exists ? (weight.n - work.first_n) / kLineRows : 0);
    }
    if constexpr (Tile::kHasGroups) {
      const int row = threadIdx.x * kWidePiece / Tile::kN, output = threadIdx.x * kWidePiece % Tile::kN;
      if (row >= Tile::ScaleRows(weight)) return;
      const int group = weight.GroupOf(first_block) + row;
      const bool exists = group < weight.scales.count && work.first_n + output < weight.n;
      const T* const from =
          &weight.scales.As<const T>()[exists ? group : 0][exists ? work.first_n + output : 0];
      CopyAsync(reinterpret_cast<char*>(&buffers.scales[turn % kStages].rows[row][output]),
                reinterpret_cast<const char*>(from), 16 * exists);
    }
  }

  FD_DEVICE void Finish(const TileWork& work, const typename Tile::Sums& sums) const {
    const int start = Tile::piece_start(), first = work.first_n + start;
    if (first >= job.weight.n) return;
    const Epilogue<T, kWidth> epilogue(job, first);
    const int rows = Min(job.x.count - work.first_m, Tile::kM);
    for (int row = Tile::first_row(); row < rows; row += Tile::kRowStep) {
      const Piece<float, kWidth> piece = LoadPiece<kWidth>(&sums[row][start]);
      if (parts.count == 1) {
        epilogue.Store(work.first_m + row, piece);
      } else {
        StorePiece(&parts[schedule.SplitOf(blockIdx.x)][work.first_m + row][first], piece);
      }
    }
  }
};

}  // namespace fd
