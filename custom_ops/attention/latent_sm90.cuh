// MLA decoding on Hopper, for 64 rows and 64 keys at a time.
//
// One warpgroup holds most of the queries in its registers, which leaves shared memory to three stages of the
// cache. It computes the scores and the softmax, and leaves the weights where the keys' rotary channels were.
// Each of two more warpgroups adds up half of the values' channels, and one of their warps loads the stages.
#pragma once

#include "attention/latent_schedule.cuh"
#include "attention/softmax_sm90.cuh"

namespace fd {

template <typename T>
struct LatentSm90 : LatentSchedule<kWarpgroupRows, 64> {
  using Stage = Panels<kLatentKeySize, kStepTokens>;
  using Softmax = WarpgroupSoftmax<kStepTokens>;
  using Schedule = StreamK<LatentSm90>;
  static constexpr int kThreads = 3 * kWarpgroup, kBlocksPerSm = 1, kStages = 3;
  static constexpr int kScorerRegisters = 184, kAdderRegisters = 160;
  static constexpr int kWeightsPanel = kLatentValueSize / kPanelChannels, kLoadingWarp = 8;
  enum NamedBarrier { kOfPiece = 1, kOfScorers };

  struct Buffers {
    Stage stages[kStages];
    Panels<kLatentKeySize - kLatentValueSize, kBlockRows> rotary_queries;
  };
  // It is static, since the buffers leave no room to align them.
  struct Notes {
    // What each row's sums are multiplied by, before a step is added, and after the last.
    float decays[kStages][kBlockRows], factors[kBlockRows];
    Own pieces[2];  // One without rows ends the work.
    Schedule schedule;
    Ring<kStages> ring;
    Barrier weighed[kStages];
  };
  static constexpr int kSharedBytes = sizeof(Buffers);

  CUtensorMap cache;

  static bool Suits(const GpuTraits& traits, const AttentionJob& job) {
    return traits.has_wgmma && traits.shared_bytes_per_block > kSharedBytes && job.has_aligned_pools &&
           job.has_aligned_queries && job.has_aligned_results && job.head_size() == kLatentKeySize &&
           job.value_size == kLatentValueSize && job.keys.rows >= kStepTokens &&
           InRange(job.keys.count * job.keys.rows - 1, INT32_MAX - kStepTokens);
  }

  static CUtensorMap MapOf(const AttentionJob& job) {
    return TensorMapOf<3>(job.keys.data, {kPanelChannels, job.keys.count * job.keys.rows, Stage::kCount},
                          {2 * kLatentKeySize, kSwizzleRowBytes},
                          {kPanelChannels, kStepTokens, Stage::kCount});
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(kSwizzleGroupBytes) char latent_shared[];
    __shared__ cub::Uninitialized<Notes> memory;
    Buffers& buffers = *reinterpret_cast<Buffers*>(latent_shared);
    Notes& notes = memory.Alias();
    if (threadIdx.x == kLoadingWarp * kWarp) {
      PrefetchMap(cache);
      notes.ring.Init(2 * kWarpgroup / kWarp);
      for (Barrier& weighed : notes.weighed) weighed.Init(kWarpgroup / kWarp);
      FenceForAsyncUnits();
    }
    Begin();
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
    const Schedule schedule(*this, own_share());
    if (threadIdx.x == 0) new (&notes.schedule) Schedule(schedule);
    const auto for_each_piece = [&](bool may_find, const auto& visit) {
#pragma unroll 1
      for (uint32_t turn = 0, parity = 0;; parity ^= 1) {
        if (may_find && warp == 0) FindNext(notes.schedule, notes.pieces[parity]);
        asm volatile("bar.sync %0, %1;" ::"n"(int{kOfPiece}), "n"(kThreads) : "memory");
        if (notes.pieces[parity].rows == 0) return;
        visit(notes.pieces[parity], turn);
      }
    };
    if (warp < kWarpgroup / kWarp) {
      GrowRegisters<kScorerRegisters>();
      for_each_piece(true, [&](const Own& own, uint32_t& turn) { Score(own, buffers, notes, warp, turn); });
    } else {
      ShrinkRegisters<kAdderRegisters>();
      for_each_piece(false, [&](const Own& own, uint32_t& turn) { AddUp(own, buffers, notes, warp, turn); });
    }
#else
    __trap();
#endif
  }

  // The schedule and the piece stay in shared memory, since they would not fit the registers.
  FD_DEVICE void FindNext(Schedule& saved, Own& piece) const {
    __syncwarp();
    Schedule schedule(*this, saved);
    Own own;
    if (!Next(schedule, own)) own.rows = 0;
    __syncwarp();
    if (Lane() == 0) {
      new (&saved) Schedule(schedule);
      piece = own;
    }
    __syncwarp();
  }

