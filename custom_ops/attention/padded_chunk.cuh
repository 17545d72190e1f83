// Chunks of 16-bit keys and values whose heads have any size up to the kernel's, and any pitch.
#pragma once

#include "attention/kv_pipeline.cuh"
#include "attention/paged_attention.h"

namespace fd {

struct PaddedSource {
  struct Side {
    const char* first;
    int64_t pitch;
    int bytes;
  } keys, values;
  bool has_aligned_pools;
};

// Without kValueSize, the values are in the keys, and each warp reads kLatentWarpValues of them.
constexpr int kLatentWarpValues = 128;

template <typename T, int kKeySize, int kValueSize>
struct PaddedChunk {
  using Keys = SwizzledRows<2 * kKeySize>;
  using Values = SwizzledRows<2 * kValueSize>;
  using Operand = T;
  static constexpr int kTokens = kChunkTokens, kBytes = Keys::kBytes + Values::kBytes;
  static constexpr bool kHasHeadScales = false, kFollowsPacked = false, kIsPadded = true;
  static FD_DEVICE constexpr float UnitOf(int /*octet*/) { return 1; }

  static FD_DEVICE PaddedSource SourceOf(const AttentionJob& job, const HeadWork& work) {
    const auto side_of = [&](const TypedCube<const AnyFloat>& side) {
      return PaddedSource::Side{reinterpret_cast<const char*>(job.RowIn<T>(side, work, 0)),
                                2 * job.PitchOf(side), 2 * static_cast<int>(side.width)};
    };
    return {side_of(job.keys), side_of(job.values), job.has_aligned_pools};
  }

  template <int kThreads, bool kIsAligned>
  static FD_DEVICE void Load(const PaddedSource& source, char* chunk, int64_t first_row, KeyRange rows) {
    LoadSide<Keys, kThreads, kIsAligned>(source.keys, chunk, first_row, rows);
    if constexpr (kValueSize > 0)
      LoadSide<Values, kThreads, kIsAligned>(source.values, chunk + Keys::kBytes, first_row, rows);
  }

  template <bool kValues>
  static FD_DEVICE void Read(const char* chunk, int group, Fragments& to, int /*slice*/) {
    if constexpr (!kValues) {
      Keys::template ReadGroup<false>(chunk, group, to);
    } else if constexpr (kValueSize > 0) {
      Values::template ReadGroup<true>(chunk + Keys::kBytes, group, to);
    } else {
      Keys::template ReadGroup<true>(chunk, threadIdx.x / kWarp * kLatentWarpValues / kGroupChannels + group,
                                     to);
    }
  }

 private:
  template <typename Staged, int kThreads, bool kIsAligned>
  static FD_DEVICE void LoadSide(const PaddedSource::Side& side, char* to, int64_t first_row, KeyRange rows) {
#pragma unroll 1
    for (uint32_t piece = threadIdx.x % kThreads; piece < Staged::kBytes / 16; piece += kThreads) {
      const int row = piece / Staged::kRowPieces, at = piece % Staged::kRowPieces * 16;
      const bool exists = rows.Holds(row, 1) && at < side.bytes;
      const char* const from = side.first + (exists ? (first_row + row) * side.pitch + at : 0);
      if constexpr (kIsAligned) {
        CopyAsync(to + Staged::OffsetOf(piece), from, 16 * exists);
      } else {
#pragma unroll 1
        for (int i = 0; i < 16; ++i) to[Staged::OffsetOf(piece) + i] = exists ? from[i] : 0;
      }
    }
  }
};

}  // namespace fd
