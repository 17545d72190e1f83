// Recording generated tokens, and stopping on them.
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
  Span<const int64_t> step_idx;
  Span<const bool> stop;
  bool records_step_zero;

  FD_HD void operator()(int64_t slot) const {
    const int64_t step = step_idx[slot], prefill = encoder[slot], column = prefill > 0 ? prefill - 1 : 0;
    const bool idle = stop[slot] || (prefill == 0 && decoder[slot] == 0);
    if (idle || (step == 0 && !records_step_zero) || column >= input_ids.width) return;
    history[slot].Set(step, input_ids[slot][column]);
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

FD_BUILD_FORM(set_value_by_flags_and_idx, step_zero)
    .Doc("Step 0 writes too.")
    .For(Version::kEarlier)
    .Sets(&RecordFedToken::records_step_zero);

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
    const bool may_finish = !min_tokens.given || step >= min_tokens[slot];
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

Their token becomes `end_ids[0]`, as does that of a slot that was stopped in this step. An empty slot reports
-1 and keeps its `next_tokens`. If PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops and keeps its
token.)")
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
    .Doc("The history starts after the prompt, and nothing stops a slot before `min_tokens`.")
    .Arg("token_ids_all", &StopOnEnds::ids, "[>=B, P]", "The prompt, then the output.")
    .Arg("prompt_lens", &StopOnEnds::prompt_lens, "[>=B]")
    .Arg("min_tokens", &StopOnEnds::min_tokens, "[>=B]")
    .Takes(
        "topk_ids, stop_flags, seq_lens, end_ids, next_tokens, token_ids_all, prompt_lens, step_idx, "
        "stop_seqs, stop_seqs_len, min_tokens, beam_search");

struct RecordAcceptedRun {
  Rows<int64_t> history;
  Span<const int64_t> prompt_lens;
  Rows<const int64_t> accept_tokens;
  Span<int32_t> accept_num;
  Span<const bool> stop;
  Span<const int32_t> this_time, encoder;
  Span<int32_t> decoder;
  Span<const int64_t> step_idx;

  FD_HD void operator()(int64_t slot) const {
    const int64_t step = Bounded(step_idx[slot]), count = accept_num[slot];
    const int64_t prompt = prompt_lens.given ? Bounded(prompt_lens[slot]) : 0;
    const bool has_tokens = (encoder[slot] != 0) | (decoder[slot] != 0);
    accept_tokens[slot].Prefetch(0);
    if (stop[slot]) {
      accept_num[slot] = decoder[slot] = 0;
    } else if (has_tokens && step > 0) {
      CopyAt(history[slot], prompt + step - count + 1, accept_tokens[slot].Part(0, count));
    }
  }

  void Run(const Device& device) const { ForEach(device, this_time.size, *this); }
};

