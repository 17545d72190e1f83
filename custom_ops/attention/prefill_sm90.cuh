// FlashAttention-3 on Hopper, over a paged 16-bit cache.
//
// Two warps are producers. One takes tiles from the schedule and has TMA load their queries, and the other
// their keys and values. Two warpgroups are the consumers, with 64 of a tile's rows each. A consumer computes
// one step's softmax while the tensor cores multiply the previous step's weights, and the two take turns to
// start their products.
#pragma once

#include "attention/prefill_schedule.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

constexpr int kWgmmaStepTokens = 128, kPanelChannels = kSwizzleRowBytes / 2;
static_assert(kWgmmaStepTokens == kPrefillTileRows && kPrefillTileRows == 2 * kWarpgroupRows);

// 128 queries, keys or values, as panels of 64 channels.
template <int kSize>
struct alignas(kSwizzleGroupBytes) Panels {
  static constexpr int kCount = kSize / kPanelChannels, kBytesOfOne = kWgmmaStepTokens * kSwizzleRowBytes;
  char bytes[kCount * kBytesOfOne];

  FD_DEVICE char* RowOf(int panel, int row) { return bytes + panel * kBytesOfOne + row * kSwizzleRowBytes; }
  // A piece has eight channels.
  FD_DEVICE char* PieceOf(uint32_t row, uint32_t piece) {
    return RowOf(piece / 8, row) + 16 * ((piece ^ row) % 8);
  }
};

template <int kSize>
struct PrefillBuffers {
  static constexpr int kTiles = 2;
  // Once a tile's queries are in registers, their buffer stages its results.
  Panels<kSize> queries[kTiles], keys[kWgmmaStages], values[kWgmmaStages];
  PrefillTile tiles[kTiles];  // One without rows ends the work.
  Ring<kTiles> tile_ring;
  Ring<kWgmmaStages> key_ring, value_ring;
  Barrier edge_loaded, nearly_loaded;
};

struct PrefillMaps {
  CUtensorMap queries, keys, values;
  int box_shift;  // A copy of keys or values moves 2^box_shift tokens, which lie in one block.
};

// For the block's first warp. Rows of the buffer past the slot's hold anything, and affect no other row.
template <int kSize>
FD_DEVICE void ProduceTiles(const AttentionJob& job, const PrefillSchedule& schedule,
                            const CUtensorMap& queries, PrefillBuffers<kSize>& buffers) {
  const bool is_leader = threadIdx.x == 0;
  uint32_t turn = 0;
  for (int64_t item = blockIdx.x; item < schedule.CountItems(job);) {
    if (PrefillTile tile; schedule.Find<kWgmmaStepTokens>(job, item, tile)) {
      const int stage = buffers.tile_ring.StageOf(turn);
      if (is_leader) {
        Barrier& filled = buffers.tile_ring.AwaitEmpty(turn);
        buffers.tiles[stage] = tile;
        filled.ArriveExpecting(schedule.tile_rows * kSize * 2);
        for (int panel = 0; panel < Panels<kSize>::kCount; ++panel) {
          CopyBox(buffers.queries[stage].RowOf(panel, 0), queries, panel * kPanelChannels,
                  tile.work.head * job.group, tile.work.TokenOf(tile.first_row), filled);
        }
        buffers.nearly_loaded.Await(turn);
      }
      ++turn;
    }
    item = __shfl_sync(kAllLanes, is_leader ? schedule.TakeItem() : 0, 0);
  }
  if (!is_leader) return;
  Barrier& filled = buffers.tile_ring.AwaitEmpty(turn);
  buffers.tiles[buffers.tile_ring.StageOf(turn)].work.rows = 0;
  filled.Arrive();
}

template <int kSize>
class StepProducer {
 public:
  FD_DEVICE StepProducer(const PrefillMaps& maps, PrefillBuffers<kSize>& buffers)
      : maps_(maps), buffers_(buffers) {}

