// Chunks of FastDeploy's quantised caches, for StreamChunks. Their codes are laid out so that each word of an
// `ldmatrix` unpacks into tensor-core operands.
//
// Scales that do not depend on the token stay out of the loop: the keys' go into the queries, and the values'
// into the result. The products are then in float16, whatever the model's dtype, since an integer code is a
// subnormal float16 as it is. So one instruction unpacks two codes.
#pragma once

#include "attention/kv_pipeline.cuh"
#include "kv_cache/quantized.h"

namespace fd {

template <typename T, CacheFormat kFormat>
struct QuantizedChunk : ChunkOfPool {
  static constexpr bool kIsInt4 = kFormat == CacheFormat::kInt4;
  static constexpr bool kHasTokenScales = kFormat == CacheFormat::kBlockwiseFp8;
  static constexpr bool kHasHeadScales = !kHasTokenScales, kFollowsPacked = false;
  using Operand = std::conditional_t<kHasHeadScales, Half, T>;
  // A number is operand * unit or, with head scales, (operand * unit - kCodeOfZero - zero point) * scale.
  static constexpr float kCodeOfZero = kIsInt4 ? 8 : kFormat == CacheFormat::kInt8 ? 128 : 0;
  static constexpr bool kHasZeroPoints = kIsInt4;
  // `octet` counts runs of eight keys, or of eight channels of the values. The odd ones are high nibbles.
  static FD_DEVICE constexpr float UnitOf(int octet) {
    if (kHasTokenScales) return std::is_same_v<T, Half> ? 1 : 0x1p56f;
    return kCodeOfZero == 0 ? 0x1p8f : kIsInt4 && octet % 2 ? 0x1p20f : 0x1p24f;
  }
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

  // `slice` counts the chunk's runs of 16 tokens. With head scales, the lane's two registers for a product's
  // entries 2t, 2t + 1, 2t + 8 and 2t + 9 hold the first and third, and then the second and fourth.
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
            words[word] >> 8 * pair & 0x000f000f << 4 * nibble;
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
              kFormat == CacheFormat::kInt8 ? __byte_perm(words[word], 0, pair ? 0x4341 : 0x4240)
                                            : Fp8Pair(words[word], pair);
        }
      }
    }
    if constexpr (kHasTokenScales)
      ApplyTokenScales<kValues>(chunk + kScalesAt + kValues * Scales::kBytes, slice, to);
  }

 private:
  static FD_DEVICE uint32_t Fp8Pair(uint32_t word, int pair) {
    const uint32_t bytes = kHasHeadScales ? (pair ? 0xb391 : 0xa280) : (pair ? 0xb3a2 : 0x9180);
    uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "r"(bytes));
    // With the fields in place, only the exponent's bias is wrong. The code of NaN becomes a finite number.
    return std::is_same_v<Operand, Half> ? sign_extended << 7 & 0xbf80bf80 : sign_extended << 4 & 0x87f087f0;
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
      // The bias is short by 2^8 in float16. Of bfloat16's 2^120, the scale has room for 2^64.
      const uint32_t factors = MultiplyPairs<T>(pair, std::is_same_v<T, Half> ? 0x5c005c00 : 0x5f805f80);
      FD_UNROLL
      for (uint32_t& both : numbers[half]) both = MultiplyPairs<T>(both, factors);
    }
  }
};

}  // namespace fd
