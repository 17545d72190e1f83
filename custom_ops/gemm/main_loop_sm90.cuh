// The GEMM's main loop on Hopper.
//
// One warp fills a ring of stages, and the others multiply them: by `wgmma`, or by `mma.sync` if the rows are
// few. TMA brings the weights and the rows, and `cp.async` any scales and gathered rows. A thread block takes
// items in turn, and loads the next one during an epilogue. The items of a split tile instead have a
// cluster's thread blocks, which add up their sums through DSMEM.
//
// A thread block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe
// even if the previous kernel writes them.
#pragma once

#include "gemm/copiers.cuh"
#include "gemm/heuristics.h"
#include "gemm/tile.cuh"
#include "primitives/cluster.cuh"
#include "primitives/l2.cuh"
#include "primitives/multicast.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

// Multiplies kRows rows of some slices of a block with `wgmma`.
template <typename X>
struct WarpgroupProducts {
  static constexpr bool kAreAsync = true;

  template <int kRows, bool kAdds, int kSlices, int kSums>
  static FD_DEVICE void Start(const char* x, int first_slice, Operands<kSlices> (&weights)[1],
                              float (&sums)[1][kSums]) {
    const uint64_t rows = MatrixDescriptor(SharedAddress(x));
    Pin(weights[0]);
    BeginProducts(SumsOf<kRows>(sums[0]));
    FD_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      StartSlice<kRows>(sums[0], weights[0][slice], Advanced(rows, kSliceBytes * (first_slice + slice)),
                        kAdds || slice > 0);
    }
    CommitProducts();
  }

  // Waits for all but the latest kPending calls of `Start`.
  template <int kRows, int kPending, int kSums>
  static FD_DEVICE void Await(float (&sums)[1][kSums]) {
    AwaitProducts<kPending>(SumsOf<kRows>(sums[0]));
  }

 private:
  template <int kRows>
  static FD_DEVICE auto& SumsOf(float* sums) {
    return *reinterpret_cast<float (*)[kRows / 2]>(sums);
  }

  template <int kRows>
  static FD_DEVICE void StartSlice(float* sums, const uint32_t (&weights)[4], uint64_t rows, bool adds) {
    constexpr int kAtOnce = kRows >= 128 ? 128 : kRows >= 64 ? 64 : kRows;
    StartProduct<X, false>(SumsOf<kAtOnce>(sums), weights, rows, adds);
    if constexpr (kAtOnce < kRows)
      StartSlice<kRows - kAtOnce>(sums + kAtOnce / 2, weights, Advanced(rows, kAtOnce * kLineBytes), adds);
  }
};

