// Limits on the length of a reasoning model's thinking, for a run of accepted tokens.
#include "runtime/declaration.h"
#include "runtime/for_each.h"
#include "step/thinking.h"

namespace fd {
namespace {

// Applies the rule to each accepted token, and cuts the run after the first one that it forces.
template <typename Rule>
struct LimitThinkingRun : Rule {
  Rows<int64_t> tokens;
  Span<const int32_t> max_think_lens;
  Span<int64_t> step_idx;
  Span<int32_t> status, accept_num, decoder;

  FD_HD void operator()(int64_t slot) const {
    const int64_t limit = max_think_lens[slot], count = accept_num[slot], generated = Bounded(step_idx[slot]);
    const int64_t cached = decoder[slot];
    ThinkingStep step{status[slot]};
    const Span<int64_t> run = tokens[slot].Part(0, count);
    tokens[slot].Prefetch(0);
    if (limit < 0 || run.size == 0) return;
    int64_t kept = 0;
    for (; kept < run.size && !step.forces; ++kept) {
      step = this->Step(step.status, generated - count + 1 + kept - limit, run[kept]);
    }
    status[slot] = step.status;
    if (!step.forces) return;
    run[kept - 1] = step.token;
    accept_num[slot] = kept;
    step_idx[slot] = generated - (count - kept);
    decoder[slot] = SaturateToInt32(cached - (count - kept));
    if (step.clears_stop) this->ClearStop(slot);
  }

  void Run(const Device& device) const { ForEach(device, tokens.count, *this); }
};

using LimitRunV1 = LimitThinkingRun<ThinkingLimitV1>;
using LimitRunV2 = LimitThinkingRun<ThinkingLimitV2>;

PD_BUILD_STATIC_OP(speculate_limit_thinking_content_length_v1, LimitRunV1)
    .Doc(R"(`limit_thinking_content_length_v1` for each slot's run of accepted tokens.

The last accepted token has position `step_idx`. The first token that is forced ends the run, and the number
dropped is subtracted from `accept_num`, `step_idx` and `seq_lens_decoder`. Stopped slots are not skipped.)")
    .Arg("next_tokens", &LimitRunV1::tokens, "[B, D]", "`accept_tokens`.")
    .Arg("max_think_lens", &LimitRunV1::max_think_lens, "[>=B]", "Negative for no limit.")
    .Arg("step_idx", &LimitRunV1::step_idx, "[>=B]", "With the run counted.")
    .Arg("limit_think_status", &LimitRunV1::status, "[>=B]", "0 thinking, 1 closing, 2 done.")
    .Arg("accept_num", &LimitRunV1::accept_num, "[>=B]")
    .Arg("seq_lens_decoder", &LimitRunV1::decoder, "[>=B]")
    .Arg("stop_flags", &LimitRunV1::stop, "[>=B]")
    .Arg("eos_token_ids", &LimitRunV1::end_ids, "[E]")
    .Arg("think_end_id", &LimitRunV1::think_end_id);

PD_BUILD_STATIC_OP(speculate_limit_thinking_content_length_v2, LimitRunV2)
    .Doc(R"(`limit_thinking_content_length_v2` for each slot's run of accepted tokens.

The run is cut as in `speculate_limit_thinking_content_length_v1`, so each step forces one token at most.)")
    .Arg("next_tokens", &LimitRunV2::tokens, "[B, D]", "`accept_tokens`.")
    .Arg("max_think_lens", &LimitRunV2::max_think_lens, "[>=B]", "Negative for no limit.")
    .Arg("step_idx", &LimitRunV2::step_idx, "[>=B]", "With the run counted.")
    .Arg("limit_think_status", &LimitRunV2::status, "[>=B]", "0 thinking, 1 injecting, 3 done. 2 becomes 3.")
    .Arg("accept_num", &LimitRunV2::accept_num, "[>=B]")
    .Arg("seq_lens_decoder", &LimitRunV2::decoder, "[>=B]")
    .Arg("stop_flags", &LimitRunV2::stop, "[N]", "Not read.")
    .Arg("think_end_id", &LimitRunV2::think_end_id)
    .Arg("line_break_id", &LimitRunV2::line_break_id);

struct LimitRunAndReply : ThinkingAndReplyLimit {
  Rows<int64_t> tokens;
  Span<int64_t> step_idx;
  Span<int32_t> accept_num;
  bool precedes_update;

  FD_HD void operator()(int64_t slot) const {
    Slot s = Load(slot);
    const int64_t count = accept_num[slot],
                  first_step = Bounded(step_idx[slot]) - (precedes_update ? 0 : count);
    const Span<int64_t> run = tokens[slot].Part(0, count);
    tokens[slot].Prefetch(0);
    if (!s.is_limited || run.size == 0) return;
    for (int64_t i = 0; i < run.size; ++i) {
      if (!Step(s, first_step + i, run[i])) continue;
      accept_num[slot] = i + 1;
      if (!precedes_update) step_idx[slot] = first_step + i + 1;
      break;
    }
    Store(slot, s);
  }

  void Run(const Device& device) const { ForEach(device, tokens.count, *this); }
};

PD_BUILD_STATIC_OP(speculate_limit_thinking_content_length, LimitRunAndReply)
    .Doc(R"(`limit_thinking_content_length` for each slot's run of accepted tokens.

Token j of n is at step `step_idx - n + j`. The first token that is replaced ends the run, and the number dropped is
subtracted from `accept_num` and `step_idx`.)")
    .Arg("next_tokens", &LimitRunAndReply::tokens, "[B, D]", "`accept_tokens`.")
    .Arg("max_think_lens", &LimitRunAndReply::max_think_lens, "[>=B]", "Negative for no limit.")
    .Arg("max_reply_lens", &LimitRunAndReply::max_reply_lens, "[>=B]", kReplyLimitMeaning)
    .Arg("step_idx", &LimitRunAndReply::step_idx, "[>=B]")
    .Arg("limit_status", &LimitRunAndReply::status, "[>=B]", kLimitStatusMeaning)
    .Arg("accept_num", &LimitRunAndReply::accept_num, "[>=B]")
    .Arg("stop_flags", &LimitRunAndReply::stop, "[>=B]")
    .Arg("eos_token_ids", &LimitRunAndReply::end_ids, "[E]")
    .Arg("inject_token_ids", &LimitRunAndReply::injected, "[I]")
    .Arg("think_end_id", &LimitRunAndReply::think_end_id)
    .Arg("splitwise_role_is_decode", &LimitRunAndReply::only_decodes, "", kOnlyDecodesMeaning);

FD_BUILD_FORM(speculate_limit_thinking_content_length, before_update)
    .Doc("Token j is at step `step_idx + j`, and `step_idx` is only read.")
    .Sets(&LimitRunAndReply::precedes_update);

}  // namespace
}  // namespace fd
