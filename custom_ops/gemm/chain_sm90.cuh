// A chain of GEMMs with few rows as one persistent kernel, on Hopper.
//
// Such GEMMs are bound by reading their weights, and the memory would be idle at each border between kernels.
// Here one warp fills a ring of stages with all the weights in turn, and never waits for x. The ring fills up
// while the grid waits for a GEMM's last results, and the multiplying warps then catch up. Two more warps add
// up their sums and finish the tiles, and one keeps the grid in step.
#pragma once

#include "gemm/chain_rows.cuh"
#include "gemm/copiers.cuh"
#include "gemm/epilogue.h"
#include "gemm/weights_sm90.cuh"
#include "primitives/grid_barrier.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

template <typename Layout>
struct GemmChainSm90 : StartsEarly {
  using T = typename Layout::T;
  using Format = typename Layout::Format;
  // A thread block works on this many tiles at once, which then share each load of x.
  static constexpr int kTiles = 2;
  static constexpr int kMultipliers = kChainWarps * kWarp, kFinishers = kTiles * kWarp;
  // All but the producer meet before each job.
  static constexpr int kWorkers = kMultipliers + kFinishers + kWarp, kThreads = kWorkers + kWarp,
                       kBlocksPerSm = 1;
  // All start with 96. The other four warps are one warpgroup.
  static constexpr int kMultiplierRegisters = 104, kOtherRegisters = 64;
  enum NamedBarrier { kOfStart = 1, kOfEnd, kOfMultipliers };
  using RowsOfX = ChainRows<Layout, kOfMultipliers>;

  struct Extras {
    ChainRowBuffers rows;
    // By the warp, the half of a pair, and the lane that finishes that pair in its two rows.
    float2 sums[kTiles][kChainWarps][2][kWarp];
    Ring<kTiles> sums_ring;
    Barrier roll_called, rest_is_there;
    Crew crew;
  };
  static constexpr int kStages = (kHopperSharedBytes - GpuTraits::kReservedSharedBytes -
                                  alignof(typename Layout::Weights) - sizeof(Extras)) /
                                 (kChainStageBytes + sizeof(typename Layout::StageScales) + sizeof(Ring<1>));
  // A warp must see every phase of the barriers that it waits at.
  static_assert(kStages % Layout::kStepStages == 0);
  struct Buffers {
    typename Layout::Weights stages[kStages];
    typename Layout::StageScales scales[kStages];
    Extras extras;
    Ring<kStages> ring;
  };

  CUtensorMap maps[GemmChain::kMostJobs];
  GemmChain chain;
  GridBarrier barrier;
  // This job's rows are many results of the one before, as they are. So it can start on the first of them,
  // or for fp8 be told their largest magnitudes. It is 0 if there is none.
  int direct_job;
  // It then starts once each thread block has finished this many tiles, which have its first steps.
  int early_tiles, early_steps;
  float* largest;
  int stages_in_flight;

  static void Launch(const Device& device, const GemmChain& chain) {
    GemmChainSm90 kernel{{}, {}, chain, {device, kRollCallPolls}};
    for (int i = 0; i < chain.count; ++i) kernel.maps[i] = WeightsMapOf<Layout, true>(chain.jobs[i]);
    for (int i = 2; i < chain.count; ++i) {
      const GemmJob &job = chain.jobs[i], &before = chain.jobs[i - 1];
      if (job.x.data == before.out.data && job.residual.data != before.out.data && !job.norm_weight.given)
        kernel.direct_job = i;
    }
    if (Layout::kIsFp8 && kernel.direct_job) kernel.largest = device.Scratch<float>(kMostChainRows).data;
    kernel.stages_in_flight =
        std::is_same_v<Format, Rows16> ? kPlainChainStagesInFlight : kChainStagesInFlight;
    if (chain.count == 1) kernel.stages_in_flight = kLoneJobStagesInFlight;
    const int blocks = Min(device.traits().multiprocessors, GridBarrier::kMostBlocks);
    if (kernel.direct_job) {
      const GemmJob& before = chain.jobs[kernel.direct_job - 1];
      const int64_t tiles = (CeilDiv(TilesOf(before), kTiles * blocks) - kChainLateBatches) * kTiles;
      kernel.early_steps = tiles * blocks * (before.out.width / TilesOf(before)) / Layout::kStepK;
      kernel.early_tiles = kernel.early_steps >= RowsOfX::kHeld ? tiles : 0;
    }
    fd::Launch(device, {blocks, 1, sizeof(Buffers) + alignof(Buffers)}, kernel);
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    Buffers& buffers = AlignedShared<Buffers>();
    if (threadIdx.x == kWorkers) {
      FD_UNROLL
      for (int i = 0; i < GemmChain::kMostJobs; ++i) {
        if (i < chain.count) PrefetchMap(maps[i]);
      }
      buffers.ring.Init(Layout::kStageWarps, Layout::kHasGroups ? 1 + kWarp : 1);
      buffers.extras.sums_ring.Init(1, kChainWarps);
      buffers.extras.roll_called.Init(1);
      buffers.extras.rest_is_there.Init(1);
      FenceForAsyncUnits();
    }
    __syncthreads();
    const int first_thread = Uniform(threadIdx.x);
    if (first_thread < kMultipliers) {
      GrowRegisters<kMultiplierRegisters>();
      Multiply(buffers);
    } else {
      ShrinkRegisters<kOtherRegisters>();
      if (first_thread < kMultipliers + kFinishers) {
        Finish(buffers.extras);
      } else if (first_thread < kWorkers) {
        KeepInStep(buffers.extras);
      } else {
        Produce(buffers);
      }
    }
#else
    __trap();
#endif
  }

