// The n-gram lookup: where a slot's newest tokens occurred before. One pass serves all sizes, by taking the
// longest match that ends at each occurrence of the newest token.
#pragma once

#include "runtime/views.h"
#include "speculative/tuning.h"

namespace fd {

// Orders matches by size, then prompt before history, then leftmost first. 0 is no match.
using MatchRank = uint64_t;

struct NgramQuery {
  static constexpr int64_t kMaxColumns = INT32_MAX;
  Span<const int64_t> prompt, history;
  Span<const int64_t> key;  // The longest n-gram to try. It is empty if the slot takes no drafts.
  int64_t min_size = 1;

  FD_HD int64_t newest() const { return key[key.size - 1]; }
  FD_HD Span<const int64_t> Source(bool is_prompt) const { return is_prompt ? prompt : history; }
  // A match must leave a token to propose, so it ends before this column.
  FD_HD int64_t EndLimit(bool is_prompt) const { return Source(is_prompt).size - 1; }

  // The better of `best` and the match that ends at `end`, where the source holds the newest token.
  // A caller must go through the prompt before the history, and through each from the left.
  FD_HD MatchRank Improve(MatchRank best, bool is_prompt, int64_t end) const {
    const int64_t* const text = Source(is_prompt).data + end;
    const int64_t* const wanted = key.data + key.size - 1;
    const int64_t most = Min(key.size, end + 1), least = Max(min_size, static_cast<int64_t>(best >> 32) + 1);
    // Checking the farthest token that must match first keeps repetitive text cheap.
    if (least > most || text[1 - least] != wanted[1 - least]) return best;
    int64_t size = 1;
    while (size < most && text[-size] == wanted[-size]) ++size;
    return size < least ? best : MatchRank(size) << 32 | MatchRank{is_prompt} << 31 | (kMaxColumns - end);
  }

  FD_HD Span<const int64_t> TokensAfter(MatchRank match) const {
    if (match == 0) return {};
    return Source(match >> 31 & 1).Part(kMaxColumns - (match & kMaxColumns) + 1);
  }
};

MatchRank SearchOnHost(const NgramQuery& query);

#ifdef __CUDACC__

// The best match among every `step`-th end from `first` on.
FD_DEVICE MatchRank Search(const NgramQuery& query, uint32_t first, uint32_t step) {
  if (query.key.size == 0) return 0;
  const int64_t newest = query.newest();
  MatchRank best = 0;
  for (int source = 0; source < 2; ++source) {
    const bool is_prompt = source == 0;
    const int64_t* const text = query.Source(is_prompt).data;
    const uint32_t limit = Max(query.EndLimit(is_prompt), 0);
    for (uint32_t end = first; end < limit; end += kNgramLoads * step) {
      int64_t tokens[kNgramLoads];
      FD_UNROLL
      for (int j = 0; j < kNgramLoads; ++j)
        tokens[j] = end + j * step < limit ? text[end + j * step] : ~newest;
      unsigned hits = 0;
      FD_UNROLL
      for (int j = 0; j < kNgramLoads; ++j) hits |= (tokens[j] == newest) << j;
      for (; hits; hits &= hits - 1) best = query.Improve(best, is_prompt, end + (__ffs(hits) - 1) * step);
    }
  }
  return best;
}

#endif

}  // namespace fd
