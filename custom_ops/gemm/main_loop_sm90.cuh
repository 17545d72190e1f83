// The GEMM's main loop on Hopper.
//
// One warp fills a ring of stages, and the others multiply them: by `wgmma`, or by `mma.sync` if the rows are
// few. TMA brings the weights and a tall tile's rows, and `cp.async` the rest. A thread block takes items in
// turn, and loads the next one during an epilogue. The items of a split tile instead have a cluster's thread
// blocks, which add up their sums through DSMEM.
//
// A thread block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe
// even if the previous kernel writes them.
#pragma once

#include "gemm/heuristics.h"
#include "gemm/tile.cuh"
#include "primitives/cluster.cuh"
#include "primitives/l2.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

// Multiplies kRows rows of one block with `wgmma`.
template <typename X>
struct WarpgroupProducts {
  template <int kRows, bool kAdds, int kFragments, int kSums>
  static FD_DEVICE void Multiply(const char* x, Operands (&weights)[kFragments],
                                 float (&all_sums)[kFragments][kSums]) {
    const auto sums = [&](int fragment) -> auto& {
      return reinterpret_cast<float (&)[kRows / 2]>(all_sums[fragment]);
    };
    const uint64_t rows = MatrixDescriptor(SharedAddress(x));
    Pin(weights[0]);
    Pin(weights[kFragments - 1]);
    Pin(sums(kFragments - 1));
    BeginProducts(sums(0));
    FD_UNROLL
    for (int i = 0; i < kBlockSlices * kFragments; ++i) {
      const int slice = i / kFragments, fragment = i % kFragments;
      Start<kRows>(all_sums[fragment], weights[fragment][slice], Advanced(rows, 32 * slice),
                   kAdds || slice > 0);
    }
    CommitProducts();
    AwaitProducts<0>(sums(0));
    Pin(sums(kFragments - 1));
  }

  template <int kRows>
  static FD_DEVICE void Start(float* sums, const uint32_t (&weights)[4], uint64_t rows, bool adds) {
    constexpr int kAtOnce = kRows >= 128 ? 128 : kRows >= 64 ? 64 : kRows;
    StartProduct<X, false>(*reinterpret_cast<float (*)[kAtOnce / 2]>(sums), weights, rows, adds);
    if constexpr (kAtOnce < kRows)
      Start<kRows - kAtOnce>(sums + kAtOnce / 2, weights, Advanced(rows, kAtOnce * kLineBytes), adds);
  }
};

