// A warp's 16 query rows, with the state of their online softmax and their output in registers.
// Lane 4g + t has a share of rows g and g + 8, which are its rows 0 and 1.
#pragma once

#include "attention/kv_pipeline.cuh"
#include "attention/results.cuh"

namespace fd {

constexpr int kTileRows = 16;

// The steps of `step_tokens` that cover a head's packed tokens, `packed_step_tokens` at a time, and then
// `keys`. A head with packed tokens sees all its keys from the first.
FD_DEVICE Steps StepsOver(const HeadWork& work, KeyRange keys, uint32_t packed_step_tokens,
                          uint32_t step_tokens) {
  const int first = keys.first / step_tokens;
  const int packed = (work.int4_part.length + packed_step_tokens - 1) / packed_step_tokens;
  return {first, Max<int, int>(packed + (keys.end + step_tokens - 1) / step_tokens, first), 1};
}

// The keys have kSize channels, and the warp kValueSize of the values'.
template <typename T, int kSize, typename Chunk, int kValueSize = kSize>
class QueryTile {
 public:
  FD_DEVICE QueryTile(const AttentionJob& job, const HeadWork& work, int first_row)
      : job_(job), work_(work), first_row_(first_row) {}

  // Attends to some of StepsOver's steps. The threads that share `stages` see no key outside `keys`. They
  // take every `steps.stride`-th step from `steps.first + offset` on.
  template <int kInt4Chunks, int kChunks, int kThreads, int kBytes>
  FD_DEVICE void Attend(KeyRange keys, Steps steps, int offset, char* stages) {
    int int4_steps = 0;
    if constexpr (Chunk::kFollowsPacked) {
      int4_steps = StepsFor(work_.int4_part.length, kInt4Chunks);
      const Steps own{steps.first + offset, Min(steps.end, int4_steps), steps.stride};
      if (own.first < own.end) AttendToPacked<kInt4Chunks, kThreads, kBytes>(own, stages);
    }
    constexpr int kStepTokens = kChunks * Chunk::kTokens;
    Reach reach;
    const auto start = [&] {
      LoadQueries();
      reach = ReachOfWarp(job_.visibility.ReachOf(work_, first_row_ + threadIdx.x % kTileRows));
    };
    const int end = Min(steps.end - int4_steps, StepsFor(keys.end, kStepTokens / kChunkTokens));
    StreamChunks<Chunk, kChunks, kThreads, kBytes>(
        Chunk::SourceOf(job_, work_), work_.paged, keys,
        {Max(steps.first - int4_steps, 0) + offset, end, steps.stride}, stages, start,
        [&](const char* chunks, int token) {
          if (first_row_ >= work_.rows || token >= reach.any.end) return;
          AttendToChunks<Chunk, kChunks>(chunks, reach.every.Holds(token, kStepTokens),
                                         [&](int row) { return job_.visibility.BitsOf(work_, row, token); });
        });
  }

  // For each live row, calls `on_row(row, largest score, sum of weights)` in four lanes. That returns a
  // function, which gets `(channel, its weighted sum, the next channel's)` for the lane's channels.
  template <typename OnRow>
  FD_DEVICE void Finish(const OnRow& on_row) {
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float largest = largest_[own];
      if constexpr (Chunk::kHasHeadScales) largest -= job_.sinks ? ShiftOfScores(own) : 0;
      if (RowOf(own) >= work_.rows) continue;
      const auto on_pair = on_row(RowOf(own), largest, sums_[2 * own]);
      FD_UNROLL
      for (int column = 0; column < kValueSize / 8; ++column) {
        on_pair(ChannelOf(column), outputs_[column][2 * own], outputs_[column][2 * own + 1]);
      }
    }
  }

  // Stores the rows in the result, or else from row `partial` of the Partials on, which have kAllValues
  // channels. The warp's own start at `first_channel`.
  template <int kAllValues = kValueSize>
  FD_DEVICE void Store(bool has_sink, const Partials& partials, int partial, int first_channel = 0) {
    Finish([&](int row, float largest, float sum) {
      const Normalization norm(largest, sum, has_sink ? job_.SinkOf<T>(work_, row) : -INFINITY);
      const int own = partial + row - first_row_;
      if (partial >= 0 && first_channel == 0 && threadIdx.x % 4 == 0) partials.log_sums[own] = norm.log_sum;
      return [=, &partials, output = job_.OutputOf(work_, row)](int channel, float x, float y) {
        channel += first_channel;
        x = AverageOfValues(job_, work_.head, channel, x * norm.factor, norm.key_share);
        y = AverageOfValues(job_, work_.head, channel + 1, y * norm.factor, norm.key_share);
        if (partial < 0) return StorePair<T>(job_, output, channel, x, y);
        *reinterpret_cast<float2*>(partials.averages + own * kAllValues + channel) = {x, y};
      };
    });
  }

