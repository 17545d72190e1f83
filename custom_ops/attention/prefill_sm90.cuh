// FlashAttention-3 on Hopper, over a paged 16-bit cache or ragged keys.
//
// Two warps are producers. One takes tiles from the schedule and has TMA load their queries, and the other
// their keys and values. Two warpgroups are the consumers, with 64 of a tile's rows each. A consumer computes
// one step's softmax while the tensor cores multiply the previous step's weights, and the two take turns to
// start their products.
#pragma once

#include "attention/prefill_schedule.cuh"
#include "attention/softmax_sm90.cuh"

namespace fd {

constexpr int kWgmmaStepTokens = 128;
static_assert(kWgmmaStepTokens == kPrefillTileRows && kPrefillTileRows == 2 * kWarpgroupRows);

template <int kKeys, int kValues>
struct PrefillBuffers {
  static constexpr int kKeySize = kKeys, kValueSize = kValues, kTiles = kKeySize > 128 ? 1 : 2;
  using Keys = Panels<kKeySize, kWgmmaStepTokens>;
  using Values = Panels<kValueSize, kWgmmaStepTokens>;
  // Once a tile's queries are in registers, their buffer stages its results.
  Keys queries[kTiles], keys[kWgmmaStages];
  Values values[kWgmmaStages];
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
template <typename Buffers>
FD_DEVICE void ProduceTiles(const AttentionJob& job, const PrefillSchedule& schedule,
                            const CUtensorMap& queries, Buffers& buffers) {
  const bool is_leader = threadIdx.x == 0;
  uint32_t turn = 0;
  for (int64_t item = blockIdx.x; item < schedule.CountItems(job);) {
    if (PrefillTile tile; schedule.Find<kWgmmaStepTokens>(job, item, tile)) {
      const int stage = buffers.tile_ring.StageOf(turn);
      if (is_leader) {
        Barrier& filled = buffers.tile_ring.AwaitEmpty(turn);
        buffers.tiles[stage] = tile;
        filled.ArriveExpecting(schedule.tile_rows * Buffers::Keys::kCount * kSwizzleRowBytes);
        for (int panel = 0; panel < Buffers::Keys::kCount; ++panel) {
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

template <typename Buffers, bool kIsRagged>
class StepProducer {
 public:
  FD_DEVICE StepProducer(const PrefillMaps& maps, Buffers& buffers) : maps_(maps), buffers_(buffers) {}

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
  static FD_DEVICE int lane() { return threadIdx.x % kWarp; }

  // The keys stay a step ahead of the values, as the consumers need them.
  FD_DEVICE void LoadSteps(const PrefillTile& tile) {
    const int first = tile.steps.first, end = tile.steps.end;
    if (end - first <= kLookaheadSteps && lane() == 0) buffers_.nearly_loaded.Arrive();
    if (first == end) return;
    head_ = tile.work.head;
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

  static constexpr int kLanesPerBox = Buffers::Keys::kCount;

  // Each lane copies one panel of one box. A missing block lies outside the pool, and so reads as zeros.
  FD_DEVICE int token_in_step() const { return lane() / kLanesPerBox << maps_.box_shift; }
  FD_DEVICE int BoxRowOf(const PrefillTile& tile, int step) const {
    if (kIsRagged) return tile.work.first_key + step * kWgmmaStepTokens;
    const int64_t row = tile.work.paged.RowOf(step * kWgmmaStepTokens + token_in_step() % kWgmmaStepTokens);
    return row < 0 ? -kWgmmaStepTokens : row;
  }

  template <typename Step>
  FD_DEVICE void Copy(Step& to, const CUtensorMap& map, int row, Barrier& barrier) const {
    if (lane() == 0) barrier.ArriveExpecting(sizeof(Step));
    __syncwarp();
    if (const int panel = lane() % kLanesPerBox; token_in_step() < kWgmmaStepTokens && panel < Step::kCount) {
      char* const box = to.RowOf(panel, token_in_step());
      if (kIsRagged) {
        CopyBox(box, map, panel * kPanelChannels, head_, row, barrier);
      } else {
        CopyBox(box, map, panel * kPanelChannels, row, barrier);
      }
    }
    __syncwarp();
  }

  FD_DEVICE void LoadKeys(int row, uint32_t turn) {
    Copy(buffers_.keys[buffers_.key_ring.StageOf(turn)], maps_.keys, row, buffers_.key_ring.AwaitEmpty(turn));
  }

  FD_DEVICE void LoadValues(int row, KeyRange used) {
    auto& values = buffers_.values[buffers_.value_ring.StageOf(turn_)];
    Barrier& filled = buffers_.value_ring.AwaitEmpty(turn_);
    const bool is_edge = !used.Holds(0, kWgmmaStepTokens);
    Copy(values, maps_.values, row, is_edge ? buffers_.edge_loaded : filled);
    if (!is_edge) return;
    buffers_.edge_loaded.Await(edges_++);
    values.ZeroOutside(used, lane(), kWarp);
    FenceForAsyncUnits();
    __syncwarp();
    if (lane() == 0) filled.Arrive();
  }

  const PrefillMaps& maps_;
  Buffers& buffers_;
  uint32_t turn_ = 0, edges_ = 0;
  int head_;
};

template <typename T, typename Buffers>
class PrefillConsumer {
 public:
  FD_DEVICE PrefillConsumer(const AttentionJob& job, Buffers& buffers)
      : job_(job), buffers_(buffers), warp_(__shfl_sync(kAllLanes, (threadIdx.x - kWarpgroup) / kWarp, 0)) {}

  FD_DEVICE void Run(const Partials& partials) {
    if (warpgroup() == 1) PassTurn();
    for (uint32_t turn = 0;; ++turn) {
      buffers_.tile_ring.AwaitFilled(turn);
      const PrefillTile& tile = buffers_.tiles[buffers_.tile_ring.StageOf(turn)];
      Keys& staged = buffers_.queries[buffers_.tile_ring.StageOf(turn)];
      if (tile.work.rows == 0) break;
      Start(staged);
      if (tile.steps.first < tile.steps.end) AttendTo(tile);
      Finish(tile, staged, partials);
      buffers_.tile_ring.Release(turn);
    }
    if (warpgroup() == 0) AwaitTurn();
  }

 private:
  using Softmax = WarpgroupSoftmax<kWgmmaStepTokens>;
  using Keys = typename Buffers::Keys;
  static constexpr int kKeySize = Buffers::kKeySize, kValueSize = Buffers::kValueSize;
  static constexpr int kScores = Softmax::kScores, kOutputs = kValueSize / 2;

  FD_DEVICE int warpgroup() const { return warp_ / 4; }
  FD_DEVICE int RowInTile(int own) const { return warp_ * kTileRows + Lane() / 4 + 8 * own; }

  // Barrier 0 is that of __syncthreads.
  FD_DEVICE void AwaitTurn() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup()) : "memory"); }
  FD_DEVICE void PassTurn() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup()) : "memory"); }

  // The lane's address for `ldmatrix` or `stmatrix` of the warp's rows in 16 channels.
  FD_DEVICE char* MatrixRow(Keys& staged, uint32_t lane, int slice) const {
    return staged.PieceOf(warp_ * kTileRows + lane % 16, 2 * slice + lane / 16 % 2);
  }

  FD_DEVICE void Start(Keys& staged) {
    const uint32_t own_lane = Lane();
    FD_UNROLL
    for (int slice = 0; slice < kKeySize / 16; ++slice)
      LoadMatrices<false>(MatrixRow(staged, own_lane, slice), queries_[slice]);
    FD_UNROLL
    for (float& output : outputs_) output = 0;
    softmax_.Start();
  }

  FD_DEVICE void AttendTo(const PrefillTile& tile) {
    const int first = tile.steps.first, end = tile.steps.end;
    const KeyRange every = tile.reach.every;
    float scores[kScores], decays[2];
    uint32_t weights[kScores / 8][4];
    const auto weigh = [&](int step, uint32_t turn) {
      buffers_.key_ring.ReleaseForWarp(turn);
      if (!every.Holds(step * kWgmmaStepTokens, kWgmmaStepTokens))
        Softmax::Mask(job_, tile.work, tile.first_row + RowInTile(0), step, scores);
      return softmax_.Update(job_.scale, scores, decays);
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
    for (int slice = 0; slice < kKeySize / 16; ++slice)
      StartProduct<T, false>(scores, queries_[slice], Advanced(keys, Keys::OffsetOfSlice(slice)), slice > 0);
    CommitProducts();
  }

  FD_DEVICE void StartOutputs(const uint32_t (&weights)[kScores / 8][4]) {
    const uint64_t values = MatrixDescriptor(
        SharedAddress(&buffers_.values[buffers_.value_ring.StageOf(turn_)]), Keys::kBytesOfOne);
    buffers_.value_ring.AwaitFilled(turn_);
    BeginProducts(outputs_);
    FD_UNROLL
    for (int slice = 0; slice < kScores / 8; ++slice)
      StartProduct<T, true>(outputs_, weights[slice], Advanced(values, slice * 16 * kSwizzleRowBytes), true);
    CommitProducts();
  }

  FD_DEVICE void Finish(const PrefillTile& tile, Keys& staged, const Partials& partials) {
    const int rows = tile.work.rows - tile.first_row;
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      const float sink =
          tile.has_sink ? job_.SinkOf<T>(tile.work, tile.first_row + RowInTile(own)) : -INFINITY;
      const Normalization norm = softmax_.End(job_.scale, own, sink);
      FD_UNROLL
      for (int i = 0; i < kOutputs / 2; ++i) outputs_[i / 2 * 4 + 2 * own + i % 2] *= norm.factor;
      if (tile.partial < 0 || RowInTile(own) >= rows) continue;
      const int partial = tile.partial + RowInTile(own);
      if (Lane() % 4 == 0) partials.log_sums[partial] = norm.log_sum;
      float2* const to = reinterpret_cast<float2*>(partials.averages + partial * kValueSize) + Lane() % 4;
      FD_UNROLL
      for (int i = 2 * own; i < kOutputs; i += 4) to[i / 4 * 4] = {outputs_[i], outputs_[i + 1]};
    }
    if (tile.partial >= 0) return;
    const uint32_t own_lane = Lane();
    FD_UNROLL
    for (int slice = 0; slice < kValueSize / 16; ++slice) {
      const auto pair = [&](int i) {
        return PackPair<T>(outputs_[8 * slice + 2 * i], outputs_[8 * slice + 2 * i + 1]);
      };
      StoreMatrices(MatrixRow(staged, own_lane, slice), pair(0), pair(1), pair(2), pair(3));
    }
    FenceForAsyncUnits();
    __syncwarp();
    constexpr uint32_t kPieces = kValueSize / 8;
    const int first = warp_ * kTileRows, pieces = job_.value_size / 8;
    const int64_t own_output = job_.OutputOf(tile.work, tile.first_row + first + own_lane % kTileRows);
    FD_UNROLL
    for (int i = 0; i < kTileRows * kPieces; i += kWarp) {
      const int row = (i + own_lane) / kPieces, piece = (i + own_lane) % kPieces;
      uint4* const to =
          reinterpret_cast<uint4*>(job_.out.data) + __shfl_sync(kAllLanes, own_output, row) * pieces;
      const uint4 result = *reinterpret_cast<const uint4*>(staged.PieceOf(first + row, piece));
      if (first + row < rows && piece < pieces) to[piece] = result;
    }
  }

  const AttentionJob& job_;
  Buffers& buffers_;
  const int warp_;
  uint32_t turn_ = 0;
  uint32_t queries_[kKeySize / 16][4];
  float outputs_[kOutputs];
  Softmax softmax_;
};

// Ragged heads may have fewer channels than the kernel, since TMA fills up with zeros.
template <typename T, int kKeySize, int kValueSize = kKeySize, bool kIsRagged = false>
struct PrefillSm90 {
  using Buffers = PrefillBuffers<kKeySize, kValueSize>;
  static constexpr int kThreads = 3 * kWarpgroup, kBlocksPerSm = 1,
                       kSharedBytes = sizeof(Buffers) + alignof(Buffers);
  static constexpr int kMoreRegisters = kKeySize > 128 ? 8 : 0;  // For a consumer's longer queries.
  PrefillMaps maps;
  AttentionJob job;
  PrefillSchedule schedule;