template <typename Tile>
struct GemmSm90 : StartsEarly {
  using Format = typename Tile::Format;
  using X = typename Tile::X;
  using Stage = typename Tile::Stage;
  using Accumulators = typename Tile::Accumulators;
  // A tile with many accumulators takes the registers of a whole warpgroup of producers.
  static constexpr bool kMovesRegisters =
      Tile::kM * Tile::kFragments > (Tile::kIsFp8 && Tile::kHasGroups ? 64 : 128);
  static constexpr int kThreads = Tile::kThreads + (kMovesRegisters ? kWarpgroup : kWarp);
  static constexpr int kBlocksPerSm = Tile::kBlocksPerSm;
  static constexpr bool kGathers = Tile::kM <= kMostGatheredRowsSm90,
                        kCopiesInLanes = kGathers || Tile::kHasGroups;
  static constexpr int kStages =
      Min((kHopperSharedBytes / kBlocksPerSm - GpuTraits::kReservedSharedBytes - alignof(Stage) - 128) /
              (sizeof(Stage) + sizeof(typename Tile::StageScales)),
          kMostGemmStages);
  static constexpr int kProducerRegisters = 40, kRegistersAtStart = 65536 / kBlocksPerSm / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kRegistersAtStart * kThreads - kProducerRegisters * kWarpgroup) / Tile::kThreads / 8 * 8;

  struct Buffers {
    union {
      Stage stages[kStages];
      float4 sums[Tile::kFragments][Tile::kM / 8][Tile::kThreads];
    };
    typename Tile::StageScales scales[kStages];
    Ring<kStages> ring;
  };
  static constexpr int kSharedBytes = sizeof(Buffers) + alignof(Buffers);

  CUtensorMap weights_map, x_map;
  GemmJob job;
  Schedule<typename Tile::Shape> schedule;
  int box_rows, prefetched_blocks;
  bool reads_weights_once, triggers_next;

  static CUtensorMap WeightsMap(const GemmJob& job) {
    const GemmWeight& weight = job.weight;
    constexpr int kWidth = kLineBytes / 2, kLines = Tile::kLines;
    const int64_t n = weight.n, k = weight.k;
    if constexpr (Tile::kIsPlain) {
      return TensorMapOf<4>(weight.data, {n, k, weight.experts, 1}, {2 * n, 2 * n * k, kLineBytes},
                            {kWidth, Plain::kBlockK, 1, 1});
    } else {
      // The axes are a line, the outputs, the halves of their pairs, and the blocks.
      const int halves = Tile::IsInHalves(job) ? 2 : 1;
      const int64_t bytes = weight.LineRowBytes<Format>(), rows = weight.experts * n / Format::kLineRows;
      const int64_t step = halves == 2 ? job.OutputOf(1, 0) : 1;
      const int64_t apart = halves == 2 ? job.OutputOf(0, 1) / Format::kLineRows : 0;
      const int64_t strides[] = {step * bytes, Max(apart, 1) * bytes, kLineBytes};
      const int64_t outputs = CeilDiv(rows - apart, step);
      // The last block of fp8 can be partial, so there the first axis is all of K.
      if (Tile::kIsFp8)
        return TensorMapOf<4>(weight.data, {k / 2, outputs, halves, 1}, strides,
                              {kWidth, kLines / halves, halves, 1});
      return TensorMapOf<4>(weight.data, {kWidth, outputs, halves, weight.blocks()}, strides,
                            {kWidth, kLines / halves, halves, Tile::kStageBlocks});
    }
  }

  static void Launch(const Device& device, const GemmJob& job, const GemmPlan& plan) {
    const Schedule<typename Tile::Shape> schedule(job, plan.splits);
    // TMA is slow to fill a box past the end of x, so the boxes are small.
    const int box_rows = job.x.count <= Tile::kM ? job.x.count : Min(Tile::kM / 2, 64);
    CUtensorMap x_map = {};
    if (!kGathers) {
      x_map = TensorMapOf<2>(job.x.data, {job.x.width * int{sizeof(X)} / 2, job.x.count},
                             {job.x.stride * int{sizeof(X)}}, {kLineBytes / 2, box_rows});
    }
    const int64_t resident = Min(schedule.items(), kBlocksPerSm * device.traits().multiprocessors);
    const bool reads_once = job.tiles.given() ? Tile::kM <= 64 : job.out.count <= Tile::kM;
    const bool prefetches = reads_once && job.knows_tiles_early();
    const int prefetched_blocks =
        prefetches ? CeilDiv(kGemmPrefetchBytes, resident * Tile::kLines * kLineBytes) : 0;
    fd::Launch(device, {plan.splits > 1 ? schedule.items() : resident, plan.splits, kSharedBytes},
               GemmSm90{{},
                        WeightsMap(job),
                        x_map,
                        job,
                        schedule,
                        box_rows,
                        prefetched_blocks,
                        reads_once,
                        plan.triggers_next});
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Buffers& buffers = AlignedShared<Buffers>();
    if (threadIdx.x == Tile::kThreads) {
      PrefetchMap(weights_map);
      if (!kGathers) PrefetchMap(x_map);
      buffers.ring.Init(Tile::kWarps, 1 + kCopiesInLanes * kWarp);
      FenceForAsyncUnits();
    }
    __syncthreads();
    // The shuffles tell the compiler that whole warps take each branch.
    if (__shfl_sync(kAllLanes, threadIdx.x >= Tile::kThreads, 0)) {
      if constexpr (kMovesRegisters) ShrinkRegisters<kProducerRegisters>();
      if (__shfl_sync(kAllLanes, threadIdx.x < Tile::kThreads + kWarp, 0)) Produce(buffers);
    } else {
      if constexpr (kMovesRegisters) GrowRegisters<kConsumerRegisters>();
      if (prefetched_blocks > 0) Prefetch(schedule.WorkOf(job, blockIdx.x));
      __syncwarp();
      Consume(buffers);
    }
#else
    __trap();
#endif
  }

  // `visit` must await the previous kernel. It can first work out what needs only the tile.
  template <typename Visit>
  FD_DEVICE void ForEachItem(const Visit& visit) const {
    if (!job.knows_tiles_early()) AwaitPreviousKernel();
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < schedule.items(); item += gridDim.x) {
      TileWork work = schedule.WorkOf(job, item);
      work.rows = __shfl_sync(kAllLanes, work.rows, 0);
      if (work.rows == 0) break;
      visit(work);
    }
    AwaitPreviousKernel();
  }

  FD_DEVICE void Prefetch(const TileWork& work) const {
    const GemmWeight& weight = job.weight;
    const int blocks =
        Min(Min(prefetched_blocks, work.stages * Tile::kStageBlocks), weight.blocks() - work.first_block);
    // A warp's lanes issue theirs in turn, so neighbouring lines go to different warps.
    const int line = Tile::lane() * Tile::kWarps + threadIdx.x / kWarp;
    if (work.rows == 0 || line >= Tile::kLines || blocks <= 0) return;
    const int output = Tile::OutputIn(
        job, work, Tile::kIsPlain ? line / Plain::kBlockK * Plain::kPanelOutputs : line * Format::kLineRows);
    if (output >= weight.n) return;
    if constexpr (Tile::kIsPlain) {
      const int end = Min((work.first_block + blocks) * Plain::kBlockK, weight.k);
      for (int k = work.first_block * Plain::kBlockK + line % Plain::kBlockK; k < end; k += Plain::kBlockK) {
        PrefetchToL2(weight.data + 2 * ((int64_t{work.expert} * weight.k + k) * weight.n + output),
                     2 * Min(weight.n - output, Plain::kPanelOutputs));
      }
    } else {
      PrefetchToL2(
          weight.LineAt<Format>(work.expert, output, work.first_block),
          Min(blocks * kLineBytes, weight.LineRowBytes<Format>() - int64_t{work.first_block} * kLineBytes));
      if (output % 8 != 0) return;
      using Scale = std::conditional_t<Tile::kIsFp8, float, typename Tile::T>;
      for (int group = weight.GroupOf(work.first_block);
           group <= weight.GroupOf(work.first_block + blocks - 1); ++group)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(&weight.scales.At<Scale>(work.expert, output, group)));
    }
  }

  FD_DEVICE void Produce(Buffers& buffers) const {
    const uint64_t policy = reads_weights_once ? EvictFirst() : EvictNormally();
    uint32_t turn = 0;
    ForEachItem([&](const TileWork& work) {
      const auto fill_stages = [&](const auto& copy_rows) {
        AwaitPreviousKernel();
#pragma unroll 1
        for (int left = work.stages, block = work.first_block; left > 0;
             --left, ++turn, block += Tile::kStageBlocks) {
          const int index = buffers.ring.StageOf(turn);
          Barrier& filled = buffers.ring.AwaitEmpty(turn);
          __syncwarp();
          if (IsElected()) CopyBoxes(work, block, buffers.stages[index], filled, policy);
          copy_rows(block, buffers.stages[index]);
          Tile::template CopyScales<kWarp>(job, work, block, Tile::lane(), buffers.scales[index]);
          if (kCopiesInLanes) filled.ArriveAfterCopies();
        }
      };
      if constexpr (kGathers) {
        const typename Tile::template RowCopier<kWarp> copier(job, work, Tile::lane());
        fill_stages([&](int block, Stage& stage) { copier.Copy(job, block, stage); });
      } else {
        fill_stages([](int, Stage&) {});
      }
    });
    if (triggers_next) TriggerDependentLaunch();
    CommitCopies();
    AwaitCopies<0>();
  }

  FD_DEVICE void CopyBoxes(const TileWork& work, int block, Stage& stage, Barrier& filled,
                           uint64_t policy) const {
    constexpr int kWidth = kLineBytes / 2;
    int rows = 0;
    while (!kGathers && rows < work.rows) rows += box_rows;
    filled.ArriveExpecting(sizeof(stage.weights) + Tile::kStageBlocks * rows * kLineBytes);
    const uint64_t first_output = int64_t{work.expert} * job.weight.n + job.OutputOf(work.first_pair, 0);
    if constexpr (kIsPacked<Format>)
      CopyBoxWithPolicy(stage.weights[0], weights_map, 0, first_output / Format::kLineRows, 0, block, filled,
                        policy);
    FD_UNROLL
    for (int i = 0; i < Tile::kStageBlocks; ++i) {
      if constexpr (Tile::kIsFp8) {
        CopyBoxWithPolicy(stage.weights[i], weights_map, (block + i) * kWidth,
                          first_output >> (job.gate != Gate::kSwiglu), 0, 0, filled, policy);
      } else if constexpr (Tile::kIsPlain) {
        FD_UNROLL
        for (int panel = 0; panel < 2; ++panel) {
          CopyBoxWithPolicy(stage.weights[i] + panel * Plain::kBlockK * kLineBytes, weights_map,
                            Tile::OutputIn(job, work, panel * Plain::kPanelOutputs),
                            (block + i) * Plain::kBlockK, work.expert, 0, filled, policy);
        }
      }
#pragma unroll 1
      for (int row = 0; row < rows; row += box_rows)
        CopyBox(stage.x[i] + row * kLineBytes, x_map, (block + i) * kWidth, work.first_row + row, filled);
    }
  }

  FD_DEVICE void Consume(Buffers& buffers) const {
    const typename Tile::Places places(job);
    uint32_t turn = 0;
    ForEachItem([&](const TileWork& work) {
      AwaitPreviousKernel();
      const typename Tile::Epilogues epilogues(job, work);
      if (Tile::kIsFp8 && !Tile::kHasGroups && 8 * threadIdx.x < work.rows && !kGathers)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(
            &job.x_scales.At<float>(0, work.first_row + 8 * threadIdx.x, 0)));
      Accumulators sums = {};
      Tile::WithHeightFor(work.rows, [&](auto height) {
        constexpr bool kUsesWgmma = height() >= 32 || !kGathers;
        using Products = std::conditional_t<kUsesWgmma, WarpgroupProducts<X>, WarpProducts<X, !kHasFp8Mma>>;
#pragma unroll 1
        for (int left = work.stages; left > 0; --left, ++turn) {
          const int index = buffers.ring.StageOf(turn);
          buffers.ring.AwaitFilled(turn);
          if (kUsesWgmma && kGathers) FenceForAsyncUnits();
          __syncwarp();
          Tile::template Multiply<Products, height()>(job, places, buffers.stages[index],
                                                      buffers.scales[index], sums);
          __syncwarp();
          buffers.ring.ReleaseForWarp(turn);
        }
      });
      if (schedule.splits() == 1) {
        Tile::Finish(job, work, epilogues, sums);
      } else {
        FinishInCluster(work, epilogues, sums, buffers);
      }
    });
  }

  // The thread blocks share out each warp's runs of eight rows.
  FD_DEVICE void FinishInCluster(const TileWork& work, const typename Tile::Epilogues& epilogues,
                                 const Accumulators& sums, Buffers& buffers) const {
    // The sums take the place of stages that other warps may still read.
    asm volatile("bar.sync 1, %0;" ::"n"(Tile::kThreads) : "memory");
    FD_UNROLL
    for (int i = 0; i < Tile::kFragments * Tile::kM / 8; ++i) {
      const int fragment = i % Tile::kFragments, eight = i / Tile::kFragments;
      if (8 * eight >= work.rows) break;
      const float* const four = sums[fragment] + 4 * eight;
      buffers.sums[fragment][eight][threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
    // The producers have exited by now or soon will, so the barrier does not wait for them.
    const Cluster cluster{schedule.splits()};
    cluster.Sync();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
#pragma unroll 1
    for (int eight = schedule.SplitOf(cluster.rank() + warp); 8 * eight < work.rows; eight += cluster.size) {
      Piece<float, 4> parts[Tile::kFragments][kMostGemmSplits] = {};
      FD_UNROLL
      for (int i = 0; i < Tile::kFragments * kMostGemmSplits; ++i) {
        const int fragment = i % Tile::kFragments, rank = i / Tile::kFragments;
        if (rank < cluster.size)
          parts[fragment][rank] =
              LoadPiece<4>(&cluster.In(rank, buffers.sums[fragment][eight][threadIdx.x]).x);
      }
      FD_UNROLL
      for (int fragment = 0; fragment < Tile::kFragments; ++fragment) {
        FD_UNROLL
        for (int rank = 1; rank < kMostGemmSplits; ++rank)
          AddScaledTo(parts[fragment][0], parts[fragment][rank], 1);
        Tile::template FinishEights<1>(job, work, epilogues.of[fragment], eight, parts[fragment][0].at);
      }
    }
    cluster.DoneReading();
    cluster.AwaitReaders();
  }
};

}  // namespace fd
