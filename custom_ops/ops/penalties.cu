// Penalties and temperature on the logits.
#include "step/penalties.h"

#include "runtime/declaration.h"

namespace fd {
namespace {

// The arguments that the plain and the speculative op share.
struct PenaltySettings {
  Rows<const int64_t> ids;
  Span<const int64_t> prompt_lens;
  Rows<AnyFloat> logits;
  Span<const AnyFloat> repetition, frequency, presence;
  Span<const float> temperatures;
  Rows<const int64_t> bad_tokens;
  Span<const int64_t> bad_tokens_len;
  Span<const int64_t> cur_len, min_len, end_ids;
  bool ids_follow_prompt;

  // `ahead` is how many tokens of this step come before the row's.
  template <typename T>
  FD_HD RowPenalties ForSlot(int64_t slot, int64_t ahead) const {
    RowPenalties penalties{true};
    penalties.repetition = Divider(ToFloat(repetition.As<const T>()[slot]));
    penalties.frequency = ToFloat(frequency.As<const T>()[slot]);
    penalties.presence = ToFloat(presence.As<const T>()[slot]);
    penalties.temperature = Divider(temperatures[slot]);
    penalties.banned =
        OwnOrShared(bad_tokens, slot).Part(0, bad_tokens_len.given ? bad_tokens_len[slot] : INT64_MAX);
    const int64_t generated = Bounded(cur_len[slot]), least = min_len[slot];
    if (generated < 0) return penalties;
    penalties.history = ids_follow_prompt ? ids[slot].Part(prompt_lens[slot], generated) : ids[slot];
    if (generated + ahead < least) penalties.early_ends = end_ids;
    return penalties;
  }
};

struct PenalizeLogits : PenaltySettings {
  Rows<const int64_t> prompt_ids;

  template <typename T>
  FD_HD RowPenalties PenaltiesOf(int64_t row) const {
    const int64_t prompt_len = prompt_lens[row];
    RowPenalties penalties = ForSlot<T>(row, 0);
    if (cur_len[row] >= 0) penalties.prompt = (ids_follow_prompt ? ids : prompt_ids)[row].Part(0, prompt_len);
    return penalties;
  }

  void Run(const Device& device) const {
    CheckOwnOrShared("bad_tokens", bad_tokens.count, logits.count);
    Penalize(device, logits, ids.width, *this);
  }
};

PD_BUILD_STATIC_OP(get_token_penalty_multi_scores, PenalizeLogits)
    .Doc(R"(Apply the minimum length, penalties, temperature and banned tokens to the logits.

In order: while `cur_len < min_len`, end tokens become -1e10 (-1e4 in float16). The logit of a token in the
prompt or the history is multiplied by the penalty if negative and divided by it otherwise. A token that the
history holds n times loses `n * frequency + presence`. All are divided by the temperature, and rounded once.
Bad tokens become -1e10 (-inf in float16). Ids outside the vocabulary are ignored. A row with `cur_len < 0`
gets only the last two steps.)")
    .Arg("pre_ids", &PenalizeLogits::ids, "[>=B, P]", "The history. Whole rows are counted.")
    .Arg("prompt_ids", &PenalizeLogits::prompt_ids, "[>=B, L]")
    .Arg("prompt_len", &PenalizeLogits::prompt_lens, "[>=B]")
    .Arg("logits", &PenalizeLogits::logits, "[B, V]")
    .Arg("penalty_scores", &PenalizeLogits::repetition, "[>=B]")
    .Arg("frequency_scores", &PenalizeLogits::frequency, "[>=B]")
    .Arg("presence_scores", &PenalizeLogits::presence, "[>=B]")
    .Arg("temperatures", &PenalizeLogits::temperatures, "[>=B]")
    .Arg("bad_tokens", &PenalizeLogits::bad_tokens, "[N?, K]", "A row for each slot, or one for all.")
    .Arg("cur_len", &PenalizeLogits::cur_len, "[>=B]", "Tokens generated so far.")
    .Arg("min_len", &PenalizeLogits::min_len, "[>=B]")
    .Arg("eos_token_id", &PenalizeLogits::end_ids, "[E]")
    .Returns("logits");

FD_BUILD_FORM(get_token_penalty_multi_scores, bad_tokens_len)
    .Doc("A slot's list of bad tokens has a length.")
    .Arg("bad_tokens_len", &PenalizeLogits::bad_tokens_len, "[>=B]")
    .Takes(
        "pre_ids, prompt_ids, prompt_len, logits, penalty_scores, frequency_scores, presence_scores, "
        "temperatures, bad_tokens, bad_tokens_len, cur_len, min_len, eos_token_id");

FD_BUILD_FORM(get_token_penalty_multi_scores, token_ids_all)
    .Doc("The history is the `cur_len` entries after the prompt.")
    .Arg("token_ids_all", &PenalizeLogits::ids, "[>=B, P]", "The prompt, then the output.")
    .Arg("bad_tokens_len", &PenalizeLogits::bad_tokens_len, "[>=B]")
    .Arg("prompt_lens", &PenalizeLogits::prompt_lens, "[>=B]")
    .Sets(&PenalizeLogits::ids_follow_prompt)
    .Takes(
        "token_ids_all, logits, penalty_scores, frequency_scores, presence_scores, temperatures, bad_tokens, "
        "bad_tokens_len, prompt_lens, cur_len, min_len, eos_token_id");

}  // namespace
}  // namespace fd