  // The compiler then knows that the whole warp takes the branches that depend on it.
  static FD_DEVICE int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
  static FD_HD int TilesOf(const GemmJob& job) { return job.weight.n / uint32_t{Layout::kN}; }
  static FD_DEVICE TileWork WorkOf(int tile) { return {{}, tile * Layout::kPairs}; }

  FD_DEVICE bool StartsOnPart(int index, const Crew& crew) const {
    return !Layout::kIsFp8 && index == direct_job && early_tiles > 0 && crew.is_whole();
  }

  // The thread blocks take the tiles in turn. `visit` gets the first of a few, and how many they are.
  template <typename Visit>
  static FD_DEVICE void ForEachBatch(const GemmJob& job, const Crew& crew, const Visit& visit) {
    static_assert(kTiles == 2);
#pragma unroll 1
    for (int tile = crew.rank; tile < TilesOf(job); tile += kTiles * crew.size)
      visit(tile, tile + crew.size < TilesOf(job) ? 2 : 1);
  }

  // It visits each tile's steps, in the order in which they are multiplied.
  template <typename Visit>
  FD_DEVICE void ForEachStep(int first_job, const Crew& crew, const Visit& visit) const {
#pragma unroll 1
    for (int index = first_job; index < chain.count; ++index) {
      ForEachBatch(chain.jobs[index], crew, [&](int tile, int tiles) {
#pragma unroll 1
        for (int step = 0; step < Layout::StepsOf(chain.jobs[index]); ++step) {
#pragma unroll 1
          for (int i = 0; i < tiles; ++i) visit(index, tile + i * crew.size, step);
        }
      });
    }
  }

  FD_DEVICE void Produce(Buffers& buffers) const {
    const uint64_t policy = EvictFirst();
    uint32_t turn = 0;
    for (Crew crew = Crew::OfGrid();; crew = buffers.extras.crew) {
      ForEachStep(0, crew, [&](int index, int tile, int step) {
        const GemmJob& job = chain.jobs[index];
        const TileWork work = WorkOf(tile);
        FD_UNROLL
        for (int part = 0; part < Layout::kStepStages; ++part, ++turn) {
          const int stage = buffers.ring.StageOf(turn);
          const int block = (step * Layout::kStepStages + part) * Layout::kStageBlocks;
          Barrier& filled = buffers.ring.AwaitEmpty(turn);
          if (turn >= stages_in_flight) buffers.ring.AwaitFilled(turn - stages_in_flight);
          __syncwarp();
          if (IsElected()) {
            filled.ArriveExpecting(kChainStageBytes);
            CopyWeightBlocks<Format>(buffers.stages[stage].lines, maps[index],
                                     job.OutputOf(work.first_pair, 0), block, filled, policy);
          }
          if constexpr (Layout::kHasGroups) {
            PackedScaleCopier<Layout, kWarp>(job, work, threadIdx.x % kWarp)
                .Copy(job, block, buffers.scales[stage]);
            filled.ArriveAfterCopies();
          }
        }
      });
      if (chain.count == 1 || !crew.is_whole()) break;
      buffers.extras.roll_called.Await(0);
      if (buffers.extras.crew.is_whole() || buffers.extras.crew.rank < 0) break;
    }
    AwaitPreviousKernel();
    TriggerDependentLaunch();
    CommitCopies();
    AwaitCopies<0>();
  }

  // Calls `run(job, crew, start)` for each job. `start` waits until the job's rows are there. If it returns
  // false, the roll call has found the crew short: `run` must return, and all the jobs are shared out anew.
  template <typename RunJob>
  FD_DEVICE void ForEachJob(const Extras& extras, const RunJob& run) const {
    Crew crew = Crew::OfGrid();
#pragma unroll 1
    for (int index = 0; index < chain.count && crew.rank >= 0;) {
      bool goes_on = true;
      run(index, crew, [&] {
        if (index == 0) {
          AwaitPreviousKernel();
        } else {
          SyncAt<kWorkers>(kOfStart);
          goes_on = crew.size == Uniform(extras.crew.size);
        }
        return goes_on;
      });
      if (!goes_on) crew = {Uniform(extras.crew.rank), Uniform(extras.crew.size)};
      index = goes_on ? index + 1 : 0;
    }
  }