  FD_DEVICE void Run() {
    for (uint32_t turn = 0;; ++turn) {
      buffers_.tile_ring.AwaitFilled(turn);
      const PrefillTile& tile = buffers_.tiles[buffers_.tile_ring.StageOf(turn)];
      if (tile.work.rows == 0) return;
      LoadSteps(tile);
      buffers_.tile_ring.Release(turn);
    }
  }

 private:
  using Step = Panels<kSize>;
  static FD_DEVICE int lane() { return threadIdx.x % kWarp; }

  // The keys stay a step ahead of the values, as the consumers need them.
  FD_DEVICE void LoadSteps(const PrefillTile& tile) {
    const int first = tile.steps.first, end = tile.steps.end;
    if (end - first <= kLookaheadSteps && lane() == 0) buffers_.nearly_loaded.Arrive();
    if (first == end) return;
    int row = BoxRowOf(tile, first);
    LoadKeys(row, turn_);
    for (int step = first; step < end; ++step, ++turn_) {
      const int next_row = BoxRowOf(tile, step + 1);
      if (step + 1 < end) LoadKeys(next_row, turn_ + 1);
      const int key = step * kWgmmaStepTokens;
      LoadValues(row, {tile.reach.any.first - key, tile.work.keys - key});
      if (end - step == kLookaheadSteps + 1 && lane() == 0) buffers_.nearly_loaded.Arrive();
      row = next_row;
    }
  }

  // Each lane copies one panel of one box. A missing block lies outside the pool, and so reads as zeros.
  FD_DEVICE int token_in_step() const { return lane() / Step::kCount << maps_.box_shift; }
  FD_DEVICE int BoxRowOf(const PrefillTile& tile, int step) const {
    const int64_t row = tile.work.paged.RowOf(step * kWgmmaStepTokens + token_in_step() % kWgmmaStepTokens);
    return row < 0 ? -kWgmmaStepTokens : row;
  }

  FD_DEVICE void Copy(Step& to, const CUtensorMap& map, int row, Barrier& barrier) const {
    if (lane() == 0) barrier.ArriveExpecting(sizeof(Step));
    __syncwarp();
    const int panel = lane() % Step::kCount;
    if (token_in_step() < kWgmmaStepTokens)
      CopyBox(to.RowOf(panel, token_in_step()), map, panel * kPanelChannels, row, barrier);
    __syncwarp();
  }

  FD_DEVICE void LoadKeys(int row, uint32_t turn) {
    Copy(buffers_.keys[buffers_.key_ring.StageOf(turn)], maps_.keys, row, buffers_.key_ring.AwaitEmpty(turn));
  }

  // Values outside `used` become zeros, since a weight of 0 would not cancel a stale NaN.
  FD_DEVICE void LoadValues(int row, KeyRange used) {
    Step& values = buffers_.values[buffers_.value_ring.StageOf(turn_)];
    Barrier& filled = buffers_.value_ring.AwaitEmpty(turn_);
    const bool is_edge = !used.Holds(0, kWgmmaStepTokens);
    Copy(values, maps_.values, row, is_edge ? buffers_.edge_loaded : filled);
    if (!is_edge) return;
    buffers_.edge_loaded.Await(edges_++);
    constexpr int kPieces = kSize / 8;
#pragma unroll 4
    for (int token = lane() / kPieces; token < kWgmmaStepTokens; token += kWarp / kPieces) {
      if (!used.Holds(token, 1)) *reinterpret_cast<uint4*>(values.PieceOf(token, lane() % kPieces)) = {};
    }
    FenceForAsyncUnits();
    __syncwarp();
    if (lane() == 0) filled.Arrive();
  }

  const PrefillMaps& maps_;
  PrefillBuffers<kSize>& buffers_;
  uint32_t turn_ = 0, edges_ = 0;
};