  static bool Suits(const GpuTraits& traits, const AttentionJob& job) {
    return traits.has_wgmma && traits.shared_bytes_per_block >= kSharedBytes && job.has_aligned_pools &&
           job.has_aligned_queries && job.has_aligned_results && job.group <= kPrefillTileRows &&
           job.q.stride > 0 && InRange(job.keys.count * job.keys.rows - 1, INT32_MAX - kWgmmaStepTokens);
  }

  static void Start(const Device& device, const AttentionJob& job, PrefillSchedule schedule) {
    // One copy loads a tile's queries, so it has whole tokens.
    const int tile_tokens = kPrefillTileRows / job.group;
    const int box_tokens = kIsRagged ? kWgmmaStepTokens : Min(job.keys.rows, kWgmmaStepTokens);
    schedule.tile_rows = tile_tokens * job.group;
    Launch(device, {1}, CountPrefillTiles{job, schedule});

    const auto map_of = [&](const TypedCube<const AnyFloat>& side) {
      if (!kIsRagged)
        return TensorMapOf<2>(side.data, {side.width, side.count * side.rows}, {2 * side.width},
                              {kPanelChannels, box_tokens});
      return TensorMapOf<3>(side.data, {side.width, side.rows, side.count},
                            {2 * side.width, 2 * job.PitchOf(side)}, {kPanelChannels, 1, box_tokens});
    };
    const int64_t size = job.head_size();
    const CUtensorMap queries =
        TensorMapOf<3>(job.q.data, {size, job.q.width / size, job.q.count}, {2 * size, 2 * job.q.stride},
                       {kPanelChannels, job.group, tile_tokens});
    Launch(device, {schedule.workers, 1, kSharedBytes},
           PrefillSm90{
               {queries, map_of(job.keys), map_of(job.values), __builtin_ctz(box_tokens)}, job, schedule});
  }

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
      ShrinkRegisters<kProducerRegisters - 2 * kMoreRegisters>();
      if (threadIdx.x < kWarp) ProduceTiles(job, schedule, maps.queries, buffers);
      if (threadIdx.x / kWarp == 1) StepProducer<Buffers, kIsRagged>(maps, buffers).Run();
    } else {
      GrowRegisters<kConsumerRegisters + kMoreRegisters>();
      PrefillConsumer<T, Buffers>(job, buffers).Run(schedule.partials);
    }
#else
    __trap();
#endif
  }
};

}  // namespace fd
