// Recording each slot's accepted tokens, and finding stop sequences among them.
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"
#include "step/tokens.h"

namespace fd {
namespace {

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
  Span<const int64_t> prompt_lens, step_idx;
  Span<bool> stop;
  Span<const int32_t> unused;
  Cube<const int64_t> stop_seqs;
  Rows<const int32_t> stop_seqs_len;
  Span<const int64_t> end_ids, min_tokens;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const bool precedes_update = prompt_lens.given;
    const int64_t count = accept_num[slot], end = end_ids[0];
    const int64_t step = Bounded(step_idx[slot]) + (precedes_update ? count : 0);
    const bool is_exempt = stop[slot] | (min_tokens.given && step < min_tokens[slot]);
    const Span<int64_t> run = accept_tokens[slot].Part(0, count);
    const Rows<const int64_t> sequences = OwnOrShared(stop_seqs, slot);
    const Span<const int32_t> lengths = OwnOrShared(stop_seqs_len, slot);
    lengths.Prefetch(team.rank());
    accept_tokens[slot].Prefetch(team.rank());
    if (is_exempt) return;

    const int64_t earlier = Max(step - count, 0);
    const Span<const int64_t> recorded = history[slot].Part(prompt_lens.Get(slot, 1));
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
    if (!precedes_update) stop[slot] = true;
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

FD_BUILD_FORM_LIKE(speculate_set_stop_value_multi_seqs, token_ids_all, min_tokens)
    .Doc(
        R"(The history is the `step_idx` entries after the prompt, and the run is not counted yet. A slot with
`step_idx + accept_num < min_tokens` is skipped. The stop flag is left to `unified_update_model_status`.)")
    .Arg("token_ids_all", &StopInsideRun::history, "[>=B, P]", "The prompt, then the output.")
    .InPlaceOf("pre_ids")
    .Arg("prompt_lens", &StopInsideRun::prompt_lens, "[>=B]")
    .After("token_ids_all")
    .Arg("step_idx", &StopInsideRun::step_idx, "[>=B]", "Without the run.");

}  // namespace
}  // namespace fd