  // Turns an average of what the chunks hold into one of values. The keys have `key_share` of all weight.
  static FD_DEVICE float AverageOfValues(const AttentionJob& job, int head, int channel, float average,
                                         float key_share) {
    if constexpr (Chunk::kHasHeadScales) {
      const float code =
          average * Chunk::UnitOf(channel / 8) - key_share * ZeroOf(job.value_side, head, channel);
      return code * job.value_side.scales.At<T>(head, channel);
    } else {
      return average * Chunk::UnitOf(0);
    }
  }

 private:
  using Operand = typename Chunk::Operand;

  static FD_DEVICE float ZeroOf(const Dequantization& side, int head, int channel) {
    return Chunk::kCodeOfZero + (Chunk::kHasZeroPoints ? side.zero_points.At<T>(head, channel) : 0);
  }

  FD_DEVICE int RowOf(int own) const { return first_row_ + threadIdx.x % kWarp / 4 + 8 * own; }
  static FD_DEVICE int ChannelOf(int column) { return 8 * column + threadIdx.x % 4 * 2; }

  // It comes before any other tokens.
  template <int kChunks, int kThreads, int kBytes>
  FD_DEVICE void AttendToPacked(Steps steps, char* stages) {
    using Packed = Int4Chunk<T, kSize, true>;
    const int length = work_.int4_part.length;
    scales_[0] = scales_[1] = job_.scale * Packed::kUnit;
    StreamChunks<Packed, kChunks, kThreads, kBytes>(
        job_, work_.int4_part, {0, length}, steps, stages, [&] { LoadQueries(); },
        [&](const char* chunks, int token) {
          if (first_row_ >= work_.rows) return;
          AttendToChunks<Packed, kChunks>(chunks, token + kChunks * kChunkTokens <= length,
                                          [&](int) { return KeyRange::LowBits(length - token); });
        });
    scales_[0] = scales_[1] = job_.scale;
    FD_UNROLL
    for (int i = 0; i < kSize / 2; ++i) outputs_[i / 4][i % 4] *= Packed::kUnit;
  }

  // Rows past the last repeat it.
  FD_DEVICE void LoadQueries() {
    const auto query = [&](int own) { return job_.QueryOf<T>(work_, Min(RowOf(own), work_.rows - 1)); };
    LoadQueryFragments<kSize>(query(0), query(1), job_.has_aligned_queries, queries_,
                              Chunk::kIsPadded ? job_.head_size() : kSize);
    if constexpr (Chunk::kHasHeadScales) FoldKeyScales();
  }

  // The lane's channel for entry `i` of a row of the queries, in the order that they have after
  // FoldKeyScales.
  static FD_DEVICE int FoldedChannelOf(int i) { return ChannelOf(i / 4 * 2 + i % 2) + i / 2 % 2; }
  FD_DEVICE uint32_t& PairOf(int own, int i) { return queries_[i / 4][i / 2 % 2 * 2 + own]; }