PD_BUILD_STATIC_OP(speculate_set_value_by_flags_and_idx, RecordAcceptedRun)
    .Doc(R"(Record each running slot's accepted tokens in its history, ending at column `step_idx`.

Columns outside the row are dropped. A stopped slot's `accept_num` and `seq_lens_decoder` become 0.)")
    .Arg("pre_ids_all", &RecordAcceptedRun::history, "[>=B, P]")
    .Arg("accept_tokens", &RecordAcceptedRun::accept_tokens, "[>=B, D]")
    .Arg("accept_num", &RecordAcceptedRun::accept_num, "[>=B]")
    .Arg("stop_flags", &RecordAcceptedRun::stop, "[>=B]")
    .Arg("seq_lens_this_time", &RecordAcceptedRun::this_time, "[B]", "Gives B; not read.")
    .Arg("seq_lens_encoder", &RecordAcceptedRun::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &RecordAcceptedRun::decoder, "[>=B]")
    .Arg("step_idx", &RecordAcceptedRun::step_idx, "[>=B]");

FD_BUILD_FORM(speculate_set_value_by_flags_and_idx, token_ids_all)
    .Doc("The columns move right by the prompt's length.")
    .Arg("token_ids_all", &RecordAcceptedRun::history, "[>=B, P]", "The prompt, then the output.")
    .InPlaceOf("pre_ids_all")
    .Arg("prompt_lens", &RecordAcceptedRun::prompt_lens, "[>=B]")
    .After("token_ids_all");

struct StopInsideRun {
  Rows<int64_t> accept_tokens;
  Span<int32_t> accept_num;
  Rows<const int64_t> history;
  Span<const int64_t> step_idx;
  Span<bool> stop;
  Span<const int32_t> unused;
  Cube<const int64_t> stop_seqs;
  Rows<const int32_t> stop_seqs_len;
  Span<const int64_t> end_ids, min_tokens;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const int64_t step = Bounded(step_idx[slot]), count = accept_num[slot], end = end_ids[0];
    const bool is_exempt = stop[slot] | (min_tokens.given && step < min_tokens[slot]);
    const Span<int64_t> run = accept_tokens[slot].Part(0, count);
    const Rows<const int64_t> sequences = OwnOrShared(stop_seqs, slot);
    const Span<const int32_t> lengths = OwnOrShared(stop_seqs_len, slot);
    lengths.Prefetch(team.rank());
    accept_tokens[slot].Prefetch(team.rank());
    if (is_exempt) return;

    const int64_t earlier = Max(step - count, 0);
    const Span<const int64_t> recorded = history[slot].Part(1);
    const auto matches = [&](int64_t i, int64_t expected) {
      return i >= earlier ? run[i - earlier] == expected : i < recorded.size && recorded[i] == expected;
    };
    const int64_t pairs = run.size * sequences.count;
    const int64_t hit = FirstWhere(team, pairs, [&](int64_t pair) {
      const int64_t column = pair / sequences.count, sequence = pair % sequences.count;
      return EndsWith(earlier + column, matches, sequences[sequence], lengths[sequence]);
    });
    team.Sync();
    if (hit == pairs || team.rank() != 0) return;
    run[hit / sequences.count] = end;
    accept_num[slot] = hit / sequences.count + 1;
    stop[slot] = true;
  }

  void Run(const Device& device) const {
    CheckOwnOrShared("stop_seqs", stop_seqs.count, accept_tokens.count);
    CheckOwnOrShared("stop_seqs_len", stop_seqs_len.count, accept_tokens.count);
    ForEachInTeams<32>(device, accept_tokens.count, 64, *this);
  }
};

PD_BUILD_STATIC_OP(speculate_set_stop_value_multi_seqs, StopInsideRun)
    .Doc(R"(Stop each running slot at the first accepted token that follows one of its stop sequences.

That token becomes `end_ids[0]` and ends the run; `step_idx` is kept. A sequence can span the history and the
run. One that ends with the run is noticed in the next step.)")
    .Arg("accept_tokens", &StopInsideRun::accept_tokens, "[B, D]")
    .Arg("accept_num", &StopInsideRun::accept_num, "[>=B]")
    .Arg("pre_ids", &StopInsideRun::history, "[>=B, P]", "The tokens before the run, from column 1.")
    .Arg("step_idx", &StopInsideRun::step_idx, "[>=B]", "With the run counted.")
    .Arg("stop_flags", &StopInsideRun::stop, "[>=B]")
    .Arg("seq_lens", &StopInsideRun::unused, "[>=0]", "Not read.")
    .Arg("stop_seqs", &StopInsideRun::stop_seqs, "[N?, Q, K]", "Sequences for each slot, or one set for all.")
    .Arg("stop_seqs_len", &StopInsideRun::stop_seqs_len, "[M?, Q]", "A length outside 1 to K never matches.")
    .Arg("end_ids", &StopInsideRun::end_ids, "[>=1]");

FD_BUILD_FORM(speculate_set_stop_value_multi_seqs, min_tokens)
    .Doc("A slot with `step_idx < min_tokens` is skipped.")
    .Arg("min_tokens", &StopInsideRun::min_tokens, "[>=B]");

}  // namespace
}  // namespace fd