  static FD_DEVICE void SyncScorers() {
    asm volatile("bar.sync %0, %1;" ::"n"(int{kOfScorers}), "n"(kWarpgroup) : "memory");
  }
  static FD_DEVICE int RowInBlock(int warp, int own) { return warp % 4 * kTileRows + Lane() / 4 + 8 * own; }

  // The first 16 channels go through `mma`. The operands of `wgmma` cannot lie in a thread's first 24
  // registers, and the rest are four too few for all the queries and the scores.
  static FD_DEVICE void StartScores(Stage& stage, const uint32_t (&queries)[4],
                                    float (&scores)[Softmax::kScores]) {
    const uint32_t lane = Lane();
    FD_UNROLL
    for (int i = 0; i < kStepTokens / 8; i += 2) {
      uint32_t keys[4];
      LoadMatrices<false>(stage.PieceOf(8 * i + lane / 16 * 8 + lane % 8, lane / 8 % 2), keys);
      FD_UNROLL
      for (int half = 0; half < 2; ++half) {
        float sums[4] = {};
        MmaAccumulate<T>(sums, queries, keys[2 * half], keys[2 * half + 1]);
        FD_UNROLL
        for (int j = 0; j < 4; ++j) scores[4 * (i + half) + j] = sums[j];
      }
    }
  }