// Lane 4g + t of a warp has a share of the warp's rows g and g + 8, which are its rows 0 and 1. Entry i of
// its scores or outputs is in its row i / 2 % 2, and column 8 * (i / 4) + 2t + i % 2.
template <typename T, int kSize>
class PrefillConsumer {
 public:
  FD_DEVICE PrefillConsumer(const AttentionJob& job, PrefillBuffers<kSize>& buffers)
      : job_(job), buffers_(buffers), warp_(__shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarp, 0)) {}

  FD_DEVICE void Run(const Partials& partials) {
    if (warpgroup() == 1) PassTurn();
    for (uint32_t turn = 0;; ++turn) {
      buffers_.tile_ring.AwaitFilled(turn);
      const PrefillTile& tile = buffers_.tiles[buffers_.tile_ring.StageOf(turn)];
      Panels<kSize>& staged = buffers_.queries[buffers_.tile_ring.StageOf(turn)];
      if (tile.work.rows == 0) break;
      Start(staged);
      if (tile.steps.first < tile.steps.end) AttendTo(tile);
      Finish(tile, staged, partials);
      buffers_.tile_ring.Release(turn);
    }
    if (warpgroup() == 0) AwaitTurn();
  }

 private:
  static constexpr int kScores = kWgmmaStepTokens / 2, kOutputs = kSize / 2;
  // Read anew each time, so that what follows from it takes no registers during the products.
  static FD_DEVICE uint32_t lane() {
    uint32_t own;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(own));
    return own;
  }
  FD_DEVICE int warpgroup() const { return warp_ / 4; }
  FD_DEVICE int RowInTile(int own) const { return warp_ * kTileRows + lane() / 4 + 8 * own; }

  // Barrier 0 is that of __syncthreads.
  FD_DEVICE void AwaitTurn() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup()) : "memory"); }
  FD_DEVICE void PassTurn() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup()) : "memory"); }

  // The lane's address for `ldmatrix` or `stmatrix` of the warp's rows in 16 channels.
  FD_DEVICE char* MatrixRow(Panels<kSize>& staged, uint32_t lane, int slice) const {
    return staged.PieceOf(warp_ * kTileRows + lane % 16, 2 * slice + lane / 16 % 2);
  }

  FD_DEVICE void Start(Panels<kSize>& staged) {
    const uint32_t own_lane = lane();
    FD_UNROLL
    for (int slice = 0; slice < kSize / 16; ++slice)
      LoadMatrices<false>(MatrixRow(staged, own_lane, slice), queries_[slice]);
    FD_UNROLL
    for (float& output : outputs_) output = 0;
    largest_[0] = largest_[1] = kNoScore;
    sums_[0] = sums_[1] = 0;
  }

  FD_DEVICE void AttendTo(const PrefillTile& tile) {
    const int first = tile.steps.first, end = tile.steps.end;
    const KeyRange every = tile.reach.every;
    float scores[kScores], decays[2];
    uint32_t weights[kScores / 8][4];
    const auto weigh = [&](int step, uint32_t turn) {
      buffers_.key_ring.ReleaseForWarp(turn);
      if (!every.Holds(step * kWgmmaStepTokens, kWgmmaStepTokens)) Mask(tile, step, scores);
      return UpdateOnlineSoftmax(scores, decays);
    };
    const auto round_weights = [&] {
      FD_UNROLL
      for (int i = 0; i < kScores / 2; ++i)
        weights[i / 4][i % 4] = PackPair<T>(scores[2 * i], scores[2 * i + 1]);
    };

    buffers_.key_ring.AwaitFilled(turn_);
    StartScores(scores, turn_);
    AwaitProducts<0>(scores);
    weigh(first, turn_);
    round_weights();
#pragma unroll 1
    for (int step = first + 1; step < end; ++step, ++turn_) {
      buffers_.key_ring.AwaitFilled(turn_ + 1);
      AwaitTurn();
      StartScores(scores, turn_ + 1);
      StartOutputs(weights);
      PassTurn();
      AwaitProducts<1>(scores);
      const bool has_decayed = weigh(step, turn_ + 1);
      AwaitProducts<0>(outputs_);
      buffers_.value_ring.ReleaseForWarp(turn_);
      round_weights();
      if (has_decayed) {
        FD_UNROLL
        for (int i = 0; i < kOutputs; ++i) outputs_[i] *= decays[i / 2 % 2];
      }
    }
    StartOutputs(weights);
    AwaitProducts<0>(outputs_);
    buffers_.value_ring.ReleaseForWarp(turn_++);
  }

  FD_DEVICE void StartScores(float (&scores)[kScores], uint32_t turn) const {
    const uint64_t keys = MatrixDescriptor(SharedAddress(&buffers_.keys[buffers_.key_ring.StageOf(turn)]));
    BeginProducts(scores);
    FD_UNROLL
    for (int slice = 0; slice < kSize / 16; ++slice) {
      const int offset = slice / 4 * Panels<kSize>::kBytesOfOne + slice % 4 * 32;
      StartProduct<T, false>(scores, queries_[slice], Advanced(keys, offset), slice > 0);
    }
    CommitProducts();
  }

  FD_DEVICE void StartOutputs(const uint32_t (&weights)[kScores / 8][4]) {
    const uint64_t values = MatrixDescriptor(
        SharedAddress(&buffers_.values[buffers_.value_ring.StageOf(turn_)]), Panels<kSize>::kBytesOfOne);
    buffers_.value_ring.AwaitFilled(turn_);
    BeginProducts(outputs_);
    FD_UNROLL
    for (int slice = 0; slice < kScores / 8; ++slice)
      StartProduct<T, true>(outputs_, weights[slice], Advanced(values, slice * 16 * kSwizzleRowBytes), true);
    CommitProducts();
  }

  // A lane has 32 of a row's scores, so one word has a bit for each.
  FD_DEVICE void Mask(const PrefillTile& tile, int step, float (&scores)[kScores]) const {
    uint32_t seen[2] = {};
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const int key = step * kWgmmaStepTokens + i % 2 * 64;
      const uint64_t bits =
          job_.visibility.BitsOf(tile.work, tile.first_row + RowInTile(i / 2), key) >> lane() % 4 * 2;
      const uint32_t own = (bits & 0x03030303 | (bits >> 32 & 0x03030303) << 2) << i % 2 * 4;
      seen[0] |= i < 2 ? own : 0;
      seen[1] |= i < 2 ? 0 : own;
    }
    FD_UNROLL
    for (int i = 0; i < kScores; ++i) {
      if (!(seen[i / 2 % 2] >> (i / 4 % 4 * 8 + i / 16 * 2 + i % 2) & 1)) scores[i] = -INFINITY;
    }
  }

  // Turns the scores into weights. `largest_` is unscaled, and may lag behind the true maximum. Returns
  // whether it rose in any row of the warp, in which case the outputs are due the `decays`.
  FD_DEVICE bool UpdateOnlineSoftmax(float (&scores)[kScores], float (&decays)[2]) {
    float best[2];
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float left = largest_[own], right = largest_[own];
      FD_UNROLL
      for (int i = 2 * own; i < kScores; i += 4) {
        left = fmaxf(left, scores[i]);
        right = fmaxf(right, scores[i + 1]);
      }
      best[own] = LargestOfQuad(fmaxf(left, right));
    }
    const float rise = fmaxf(best[0] - largest_[0], best[1] - largest_[1]);
    const bool has_risen = __any_sync(kAllLanes, rise * job_.scale > kMostWeightExponent);
    float offsets[2];
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      if (has_risen) {
        decays[own] = PowerOfTwo((largest_[own] - best[own]) * job_.scale);
        largest_[own] = best[own];
        sums_[own] *= decays[own];
      }
      offsets[own] = largest_[own] * job_.scale;
    }
    // The rounding of a huge offset would overflow the weights.
    if (__any_sync(kAllLanes, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > 1024)) {
      FD_UNROLL
      for (int i = 0; i < kScores; ++i) scores[i] -= largest_[i / 2 % 2];
      offsets[0] = offsets[1] = 0;
    }
    FD_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores[i] = PowerOfTwo(fmaf(scores[i], job_.scale, -offsets[i / 2 % 2]));
      sums_[i / 2 % 2] += scores[i];
    }
    return has_risen;
  }

  FD_DEVICE void Finish(const PrefillTile& tile, Panels<kSize>& staged, const Partials& partials) {
    const int rows = tile.work.rows - tile.first_row;
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      const float sink =
          tile.has_sink ? job_.SinkOf<T>(tile.work, tile.first_row + RowInTile(own)) : -INFINITY;
      const Normalization norm(__fmul_rn(largest_[own], job_.scale), SumOfQuad(sums_[own]), sink);
      FD_UNROLL
      for (int i = 0; i < kOutputs / 2; ++i) outputs_[i / 2 * 4 + 2 * own + i % 2] *= norm.factor;
      if (tile.partial < 0 || RowInTile(own) >= rows) continue;
      const int partial = tile.partial + RowInTile(own);
      if (lane() % 4 == 0) partials.log_sums[partial] = norm.log_sum;
      float2* const to = reinterpret_cast<float2*>(partials.averages + partial * kSize) + lane() % 4;
      FD_UNROLL
      for (int i = 2 * own; i < kOutputs; i += 4) to[i / 4 * 4] = {outputs_[i], outputs_[i + 1]};
    }
    if (tile.partial >= 0) return;
    const uint32_t own_lane = lane();
    FD_UNROLL
    for (int slice = 0; slice < kSize / 16; ++slice) {
      const auto pair = [&](int i) {
        return PackPair<T>(outputs_[8 * slice + 2 * i], outputs_[8 * slice + 2 * i + 1]);
      };
      StoreMatrices(MatrixRow(staged, own_lane, slice), pair(0), pair(1), pair(2), pair(3));
    }
    FenceForAsyncUnits();
    __syncwarp();
    constexpr int kPieces = kSize / 8;
    const int piece = own_lane % kPieces, first = warp_ * kTileRows;
    const int64_t own_output = job_.OutputOf(tile.work, tile.first_row + first + own_lane % kTileRows);
    FD_UNROLL
    for (int i = 0; i < kTileRows; i += kWarp / kPieces) {
      const int row = i + own_lane / kPieces;
      uint4* const to =
          reinterpret_cast<uint4*>(job_.out.data) + __shfl_sync(kAllLanes, own_output, row) * kPieces;
      const uint4 result = *reinterpret_cast<const uint4*>(staged.PieceOf(first + row, piece));
      if (first + row < rows) to[piece] = result;
    }
  }

  const AttentionJob& job_;
  PrefillBuffers<kSize>& buffers_;
  const int warp_;
  uint32_t turn_ = 0;
  uint32_t queries_[kSize / 16][4];
  float outputs_[kOutputs], largest_[2], sums_[2];
};

