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
    if (status <= 0 && over >= 0) return {2, true, think_end_id};
    if (status <= 0 && Contains(end_ids, token)) return {2, true, think_end_id, true};
    return {status <= 1 && token == think_end_id ? 2 : status};
  }
  FD_HD void ClearStop(int64_t slot) const { stop[slot] = false; }
};

// Ends it with line break, end, line break, line break. Status 0 is thinking, 1 injecting and 3 done.
struct ThinkingLimitV2 {
  Span<const bool> stop;
  int64_t think_end_id;
  int64_t line_break_id;

  FD_HD ThinkingStep Step(int32_t status, int64_t over, int64_t token) const {
    if (status <= 1 && InRange(over, 4)) {
      return {over == 3 ? 3 : 1, true, over == 1 ? think_end_id : line_break_id};
    }
    return {status == 2 || (status == 0 && token == think_end_id) ? 3 : status};
  }
  FD_HD void ClearStop(int64_t) const {}
};

// Ends the thinking with a list of I tokens, and then limits the reply. Status 0 is thinking, 1 to I
// injecting, I + 1 done, and I + 2 + c means c tokens of the reply.
struct ThinkingAndReplyLimit {
  Span<const int32_t> max_think_lens;
  Span<int32_t> max_reply_lens, status;
  Span<const bool> stop;
  Span<const int64_t> end_ids, injected;
  int64_t think_end_id;
  bool only_decodes;

  struct Slot {
    int64_t think_limit, reply_limit, status;
    bool is_limited;
  };

  FD_HD Slot Load(int64_t slot) const {
    const int32_t think_limit = max_think_lens[slot], reply_limit = max_reply_lens[slot];
    return {think_limit, reply_limit, Max(status[slot], 0),
            !stop[slot] && (think_limit >= 0 || reply_limit >= 0)};
  }

  FD_HD void Store(int64_t slot, const Slot& s) const {
    status[slot] = SaturateToInt32(s.status);
    max_reply_lens[slot] = SaturateToInt32(s.reply_limit);
  }

  // Returns whether it replaced the token.
  FD_HD bool Step(Slot& s, int64_t step, int64_t& token) const {
    const int64_t done = injected.size + 1, status_before = s.status;
    bool replaces = false;
    if (s.status == 0 && token == think_end_id) {
      s.status = done;
      if (s.reply_limit >= 0) s.reply_limit += 2;
    }
    if (s.status == 0 && s.think_limit >= 0) {
      if (s.think_limit == 0 || step == s.think_limit) {
        // The prefill node has injected the first token already.
        s.status = s.think_limit == 0 && only_decodes ? 2 : 1;
      } else if (injected.size > 0 && Contains(end_ids, token)) {
        s.status = 1;
      }
    }
    if (s.think_limit >= 0 && 1 <= s.status && s.status < done) {
      token = injected[s.status++ - 1];
      replaces = true;
    }
    const bool has_just_ended = s.status == done && status_before != done;
    if (s.reply_limit < 0 || s.status < done || has_just_ended) return replaces;
    const int64_t replied = Max(s.status - done - 1, 0);
    s.status = done + 1 + Min(replied + 1, s.reply_limit);
    if (replied < s.reply_limit || end_ids.size == 0) return replaces;
    token = end_ids[0];
    return true;
  }
};

constexpr char kLimitStatusMeaning[] =
    "0 thinking, 1 to I injecting, I + 1 done, and I + 2 + c after c tokens of the reply.";
constexpr char kReplyLimitMeaning[] =
    "Negative for no limit. It grows by 2 if the model ends its own thinking.";
constexpr char kOnlyDecodesMeaning[] = "A thinking limit of 0 starts at the second injected token.";

}  // namespace fd
