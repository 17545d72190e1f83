// Recording generated tokens, and stopping on them.
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"
#include "step/tokens.h"

namespace fd {
namespace {

struct RecordFedToken {
  Rows<int64_t> history;
  Rows<const int64_t> input_ids;
  Span<const int32_t> this_time, encoder, decoder;
  Span<const int64_t> prompt_lens, step_idx;
  Span<const bool> stop;

  FD_HD void operator()(int64_t slot) const {
    const int64_t step = step_idx[slot], prefill = encoder[slot], column = prefill > 0 ? prefill - 1 : 0;
    const bool idle = stop[slot] || (prefill == 0 && decoder[slot] == 0);
    if (idle || step <= 0 || column >= input_ids.width) return;
    history[slot].Set(Bounded(prompt_lens.Get(slot, 0)) + Bounded(step), input_ids[slot][column]);
  }

  void Run(const Device& device) const { ForEach(device, this_time.size, *this); }
};

PD_BUILD_STATIC_OP(set_value_by_flags_and_idx, RecordFedToken)
    .Doc(R"(Record the token that each running slot has just fed, in column `step_idx` of its history.

That is the last token of a prefill, and otherwise column 0 of `input_ids`. Nothing is written at step 0 or
past the end of the row.)")
    .Arg("pre_ids_all", &RecordFedToken::history, "[>=B, P]")
    .Arg("input_ids", &RecordFedToken::input_ids, "[>=B, L]")
    .Arg("seq_lens_this_time", &RecordFedToken::this_time, "[B]", "Gives B; not read.")
    .Arg("seq_lens_encoder", &RecordFedToken::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &RecordFedToken::decoder, "[>=B]")
    .Arg("step_idx", &RecordFedToken::step_idx, "[>=B]")
    .Arg("stop_flags", &RecordFedToken::stop, "[>=B]");

FD_BUILD_FORM(set_value_by_flags_and_idx, token_ids_all)
    .Doc("The column is `prompt_lens + step_idx`, which leaves a hole after the prompt.")
    .Arg("token_ids_all", &RecordFedToken::history, "[>=B, P]", "The prompt, then the output.")
    .InPlaceOf("pre_ids_all")
    .Arg("prompt_lens", &RecordFedToken::prompt_lens, "[>=B]")
    .After("seq_lens_decoder");

struct CountStep {
  Span<int64_t> step_idx;
  Span<bool> stop;
  Span<const int64_t> limits;

  FD_HD void operator()(int64_t slot) const {
    // As in Paddle, the largest count wraps around.
    const int64_t count = static_cast<uint64_t>(step_idx[slot]) + !stop[slot];
    step_idx[slot] = count;
    if (count >= limits[slot]) stop[slot] = true;
  }

  void Run(const Device& device) const { ForEach(device, step_idx.size, *this); }
};

PD_BUILD_STATIC_OP(count_step, CountStep)
    .Doc("Count a token for each slot that has not stopped, and stop those that have reached their limit.")
    .Internal()
    .Arg("step_idx", &CountStep::step_idx, "[B]")
    .Arg("stop_flags", &CountStep::stop, "[B]")
    .Arg("max_dec_len", &CountStep::limits, "[B]");

struct StopOnEnds {
  Span<int64_t> sampled;
  Span<bool> stop;
  Span<const int32_t> this_time;
  Span<const int64_t> end_ids;
  Span<int64_t> next_tokens;
  Rows<const int64_t> ids;
  Span<const int64_t> prompt_lens, step_idx;
  Cube<const int64_t> stop_seqs;
  Rows<const int32_t> stop_seqs_len;
  Span<const int64_t> min_tokens;
  bool beam_search;
  bool stops_after_prefill;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const int64_t step = step_idx[slot], end = end_ids[0];
    const bool was_stopped = stop[slot], empty = this_time[slot] == 0;
    int64_t token = sampled[slot];

