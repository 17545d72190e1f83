// The GEMM's main loop on Hopper.
//
// One thread has TMA fill a ring of stages, and the other warps multiply them: by `wgmma`, or by `mma.sync`
// if the rows are few. The thread blocks of a split tile form a cluster, and add up their sums through DSMEM.
//
// A thread block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe
// even if the previous kernel writes them.
#pragma once

#include "gemm/tile.cuh"
#include "primitives/cluster.cuh"
#include "primitives/l2.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

template <typename Tile>
struct GemmSm90 : StartsEarly {
  using T = typename Tile::T;
  using Stage = typename Tile::Stage;
  // A tile with many accumulators takes the registers of a whole warpgroup of producers.
  static constexpr bool kMovesRegisters = Tile::kM * Tile::kFragments > 128;
  static constexpr int kThreads = Tile::kThreads + (kMovesRegisters ? kWarpgroup : kWarp);
  static constexpr bool kUsesWgmma = Tile::kM >= 32;
  static constexpr int kBlocksPerSm = Tile::kBlocksPerSm;
  static constexpr int kStages = Min(kGemmStagesBytesPerSm / kBlocksPerSm / sizeof(Stage), kMostGemmStages);
  static constexpr int kProducerRegisters = 40, kRegistersAtStart = 65536 / kBlocksPerSm / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kRegistersAtStart * kThreads - kProducerRegisters * kWarpgroup) / Tile::kThreads / 8 * 8;

  struct Buffers {
    union {
      Stage stages[kStages];
      typename Tile::Sums sums;
    };
    typename Tile::StageScales scales[kStages];
    Ring<kStages> ring;
  };
  static constexpr int kSharedBytes = sizeof(Buffers) + alignof(Buffers);

  CUtensorMap x_map, codes_map, scales_map;
  GemmJob job;
  DenseSchedule schedule;
  int prefetched_blocks;
  bool triggers_next;

  static void Launch(const Device& device, const GemmJob& job, const GemmPlan& plan) {
    const PackedWeight& weight = job.weight;
    const DenseSchedule schedule(job, Tile::kM, Tile::kN, Tile::kStageBlocks, plan.splits);
    const auto map_of_lines = [&](const void* data, int64_t rows, int64_t row_bytes, int box_rows) {
      return TensorMapOf<3>(data, {kLineBytes / 2, rows, weight.blocks()}, {row_bytes, kLineBytes},
                            {kLineBytes / 2, box_rows, Tile::kStageBlocks});
    };
    CUtensorMap scales_map = {};
    if (Tile::kHasGroups) {
      scales_map = TensorMapOf<2>(weight.scales.data, {weight.n, weight.scales.count}, {2 * weight.n},
                                  {Tile::kN, Tile::ScaleRows(weight)}, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                  CU_TENSOR_MAP_SWIZZLE_NONE);
    }
    const int64_t resident = Min(schedule.thread_blocks(), kBlocksPerSm * device.traits().multiprocessors);
    const int64_t prefetched_blocks = kGemmPrefetchBytes / (resident * Tile::kLines * kLineBytes);
    fd::Launch(device, {schedule.thread_blocks(), schedule.splits(), kSharedBytes},
               GemmSm90{{},
                        map_of_lines(job.x.data, job.x.count, 2 * job.x.stride, Tile::kM),
                        map_of_lines(weight.codes, weight.n / Tile::Format::kLineRows,
                                     weight.blocks() * kLineBytes, Tile::kLines),
                        scales_map,
                        job,
                        schedule,
                        schedule.reads_weights_once() ? static_cast<int>(prefetched_blocks) : 0,
                        plan.triggers_next});
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Buffers& buffers = AlignedShared<Buffers>();
    const TileWork work = schedule.WorkOf(blockIdx.x);
    if (threadIdx.x == Tile::kThreads) {
      PrefetchMap(x_map);
      PrefetchMap(codes_map);
      if (Tile::kHasGroups) PrefetchMap(scales_map);
      buffers.ring.Init(Tile::kWarps);
      FenceForAsyncUnits();
    }
    __syncthreads();
    // The shuffle tells the compiler that whole warps take each branch.
    if (__shfl_sync(kAllLanes, threadIdx.x >= Tile::kThreads, 0)) {
      if constexpr (kMovesRegisters) ShrinkRegisters<kProducerRegisters>();
      if (threadIdx.x < Tile::kThreads + kWarp && IsElected()) Produce(work, buffers);
    } else {
      if constexpr (kMovesRegisters) GrowRegisters<kConsumerRegisters>();
      Prefetch(work);
      AwaitPreviousKernel();
      Consume(work, buffers);
      Finish(work, buffers.sums);
    }
#else
    __trap();
#endif
  }

  FD_DEVICE void Prefetch(const TileWork& work) const {
    const PackedWeight& weight = job.weight;
    const int blocks =
        Min(Min(prefetched_blocks, work.stages * Tile::kStageBlocks), weight.blocks() - work.first_block);
    const int line = Tile::lane() * Tile::kWarps + threadIdx.x / kWarp;
    const int output = work.first_n + line * Tile::Format::kLineRows;
    if (line >= Tile::kLines || output >= weight.n) return;
    if (blocks > 0)
      PrefetchToL2(weight.LineAt(output / Tile::Format::kLineRows, work.first_block), blocks * kLineBytes);
    if (output % kOutputMultiple != 0) return;
    const auto fetch = [](const T& number) { asm volatile("prefetch.global.L2 [%0];" ::"l"(&number)); };
    const int last_group = weight.GroupOf(work.first_block + Max(blocks - 1, 0));
    for (int group = weight.GroupOf(work.first_block); group <= last_group; ++group)
      fetch(weight.scales.As<const T>()[group][output]);
    if (job.bias.given) fetch(job.bias.As<const T>()[output]);
  }

  FD_DEVICE void Produce(const TileWork& work, Buffers& buffers) const {
    const uint64_t policy = schedule.reads_weights_once() ? EvictFirst() : EvictNormally();
    const int bytes =
        sizeof(Stage) + (Tile::kHasGroups ? Tile::ScaleRows(job.weight) * Tile::kN * sizeof(T) : 0);
    AwaitPreviousKernel();
#pragma unroll 1
    for (int turn = 0; turn < work.stages; ++turn) {
      if (turn == work.stages - 1 && triggers_next) TriggerDependentLaunch();
      const int block = work.first_block + turn * Tile::kStageBlocks, index = buffers.ring.StageOf(turn);
      Stage& stage = buffers.stages[index];
      Barrier& filled = buffers.ring.AwaitEmpty(turn);
      filled.ArriveExpecting(bytes);
      CopyBoxWithPolicy(stage.codes[0], codes_map, 0, work.first_n / Tile::Format::kLineRows, block, filled,
                        policy);
      CopyBox(stage.x[0], x_map, 0, work.first_m, block, filled);
      if constexpr (Tile::kHasGroups) {
        CopyBox(reinterpret_cast<char*>(&buffers.scales[index]), scales_map, work.first_n,
                job.weight.GroupOf(block), filled);
      }
    }
  }

  FD_DEVICE void Consume(const TileWork& work, Buffers& buffers) const {
    typename Tile::Accumulators accumulators = {};
#pragma unroll 1
    for (int turn = 0; turn < work.stages; ++turn) {
      const int index = buffers.ring.StageOf(turn);
      buffers.ring.AwaitFilled(turn);
      __syncwarp();
      Tile::ForEachBlock(job.weight, buffers.stages[index], buffers.scales[index],
                         [&](const char* x, auto& weights) {
                           if constexpr (kUsesWgmma) {
                             MultiplyInWarpgroup(x, weights, accumulators);
                           } else {
                             Tile::MultiplyInWarp(x, weights, accumulators);
                           }
                         });
      __syncwarp();
      buffers.ring.ReleaseForWarp(turn);
    }
    // The sums take the place of stages that other warps may still read.
    asm volatile("bar.sync 1, %0;" ::"n"(Tile::kThreads) : "memory");
    Tile::Spill(accumulators, buffers.sums);
  }

  static FD_DEVICE void MultiplyInWarpgroup(const char* x,
                                            typename Tile::Operands (&weights)[Tile::kFragments],
                                            typename Tile::Accumulators& accumulators) {
    constexpr int kLast = Tile::kFragments - 1, kRowsAtOnce = Min(Tile::kM, 128);
    const uint64_t rows = MatrixDescriptor(SharedAddress(x));
    Pin(weights[0]);
    Pin(weights[kLast]);
    Pin(accumulators[kLast]);
    BeginProducts(accumulators[0]);
    FD_UNROLL
    for (int i = 0; i < Tile::kSlices * Tile::kFragments; ++i) {
      const int slice = i / Tile::kFragments, fragment = i % Tile::kFragments;
      FD_UNROLL
      for (int row = 0; row < Tile::kM; row += kRowsAtOnce) {
        StartProduct<T, false>(reinterpret_cast<float (&)[kRowsAtOnce / 2]>(accumulators[fragment][row / 2]),
                               weights[fragment][slice], Advanced(rows, row * kLineBytes + 32 * slice), true);
      }
    }
    CommitProducts();
    AwaitProducts<0>(accumulators[0]);
    Pin(accumulators[kLast]);
  }

  // The cluster's thread blocks share out the rows.
  FD_DEVICE void Finish(const TileWork& work, typename Tile::Sums& sums) const {
    constexpr int kWidth = Tile::kPieceWidth;
    const Cluster cluster{schedule.splits()};
    const int start = Tile::piece_start();
    const bool exists = work.first_n + start < job.weight.n;
    const int rows = exists ? Min(job.x.count - work.first_m, Tile::kM) : 0;
    const Epilogue<T, kWidth> epilogue(job, exists ? work.first_n + start : 0);
    if (cluster.size == 1) {
      asm volatile("bar.sync 1, %0;" ::"n"(Tile::kThreads) : "memory");
#pragma unroll 4
      for (int row = Tile::first_row(); row < rows; row += Tile::kRowStep)
        epilogue.Store(work.first_m + row, LoadPiece<kWidth>(&sums[row][start]));
      return;
    }
    // The producers have exited by now or soon will, so the barrier does not wait for them.
    cluster.Sync();
#pragma unroll 2
    for (int row = Tile::first_row() * cluster.size + cluster.rank(); row < rows;
         row += Tile::kRowStep * cluster.size) {
      Piece<float, kWidth> parts[kMaxCluster] = {};
      FD_UNROLL
      for (int rank = 0; rank < kMaxCluster; ++rank) {
        if (rank < cluster.size) parts[rank] = LoadPiece<kWidth>(&cluster.In(rank, sums[row][start]));
      }
      FD_UNROLL
      for (int rank = 1; rank < kMaxCluster; ++rank) AddScaledTo(parts[0], parts[rank], 1);
      epilogue.Store(work.first_m + row, parts[0]);
    }
    cluster.DoneReading();
    cluster.AwaitReaders();
  }
};

}  // namespace fd