  FD_DEVICE void Score(const Own& own, Buffers& buffers, Notes& notes, int warp, uint32_t& turn) const {
    constexpr int kHeldSlices = kLatentValueSize / 16;
    const auto query = [&](int row) {
      return job.QueryOf<T>(own.work, own.first_row + Min(RowInBlock(warp, row), own.rows - 1));
    };
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int piece = Lane() % 4 + i / 2 * 4;
      CopyAsync(buffers.rotary_queries.PieceOf(RowInBlock(warp, i % 2), piece),
                reinterpret_cast<const char*>(query(i % 2) + kLatentValueSize + 8 * piece), 16);
    }
    CommitCopies();
    uint32_t queries[kHeldSlices][4];
    LoadQueryFragments<kLatentValueSize>(query(0), query(1), true, queries);
    AwaitCopies<0>();
    FenceForAsyncUnits();
    SyncScorers();
    // No later row sees fewer keys than the first.
    const int whole_steps = job.visibility.ReachOf(own.work, own.first_row).every.end / kStepTokens;
    const auto hand_over = [&] {
      if (Lane() == 0) notes.weighed[notes.ring.StageOf(turn - 1)].Arrive();
    };
    Softmax softmax;
    softmax.Start();
#pragma unroll 1
    for (int step = own.steps.first; step < own.steps.end; ++step, ++turn) {
      const int index = notes.ring.StageOf(turn);
      Stage& stage = buffers.stages[index];
      const uint64_t keys = MatrixDescriptor(SharedAddress(&stage));
      float scores[Softmax::kScores], decays[] = {1, 1};
      notes.ring.AwaitFilled(turn);
      StartScores(stage, queries[0], scores);
      BeginProducts(scores);
      FD_UNROLL
      for (int slice = 1; slice < kHeldSlices; ++slice)
        StartProduct<T, false>(scores, queries[slice], Advanced(keys, Stage::OffsetOfSlice(slice)), true);
      const uint64_t rotary = MatrixDescriptor(SharedAddress(&buffers.rotary_queries));
      FD_UNROLL
      for (int slice = kHeldSlices; slice < kLatentKeySize / 16; ++slice)
        StartProduct<T, false>(scores, Advanced(rotary, slice % 4 * 32),
                               Advanced(keys, Stage::OffsetOfSlice(slice)), true);
      CommitProducts();
      // The previous step's values then keep the tensor cores busy during this softmax.
      if (step > own.steps.first) hand_over();
      AwaitProducts<0>(scores);
      if (step >= whole_steps)
        Softmax::Mask(job, own.work, own.first_row + RowInBlock(warp, 0), step, scores);
      softmax.Update(job.scale, scores, decays);

      // All four warps must have read the keys.
      SyncScorers();
      const uint32_t lane = Lane();
      FD_UNROLL
      for (int slice = 0; slice < kStepTokens / 16; ++slice) {
        const auto pair = [&](int i) {
          return PackPair<T>(scores[8 * slice + 2 * i], scores[8 * slice + 2 * i + 1]);
        };
        StoreMatrices(stage.PieceOf(warp * kTileRows + lane % 16, 8 * kWeightsPanel + 2 * slice + lane / 16),
                      pair(0), pair(1), pair(2), pair(3));
      }
      if (lane % 4 < 2) notes.decays[index][RowInBlock(warp, lane % 2)] = lane % 2 ? decays[1] : decays[0];
      if (const KeyRange used{0, own.work.keys - step * kStepTokens}; used.end < kStepTokens)
        stage.ZeroOutside<kLatentValueSize>(used, warp * kWarp + lane, kWarpgroup);
      FenceForAsyncUnits();
      __syncwarp();
    }
    FD_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Normalization norm = softmax.End(job.scale, row, -INFINITY);
      if (Lane() % 4 > 0) continue;
      notes.factors[RowInBlock(warp, row)] = norm.factor;
      if (own.partial >= 0 && RowInBlock(warp, row) < own.rows)
        plan.partials.log_sums[own.partial + RowInBlock(warp, row)] = norm.log_sum;
    }
    __syncwarp();
    hand_over();
  }

  // A missing block lies outside the pool, and so reads as zeros.
  static FD_DEVICE int RowOfStep(const Own& own, int step) {
    const int64_t row = step < own.steps.end ? own.work.paged.RowOf(int64_t{step} * kStepTokens) : -1;
    return row < 0 ? -kStepTokens : row;
  }

  FD_DEVICE void Load(Buffers& buffers, Notes& notes, int row, uint32_t turn) const {
    Barrier& filled = notes.ring.AwaitEmpty(turn);
    __syncwarp();
    if (IsElected()) {
      filled.ArriveExpecting(sizeof(Stage));
      CopyBox(buffers.stages[notes.ring.StageOf(turn)].bytes, cache, 0, row, 0, filled);
    }
  }

  FD_DEVICE void AddUp(const Own& own, Buffers& buffers, Notes& notes, int warp, uint32_t& turn) const {
    constexpr int kProductChannels = 128, kProducts = kLatentValueSize / 2 / kProductChannels;
    const int first_channel = (warp / 4 - 1) * kLatentValueSize / 2;
    if (warp == kLoadingWarp) {
      const int row = RowOfStep(own, own.steps.first + Lane() % kStages);
#pragma unroll 1
      for (int i = 0; i < Min(own.steps.end - own.steps.first, int{kStages}); ++i)
        Load(buffers, notes, __shfl_sync(kAllLanes, row, i), turn + i);
    }
    float outputs[kProducts][kProductChannels / 2] = {};
    const auto multiply = [&](const float (&of_rows)[kBlockRows]) {
      const float factors[] = {of_rows[RowInBlock(warp, 0)], of_rows[RowInBlock(warp, 1)]};
      if (!__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) return;
      FD_UNROLL
      for (int i = 0; i < kProducts * kProductChannels / 2; ++i)
        outputs[i / 64][i % 64] *= factors[i / 2 % 2];
    };
#pragma unroll 1
    for (int step = own.steps.first; step < own.steps.end; ++step, ++turn) {
      const int index = notes.ring.StageOf(turn);
      const int next_row = warp == kLoadingWarp ? RowOfStep(own, step + kStages) : 0;
      Stage& stage = buffers.stages[index];
      notes.weighed[index].Await(turn / kStages);
      multiply(notes.decays[index]);
      const uint64_t weights = MatrixDescriptor(SharedAddress(stage.RowOf(kWeightsPanel, 0)));
      const uint64_t values =
          MatrixDescriptor(SharedAddress(stage.RowOf(first_channel / kPanelChannels, 0)), Stage::kBytesOfOne);
      Pin(outputs[1]);
      BeginProducts(outputs[0]);
      FD_UNROLL
      for (int i = 0; i < kProducts * kStepTokens / 16; ++i) {
        const int product = i % kProducts, slice = i / kProducts;
        StartProduct<T, true>(
            outputs[product], Advanced(weights, 32 * slice),
            Advanced(values, 2 * product * Stage::kBytesOfOne + slice * 16 * kSwizzleRowBytes), true);
      }
      CommitProducts();
      AwaitProducts<0>(outputs[0]);
      Pin(outputs[1]);
      if (step + 1 == own.steps.end) break;
      notes.ring.ReleaseForWarp(turn);
      if (warp == kLoadingWarp && step + kStages < own.steps.end)
        Load(buffers, notes, next_row, turn + kStages);
    }
    multiply(notes.factors);
    __syncwarp();
    notes.ring.ReleaseForWarp(turn++);

    FD_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = RowInBlock(warp, half), channel = first_channel + Lane() % 4 * 2;
      if (row >= own.rows) continue;
      const auto store = [&](auto* to, const auto& pack) {
        FD_UNROLL
        for (int i = 0; i < kProducts * kProductChannels / 8; ++i) {
          const float* const pair = &outputs[i / 16][i % 16 * 4 + 2 * half];
          to[4 * i] = pack(pair[0], pair[1]);
        }
      };
      if (own.partial >= 0) {
        store(reinterpret_cast<float2*>(plan.partials.averages + (own.partial + row) * kLatentValueSize +
                                        channel),
              [](float x, float y) { return float2{x, y}; });
      } else {
        T* const to = job.out.As<T>().data + job.OutputOf(own.work, own.first_row + row) * kLatentValueSize;
        store(reinterpret_cast<uint32_t*>(to + channel), PackPair<T>);
      }
    }
  }
};

}  // namespace fd