    const Span<const int64_t> history = ids[slot].Part(prompt_lens.given ? prompt_lens[slot] : 0);
    const auto matches = [&](int64_t i, int64_t expected) {
      return i < history.size && history[i] == expected;
    };
    const int hits = SumEach(team, stop_seqs.rows, [&](int64_t i) -> int {
      return EndsWith(step, matches, stop_seqs[slot][i], stop_seqs_len[slot][i]);
    });
    if (team.rank() != 0) return;

    bool keeps_next = false;
    if (stops_after_prefill) {
      if (empty) token = -1;
    } else if (was_stopped) {
      token = empty ? -1 : end;
      keeps_next = empty;
    }
    // An idle slot still holds its last request's history, and an end token would end the next one's reply.
    const bool is_idle = empty && (was_stopped || stops_after_prefill);
    const bool may_finish = !is_idle && (!min_tokens.given || step >= min_tokens[slot]);
    const bool finishes = may_finish && (hits > 0 || (!beam_search && Contains(end_ids, token)));
    sampled[slot] = finishes ? end : token;
    if (finishes || !keeps_next) next_tokens[slot] = finishes ? end : token;
    if (finishes || stops_after_prefill) stop[slot] = true;
  }

  void Run(const Device& device) const {
    StopOnEnds op = *this;
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP");
    ForEachInTeams<32>(device, sampled.size, 64, op);
  }
};

PD_BUILD_STATIC_OP(set_stop_value_multi_ends, StopOnEnds)
    .Doc(R"(Stop the slots that sampled an end token or whose history ends with a stop sequence.

Their token becomes `end_ids[0]`, as does that of a slot that was stopped in this step. An idle slot, which is
stopped and has length 0, reports -1, matches nothing and keeps its `next_tokens`. If PREFILL_NODE_ONE_STEP_STOP
starts with 1, every slot stops and keeps its token.)")
    .Arg("topk_ids", &StopOnEnds::sampled, "[B]", "This step's samples.")
    .Arg("stop_flags", &StopOnEnds::stop, "[>=B]")
    .Arg("seq_lens", &StopOnEnds::this_time, "[>=B]", "`seq_lens_this_time`.")
    .Arg("end_ids", &StopOnEnds::end_ids, "[>=1]")
    .Arg("next_tokens", &StopOnEnds::next_tokens, "[>=B]")
    .Arg("pre_ids", &StopOnEnds::ids, "[>=B, P]", "A sequence must end at column `step_idx - 1`.")
    .Arg("step_idx", &StopOnEnds::step_idx, "[>=B]")
    .Arg("stop_seqs", &StopOnEnds::stop_seqs, "[>=B, N, K]")
    .Arg("stop_seqs_len", &StopOnEnds::stop_seqs_len, "[>=B, N]", "A length outside 1 to K never matches.")
    .Arg("beam_search", &StopOnEnds::beam_search, "", "End tokens stop nothing.");

FD_BUILD_FORM(set_stop_value_multi_ends, min_tokens)
    .Doc("Nothing stops a slot while `step_idx < min_tokens`.")
    .Arg("min_tokens", &StopOnEnds::min_tokens, "[>=B]")
    .After("stop_seqs_len");

FD_BUILD_FORM(set_stop_value_multi_ends, token_ids_all)
    .Doc("The history starts after the prompt, and nothing stops a slot before `min_tokens`.")
    .Arg("token_ids_all", &StopOnEnds::ids, "[>=B, P]", "The prompt, then the output.")
    .Arg("prompt_lens", &StopOnEnds::prompt_lens, "[>=B]")
    .Arg("min_tokens", &StopOnEnds::min_tokens, "[>=B]")
    .Takes(
        "topk_ids, stop_flags, seq_lens, end_ids, next_tokens, token_ids_all, prompt_lens, step_idx, "
        "stop_seqs, stop_seqs_len, min_tokens, beam_search");

}  // namespace
}  // namespace fd
