// A multi-stage `cp.async` pipeline that streams a head's keys and values through shared memory to the tensor
// cores, in chunks of 16 tokens.
// Places outside the tokens are zeroed, since a weight of 0 would not cancel a stale NaN.
#pragma once

#include "attention/tuning.h"
#include "attention/visibility.h"
#include "kv_cache/int4.h"
#include "primitives/exponential.h"
#include "primitives/mma.cuh"

namespace fd {

constexpr int kChunkShift = 4, kChunkTokens = 1 << kChunkShift;
static_assert(kChunkTokens <= kMinBlockSize);

// 64 channels of a chunk's keys or values: [which 8 tokens][which 8 channels].
using Fragments = uint32_t[2][8];

// Lane 4g + t passes rows g and g + 8 of a tile of 16. Channels from `size` on are zeros.
template <int kSize, typename T>
FD_DEVICE void LoadQueryFragments(const T* upper, const T* lower, bool is_aligned,
                                  uint32_t (&to)[kSize / 16][4], int size = kSize) {
  const auto load = [&](const auto& pair_at) {
    FD_UNROLL
    for (int i = 0; i < kSize / 4; ++i)
      to[i / 4][i % 4] =
          i / 2 * 8 < size ? pair_at((i % 2 ? lower : upper) + threadIdx.x % 4 * 2 + i / 2 * 8) : 0;
  };
  if (is_aligned) {
    load([](const T* pair) { return *reinterpret_cast<const uint32_t*>(pair); });
  } else {
    load([](const T* pair) { return pair[0].bits | uint32_t{pair[1].bits} << 16; });
  }
}

// A chunk of one pool, whose rows are kPitch bytes apart there. Its 16-byte pieces are XOR-swizzled, so that
// `ldmatrix` has no bank conflicts.
template <int kRowBytes, int kRows = kChunkTokens, int kPitch = kRowBytes>
struct SwizzledRows {
  static constexpr int kBytes = kRows * kRowBytes, kRowPieces = kRowBytes / 16;

  static FD_DEVICE int OffsetOf(int piece) {
    if constexpr (kRowPieces < 2) return 16 * piece;
    return 16 * (piece ^ (piece / Max(kRowPieces, 8) & Min(kRowPieces, 8) - 1));
  }
  static FD_DEVICE int OffsetOf(int row, int column) { return OffsetOf(row * kRowPieces + column); }

  template <bool kTransposed>
  static FD_DEVICE void ReadGroup(const char* rows, int group, Fragments& to) {
    const int lane = threadIdx.x % kWarp, own = OffsetOf(lane % 8, lane / 8);
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, column = i % 2 * 4;
      const int offset = (own ^ 16 * column) + 16 * (8 * half * kRowPieces + 8 * group);
      LoadMatrices<kTransposed>(rows + offset, &to[half][column]);
    }
  }

  // Other rows become zeros, but for those that share a piece with the first.
  template <int kThreads, bool kIsAligned>
  static FD_DEVICE void Load(char* to, const void* pool, int64_t first_row, KeyRange rows) {
    const auto bytes_at = [&](uint32_t own, uint32_t first) {
      if constexpr (kRowPieces > 0) {
        const uint32_t loaded = ((1u << rows.end) - 1) & ~0u << rows.first;
        return loaded >> own / kRowPieces >> first / kRowPieces & 1 ? 16 : 0;
      } else {
        const int at = 16 * (own + first);
        return at + 16 <= rows.first * kRowBytes ? 0 : Min(Max(rows.end * kRowBytes - at, 0), 16);
      }
    };
    LoadPieces<kThreads, kIsAligned>(to, static_cast<const char*>(pool) + first_row * kPitch, bytes_at);
  }

  template <int kThreads, bool kIsAligned>
  static FD_DEVICE void LoadAll(char* to, const char* from, bool exists) {
    LoadPieces<kThreads, kIsAligned>(to, from, [&](int, int) { return exists ? 16 : 0; });
  }

 private:
  static FD_DEVICE int SourceOf(int at) {
    return kPitch == kRowBytes ? at : at / kRowBytes * kPitch + at % kRowBytes;
  }

  // `bytes_at(a, b)` says how much of piece a + b is copied. `b` starts a row.
  template <int kThreads, bool kIsAligned, typename BytesAt>
  static FD_DEVICE void LoadPieces(char* to, const char* from, const BytesAt& bytes_at) {
    const int rank = threadIdx.x % kThreads;
    if constexpr (kIsAligned) {
      const char* own = from + SourceOf(16 * rank);
      // Else the compiler adds the constants to the rank, and not to the instructions.
      asm("" : "+l"(own));
      FD_UNROLL
      for (int first = 0; first < kBytes / 16; first += kThreads) {
        if (kBytes / 16 < kThreads && rank >= kBytes / 16) break;
        // The swizzle is linear over XOR, so all but the rank's part is a constant.
        char* const piece = to + (OffsetOf(rank) ^ OffsetOf(first) % 128) + 16 * first;
        CopyAsync(piece, own + SourceOf(16 * first), bytes_at(rank, first));
      }
    } else {
#pragma unroll 1
      for (int at = rank; at < kBytes; at += kThreads)
        to[OffsetOf(at / 16) + at % 16] = at % 16 < bytes_at(at / 16, 0) ? from[SourceOf(at)] : 0;
    }
  }
};