  FD_DEVICE void KeepInStep(Extras& extras) const {
    const bool leads = threadIdx.x % kWarp == 0;
    int syncs = 0;
    ForEachJob(extras, [&](int index, const Crew& crew, const auto& start) {
      if (!start()) return;
      if (leads && StartsOnPart(index, crew)) {
        barrier.Sync(crew, ++syncs);
        extras.rest_is_there.Arrive();
      }
      __syncwarp();
      if (index + 1 == chain.count) return;
      const bool calls_roll = index == 0 && crew.is_whole();
      if (calls_roll && largest && blockIdx.x == 0) largest[threadIdx.x % kMostChainRows] = 0;
      __syncwarp();
      if (leads && calls_roll) barrier.Open();
      __syncwarp();
      SyncAt<kFinishers + kWarp>(kOfEnd);
      if (leads && calls_roll) {
        extras.crew = barrier.CallRoll();
        extras.roll_called.Arrive();
      } else if (leads) {
        barrier.Sync(crew, ++syncs);
      }
      __syncwarp();
    });
  }

  FD_DEVICE void Multiply(Buffers& buffers) const {
    uint32_t turn = Layout::kStepStages > 1 ? Uniform(Layout::warp() / Layout::kStageWarps) : 0, finished = 0;
    ForEachJob(buffers.extras, [&](int index, const Crew& crew, const auto& start) {
      const GemmJob& job = chain.jobs[index];
      const typename Layout::Multiplier multiplier(job.weight);
      RowsOfX rows(job, buffers.extras.rows);
      const int first_steps = StartsOnPart(index, crew) ? early_steps : 0;
      if (!start()) return SkipLaterJobs(buffers.ring, turn);
      const float factor = rows.Start(index == direct_job ? largest : nullptr);
      const float2 factors = {__shfl_sync(kAllLanes, factor, 8 * Layout::t()),
                              __shfl_sync(kAllLanes, factor, 8 * Layout::t() + 4)};
      ForEachBatch(job, crew, [&](int tile, int tiles) {
        float sums[kTiles][4] = {};
        MultiplyBatch(multiplier, rows, first_steps, tile == crew.rank, tiles, buffers, turn, sums);
        FD_UNROLL
        for (int i = 0; i < kTiles; ++i) {
          if (i < tiles) HandOver(job, sums[i], factors, buffers.extras, finished++);
        }
      });
    });
  }

  // The producer has gone on with the shares of a whole crew.
  FD_DEVICE void SkipLaterJobs(Ring<kStages>& ring, uint32_t& turn) const {
    AwaitCopies<0>();
    ForEachStep(1, Crew::OfGrid(), [&](int, int, int) {
      ring.AwaitFilled(turn);
      __syncwarp();
      ring.ReleaseForWarp(turn);
      turn += Layout::kStepStages;
    });
  }

  static FD_DEVICE void MultiplyBatch(const typename Layout::Multiplier& multiplier, RowsOfX& rows,
                                      int first_steps, bool is_first, int tiles, Buffers& buffers,
                                      uint32_t& turn, float (&sums)[kTiles][4]) {
#pragma unroll 1
    for (int first = 0; first < rows.steps(); first += RowsOfX::kHeld) {
      FD_UNROLL
      for (int held = 0; held < RowsOfX::kHeld; ++held) {
        const int step = first + held, next = step + RowsOfX::kHeld;
        if (step >= rows.steps()) break;
        if (is_first || !rows.holds_all()) rows.Prepare(held, step);
        // Packed codes take long enough that a warp must hide one tile's latencies behind the other's.
        if constexpr (kIsPacked<Format>) {
          MultiplyTogether(multiplier, rows[held], tiles, buffers, turn, sums);
        } else {
          FD_UNROLL
          for (int i = 0; i < kTiles; ++i) {
            if (i < tiles) MultiplyTogether(multiplier, rows[held], 1, buffers, turn, sums + i);
          }
        }
        if (rows.holds_all()) continue;
        if (next == first_steps) {
          buffers.extras.rest_is_there.Await(0);
          __syncwarp();
        }
        rows.Load(held, next < rows.steps() ? next : held);
      }
    }
  }

