// A warp's 16 query rows, with their running softmax and output in registers.
// Lane 4g + t has a share of rows g and g + 8, which are its rows 0 and 1.
#pragma once

#include "attention/chunks.cuh"
#include "attention/job.h"

namespace fd {

constexpr int kTileRows = 16;

template <typename T, int kSize>
class QueryTile {
 public:
  FD_DEVICE QueryTile(const AttentionJob& job, const HeadWork& work, int first_row)
      : job_(job), work_(work), first_row_(first_row) {}

  // Takes in steps `first` to `end` of the head, whose packed steps come first. The threads that share the
  // stages have rows up to `last_row`. Of `stride` such teams, this is number `offset`.
  template <int kPackedChunks, int kChunks, int kThreads, int kBytes>
  FD_DEVICE void Attend(int last_row, int first, int end, int offset, int stride, char* stages) {
    const auto load_queries = [this] { LoadQueries(); };
    const int packed = work_.packed.length, packed_steps = StepsFor(packed, kPackedChunks);
    const int plain = work_.LimitOf(last_row), plain_steps = StepsFor(plain, kChunks);
    StreamChunks<PackedChunk<T, kSize>, kPackedChunks, kThreads, kBytes>(
        job_, work_.packed, packed, {first + offset, Min(end, packed_steps), stride}, stages, load_queries,
        [&](const char* chunks, int token) {
          if (first_row_ >= work_.rows) return;
          Absorb<PackedChunk<T, kSize>, kPackedChunks>(chunks, packed - token,
                                                       {packed - token, packed - token});
        });
    const int least = work_.LimitOf(first_row_), most = work_.LimitOf(first_row_ + kTileRows - 1);
    const int limits[2] = {work_.LimitOf(RowOf(0)), work_.LimitOf(RowOf(1))};
    StreamChunks<PlainChunk<T, kSize>, kChunks, kThreads, kBytes>(
        job_, work_.plain, plain,
        {Max(first - packed_steps, 0) + offset, Min(end - packed_steps, plain_steps), stride}, stages,
        load_queries, [&](const char* chunks, int token) {
          if (first_row_ >= work_.rows || token >= most) return;
          Absorb<PlainChunk<T, kSize>, kChunks>(chunks, least - token,
                                                {limits[0] - token, limits[1] - token});
        });
  }

  // For each live row, calls `on_row(row, largest score, sum of weights)` in four lanes. That returns a
  // function, which gets `(channel, its weighted sum, the next channel's)` for the lane's channels.
  template <typename OnRow>
  FD_DEVICE void Finish(const OnRow& on_row) const {
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float sum = sums_[own];
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (RowOf(own) >= work_.rows) continue;
      const auto on_pair = on_row(RowOf(own), largest_[own], sum);
      FD_UNROLL
      for (int column = 0; column < kSize / 8; ++column) {
        on_pair(ChannelOf(column), outputs_[column][2 * own], outputs_[column][2 * own + 1]);
      }
    }
  }

 private:
  FD_DEVICE int RowOf(int own) const { return first_row_ + threadIdx.x % kWarp / 4 + 8 * own; }
  static FD_DEVICE int ChannelOf(int column) { return 8 * column + threadIdx.x % 4 * 2; }

  // Rows past the last repeat it.
  FD_DEVICE void LoadQueries() {
    const auto query = [&](int own) { return job_.QueryOf<T>(work_, Min(RowOf(own), work_.rows - 1)); };
    LoadQueryFragments<kSize>(query(0), query(1), job_.has_aligned_queries, queries_);
  }

  // Every row sees at least `seen_by_all` of the tokens, and this lane's rows see `seen`.
  template <typename Chunk, int kChunks>
  FD_DEVICE void Absorb(const char* chunks, int seen_by_all, const int (&seen)[2]) {
    float scores[2 * kChunks][4] = {};
    FD_UNROLL
    for (int part = 0; part < kChunks * kGroups; ++part) {
      const int chunk = part % kChunks, group = part / kChunks;
      Fragments keys;
      Chunk::template Read<false>(chunks + chunk * Chunk::kBytes, group, keys);
      FD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2, step = i / 2;
        AddProduct<T>(scores[2 * chunk + half], queries_[4 * group + step], keys[half][2 * step],
                      keys[half][2 * step + 1]);
      }
    }
    if (seen_by_all < kChunks * kChunkTokens) {
      FD_UNROLL
      for (int i = 0; i < 8 * kChunks; ++i) {
        if (ChannelOf(i / 4) + i % 2 >= seen[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    Weigh(scores);
    FD_UNROLL
    for (int part = 0; part < kChunks * kGroups; ++part) {
      const int chunk = part / kGroups, group = part % kGroups;
      const float (&early)[4] = scores[2 * chunk], (&late)[4] = scores[2 * chunk + 1];
      const uint32_t weights[4] = {PackPair<T>(early[0], early[1]), PackPair<T>(early[2], early[3]),
                                   PackPair<T>(late[0], late[1]), PackPair<T>(late[2], late[3])};
      Fragments values;
      Chunk::template Read<true>(chunks + chunk * Chunk::kBytes, group, values);
      FD_UNROLL
      for (int column = 0; column < 8; ++column) {
        AddProduct<T>(outputs_[8 * group + column], weights, values[0][column], values[1][column]);
      }
    }
  }

  // Turns the scores into weights under the new maximum.
  template <int kColumns>
  FD_DEVICE void Weigh(float (&scores)[kColumns][4]) {
    float largest[2];
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float best = -INFINITY;
      FD_UNROLL
      for (int i = 0; i < 2 * kColumns; ++i) best = fmaxf(best, scores[i / 2][2 * own + i % 2]);
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
      largest[own] = fmaxf(largest_[own], best * job_.scale);
    }
    if (__any_sync(kAllLanes, largest[0] != largest_[0] || largest[1] != largest_[1])) {
      FD_UNROLL
      for (int own = 0; own < 2; ++own) {
        const float decay = PowerOfTwo(largest_[own] - largest[own]);
        largest_[own] = largest[own];
        sums_[own] *= decay;
        FD_UNROLL
        for (int i = 0; i < kSize / 4; ++i) outputs_[i / 2][2 * own + i % 2] *= decay;
      }
    }
    FD_UNROLL
    for (int i = 0; i < 4 * kColumns; ++i) {
      // Not fused: the largest score must round as it did above, or a huge one would overflow.
      float& score = scores[i / 4][i % 4];
      score = PowerOfTwo(score * job_.scale - largest[i / 2 % 2]);
      sums_[i / 2 % 2] += score;
    }
  }

  static constexpr int kGroups = kSize / kGroupChannels;
  const AttentionJob& job_;
  const HeadWork& work_;
  const int first_row_;
  uint32_t queries_[kSize / 16][4];
  float outputs_[kSize / 8][4] = {}, largest_[2] = {kNoScore, kNoScore}, sums_[2] = {};
};

}  // namespace fd