// The base of the chunks that need only their job to find their rows, and have all its channels.
struct ChunkOfPool {
  static constexpr bool kIsPadded = false;

  template <typename Job>
  static FD_DEVICE const Job& SourceOf(const Job& job, const HeadWork&) {
    return job;
  }
};

template <typename T, int kSize, bool kHasValues = true>
struct PlainChunk : ChunkOfPool {
  using Staged = SwizzledRows<2 * kSize>;
  static constexpr int kTokens = kChunkTokens, kBytes = (1 + kHasValues) * Staged::kBytes;
  static constexpr bool kHasHeadScales = false, kFollowsPacked = true;
  using Operand = T;
  static FD_DEVICE constexpr float UnitOf(int /*octet*/) { return 1; }

  template <int kThreads, bool kIsAligned, typename Job>
  static FD_DEVICE void Load(const Job& job, char* chunk, int64_t first_row, KeyRange rows) {
    Staged::template Load<kThreads, kIsAligned>(chunk, job.keys.data, first_row, rows);
    if (kHasValues)
      Staged::template Load<kThreads, kIsAligned>(chunk + Staged::kBytes, job.values.data, first_row, rows);
  }

  template <bool kValues>
  static FD_DEVICE void Read(const char* chunk, int group, Fragments& to, int /*slice*/ = 0) {
    Staged::template ReadGroup<kValues>(chunk + kValues * Staged::kBytes, group, to);
  }
};

// A reader that sets kMayScale gets the numbers over kUnit, which takes fewer instructions.
template <typename T, int kSize, bool kMayScale = false>
struct Int4Chunk {
  static constexpr bool kScales = kMayScale && std::is_same_v<T, BFloat16>;
  static constexpr float kUnit = kScales ? 0x1p80f : 1;
  static constexpr int kGroups = 2 * kSize / kGroupChannels;
  using Codes = SwizzledRows<2 * kGroupWords * kGroups>;
  using Ranges = SwizzledRows<4 * kGroups>;
  static constexpr int kTokens = kChunkTokens, kBytes = Codes::kBytes + Ranges::kBytes;

  template <int kThreads, bool kIsAligned, typename Job>
  static FD_DEVICE void Load(const Job& job, char* chunk, int64_t first_row, KeyRange rows) {
    Codes::template Load<kThreads, kIsAligned>(chunk, job.codes.data, first_row, rows);
    Ranges::template Load<kThreads, kIsAligned>(chunk + Codes::kBytes, job.ranges.data, first_row, rows);
  }

  template <bool kValues>
  static FD_DEVICE void Read(const char* chunk, int channel_group, Fragments& to, int /*slice*/ = 0) {
    // kBias is 1024 in float16 and 128 in bfloat16, where the last bit is worth 1. So putting a code in its
    // low bits and subtracting kBias converts the code exactly.
    constexpr uint32_t kBias = std::is_same_v<T, Half> ? 0x64006400 : 0x43004300, kOne = kPairOfOnes<T>;
    const int lane = threadIdx.x % kWarp, group = channel_group + kValues * kGroups / 2;
    const uint32_t* ranges = reinterpret_cast<const uint32_t*>(chunk + Codes::kBytes) + group;
    uint32_t words[4];
    LoadMatrices<kValues>(chunk + Codes::OffsetOf(lane / 16 * 8 + lane % 8, 2 * group + lane / 8 % 2), words);
    FD_UNROLL
    for (int half = 0; half < 2; ++half) {
      // A word holds two channels of one key, or one channel of two values.
      const int token = 8 * half + (kValues ? lane % 4 * 2 : lane / 4);
      const uint32_t low = ranges[token * kGroups], high = ranges[(token + kValues) * kGroups];
      const uint32_t scales = __byte_perm(low, high, 0x5410), minima = __byte_perm(low, high, 0x7632);
      // As bits of a subnormal number, a code of 1 is 2^-133 in a byte's lower half, and 2^-129 in its upper.
      const uint32_t raised[] = {TimesPowerOfTwo<53>(scales), TimesPowerOfTwo<49>(scales)};
      const uint32_t lowered = TimesPowerOfTwo<-80>(minima);
      FD_UNROLL
      for (int column = 0; column < 8; ++column) {
        const uint32_t word = words[2 * half + column / 4];
        if constexpr (kScales) {
          const uint32_t codes = word >> CodeShift(8 * column) / 8 * 8 & 0x000f000f << column % 2 * 4;
          to[half][column] = FmaPairs<T>(codes, raised[column % 2], lowered);
        } else {
          const uint32_t biased = MaskAndSet(word >> CodeShift(8 * column), 0x000f000f, kBias);
          to[half][column] = FmaPairs<T>(FmaPairs<T>(biased, kOne, kSignBits | kBias), scales, minima);
        }
      }
    }
  }

