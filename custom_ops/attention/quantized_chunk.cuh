// Chunks of FastDeploy's quantised caches, for StreamChunks. Their codes are laid out so that each word of an
// `ldmatrix` unpacks into tensor-core operands.
//
// A scale that does not depend on the token stays out of the loop: the keys' goes into the queries, and the
// values' into the result.
#pragma once

#include "attention/kv_pipeline.cuh"
#include "kv_cache/quantized.h"

namespace fd {

template <typename T, CacheFormat kFormat>
struct QuantizedChunk {
  static constexpr bool kIsInt4 = kFormat == CacheFormat::kInt4;
  static constexpr bool kHasTokenScales = kFormat == CacheFormat::kBlockwiseFp8;
  static constexpr bool kHasHeadScales = !kHasTokenScales, kHasZeroPoints = kIsInt4, kFollowsPacked = false;
  // The fewest tokens whose values fill whole 32-byte sectors.
  static constexpr int kTokens = kIsInt4 ? 64 : 32, kKeyBytes = kIsInt4 ? 64 : 128;
  using Keys = SwizzledRows<kKeyBytes, kTokens>;
  using Values = SwizzledRows<32, kTileChannels, kKeyBytes / 2>;
  using Scales = SwizzledRows<sizeof(T), kTokens>;
  static constexpr int kScalesAt = Keys::kBytes + Values::kBytes;
  static constexpr int kBytes = kScalesAt + 2 * kHasTokenScales * Scales::kBytes;

  // Stale codes are finite, so they need no zeroing.
  template <int kThreads, bool kIsAligned, typename Job>
  static FD_DEVICE void Load(const Job& job, char* chunk, int64_t first_row, KeyRange rows) {
    const bool exists = rows.end > 0;
    const int token = first_row % kTileTokens;
    const char* const tile = reinterpret_cast<const char*>(job.values.data) + (first_row - token) * kKeyBytes;
    Keys::template LoadAll<kThreads, kIsAligned>(
        chunk, reinterpret_cast<const char*>(job.keys.data) + first_row * kKeyBytes, exists);
    Values::template LoadAll<kThreads, kIsAligned>(chunk + Keys::kBytes, tile + token, exists);
    if constexpr (kHasTokenScales) {
      char* const scales = chunk + kScalesAt;
      Scales::template Load<kThreads, kIsAligned>(scales, job.key_side.token_scales, first_row, rows);
      Scales::template Load<kThreads, kIsAligned>(scales + Scales::kBytes, job.value_side.token_scales,
                                                  first_row, rows);
    }
  }

  // `slice` counts the chunk's runs of 16 tokens.
  template <bool kValues>
  static FD_DEVICE void Read(const char* chunk, int group, Fragments& to, int slice) {
    const int lane = threadIdx.x % kWarp, matrix = lane / 8;
    uint32_t words[4];
    const auto load = [&](int octet, int column) {
      const int row = 8 * octet + lane % 8;
      LoadMatrices<false>(
          chunk + (kValues ? Keys::kBytes + Values::OffsetOf(row, column) : Keys::OffsetOf(row, column)),
          words);
    };
    if constexpr (kIsInt4) {
      kValues ? load(8 * group + 2 * matrix + slice / 2, slice % 2)
              : load(2 * slice + matrix / 2, 2 * group + matrix % 2);
      FD_UNROLL
      for (int i = 0; i < 16; ++i) {
        const int word = i / 4, nibble = i % 2, pair = i / 2 % 2;
        (kValues ? to[pair][2 * word + nibble] : to[nibble][2 * word + pair]) =
            Int4Pair(words[word], pair, nibble);
      }
    } else {
      FD_UNROLL
      for (int half = 0; half < 2; ++half) {
        kValues ? load(8 * group + 4 * half + matrix / 2 * 2 + slice, matrix % 2)
                : load(2 * slice + matrix % 2, 4 * group + matrix / 2 * 2 + half);
        FD_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int word = i / 2, pair = i % 2;
          (kValues ? to[pair][4 * half + word] : to[half][i]) =
              kFormat == CacheFormat::kInt8 ? Int8Pair(words[word], pair) : Fp8Pair(words[word], pair);
        }
      }
    }
    if constexpr (kHasTokenScales)
      ApplyTokenScales<kValues>(chunk + kScalesAt + kValues * Scales::kBytes, slice, to);
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  static constexpr uint32_t kBias = kIntegerBias<T>, kOne = kPairOfOnes<T>;

  // Each of these converts the codes of a word's bytes 2 * pair and 2 * pair + 1, exactly.
  static FD_DEVICE uint32_t Int4Pair(uint32_t word, int pair, int nibble) {
    const uint32_t biased =
        MaskAndSet(__byte_perm(word, 0, 0x3120) >> (8 * pair + 4 * nibble), 0x000f000f, kBias);
    return FmaPairs<T>(biased, kOne, kSignBits | kBias | 0x00080008);
  }

  static FD_DEVICE uint32_t Int8Pair(uint32_t word, int pair) {
    const uint32_t biased = __byte_perm(word, kBias, pair ? 0x5352 : 0x5150);
    if (kIsHalf) return FmaPairs<T>(biased, kOne, kSignBits | kBias | 0x00800080);
    // bfloat16 has room for seven bits. The eighth chooses between subtracting 128 and 256.
    return FmaPairs<T>(biased & 0xff7fff7f, kOne, (biased & 0xff80ff80) ^ 0x80808080);
  }

  static FD_DEVICE uint32_t Fp8Pair(uint32_t word, int pair) {
    uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "r"(pair ? 0xb3a2 : 0x9180));
    // With the fields in place, only the exponent's bias is wrong.
    if (kIsHalf) return MultiplyPairs<T>(sign_extended << 7 & 0xbf80bf80, 0x5c005c00);
    return MultiplyPairs<T>(sign_extended << 4 & 0x87f087f0, 0x7b807b80);
  }

  template <bool kValues>
  static FD_DEVICE void ApplyTokenScales(const char* scales, int slice, Fragments& numbers) {
    const int lane = threadIdx.x % kWarp;
    FD_UNROLL
    for (int half = 0; half < 2; ++half) {
      // A register holds two channels of one key, or one channel of two values.
      const int token = kChunkTokens * slice + 8 * half;
      const uint32_t pair = kValues ? reinterpret_cast<const uint32_t*>(scales)[token / 2 + lane % 4]
                                    : reinterpret_cast<const uint16_t*>(scales)[token + lane / 4] * 0x10001u;
      FD_UNROLL
      for (uint32_t& both : numbers[half]) both = MultiplyPairs<T>(both, pair);
    }
  }
};

}  // namespace fd