template <typename Tile>
struct GemmSm90 : StartsEarly {
  using Format = typename Tile::Format;
  using X = typename Tile::X;
  using Stage = typename Tile::Stage;
  using Accumulators = typename Tile::Accumulators;
  static_assert(Tile::kFragments == 1);
  // A tile with many accumulators takes the registers of a whole warpgroup of producers.
  static constexpr bool kMovesRegisters = Tile::kM > (Tile::kScalesProducts ? 64 : 128);
  static constexpr int kThreads = Tile::kThreads + (kMovesRegisters ? kWarpgroup : kWarp);
  static constexpr int kBlocksPerSm = Tile::kBlocksPerSm;
  static constexpr bool kIsShort = Tile::kM <= kMostGatheredRowsSm90;
  // Releasing a stage only once the next has begun keeps the tensor cores busy, but holds up its refill.
  static constexpr bool kReleasesLate = Tile::kM >= 128 && Tile::kStageBlocks == 1 && !Tile::kScalesProducts;
  using RowSums = float[Tile::kHasNorm ? Tile::kM : 2];
  static constexpr int kStages = Min((kHopperSharedBytes / kBlocksPerSm - GpuTraits::kReservedSharedBytes -
                                      alignof(Stage) - 128 - sizeof(RowSums)) /
                                         (sizeof(Stage) + sizeof(typename Tile::StageScales)),
                                     kMostGemmStages);
  static constexpr int kProducerRegisters = 40, kRegistersAtStart = 65536 / kBlocksPerSm / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kRegistersAtStart * kThreads - kProducerRegisters * kWarpgroup) / Tile::kThreads / 8 * 8;

  struct Buffers {
    union {
      Stage stages[kStages];
      float4 sums[Tile::kM / 8][Tile::kThreads];
    };
    typename Tile::StageScales scales[kStages];
    Ring<kStages> ring;
    alignas(8) RowSums squares;
  };
  static constexpr int kSharedBytes = sizeof(Buffers) + alignof(Buffers);

  CUtensorMap weights_map, x_map;
  GemmJob job;
  Schedule<typename Tile::Shape> schedule;
  int box_rows, prefetched_blocks;
  bool reads_weights_once;

  FD_HD bool gathers() const { return kIsShort && job.sources.given(); }
  FD_HD bool shares_rows() const { return !kIsShort && schedule.sharers() > 1; }

  static CUtensorMap WeightsMap(const GemmJob& job) {
    const GemmWeight& weight = job.weight;
    constexpr int kWidth = kLineBytes / 2, kLines = Tile::kLines;
    const int64_t n = weight.n, k = weight.k;
    if constexpr (Tile::kIsColumns) {
      return TensorMapOf<4>(weight.data, {n, k, weight.experts, 1}, {2 * n, 2 * n * k, kLineBytes},
                            {kWidth, Columns16::kBlockK, 1, 1});
    } else {
      // The axes are a line, the outputs, the halves of their pairs, and the blocks.
      const int halves = Tile::IsInHalves(job) ? 2 : 1;
      const int64_t bytes = weight.LineRowBytes<Format>(),
                    apart = (halves - 1) * job.pairs() / Format::kLineRows;
      const int64_t outputs = weight.experts * n / Format::kLineRows - apart,
                    strides[] = {bytes, Max(apart, 1) * bytes, kLineBytes};
      // Unless the weight is packed, its last block can be partial. The first axis is then all of K.
      constexpr bool kHasBlocks = kIsPacked<Format>;
      return TensorMapOf<4>(
          weight.data, {kHasBlocks ? kWidth : bytes / 2, outputs, halves, kHasBlocks ? weight.blocks() : 1},
          strides, {kWidth, kLines / halves, halves, kHasBlocks ? Tile::kStageBlocks : 1});
    }
  }

  static void Launch(const Device& device, const GemmJob& job, const GemmPlan& plan) {
    const Schedule<typename Tile::Shape> schedule(job, plan.splits, plan.shares_rows);
    // TMA is slow to fill a box past the end of x, so the boxes are small.
    const int box_rows =
        job.x.count <= Tile::kM && !plan.shares_rows ? job.x.count : Clamp(Tile::kM / 2, 8, 64);
    CUtensorMap x_map = {};
    if (!job.sources.given()) {
      x_map = TensorMapOf<2>(job.x.data, {job.x.width * int{sizeof(X)} / 2, job.x.count},
                             {job.x.stride * int{sizeof(X)}}, {kLineBytes / 2, box_rows});
    }
    const int slots =
        Max(kBlocksPerSm * device.traits().multiprocessors / schedule.team(), 1) * schedule.team();
    const int64_t resident = Min(schedule.items(), slots);
    const bool reads_once = job.tiles.given() ? Tile::kM <= 64 : job.out.count <= Tile::kM;
    const bool prefetches = reads_once && job.knows_tiles_early();
    const int prefetched_blocks =
        prefetches ? CeilDiv(kGemmPrefetchBytes, resident * Tile::kLines * kLineBytes) : 0;
    fd::Launch(device, {plan.splits > 1 ? schedule.items() : resident, schedule.team(), kSharedBytes},
               GemmSm90{{}, WeightsMap(job), x_map, job, schedule, box_rows, prefetched_blocks, reads_once});
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Buffers& buffers = AlignedShared<Buffers>();
    if (threadIdx.x == Tile::kThreads) {
      PrefetchMap(weights_map);
      if (!gathers()) PrefetchMap(x_map);
      buffers.ring.Init(Tile::kWarps * schedule.sharers(), gathers() || Tile::kHasScales ? 1 + kWarp : 1);
      FenceForAsyncUnits();
    }
    Cluster{shares_rows() ? kRowSharers : 1}.SyncRemoteWrites();
    // The shuffles tell the compiler that whole warps take each branch.
    if (__shfl_sync(kAllLanes, threadIdx.x >= Tile::kThreads, 0)) {
      if constexpr (kMovesRegisters) ShrinkRegisters<kProducerRegisters>();
      if (__shfl_sync(kAllLanes, threadIdx.x < Tile::kThreads + kWarp, 0)) Produce(buffers);
    } else {
      if constexpr (kMovesRegisters) GrowRegisters<kConsumerRegisters>();
      if (prefetched_blocks > 0) Prefetch(schedule.WorkOf(job, blockIdx.x));
      __syncwarp();
      Consume(buffers);
      // A thread block must stay until the others have released its stages.
      if (shares_rows()) Cluster{kRowSharers}.Sync();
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
        job, work,
        Tile::kIsColumns ? line / Columns16::kBlockK * Columns16::kPanelOutputs : line * Format::kLineRows);
    if (output >= weight.n) return;
    if constexpr (Tile::kIsColumns) {
      const int end = Min((work.first_block + blocks) * Columns16::kBlockK, weight.k);
      for (int k = work.first_block * Columns16::kBlockK + line % Columns16::kBlockK; k < end;
           k += Columns16::kBlockK) {
        PrefetchToL2(weight.data + 2 * ((int64_t{work.expert} * weight.k + k) * weight.n + output),
                     2 * Min(weight.n - output, Columns16::kPanelOutputs));
      }
    } else {
      PrefetchToL2(
          weight.LineAt<Format>(work.expert, output, work.first_block),
          Min(blocks * kLineBytes, weight.LineRowBytes<Format>() - int64_t{work.first_block} * kLineBytes));

      using Scale = std::conditional_t<Tile::kIsFp8, float, typename Tile::T>;
      const int end_group =
          kIsQuantized<Format> && output % 8 == 0 ? weight.GroupOf(work.first_block + blocks - 1) + 1 : 0;
      for (int group = weight.GroupOf(work.first_block); group < end_group; ++group)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(&weight.scales.At<Scale>(work.expert, output, group)));
    }
  }

  FD_DEVICE void Produce(Buffers& buffers) const {
    const uint64_t policy = reads_weights_once ? EvictFirst() : EvictNormally();
    uint32_t turn = 0;
    ForEachItem([&](const TileWork& work) {
      const ScaleCopier<Tile, kWarp> scales(job, work, Tile::lane());
      int boxed_rows = 0;
      while (!gathers() && boxed_rows < work.rows) boxed_rows += box_rows;
      const auto fill_stages = [&](const auto& copy_rows) {
        AwaitPreviousKernel();
#pragma unroll 1
        for (int left = work.stages, block = work.first_block; left > 0;
             --left, ++turn, block += Tile::kStageBlocks) {
          const int index = buffers.ring.StageOf(turn);
          Stage& stage = buffers.stages[index];
          Barrier& filled = buffers.ring.AwaitEmpty(turn);
          __syncwarp();
          if (IsElected()) {
            filled.ArriveExpecting(sizeof(stage.weights) + Tile::kStageBlocks * boxed_rows * kLineBytes);
            CopyWeights(work, block, stage, filled, policy);
            CopyRows(work, boxed_rows, block, stage, filled);
          }
          copy_rows(block, stage);
          scales.Copy(job, block, buffers.scales[index]);
          if (gathers() || Tile::kHasScales) filled.ArriveAfterCopies();
        }
      };
      if (!gathers()) {
        fill_stages([](int, Stage&) {});
      } else if constexpr (kIsShort) {
        const RowCopier<Tile, kWarp> rows(job, work, Tile::lane());
        fill_stages([&](int block, Stage& stage) { rows.Copy(job, block, stage); });
      }
    });
    // The next kernel may start while the last stages load.
    TriggerDependentLaunch();
    CommitCopies();
    AwaitCopies<0>();
  }

  FD_DEVICE void CopyWeights(const TileWork& work, int block, Stage& stage, Barrier& filled,
                             uint64_t policy) const {
    const uint32_t first_output = work.expert * job.weight.n + job.OutputOf(work.first_pair, 0);
    if constexpr (kIsPacked<Format>) {
      CopyBoxWithPolicy(stage.weights[0], weights_map, 0, first_output / Format::kLineRows, 0, block, filled,
                        policy);
    } else if constexpr (Tile::kIsColumns) {
      FD_UNROLL
      for (int i = 0; i < 2 * Tile::kStageBlocks; ++i) {
        CopyBoxWithPolicy(stage.weights[i / 2] + i % 2 * Format::kBlockK * kLineBytes, weights_map,
                          Tile::OutputIn(job, work, i % 2 * Format::kPanelOutputs),
                          (block + i / 2) * Format::kBlockK, work.expert, 0, filled, policy);
      }
    } else {
      FD_UNROLL
      for (int i = 0; i < Tile::kStageBlocks; ++i)
        CopyBoxWithPolicy(stage.weights[i], weights_map, (block + i) * (kLineBytes / 2), first_output, 0, 0,
                          filled, policy);
    }
  }

  // Thread blocks that share their rows take turns with the boxes.
  FD_DEVICE void CopyRows(const TileWork& work, int rows, int block, Stage& stage, Barrier& filled) const {
    const int sharers = shares_rows() ? kRowSharers : 1;
#pragma unroll 1
    for (int row = shares_rows() ? blockIdx.x % kRowSharers * box_rows : 0; row < rows;
         row += sharers * box_rows) {
      FD_UNROLL
      for (int i = 0; i < Tile::kStageBlocks; ++i) {
        char* const to = stage.x[i] + row * kLineBytes;
        const int column = (block + i) * (kLineBytes / 2);
        if (shares_rows()) {
          MulticastBox(to, x_map, column, work.first_row + row, filled, kRowSharers);
        } else {
          CopyBox(to, x_map, column, work.first_row + row, filled);
        }
      }
    }
  }

  FD_DEVICE void Release(uint32_t turn, Ring<kStages>& ring) const {
    if (!shares_rows()) return ring.ReleaseForWarp(turn);
    if (Tile::lane() < kRowSharers) ArriveIn(Tile::lane(), ring.emptied[ring.StageOf(turn)]);
  }

  FD_DEVICE void Consume(Buffers& buffers) const {
    const typename Tile::Places places(job);
    uint32_t turn = 0;
    ForEachItem([&](const TileWork& work) {
      AwaitPreviousKernel();
      const typename Tile::Epilogues epilogues(job, work);
      if (Tile::kIsFp8 && !Tile::kHasGroups && 8 * threadIdx.x < work.rows && !gathers())
        asm volatile("prefetch.global.L1 [%0];" ::"l"(
            &job.x_scales.At<float>(0, work.first_row + 8 * threadIdx.x, 0)));
      Accumulators sums = {};
      typename Tile::Squares squares;
      Tile::WithHeightFor(work.rows, [&](auto height) {
        MultiplyStages<decltype(height)::value>(work, places, buffers, turn, sums, squares);
      });
      if constexpr (Tile::kHasNorm) squares.Store(buffers.squares);
      if (schedule.splits() > 1) return FinishInCluster(work, epilogues, sums, buffers);
      if constexpr (Tile::kHasNorm) SyncConsumers();
      Tile::Finish(job, work, epilogues, buffers.squares, sums);
      if constexpr (Tile::kHasNorm) SyncConsumers();
    });
  }

  template <int kRows>
  FD_DEVICE void MultiplyStages(const TileWork& work, const typename Tile::Places& places, Buffers& buffers,
                                uint32_t& turn, Accumulators& sums, typename Tile::Squares& squares) const {
    // Hopper's `mma.sync` has to widen fp8.
    constexpr bool kUsesWgmma = kRows >= (Tile::kIsFp8 ? 16 : 32) || !kIsShort;
    using Products = std::conditional_t<kUsesWgmma, WarpgroupProducts<X>, WarpProducts<X, !kHasFp8Mma>>;
    const auto finish_stage = [&](uint32_t finished) {
      if constexpr (!Tile::kScalesProducts) Products::template Await<kRows, 0>(sums);
      __syncwarp();
      Release(finished, buffers.ring);
    };
#pragma unroll 1
    for (int left = work.stages; left > 0; --left, ++turn) {
      const int index = buffers.ring.StageOf(turn);
      buffers.ring.AwaitFilled(turn);
      if (kUsesWgmma && gathers()) FenceForAsyncUnits();
      __syncwarp();
      const auto release_previous = [&] {
        if (!kReleasesLate) return;
        if (left < work.stages) Release(turn - 1, buffers.ring);
        __syncwarp();
      };
      Tile::template Multiply<Products, kRows>(job, places, buffers.stages[index], buffers.scales[index],
                                               sums, squares, release_previous);
      if (!kReleasesLate) finish_stage(turn);
    }
    if (kReleasesLate) finish_stage(turn - 1);
  }

  static FD_DEVICE void SyncConsumers() { asm volatile("bar.sync 1, %0;" ::"n"(Tile::kThreads) : "memory"); }

  // The thread blocks share out each warp's runs of eight rows.
  FD_DEVICE void FinishInCluster(const TileWork& work, const typename Tile::Epilogues& epilogues,
                                 const Accumulators& sums, Buffers& buffers) const {
    // The sums take the place of stages that other warps may still read.
    SyncConsumers();
    FD_UNROLL
    for (int eight = 0; eight < Tile::kM / 8; ++eight) {
      if (8 * eight >= work.rows) break;
      const float* const four = sums[0] + 4 * eight;
      buffers.sums[eight][threadIdx.x] = {four[0], four[1], four[2], four[3]};
    }
    // The producers have exited by now or soon will, so the barrier does not wait for them.
    const Cluster cluster{schedule.splits()};
    cluster.Sync();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
#pragma unroll 1
    for (int eight = schedule.RankOf(cluster.rank() + warp); 8 * eight < work.rows; eight += cluster.size) {
      // All the loads come before the first sum, since each takes long.
      Piece<float, 4> parts[kMostGemmSplits] = {};
      Piece<float, 2> squares[kMostGemmSplits] = {};
      FD_UNROLL
      for (int rank = 0; rank < kMostGemmSplits; ++rank) {
        if (rank < cluster.size)
          parts[rank] = LoadPiece<4>(&cluster.In(rank, buffers.sums[eight][threadIdx.x]).x);
        if (Tile::kHasNorm && rank < cluster.size)
          squares[rank] = LoadPiece<2>(&cluster.In(rank, buffers.squares[Tile::RowOf(eight, 0)]));
      }
      FD_UNROLL
      for (int rank = 1; rank < kMostGemmSplits; ++rank) {
        AddScaledTo(parts[0], parts[rank], 1);
        AddScaledTo(squares[0], squares[rank], 1);
      }
      if constexpr (Tile::kHasNorm) Normalize(job, squares[0], parts[0].at);
      Tile::template FinishEights<1>(job, work, epilogues.of[0], eight, parts[0].at);
    }
    cluster.DoneReading();
    cluster.AwaitReaders();
  }
};

}  // namespace fd
