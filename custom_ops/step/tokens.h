// Token rules that the plain and the speculative step share.
#pragma once

#include "runtime/collectives.h"
#include "runtime/views.h"

namespace fd {

FD_HD bool Contains(Span<const int64_t> ids, int64_t token) {
  bool found = false;
  for (int64_t i = 0; i < ids.size; ++i) found |= ids[i] == token;
  return found;
}

struct Verdict {
  int64_t emitted;
  bool stops;
};

// Where a slot's run of verified tokens must end.
struct RunLimits {
  Span<const int64_t> end_ids;
  int64_t allowed;  // The token that reaches this count becomes the first end token.
  bool keeps_end_token_at_limit = false;

  // Writes `token_at(i)` for i below `length`, up to the first token that stops the slot.
  template <typename Team, typename TokenAt>
  FD_HD Verdict Emit(const Team& team, int64_t length, const TokenAt& token_at, Span<int64_t> to) const {
    const int64_t end = end_ids[0];
    const int64_t last = FirstWhere(
        team, length, [&](int64_t i) { return i + 1 >= allowed || Contains(end_ids, token_at(i)); });
    const int64_t emitted = Min(last + 1, length);
    for (int64_t i = team.rank(); i < emitted; i += Team::kSize) {
      const int64_t token = token_at(i);
      const bool is_cut = i + 1 >= allowed && !(keeps_end_token_at_limit && Contains(end_ids, token));
      to[i] = is_cut ? end : token;
    }
    return {emitted, last < length};
  }
};

// Whether the first `length` tokens of a text end with `sequence[0:size]`. `matches(i, token)` says whether
// the text's i-th token is `token`.
template <typename Matches>
FD_HD bool EndsWith(int64_t length, const Matches& matches, Span<const int64_t> sequence, int64_t size) {
  if (size <= 0 || size > length || size > sequence.size) return false;
  for (int64_t i = size - 1; i >= 0; --i) {
    if (!matches(length - size + i, sequence[i])) return false;
  }
  return true;
}

}  // namespace fd