template <typename T, int kSize>
struct PrefillSm90 {
  using Buffers = PrefillBuffers<kSize>;
  static constexpr int kThreads = 3 * kWarpgroup, kBlocksPerSm = 1,
                       kSharedBytes = sizeof(Buffers) + alignof(Buffers);
  PrefillMaps maps;
  AttentionJob job;
  PrefillSchedule schedule;

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    TriggerDependentLaunch();
    auto& buffers =
        *reinterpret_cast<Buffers*>(DynamicShared() + -SharedAddress(DynamicShared()) % alignof(Buffers));
    if (threadIdx.x == 0) {
      constexpr int kConsumerWarps = kPrefillTileRows / kTileRows;
      buffers.tile_ring.Init((kConsumerWarps + 1) * kWarp);
      buffers.key_ring.Init(kConsumerWarps);
      buffers.value_ring.Init(kConsumerWarps);
      buffers.edge_loaded.Init(1);
      buffers.nearly_loaded.Init(1);
      FenceForAsyncUnits();
    }
    __syncthreads();
    if (threadIdx.x < kWarpgroup) {
      ShrinkRegisters<kProducerRegisters>();
      if (threadIdx.x < kWarp) ProduceTiles(job, schedule, maps.queries, buffers);
      if (threadIdx.x / kWarp == 1) StepProducer<kSize>(maps, buffers).Run();
    } else {
      GrowRegisters<kConsumerRegisters>();
      PrefillConsumer<T, kSize>(job, buffers).Run(schedule.partials);
    }
#else
    __trap();
#endif
  }
};

}  // namespace fd
