// A token's mark says which of a request's lists hold it, and how often its history does.
#pragma once

#include "runtime/errors.h"
#include "runtime/views.h"

namespace fd {

using Mark = uint32_t;
constexpr Mark kBanned = 1u << 31, kEarlyEnd = 1u << 30, kInPrompt = 1u << 29, kCountMask = kInPrompt - 1;
constexpr Mark kOccurs = 1;
// A call with a logit bias takes the count's top bit for it.
constexpr Mark kBiased = kInPrompt / 2;

struct TokenList {
  Span<const int64_t> tokens;
  Mark flag;
};

// Calls `mark(token, flag)` for every `step`-th token. The last batch of loads is padded with the token -1.
template <typename MarkToken>
FD_HD void MarkEach(TokenList list, int64_t first, int64_t step, const MarkToken& mark) {
  constexpr int kInFlight = 8;
  for (int64_t i = first; i < list.tokens.size; i += kInFlight * step) {
    int64_t loaded[kInFlight];
    FD_UNROLL
    for (int j = 0; j < kInFlight; ++j)
      loaded[j] = i + j * step < list.tokens.size ? list.tokens[i + j * step] : -1;
    FD_UNROLL
    for (const int64_t token : loaded) mark(token, list.flag);
  }
}

// Returns the mark as it was.
FD_HD Mark AddMark(Mark& mark, Mark flag) {
#ifdef __CUDA_ARCH__
  return flag == kOccurs ? atomicAdd(&mark, 1) : atomicOr(&mark, flag);
#else
  const Mark before = mark;
  mark = flag == kOccurs ? mark + 1 : mark | flag;
  return before;
#endif
}

inline void CheckCountable(const char* argument, int64_t columns, Mark most = kCountMask) {
  if (columns <= most) return;
  throw ArgumentError(argument, "at most " + std::to_string(most) + " columns", std::to_string(columns));
}

}  // namespace fd
