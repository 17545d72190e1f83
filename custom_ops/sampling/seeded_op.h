// What `sample_tokens` and `verify_tokens` share: their settings, their checks and what they report.
#pragma once

#include "runtime/declaration.h"
#include "sampling/seeded.h"

namespace fd {

struct SeededOp : LogprobJob {
  bool wants_logprob, wants_rank, wants_probability;
  Span<float> probability;

  int64_t TopCount(const Device&) const;
  bool reports() const { return logprob.given || ranks.given || probability.given; }

  // Checks the settings, and brings the seeds to the call's place.
  void Prepare(const Device& device, int64_t slots);
  void DrawTokens(const Device& device) const;
  // Fills the results that describe the drawn tokens.
  void Report(const Device& device) const;
};

template <typename Op>
void DeclareSettings(Declare<Op>& op) {
  const auto is_share = [](double value) { return 0 <= value && value <= 1; };
  const auto is_finite = [](double value) { return std::isfinite(value); };
  op.Arg("temperature", &Op::temperature, "[>=B]", "0 is greedy. None is 1.")
      .StartsKeywords()
      .Requires("a finite number, 0 or more", [](double value) { return 0 <= value && std::isfinite(value); })
      .Arg("top_k", &Op::top_k, "[>=B]", "Keeps the k largest. 0 or less is off.")
      .Arg("top_p", &Op::top_p, "[>=B]",
           "Keeps the fewest largest that reach this share of what top-k left. 0 is greedy.")
      .Requires("a number from 0 to 1", is_share)
      .Arg("min_p", &Op::min_p, "[>=B]", "Keeps those at least this likely, relative to the likeliest.")
      .Requires("a number from 0 to 1", is_share)
      .Arg("repetition_penalty", &Op::repetition, "[>=B]",
           "Divides the positive logits of tokens in the history or the prompt, and multiplies the negative "
           "ones.")
      .Requires("a finite number above 0",
                [](double value) { return FLT_MIN <= value && std::isfinite(value); })
      .Arg("frequency_penalty", &Op::frequency, "[>=B]", "Subtracted for each occurrence in the history.")
      .Requires("a finite number", is_finite)
      .Arg("presence_penalty", &Op::presence, "[>=B]", "Subtracted once from each token in the history.")
      .Requires("a finite number", is_finite)
      .Arg("history", &Op::history, "[>=B, H]",
           "The tokens generated so far. Ids outside the vocabulary, such as -1, are ignored.")
      .OrNone()
      .Arg("history_lens", &Op::history_lens, "[>=B]", "How many columns count. None is all.")
      .OrNone()
      .Arg("prompt_ids", &Op::prompt, "[>=B, L]", "They count for the repetition penalty alone.")
      .OrNone()
      .Arg("prompt_lens", &Op::prompt_lens, "[>=B]", "How many columns count. None is all.")
      .OrNone()
      .Arg("banned_tokens", &Op::banned, "[S?, K]", "A row for each request, or one for all. Pad with -1.")
      .OrNone()
      .Arg("banned_lens", &Op::banned_lens, "[>=B]", "How many columns count. None is all.")
      .OrNone()
      .Arg("history_starts", &Op::history_starts, "[>=B]",
           "The first column of `history` that counts, such as the prompt's length. None is 0.")
      .OrNone()
      .Arg("history_slack", &Op::history_slack, "",
           "Added to each of `history_lens`, for a history that starts with a hole.")
      .Range(0, INT32_MAX)
      .Arg("bias_ids", &Op::bias_ids, "[>=B, A]",
           "Tokens with a logit bias, at most 4,096. Pad with -1. The biases of a repeated id add up.")
      .OrNone()
      .Arg("bias_values", &Op::biases, "[>=B, A]", "Added to their logits before the penalties.")
      .OrNone()
      .Arg("min_dec_len", &Op::min_length, "[>=B]",
           "Until a request has this many tokens, its end tokens lose 1e10. None is 0.");
}

template <typename Op>
void DeclareReportOptions(Declare<Op>& op) {
  op.Arg("num_logprobs", &Op::top_count, "N", "How many of the likeliest tokens to report, up to V.")
      .Range(0)
      .Arg("return_logprob", &Op::wants_logprob, "", "Reports the drawn token's even if N is 0.")
      .Arg("filtered_logprobs", &Op::is_filtered, "",
           "Logprobs are those of the distribution that is drawn from, not of the logits as given.")
      .Arg("penalized_logprobs", &Op::is_penalized, "",
           "Logprobs are those after the bias, penalties, masks and temperature, and before top-k, top-p and "
           "min-p.")
      .Arg("return_rank", &Op::wants_rank)
      .Arg("return_probability", &Op::wants_probability)
      .Arg("masked_logprobs", &Op::is_masked, "", "Logprobs are those of the logits after `allowed_mask`.")
      .Arg("tempered_logprobs", &Op::tempered, "[>=B]",
           "Marks the requests whose logprobs are after their temperature.")
      .OrNone()
      .Arg("top_p_logprobs", &Op::within_top_p, "[>=B]",
           "Marks those whose logprobs are renormalised within their top-p.")
      .OrNone()
      .Size("N", &Op::TopCount);
}

constexpr char kMaskMeaning[] =
    "A row for each row of logits. Token t is allowed if bit `t % 32` of column `t // 32` is set.";
constexpr char kTopIdsMeaning[] = "Likeliest first, and then -1 if too few are possible.";
constexpr char kRankMeaning[] =
    "How many tokens are at least as likely as the drawn one, by the logits that logprobs use. 0 if its "
    "logprob is -inf.";
constexpr char kProbabilityMeaning[] = "The drawn token's, as under `penalized_logprobs`.";

}  // namespace fd
