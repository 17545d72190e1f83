// Penalties and temperature on the logits.
#include "sampling/penalties.h"

#include "runtime/declaration.h"
#include "sampling/penalties_gpu.cuh"
#include "step/row_map.h"

namespace fd {
namespace {

// Serves the plain op, whose rows are its slots, and the speculative one, which maps rows to slots.
struct PenalizeLogits : RowMap {
  Rows<const int64_t> ids, prompt_ids;
  Span<const int64_t> prompt_lens;
  Rows<AnyFloat> logits;
  Span<const AnyFloat> repetition, frequency, presence;
  Span<const float> temperatures;
  Rows<const int64_t> bad_tokens;
  Span<const int64_t> bad_tokens_len;
  Span<const int64_t> cur_len, min_len, end_ids;
  Span<const int32_t> this_time;
  bool ids_follow_prompt;

  FD_HD bool is_speculative() const { return this_time.given; }
  FD_HD int64_t slots() const { return is_speculative() ? this_time.size : logits.count; }

  template <typename T>
  FD_HD RowPenalties PenaltiesOf(int64_t row) const {
    const int64_t slot = is_speculative() ? SlotOf(row, row_entries[row], slots()) : row;
    if (!InRange(slot, slots())) return {};
    const int64_t guesses_before = is_speculative() ? row - FirstRow(slot) : 0;
    const int64_t prompt_len = prompt_lens.given ? prompt_lens[slot] : 0;
    const int64_t generated = Bounded(cur_len[slot]), least = min_len[slot];
    RowPenalties penalties{true};
    penalties.repetition = Divider(ToFloat(repetition.As<const T>()[slot]));
    penalties.frequency = ToFloat(frequency.As<const T>()[slot]);
    penalties.presence = ToFloat(presence.As<const T>()[slot]);
    penalties.temperature = Divider(temperatures[slot]);
    penalties.banned =
        OwnOrShared(bad_tokens, slot).Part(0, bad_tokens_len.given ? bad_tokens_len[slot] : INT64_MAX);
    if (generated < 0) return penalties;
    if (generated + guesses_before < least) penalties.early_ends = end_ids;
    if (penalties.repetition.divisor == 1 && penalties.frequency == 0 && penalties.presence == 0)
      return penalties;
    penalties.history =
        ids_follow_prompt ? ids[slot].Part(prompt_len, is_speculative() ? generated : INT64_MAX) : ids[slot];
    if (!is_speculative())
      penalties.prompt = (ids_follow_prompt ? ids : prompt_ids)[slot].Part(0, prompt_len);
    return penalties;
  }

  void Run([[maybe_unused]] const Device& device) const {
    CheckOwnOrShared("bad_tokens", bad_tokens.count, slots());
    CheckRowWidth("logits", logits.width);
    CheckCountable("pre_ids", ids.width);
    if (logits.width == 0) return;
    DispatchFloat(logits.dtype, [&](auto zero) {
      using T = decltype(zero);
#ifdef __CUDACC__
      if (device.is_gpu()) return LaunchPenalties(device, logits.As<T>(), ids.width, *this);
#endif
      ParallelFor(logits.count, 2 * logits.width * sizeof(T), [&](int64_t row) {
        const RowPenalties penalties = PenaltiesOf<T>(row);
        if (penalties.applies) PenalizeOnHost(penalties, logits.As<T>()[row].template As<AnyFloat>());
      });
    });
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
    .After("bad_tokens");

FD_BUILD_FORM_LIKE(get_token_penalty_multi_scores, token_ids_all, bad_tokens_len)
    .Doc("In addition, the history is the rest of the row after the prompt.")
    .Arg("token_ids_all", &PenalizeLogits::ids, "[>=B, P]", "The prompt, then the output.")
    .InPlaceOf("pre_ids")
    .Arg("prompt_lens", &PenalizeLogits::prompt_lens, "[>=B]")
    .After("bad_tokens_len")
    .Without("prompt_ids, prompt_len")
    .Sets(&PenalizeLogits::ids_follow_prompt);

FD_BUILD_OP_LIKE(speculate_get_token_penalty_multi_scores, get_token_penalty_multi_scores)
    .Doc(R"(`get_token_penalty_multi_scores` for a step with several rows of logits for each slot.

All rows of a slot count the same history, which holds neither the prompt nor this step's guesses. Its j-th row
masks end tokens while `cur_len + j < min_len`. A row that belongs to no slot below B is left alone.)")
    .Arg("logits", &PenalizeLogits::logits, "[R, V]")
    .Arg("seq_lens_this_time", &PenalizeLogits::this_time, "[B]", "Gives B; not read.")
    .Arg("output_padding_offset", &PenalizeLogits::row_entries, "[>=R]", kPaddingOffsetMeaning)
    .Arg("output_cum_offsets", &PenalizeLogits::slot_entries, "[>=B]", kCumOffsetsMeaning)
    .Arg("max_seq_len", &PenalizeLogits::max_seq_len)
    .Range(1)
    .Without("prompt_ids, prompt_len");

FD_BUILD_FORM(speculate_get_token_penalty_multi_scores, bad_tokens_len)
    .Doc("A slot's list of bad tokens has a length, and each row names its slot.")
    .Arg("bad_tokens_len", &PenalizeLogits::bad_tokens_len, "[>=B]")
    .After("bad_tokens")
    .Arg("batch_id_per_token_output", &PenalizeLogits::row_entries, "[>=R]")
    .InPlaceOf("output_padding_offset")
    .Arg("cu_seqlens_q_output", &PenalizeLogits::slot_entries, "[>=B]", kFirstRowMeaning)
    .InPlaceOf("output_cum_offsets")
    .Arg("max_seq_len", &PenalizeLogits::max_seq_len, "", "Not read.")
    .Sets(&PenalizeLogits::is_direct);

FD_BUILD_FORM_LIKE(speculate_get_token_penalty_multi_scores, token_ids_all, bad_tokens_len)
    .Doc("In addition, the history is the `cur_len` entries after the prompt.")
    .Arg("token_ids_all", &PenalizeLogits::ids, "[>=B, P]", "The prompt, then the output.")
    .InPlaceOf("pre_ids")
    .Arg("prompt_lens", &PenalizeLogits::prompt_lens, "[>=B]")
    .After("token_ids_all")
    .Sets(&PenalizeLogits::ids_follow_prompt);

}  // namespace
}  // namespace fd
