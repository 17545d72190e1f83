// A warp's 16 query rows, with the state of their online softmax and their output in registers.
// Lane 4g + t has a share of rows g and g + 8, which are its rows 0 and 1.
#pragma once

#include "attention/kv_pipeline.cuh"
#include "attention/paged_attention.h"

namespace fd {

constexpr int kTileRows = 16;

template <typename T, int kSize>
class QueryTile {
 public:
  FD_DEVICE QueryTile(const AttentionJob& job, const HeadWork& work, int first_row)
      : job_(job), work_(work), first_row_(first_row) {}

  // Attends to the head's steps from `first` up to `end`, where the 4-bit steps come first. The threads that
  // share `stages` hold rows up to `last_row`, and take every `stride`-th step from `first + offset` on.
  template <int kInt4Chunks, int kChunks, int kThreads, int kBytes>
  FD_DEVICE void Attend(int last_row, int first, int end, int offset, int stride, char* stages) {
    const auto load_queries = [this] { LoadQueries(); };
    const int int4_part = work_.int4_part.length, int4_steps = StepsFor(int4_part, kInt4Chunks);
    const int plain = work_.LimitOf(last_row), plain_steps = StepsFor(plain, kChunks);
    StreamChunks<Int4Chunk<T, kSize>, kInt4Chunks, kThreads, kBytes>(
        job_, work_.int4_part, int4_part, {first + offset, Min(end, int4_steps), stride}, stages,
        load_queries, [&](const char* chunks, int token) {
          if (first_row_ >= work_.rows) return;
          AttendToChunks<Int4Chunk<T, kSize>, kInt4Chunks>(chunks, int4_part - token,
                                                           {int4_part - token, int4_part - token});
        });
    const int least = work_.LimitOf(first_row_), most = work_.LimitOf(first_row_ + kTileRows - 1);
    const int limits[2] = {work_.LimitOf(RowOf(0)), work_.LimitOf(RowOf(1))};
    StreamChunks<PlainChunk<T, kSize>, kChunks, kThreads, kBytes>(
        job_, work_.plain, plain,
        {Max(first - int4_steps, 0) + offset, Min(end - int4_steps, plain_steps), stride}, stages,
        load_queries, [&](const char* chunks, int token) {
          if (first_row_ >= work_.rows || token >= most) return;
          AttendToChunks<PlainChunk<T, kSize>, kChunks>(chunks, least - token,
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
  FD_DEVICE void AttendToChunks(const char* chunks, int seen_by_all, const int (&seen)[2]) {
    float scores[2 * kChunks][4] = {};
    FD_UNROLL
    for (int part = 0; part < kChunks * kGroups; ++part) {
      const int chunk = part % kChunks, group = part / kChunks;
      Fragments keys;
      Chunk::template Read<false>(chunks + chunk * Chunk::kBytes, group, keys);
      FD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2, step = i / 2;
        MmaAccumulate<T>(scores[2 * chunk + half], queries_[4 * group + step], keys[half][2 * step],
                         keys[half][2 * step + 1]);
      }
    }
    if (seen_by_all < kChunks * kChunkTokens) {
      FD_UNROLL
      for (int i = 0; i < 8 * kChunks; ++i) {
        if (ChannelOf(i / 4) + i % 2 >= seen[i / 2 % 2]) scores[i / 4][i % 4] = -INFINITY;
      }
    }
    UpdateOnlineSoftmax(scores);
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
        MmaAccumulate<T>(outputs_[8 * group + column], weights, values[0][column], values[1][column]);
      }
    }
  }

  // Raises the running maximum, rescales the sums and outputs, and turns the scores into weights.
  template <int kColumns>
  FD_DEVICE void UpdateOnlineSoftmax(float (&scores)[kColumns][4]) {
    float largest[2];
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float best = -INFINITY;
      FD_UNROLL
      for (int i = 0; i < 2 * kColumns; ++i) best = fmaxf(best, scores[i / 2][2 * own + i % 2]);
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 1));
      best = fmaxf(best, __shfl_xor_sync(kAllLanes, best, 2));
      largest[own] = fmaxf(largest_[own], __fmul_rn(best, job_.scale));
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
      // The product must round as the maximum did above. With a fused multiply-add, a huge score would
      // overflow.
      float& score = scores[i / 4][i % 4];
      score = PowerOfTwo(__fmul_rn(score, job_.scale) - largest[i / 2 % 2]);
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
