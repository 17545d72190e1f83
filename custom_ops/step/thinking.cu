// Limits on the length of a reasoning model's thinking.
#include "runtime/declaration.h"
#include "runtime/for_each.h"
#include "step/thinking.h"

namespace fd {
namespace {

template <typename Rule>
struct LimitThinking : Rule {
  Span<int64_t> tokens;
  Span<const int32_t> max_think_lens;
  Span<const int64_t> step_idx;
  Span<int32_t> status;

  FD_HD void operator()(int64_t slot) const {
    const int64_t limit = max_think_lens[slot];
    const ThinkingStep step = this->Step(status[slot], Bounded(step_idx[slot]) - limit, tokens[slot]);
    if (limit < 0) return;
    status[slot] = step.status;
    if (step.forces) tokens[slot] = step.token;
    if (step.clears_stop) this->ClearStop(slot);
  }

  void Run(const Device& device) const { ForEach(device, tokens.size, *this); }
};

using LimitV1 = LimitThinking<ThinkingLimitV1>;
using LimitV2 = LimitThinking<ThinkingLimitV2>;

PD_BUILD_STATIC_OP(limit_thinking_content_length_v1, LimitV1)
    .Doc(R"(End a slot's thinking with `think_end_id` once it reaches its limit.

While thinking, a token at or past the limit becomes `think_end_id`. So does an end token, which also clears
the stop flag. Stopped slots are not skipped, so an empty slot left in status 0 can be revived that way.)")
    .Arg("next_tokens", &LimitV1::tokens, "[B]", "This step's samples.")
    .Arg("max_think_lens", &LimitV1::max_think_lens, "[>=B]", "Negative for no limit.")
    .Arg("step_idx", &LimitV1::step_idx, "[>=B]", "Before this step's increment.")
    .Arg("limit_think_status", &LimitV1::status, "[>=B]", "0 thinking, 1 closing, 2 done.")
    .Arg("stop_flags", &LimitV1::stop, "[>=B]")
    .Arg("eos_token_ids", &LimitV1::end_ids, "[E]")
    .Arg("think_end_id", &LimitV1::think_end_id);

PD_BUILD_STATIC_OP(limit_thinking_content_length_v2, LimitV2)
    .Doc(R"(End a slot's thinking with four forced tokens once it reaches its limit.

The steps from the limit on emit `line_break_id`, `think_end_id` and `line_break_id` twice. A slot first seen
past those four is never cut.)")
    .Arg("next_tokens", &LimitV2::tokens, "[B]", "This step's samples.")
    .Arg("max_think_lens", &LimitV2::max_think_lens, "[>=B]", "Negative for no limit.")
    .Arg("step_idx", &LimitV2::step_idx, "[>=B]", "Before this step's increment.")
    .Arg("limit_think_status", &LimitV2::status, "[>=B]", "0 thinking, 1 injecting, 3 done. 2 becomes 3.")
    .Arg("stop_flags", &LimitV2::stop, "[N]", "Not read.")
    .Arg("think_end_id", &LimitV2::think_end_id)
    .Arg("line_break_id", &LimitV2::line_break_id);

struct LimitThinkingAndReply : ThinkingAndReplyLimit {
  Span<int64_t> tokens;
  Span<const int64_t> step_idx;

  FD_HD void operator()(int64_t slot) const {
    Slot s = Load(slot);
    int64_t token = tokens[slot];
    const int64_t step = step_idx[slot];
    if (!s.is_limited) return;
    if (Step(s, step, token)) tokens[slot] = token;
    Store(slot, s);
  }

  void Run(const Device& device) const { ForEach(device, tokens.size, *this); }
};

PD_BUILD_STATIC_OP(limit_thinking_content_length, LimitThinkingAndReply)
    .Doc(R"(End a slot's thinking with `inject_token_ids`, and its reply with an end token, at their limits.

The injection replaces one sample in each step. It starts at the step that equals `max_think_lens`, at once if that
is 0, or at an end token that is sampled while thinking. After `max_reply_lens` more tokens, each sample becomes
`eos_token_ids[0]`. A slot that is stopped, or has neither limit, is untouched.)")
    .Arg("next_tokens", &LimitThinkingAndReply::tokens, "[B]", "This step's samples.")
    .Arg("max_think_lens", &LimitThinkingAndReply::max_think_lens, "[>=B]", "Negative for no limit.")
    .Arg("max_reply_lens", &LimitThinkingAndReply::max_reply_lens, "[>=B]", kReplyLimitMeaning)
    .Arg("step_idx", &LimitThinkingAndReply::step_idx, "[>=B]", "Before this step's increment.")
    .Arg("limit_status", &LimitThinkingAndReply::status, "[>=B]", kLimitStatusMeaning)
    .Arg("stop_flags", &LimitThinkingAndReply::stop, "[>=B]")
    .Arg("eos_token_ids", &LimitThinkingAndReply::end_ids, "[E]")
    .Arg("inject_token_ids", &LimitThinkingAndReply::injected, "[I]")
    .Arg("think_end_id", &LimitThinkingAndReply::think_end_id)
    .Arg("splitwise_role_is_decode", &LimitThinkingAndReply::only_decodes, "", kOnlyDecodesMeaning);

}  // namespace
}  // namespace fd
