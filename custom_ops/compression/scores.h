// What the ops that score a paged cache's tokens share. A higher score means keep.
#pragma once

#include "compression/limits.h"
#include "compression/tuning.h"
#include "kv_cache/stored.h"
#include "primitives/divisor.h"

namespace fd {

// An item is a (slot, KV head).
struct ScoreJob : StoredTokens {
  int64_t length;
  Cube<float> scores;
  Divisor by_heads;

  FD_HD int64_t items() const { return tables.count * heads(); }
  // A head ends after `length` tokens, if not before.
  FD_HD StoredHead HeadAt(int item) const {
    StoredHead head = HeadOf(by_heads.Quotient(item), by_heads.Remainder(item));
    head.int4_part.length = Min(head.int4_part.length, length);
    head.plain.length = Min(head.plain.length, length - head.int4_part.length);
    return head;
  }

  // Checks the arguments before the result is allocated.
  int64_t CheckedLength(const Device&) const {
    CheckPlain();
    CheckInt4(head_size());
    CheckScoreCount("length", items(), length);
    return length;
  }
};

template <typename Op>
void DeclareLength(Declare<Op>& op) {
  op.Arg("length", &Op::length, "N", "The scores' width. Later tokens are ignored.").Range(0, kMaxHeadTokens);
}

template <typename Op>
void DeclareScores(Declare<Op>& op) {
  op.Size("N", &Op::CheckedLength)
      .Result("scores", &Op::scores, "[B, H, N]", "Places past a head's length hold -inf.");
}

}  // namespace fd
