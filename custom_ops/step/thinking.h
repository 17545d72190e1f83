// The rules that end a reasoning model's thinking, one token at a time.
#pragma once

#include "step/tokens.h"

namespace fd {

// What a thinking limit does with one token. `over` is how far the token is past the limit.
struct ThinkingStep {
  int32_t status;
  bool forces = false;
  int64_t token = 0;
  bool clears_stop = false;
};

// Ends the thinking with one token. Status 0 is thinking, 1 closing and 2 done.
struct ThinkingLimitV1 {
  Span<bool> stop;
  Span<const int64_t> end_ids;
  int64_t think_end_id;

  FD_HD ThinkingStep Step(int32_t status, int64_t over, int64_t token) const {
    if (status == 0 && over >= 0) return {2, true, think_end_id};
    if (status == 0 && Contains(end_ids, token)) return {2, true, think_end_id, true};
    return {(status == 0 || status == 1) && token == think_end_id ? 2 : status};
  }
  FD_HD void ClearStop(int64_t slot) const { stop[slot] = false; }
};

// Ends it with line break, end, line break, line break. Status 0 is thinking, 1 injecting and 3 done.
struct ThinkingLimitV2 {
  Span<const bool> stop;
  int64_t think_end_id;
  int64_t line_break_id;

  FD_HD ThinkingStep Step(int32_t status, int64_t over, int64_t token) const {
    if ((status == 0 || status == 1) && InRange(over, 4)) {
      return {over == 3 ? 3 : 1, true, over == 1 ? think_end_id : line_break_id};
    }
    return {status == 2 || (status == 0 && token == think_end_id) ? 3 : status};
  }
  FD_HD void ClearStop(int64_t) const {}
};

}  // namespace fd