  // Multiplies the queries by the keys' scales, and brings each row into float16's range. One scale for the
  // whole head costs no rounding.
  FD_DEVICE void FoldKeyScales() {
    const HeadScales& scales = job_.key_side.scales;
    const float first = fabsf(scales.At<T>(work_.head, 0)), head_scale = first > 0x1p-100f ? first : 1;
    const float inverse = __frcp_rn(head_scale);
    float ratios[kSize / 4];
    if (scales.channel_step == 0) {
      FD_UNROLL
      for (float& ratio : ratios) ratio = scales.At<T>(work_.head, 0) * inverse;
    } else {
      const T* const own = scales.Of<T>(work_.head) + FoldedChannelOf(0);
      FD_UNROLL
      for (int i = 0; i < kSize / 4; ++i)
        ratios[i] = ToFloat(own[FoldedChannelOf(i) - FoldedChannelOf(0)]) * inverse;
    }
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float numbers[kSize / 4], largest = 0x1p-100f;
      FD_UNROLL
      for (int i = 0; i < kSize / 4; ++i) {
        const uint16_t bits = PairOf(own, i / 4 * 4 + i % 2 * 2) >> i / 2 % 2 * 16;
        numbers[i] = ToFloat(T{bits}) * ratios[i];
        largest = fmaxf(largest, fabsf(numbers[i]));
      }
      const float unit = BitCast<float>(BitCast<uint32_t>(LargestOfQuad(largest)) & 0x7f800000) * 0x1p-13f;
      const float factor = __frcp_rn(unit);
      FD_UNROLL
      for (int i = 0; i < kSize / 4; i += 2)
        PairOf(own, i) = PackPair<Half>(numbers[i] * factor, numbers[i + 1] * factor);
      scales_[own] = job_.scale * head_scale * (unit * Chunk::UnitOf(0));
    }
  }

  // The codes of zero raise all of a row's scores by this much, which matters only beside a sink.
  FD_DEVICE float ShiftOfScores(int own) {
    float shift = 0;
    FD_UNROLL
    for (int i = 0; i < kSize / 4; ++i) {
      const uint16_t bits = PairOf(own, i) >> i % 2 * 16;
      shift += ToFloat(Half{bits}) * ZeroOf(job_.key_side, work_.head, FoldedChannelOf(i));
    }
    return SumOfQuad(shift) * (scales_[own] / Chunk::UnitOf(0));
  }

  // Unless every row sees all the tokens, `bits_of(row)` has a bit for each that the row sees.
  template <typename Kind, int kChunks, typename BitsOf>
  FD_DEVICE void AttendToChunks(const char* chunks, bool are_all_seen, const BitsOf& bits_of) {
    constexpr int kSlicesInChunk = Kind::kTokens / kChunkTokens, kSlices = kChunks * kSlicesInChunk;
    const auto chunk_with = [&](int slice) { return chunks + slice / kSlicesInChunk * Kind::kBytes; };
    float scores[2 * kSlices][4] = {};
    FD_UNROLL
    for (int part = 0; part < kSlices * kGroups; ++part) {
      const int slice = part % kSlices, group = part / kSlices;
      Fragments keys;
      Kind::template Read<false>(chunk_with(slice), group, keys, slice % kSlicesInChunk);
      FD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int half = i % 2, step = i / 2;
        MmaAccumulate<Operand>(scores[2 * slice + half], queries_[4 * group + step], keys[half][2 * step],
                               keys[half][2 * step + 1]);
      }
    }
    if constexpr (Chunk::kHasHeadScales) {
      FD_UNROLL
      for (int i = 0; i < 8 * kSlices; ++i) scores[i / 4][i % 4] *= Chunk::UnitOf(i / 4) / Chunk::UnitOf(0);
    }
    if (!are_all_seen) {
      FD_UNROLL
      for (int own = 0; own < 2; ++own) {
        const uint64_t bits = bits_of(RowOf(own)) >> ChannelOf(0);
        FD_UNROLL
        for (int i = 0; i < 4 * kSlices; ++i) {
          if (!(bits >> (i / 2 * 8 + i % 2) & 1)) scores[i / 2][2 * own + i % 2] = -INFINITY;
        }
      }
    }
    UpdateOnlineSoftmax(scores);
    FD_UNROLL
    for (int part = 0; part < kSlices * kValueGroups; ++part) {
      const int slice = part / kValueGroups, group = part % kValueGroups;
      const float (&early)[4] = scores[2 * slice], (&late)[4] = scores[2 * slice + 1];
      uint32_t weights[4];
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = i % 2 * 2, second = i / 2;
        const float (&half)[4] = second ? late : early;
        weights[i] = Chunk::kHasHeadScales ? PackPair<Operand>(early[row + second], late[row + second])
                                           : PackPair<Operand>(half[row], half[row + 1]);
      }
      if (group == 0) MmaAccumulate<Operand>(sums_, weights, kPairOfOnes<Operand>, kPairOfOnes<Operand>);
      Fragments values;
      Kind::template Read<true>(chunk_with(slice), group, values, slice % kSlicesInChunk);
      FD_UNROLL
      for (int column = 0; column < 8; ++column) {
        MmaAccumulate<Operand>(outputs_[8 * group + column], weights, values[0][column], values[1][column]);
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
      largest[own] = fmaxf(largest_[own], __fmul_rn(LargestOfQuad(best), scales_[own]));
    }
    if (__any_sync(kAllLanes, largest[0] != largest_[0] || largest[1] != largest_[1])) {
      FD_UNROLL
      for (int own = 0; own < 2; ++own) {
        const float decay = PowerOfTwo(largest_[own] - largest[own]);
        largest_[own] = largest[own];
        sums_[2 * own] *= decay;
        FD_UNROLL
        for (int i = 0; i < kValueSize / 4; ++i) outputs_[i / 2][2 * own + i % 2] *= decay;
      }
    }
    FD_UNROLL
    for (int i = 0; i < 4 * kColumns; ++i) {
      // The product must round as the maximum did above. With a fused multiply-add, a huge score would
      // overflow.
      float& score = scores[i / 4][i % 4];
      score = PowerOfTwo(__fmul_rn(score, scales_[i / 2 % 2]) - largest[i / 2 % 2]);
    }
  }

  static constexpr int kGroups = kSize / kGroupChannels, kValueGroups = kValueSize / kGroupChannels;
  const AttentionJob& job_;
  const HeadWork& work_;
  const int first_row_;
  uint32_t queries_[kSize / 16][4] = {};
  float outputs_[kValueSize / 8][4] = {}, largest_[2] = {kNoScore, kNoScore};
  // The tensor cores add up the rounded weights, so that the codes of zero cancel exactly. Row i has entry
  // 2i.
  float sums_[4] = {};
  float scales_[2] = {job_.scale * Chunk::UnitOf(0), job_.scale * Chunk::UnitOf(0)};
};

}  // namespace fd
