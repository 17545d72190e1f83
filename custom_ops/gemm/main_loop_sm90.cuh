// The GEMM's main loop on Hopper.
//
// One warp fills a ring of stages, and the others multiply them: by `wgmma`, or by `mma.sync` if the rows are
// few. TMA brings the weights and the rows, and `cp.async` any scales and gathered rows. A thread block takes
// items in turn, and loads the next one during an epilogue. The items of a split tile instead have a
// cluster's thread blocks, which add up their sums through DSMEM. A thread block can split K further, among
// partitions of its warps.
//
// A thread block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe
// even if the previous kernel writes them. If it does not, weights of [K, N] go straight into the stages.
#pragma once

#include "gemm/copiers.cuh"
#include "gemm/finish_sm90.cuh"
#include "gemm/heuristics.h"
#include "gemm/weights_sm90.cuh"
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
  static constexpr int kBlocksPerSm = Tile::kBlocksPerSm, kConsumers = Tile::kPartitions * Tile::kThreads;
  // Consumers that lack registers for their accumulators take those of a whole warpgroup of producers.
  static constexpr int kWarpgroupsPerSm = kConsumers * kBlocksPerSm / kWarpgroup;
  static constexpr int kMostRowsOfOwnRegisters = kConsumers == 4 * kWarpgroup ? 32
                                                 : Tile::kScalesProducts      ? 64
                                                                              : 128;
  static constexpr bool kMovesRegisters = kWarpgroupsPerSm > 1 && Tile::kM > kMostRowsOfOwnRegisters;
  static constexpr int kThreads = kConsumers + (kMovesRegisters ? kWarpgroup : kWarp);
  static constexpr int kProducerRegisters = kConsumers > 2 * kWarpgroup ? 32 : 40,
                       kRegistersAtStart = 65536 / kBlocksPerSm / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kRegistersAtStart * kThreads - kProducerRegisters * kWarpgroup) / kConsumers / 8 * 8;
  static constexpr bool kIsShort = Tile::kM <= kMostGatheredRowsSm90;
  // Releasing a stage only once the next has begun keeps the tensor cores busy, but holds up its refill.
  static constexpr bool kReleasesLate = (Tile::kM >= 128 || (Tile::kM == 64 && kBlocksPerSm == 1)) &&
                                        Tile::kBlocks == 1 && !Tile::kScalesProducts;
  // Where thread blocks share a multiprocessor, one's stores hide behind the others' products.
  static constexpr bool kCollectsResults = Tile::kM >= 128 && kBlocksPerSm == 1;

  struct Nothing {};
  struct Extras {
    std::conditional_t<(Tile::kPartitions > 1), SharedSums<Tile, Tile::kM / 8>, Nothing>
        sums[Max(Tile::kPartitions - 1, 1)];
    std::conditional_t<kCollectsResults, typename CollectedStores<Tile>::Lines, Nothing>
        results[Tile::kThreads / kWarpgroup];
    Barrier delivered;
    // An epilogue reads whole runs of rows, from the first that is its own.
    alignas(8) float row_numbers[Tile::kScalesRows ? Tile::kM + Tile::kEpilogueRows : 2];
  };
  static constexpr int kStages = Min((kHopperSharedBytes / kBlocksPerSm - GpuTraits::kReservedSharedBytes -
                                      alignof(Stage) - sizeof(Ring<kMostGemmStages>) - sizeof(Extras)) /
                                         (sizeof(Stage) + sizeof(typename Tile::StageScales)),
                                     kMostGemmStages);

  struct Buffers {
    union {
      Stage stages[kStages];
      Inbox<Tile> inbox;
    };
    Extras extras;
    typename Tile::StageScales scales[kStages];
    Ring<kStages> ring;
  };
  static constexpr int kSharedBytes = sizeof(Buffers) + alignof(Buffers);

  CUtensorMap weights_map, x_map;
  GemmJob job;
  Schedule<typename Tile::Shape> schedule;
  int box_rows, box_blocks, prefetched_blocks, preloaded_stages;
  // The parts of the next weight that L2 fetches as this kernel starts, and as it ends.
  Span<const char> next_at_start, next_at_end;
  bool reads_weights_once, has_wide_results;

  FD_HD bool gathers() const { return kIsShort && job.sources.given(); }
  FD_HD bool shares_rows() const { return !kIsShort && schedule.sharers() > 1; }

  static void Launch(const Device& device, const GemmJob& job, const GemmPlan& plan) {
    const Schedule<typename Tile::Shape> schedule(job, plan.splits, plan.shares_rows);
    // TMA is slow to fill a box past the end of x, so the boxes are small.
    const int box_rows =
        job.x.count <= Tile::kM && !plan.shares_rows ? job.x.count : Clamp(Tile::kM / 2, 8, 64);
    // One box can bring all the blocks of a stage, if they are whole and it fills each.
    const int box_blocks = kIsPacked<Format> && box_rows == Tile::kM ? Tile::kStageBlocks : 1;
    CUtensorMap x_map = {};
    if (!job.sources.given()) {
      const int64_t width = kIsPacked<Format> ? kLineBytes / 2 : job.x.width * int{sizeof(X)} / 2;
      x_map =
          TensorMapOf<3>(job.x.data, {width, job.x.count, kIsPacked<Format> ? job.weight.blocks() : 1},
                         {job.x.stride * int{sizeof(X)}, kLineBytes}, {kLineBytes / 2, box_rows, box_blocks});
    }
    const int slots =
        Max(kBlocksPerSm * device.traits().multiprocessors / schedule.team(), 1) * schedule.team();
    const int64_t resident = Min(schedule.items(), slots);
    const bool reads_once = job.tiles.given() ? Tile::kM <= 64 : job.out.count <= Tile::kM;
    const bool prefetches = reads_once && job.knows_tiles_early();
    const bool preloads = Tile::kIsColumns && prefetches && job.has_settled_weight && !plan.shares_rows;
    const bool is_in_layer = job.has_settled_weight || job.overlaps_previous;
    const int prefetch_bytes = is_in_layer ? kLayerPrefetchBytes : kGemmPrefetchBytes;
    const int prefetched_blocks =
        prefetches && !preloads ? CeilDiv(prefetch_bytes, resident * Tile::kLines * kLineBytes) : 0;
    const bool fetches_next = job.out.count <= kMostGatheredRowsSm90 && StartsAligned(job.next_weight.data);
    const Span<const char> next = job.next_weight.Part(0, fetches_next ? job.next_weight.size / 16 * 16 : 0);
    const int early_bytes = Clamp(job.weight.bytes() - kNextWeightBytes, 0, kNextWeightBytes) / 16 * 16;
    fd::Launch(device, {plan.splits > 1 ? schedule.items() : resident, schedule.team(), kSharedBytes},
               GemmSm90{{},
                        WeightsMapOf<Tile>(job),
                        x_map,
                        job,
                        schedule,
                        box_rows,
                        box_blocks,
                        prefetched_blocks,
                        preloads ? kStages : 0,
                        next.Part(0, early_bytes),
                        next.Part(early_bytes, kNextWeightBytes),
                        reads_once,
                        HaveWidePieces(job.out)});
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Buffers& buffers = AlignedShared<Buffers>();
    if (threadIdx.x == kConsumers) {
      PrefetchMap(weights_map);
      if (!gathers()) PrefetchMap(x_map);
      buffers.ring.Init(kConsumers / kWarp * schedule.sharers(),
                        gathers() || Tile::kHasScales ? 1 + kWarp : 1);
      buffers.extras.delivered.Init(Tile::kWarps);
      FenceForAsyncUnits();
    }
    Cluster{shares_rows() ? kRowSharers : 1}.SyncRemoteWrites();
    // The shuffles tell the compiler that whole warps take each branch.
    if (__shfl_sync(kAllLanes, threadIdx.x >= kConsumers, 0)) {
      if constexpr (kMovesRegisters) ShrinkRegisters<kProducerRegisters>();
      if (__shfl_sync(kAllLanes, threadIdx.x < kConsumers + kWarp, 0)) Produce(buffers);
    } else {
      if constexpr (kMovesRegisters) GrowRegisters<kConsumerRegisters>();
      if (prefetched_blocks > 0) Prefetch(schedule.WorkOf(job, blockIdx.x));
      PrefetchAcrossGrid(next_at_start, threadIdx.x / kWarp, kConsumers / kWarp);
      __syncwarp();
      Consume(buffers);
      // A thread block must stay until the others have released its stages.
      if (shares_rows()) Cluster{kRowSharers}.Sync();
    }
#else
    __trap();
#endif
  }

  FD_DEVICE void AwaitOperands() const {
    if (!job.overlaps_previous) AwaitPreviousKernel();
  }

  // `visit` must await its operands. It can first work out what needs only the tile.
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
    if (work.rows == 0 || blocks <= 0) return;
    if constexpr (Tile::kIsColumns) {
      // Its lines are far apart, and a request for each would keep TMA from the stages for microseconds.
      for (int i = threadIdx.x / kWarp; Tile::lane() == 0 && i < 2 * blocks; i += kConsumers / kWarp) {
        PrefetchBox(weights_map, Tile::OutputIn(job, work, i % 2 * Format::kPanelOutputs),
                    (work.first_block + i / 2) * Format::kBlockK, work.expert, 0);
      }
    } else {
      // A warp's lanes issue theirs in turn, so neighbouring lines go to different warps.
      const int line = Tile::lane() * (kConsumers / kWarp) + threadIdx.x / kWarp;
      if (line >= Tile::kLines) return;
      const int output = Tile::OutputIn(job, work, line * Format::kLineRows);
      if (output >= weight.n) return;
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
        const int preloaded = Tile::kIsColumns && turn == 0 ? Min(preloaded_stages, work.stages) : 0;
#pragma unroll 1
        for (int index = 0; index < preloaded; ++index) {
          Barrier& filled = buffers.ring.filled[index];
          __syncwarp();
          if (IsElected()) {
            filled.Expect(sizeof(Stage::weights));
            CopyWeights(work, work.first_block + index * Tile::kStageBlocks, buffers.stages[index], filled,
                        policy);
          }
        }
        AwaitOperands();
        if (job.is_overlapped && !job.overlaps_previous) TriggerDependentLaunch();
#pragma unroll 1
        for (int left = work.stages, block = work.first_block; left > 0;
             --left, ++turn, block += Tile::kStageBlocks) {
          const int index = buffers.ring.StageOf(turn);
          Stage& stage = buffers.stages[index];
          Barrier& filled = buffers.ring.AwaitEmpty(turn);
          __syncwarp();
          if (IsElected()) {
            const int weight_bytes = turn < preloaded ? 0 : sizeof(stage.weights);
            filled.ArriveExpecting(weight_bytes + Tile::kStageBlocks * boxed_rows * kLineBytes);
            if (weight_bytes > 0) CopyWeights(work, block, stage, filled, policy);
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
    PrefetchAcrossGrid(next_at_end, 0, 1);
    CommitCopies();
    AwaitCopies<0>();
  }

  FD_DEVICE void CopyWeights(const TileWork& work, int block, Stage& stage, Barrier& filled,
                             uint64_t policy) const {
    const uint32_t first_output = work.expert * job.weight.n + job.OutputOf(work.first_pair, 0);
    if constexpr (kIsPacked<Format>) {
      CopyWeightBlocks<Format>(stage.weights[0], weights_map, first_output, block, filled, policy);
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
        if (i == 1 && box_blocks > 1) break;
        char* const to = stage.x[i] + row * kLineBytes;
        const int column = kIsPacked<Format> ? 0 : (block + i) * (kLineBytes / 2);
        const int of_map = kIsPacked<Format> ? block + i : 0;
        if (shares_rows()) {
          MulticastBox(to, x_map, column, work.first_row + row, of_map, filled, kRowSharers);
        } else {
          CopyBox(to, x_map, column, work.first_row + row, of_map, filled);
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
      AwaitOperands();
      const typename Tile::Epilogues epilogues(job, work);
      typename Tile::RowNumbers row_numbers(job, work);
      Accumulators sums = {};
      Tile::WithHeightFor(work.rows, [&](auto height) {
        MultiplyStages<decltype(height)::value>(work, places, buffers, turn, sums, row_numbers);
      });
      if constexpr (Tile::kPartitions > 1) {
        AddPartitions<Tile>(buffers.extras.sums, sums[0]);
        if (places.first_block > 0) return;
      }
      if constexpr (Tile::kScalesRows) row_numbers.Store(buffers.extras.row_numbers);
      Finish(work, epilogues, sums, buffers);
    });
  }

  template <int kRows>
  FD_DEVICE void MultiplyStages(const TileWork& work, const typename Tile::Places& places, Buffers& buffers,
                                uint32_t& turn, Accumulators& sums,
                                typename Tile::RowNumbers& row_numbers) const {
    // Hopper's `mma.sync` has to widen fp8.
    constexpr bool kUsesWgmma = kRows >= (Tile::kIsFp8 ? 16 : 32) || !kIsShort;
    using Products = std::conditional_t<kUsesWgmma, WarpgroupProducts<X>, WarpProducts<X, !kHasFp8Mma>>;
    const auto finish_stage = [&](uint32_t finished) {
      if constexpr (!Tile::kScalesProducts) Products::template Await<kRows, 0>(sums);
      __syncwarp();
      Release(finished, buffers.ring);
    };
    const auto await_stage = [&] {
      buffers.ring.AwaitFilled(turn);
      if (kUsesWgmma && gathers()) FenceForAsyncUnits();
      __syncwarp();
      return buffers.ring.StageOf(turn);
    };
    if constexpr (Tile::kCanScaleSums) {
      if (Tile::ScalesSums(job)) {
#pragma unroll 1
        for (int left = work.stages; left > 0; --left, ++turn) {
          const int index = await_stage();
          Tile::template MultiplyGroups<Products, kRows>(places, buffers.stages[index], buffers.scales[index],
                                                         sums);
          __syncwarp();
          Release(turn, buffers.ring);
        }
        return;
      }
    }
#pragma unroll 1
    for (int left = work.stages; left > 0; --left, ++turn) {
      const int index = await_stage();
      const auto release_previous = [&] {
        if (!kReleasesLate) return;
        if (left < work.stages) Release(turn - 1, buffers.ring);
        __syncwarp();
      };
      Tile::template Multiply<Products, kRows>(job, places, buffers.stages[index], buffers.scales[index],
                                               sums, row_numbers, release_previous);
      if (!kReleasesLate) finish_stage(turn);
    }
    if (kReleasesLate) finish_stage(turn - 1);
  }

  // Only the first partition comes here.
  FD_DEVICE void Finish(TileWork work, const typename Tile::Epilogues& epilogues, Accumulators& sums,
                        Buffers& buffers) const {
    const auto sync = [] { SyncAt<Tile::kThreads>(kOfFirstPartition); };
    float* row_numbers = buffers.extras.row_numbers;
    RowRange own{0, work.rows};
    if (Tile::kM <= kMostSplitRows && schedule.splits() > 1) {
      own = AddSplits<!kCollectsResults>(schedule, work.rows, sums[0], row_numbers, buffers.inbox,
                                         buffers.extras.delivered);
    }
    work.first_row += own.first;
    work.rows = own.count;
    row_numbers += own.first;
    if constexpr (Tile::kScalesRows) sync();
    if constexpr (kCollectsResults) {
      Tile::Finish(job, work, epilogues, row_numbers, sums,
                   CollectedStores<Tile>{buffers.extras.results, has_wide_results});
    } else {
      Tile::Finish(job, work, epilogues, row_numbers, sums);
    }
    if constexpr (Tile::kScalesRows) sync();
  }
};

}  // namespace fd