 private:
  template <int kPower>
  static FD_DEVICE uint32_t TimesPowerOfTwo(uint32_t pair) {
    return MultiplyPairs<BFloat16>(pair, (127 + kPower) * 0x00800080);
  }
};

FD_DEVICE int StepsFor(uint32_t tokens, int chunks_per_step) {
  return (tokens + chunks_per_step * kChunkTokens - 1) / (chunks_per_step * kChunkTokens);
}

// Every `stride`-th step from `first`, below `end`.
struct Steps {
  int first, end, stride;
};

// kThreads threads, a warp or the block, load each step's kChunks chunks of the head's `tokens`
// into kBytes at `stages`, several steps ahead. Each of them calls `on_start()` while the first loads are
// in flight, and then `use(chunks, first token)`.
template <typename Chunk, int kChunks, int kThreads, int kBytes, typename Job, typename OnStart, typename Use>
FD_DEVICE void StreamChunks(const Job& job, const PagedHead& head, KeyRange tokens, Steps steps, char* stages,
                            const OnStart& on_start, const Use& use) {
  constexpr int kStageBytes = kChunks * Chunk::kBytes,
                kStages = Min(kBytes / kStageBytes, int{kMostPipelineStages});
  static_assert(kStages >= 2);
  if (steps.first >= steps.end) return;
  const auto sync = [] { kThreads == kWarp ? __syncwarp() : __syncthreads(); };
  const auto token_at = [](int step, int chunk) { return (step * kChunks + chunk) * Chunk::kTokens; };

  // Each lane holds the address of one of the next 32 chunks, and prefetches the block-table entry for one of
  // the 32 after those.
  constexpr int kStepsAhead = kWarp / kChunks;
  const int lane = threadIdx.x % kWarp;
  const int end = Min(tokens.end, token_at(steps.end, 0));
  int own_token = token_at(steps.first + lane / kChunks * steps.stride, lane % kChunks);
  __builtin_assume(__isGlobal(head.blocks));
  const auto look_up = [&] { return own_token < end ? head.blocks[own_token >> head.shift] : -1; };
  int32_t next_block = look_up(), own_chunk = -1;

  int loading = steps.first, free_stage = 0, turn = 0;
  const auto load = [&] {
    if (turn == 0) {
      own_chunk = head.RowIn(next_block, own_token) >> kChunkShift;
      own_token += token_at(kStepsAhead * steps.stride, 0);
      next_block = look_up();
    }
    const auto load_chunk = [&](int chunk, auto is_aligned, bool is_whole) {
      const int32_t found = __shfl_sync(kAllLanes, own_chunk, turn + chunk);
      const auto row_of = [&](int token) {
        return Min(Max(token - token_at(loading, chunk), 0), int{Chunk::kTokens});
      };
      const KeyRange rows{row_of(tokens.first), found < 0 ? 0 : row_of(tokens.end)};
      Chunk::template Load<kThreads, is_aligned()>(job,
                                                   stages + free_stage * kStageBytes + chunk * Chunk::kBytes,
                                                   int64_t{is_whole ? found : Max(found, 0)} * kChunkTokens,
                                                   is_whole ? KeyRange{0, Chunk::kTokens} : rows);
    };
    // Decoding packed tokens, which start at 0, is bound by instruction issue. So its whole steps skip the
    // bounds checks.
    if (kChunks > 1 && kThreads == kWarp && job.has_aligned_pools && token_at(loading + 1, 0) <= end &&
        !__any_sync(kAllLanes, own_chunk < 0 && InRange(lane - turn, kChunks))) {
      FD_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) load_chunk(chunk, std::true_type{}, true);
    } else if (loading < steps.end && job.has_aligned_pools) {
      FD_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) load_chunk(chunk, std::true_type{}, false);
    } else if (loading < steps.end) {
#pragma unroll 1
      for (int chunk = 0; chunk < kChunks; ++chunk) load_chunk(chunk, std::false_type{}, false);
    }
    turn = (turn + kChunks) % kWarp;
    CommitCopies();
    loading += steps.stride;
    free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
  };

#pragma unroll 1
  for (int stage = 1; stage < kStages; ++stage) load();
  on_start();
  for (int step = steps.first; step < steps.end; step += steps.stride) {
    AwaitCopies<kStages - 2>();
    sync();
    load();
    // The stages are a ring, so the next one to be free is the oldest.
    use(stages + free_stage * kStageBytes, token_at(step, 0));
  }
  sync();
}

}  // namespace fd
