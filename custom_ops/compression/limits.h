// The limits on sizes that let this family's kernels count in 32 bits.
#pragma once

#include "kv_cache/paged.h"
#include "runtime/errors.h"

namespace fd {

constexpr int64_t kMaxScores = 2'000'000'000;
constexpr int64_t kMaxChannels = 1 << 14;

inline void CheckScoreCount(const char* argument, int64_t heads, int64_t length) {
  if (heads <= kMaxScores / Max(length, 1)) return;
  throw ArgumentError(argument, "at most " + std::to_string(kMaxScores) + " scores in all",
                      std::to_string(length) + " for each of " + std::to_string(heads) + " heads");
}

// `what` names the things that an axis counts, such as "tokens".
inline void CheckAxis(const char* argument, const char* what, int64_t size, int64_t least, int64_t most) {
  if (least <= size && size <= most) return;
  throw ArgumentError(argument, std::to_string(least) + " to " + std::to_string(most) + " " + what,
                      std::to_string(size));
}

// For a result that has a square matrix for each head.
inline void CheckMatrices(const char* argument, int64_t heads, int64_t channels) {
  CheckAxis(argument, "channels", channels, 1, kMaxChannels);
  CheckAxis(argument, "heads", heads, 0, INT32_MAX / (channels * channels));
}

}  // namespace fd
