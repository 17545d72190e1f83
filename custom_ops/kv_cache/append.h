// The first half of `append_attention`: rotates and normalises a batch's queries and keys, and writes its
// keys and values to FastDeploy's cache.
#pragma once

#include "kv_cache/quantized.h"
#include "kv_cache/table_check.h"

namespace fd {

// Codes are scattered one by one, so many threads share a quantised head, in pieces of this many channels.
// The rotated pairs must be a multiple of it.
constexpr int kQuantizedPiece = 2;

// Each slot's table of cosines, and `length` rows later its sines.
struct RotaryTables {
  const float* data = nullptr;
  int64_t slot_stride = 0, length = 1, width = 0, pairs = 0;
  bool is_interleaved = false;
};

// The keys or the values.
struct AppendedPool {
  void* data;
  HeadScales quant_scales;
  Dequantization dequantization;
};

// Qwen3's norms of each head, which come before the rotation. The gains have the dtype of the heads.
struct HeadNorms {
  Span<const AnyFloat> query_gains, key_gains;
  float head_epsilon;
};

// What a flash backend wants besides the cache: all heads as they are stored, together and apart.
struct SplitHeads {
  Rows<AnyFloat> all;
  TypedCube<AnyFloat> keys, values;  // Each slot's cached tokens come before its new ones.
  Span<const int32_t> key_starts;
};

struct AppendJob {
  ServedBatch batch;
  const int32_t* token_slots;
  Rows<const AnyFloat> qkv;
  Rows<AnyFloat> queries;  // Where the rotated ones go.
  bool zeroes_idle_queries;
  int head_size;
  RotaryTables rotary;
  const float *query_norm, *key_norm;  // Both or neither.
  float epsilon;
  CacheFormat format;
  AppendedPool pools[2];
  TableCheck check;
  HeadNorms head_norms;
  // The previous kernel is ours, and writes nothing of this job's but `qkv`.
  bool starts_early;
  SplitHeads split;
};

// A fault in the tables raises at once on the CPU, before any write. On a GPU it is deferred.
// On a GPU, the stream's next kernel may start early. It can then read all but the queries and the cache.
void AppendTokens(const Device& device, const AppendJob& job);

// Fills the rows of the split keys and values that AppendTokens does not: from the cache, or with zeros.
void GatherCachedTokens(const Device& device, const AppendJob& job);

}  // namespace fd