  // Multiplies the next stages of one tile, or of two.
  static FD_DEVICE void MultiplyTogether(const typename Layout::Multiplier& multiplier,
                                         const typename Layout::Run& x, int tiles, Buffers& buffers,
                                         uint32_t& turn, float (*sums)[4]) {
    const uint32_t last = turn + (tiles - 1) * Layout::kStepStages;
    const int stages[] = {buffers.ring.StageOf(turn), buffers.ring.StageOf(last)};
    const auto add = [&](int i) {
      multiplier.Add(buffers.stages[stages[i]], buffers.scales[stages[i]], x, sums[i]);
    };
    buffers.ring.AwaitFilled(turn);
    if (kIsPacked<Format>) buffers.ring.AwaitFilled(last);
    __syncwarp();
    if (tiles == 1) {
      add(0);
    } else {
      add(0);
      add(1);
    }
    __syncwarp();
    if (threadIdx.x % kWarp < tiles)
      buffers.ring.emptied[threadIdx.x % kWarp == 0 ? stages[0] : stages[1]].Arrive();
    turn = last + Layout::kStepStages;
  }

  static FD_DEVICE void HandOver(const GemmJob& job, const float (&sums)[4], const float2& factors,
                                 Extras& extras, uint32_t turn) {
    Barrier& filled = extras.sums_ring.AwaitEmpty(turn);
    auto& of_halves = extras.sums[extras.sums_ring.StageOf(turn)][Layout::warp()];
    FD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t slot = Layout::g() + 8 * i;
      const uint32_t pair = Layout::IsInHalves(job) ? Layout::g() : slot / 2,
                     half = Layout::IsInHalves(job) ? i : slot % 2;
      of_halves[half][4 * pair + Layout::t()] = {sums[2 * i] * factors.x, sums[2 * i + 1] * factors.y};
    }
    __syncwarp();
    if (threadIdx.x % kWarp == 0) filled.Arrive();
  }

  FD_DEVICE void Finish(Extras& extras) const {
    uint32_t turn = 0;
    ForEachJob(extras, [&](int index, const Crew& crew, const auto& start) {
      const int first_tiles = StartsOnPart(index + 1, crew) ? early_tiles : 0;
      if (!start()) return;
#pragma unroll 1
      for (int tile = crew.rank, done = 0; tile < TilesOf(chain.jobs[index]); tile += crew.size, ++turn) {
        if (turn % kTiles == Layout::warp() - kChainWarps)
          FinishTile(chain.jobs[index], tile, index + 1 == direct_job ? largest : nullptr, extras, turn);
        if (++done == first_tiles) SyncAt<kFinishers + kWarp>(kOfEnd);
      }
      if (index + 1 < chain.count && first_tiles == 0) SyncAt<kFinishers + kWarp>(kOfEnd);
    });
  }

  // Lane 4g + t has the tile's pair g, in rows 2t and 2t + 1. All its loads come before the sums.
  static FD_DEVICE void FinishTile(const GemmJob& job, int tile, float* largest, Extras& extras,
                                   uint32_t turn) {
    const int row = 2 * Layout::t(), rows = static_cast<int>(job.out.count) - row;
    const Epilogue<T, Format> epilogue(job, 0, WorkOf(tile).first_pair + Layout::g());
    Piece<float, 2> residuals[2] = {}, pairs[2] = {};
    if (job.residual.given) epilogue.AddResidual(job, row, rows, residuals);
    extras.sums_ring.AwaitFilled(turn);
    FD_UNROLL
    for (int i = 0; i < 2 * kChainWarps; ++i) {
      const float2 of_rows = extras.sums[extras.sums_ring.StageOf(turn)][i / 2][i % 2][threadIdx.x % kWarp];
      pairs[0].at[i % 2] += of_rows.x;
      pairs[1].at[i % 2] += of_rows.y;
    }
    __syncwarp();
    extras.sums_ring.ReleaseForWarp(turn);
    epilogue.ApplyWithoutResidual(job, pairs);
    FD_UNROLL
    for (int i = 0; i < 2; ++i) AddScaledTo(pairs[i], residuals[i], 1);
    epilogue.Store(job, row, rows, pairs);
    __syncwarp();
    if (Layout::kIsFp8 && largest) RaiseLargest(job, pairs, largest + row);
  }

  static FD_DEVICE void RaiseLargest(const GemmJob& job, const Piece<float, 2> (&pairs)[2], float* of_rows) {
    FD_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float second = job.gate == Gate::kNone ? pairs[i].at[1] : 0;
      float own = RoundedTo<T>(fmaxf(fmaxf(fabsf(pairs[i].at[0]), fabsf(second)), 0));
      FD_UNROLL
      for (int lanes = 4; lanes < kWarp; lanes *= 2) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, lanes));
      // Numbers that are not negative have the order of their bits.
      if (Layout::g() == 0) atomicMax(reinterpret_cast<int*>(of_rows + i), BitCast<int>(own));
    }
  }
};

}  // namespace fd
