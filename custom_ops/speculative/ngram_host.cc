#include "speculative/ngram.h"

#include "runtime/host.h"

namespace fd {

FD_VECTORIZED MatchRank SearchOnHost(const NgramQuery& query) {
  if (query.key.size == 0) return 0;
  const int64_t newest = query.newest();
  MatchRank best = 0;
  for (const bool is_prompt : {true, false}) {
    const int64_t* const text = query.Source(is_prompt).data;
    const int64_t limit = query.EndLimit(is_prompt);
    for (int64_t first = 0; first < limit; first += kNgramChunkTokens) {
      const int64_t last = Min(first + kNgramChunkTokens, limit);
      // A count, unlike a search, compiles to vector code.
      int64_t hits = 0;
      for (int64_t end = first; end < last; ++end) hits += text[end] == newest;
      if (hits == 0) continue;
      for (int64_t end = first; end < last; ++end) {
        if (text[end] == newest) best = query.Improve(best, is_prompt, end);
      }
      if (static_cast<int64_t>(best >> 32) == query.key.size) return best;
    }
  }
  return best;
}

}  // namespace fd
