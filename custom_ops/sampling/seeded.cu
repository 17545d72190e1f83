// From logits to tokens in one op, and the verification that gives the same tokens.
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"
#include "sampling/seeded.h"
#include "step/tokens.h"

namespace fd {
namespace {

void CheckSettings(const SamplingJob& job, int64_t slots) {
  const int64_t width = job.logits.width, words = CeilDiv(width, 32);
  CheckRowWidth("logits", width);
  if (width == 0 && job.logits.count > 0) throw ArgumentError("logits", "at least one column", "none");
  CheckCountable("history", job.history.width + Max(job.drafts.width - 1, 0));
  if (job.banned.given) CheckOwnOrShared("banned_tokens", job.banned.count, slots);
  if (job.allowed.given && job.allowed.width < words) {
    throw ArgumentError(
        "allowed_mask",
        "at least " + std::to_string(words) + " columns, for " + std::to_string(width) + " tokens",
        std::to_string(job.allowed.width));
  }
  // A setting that could have no effect is a mistake.
  const auto require = [](bool is_missing, const char* argument, const char* setting) {
    if (is_missing)
      throw ArgumentError(argument, std::string("a tensor, since '") + setting + "' is set", "None");
  };
  const auto is_set = [](const PerRow<float>& setting, float off) {
    return setting.values.given || setting.number != off;
  };
  require(is_set(job.repetition, 1) && !job.has_penalties(), "history", "repetition_penalty");
  require(is_set(job.frequency, 0) && !job.history.given, "history", "frequency_penalty");
  require(is_set(job.presence, 0) && !job.history.given, "history", "presence_penalty");
  require(job.history_lens.given && !job.history.given, "history", "history_lens");
  require(job.prompt_lens.given && !job.prompt.given, "prompt_ids", "prompt_lens");
}

void DrawTokens([[maybe_unused]] const Device& device, const SamplingJob& job) {
#ifdef __CUDACC__
  if (device.is_gpu()) return DrawOnGpu(device, job);
#endif
  DrawOnHost(job);
}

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
      .OrNone();
}

constexpr char kMaskMeaning[] =
    "A row for each row of logits. Token t is allowed if bit `t % 32` of column `t // 32` is set.";

struct SampleTokens : LogprobJob {
  int64_t num_logprobs;
  bool wants_logprob;

  int64_t TopCount(const Device&) const {
    if (num_logprobs <= logits.width) return num_logprobs;
    throw ArgumentError("num_logprobs", "at most the vocabulary's " + std::to_string(logits.width),
                        std::to_string(num_logprobs));
  }

  void Run(const Device& device) const {
    CheckSettings(*this, logits.count);
    DrawTokens(device, *this);
    if (!logprob.given) return;
#ifdef __CUDACC__
    if (device.is_gpu()) return LogprobsOnGpu(device, *this);
#endif
    LogprobsOnHost(*this);
  }
};

PD_BUILD_STATIC_OP(sample_tokens, SampleTokens)
    .Doc(R"(Draw one token from each row of logits, with the row's own settings, seed and position.

In order: penalties and masks, temperature, top-k, top-p, min-p. The filters are exact, and of equal logits the
lower token id counts as the larger. NaN counts as -inf. A row's token depends on nothing but its logits,
settings, seed and position. A setting is a tensor with an entry for each row, one number for all, or None for
off.)")
    .Arg("logits", &SampleTokens::logits, "[B, V]")
    .Arg("seeds", &SampleTokens::seeds, "[>=B]")
    .Arg("positions", &SampleTokens::positions, "[>=B]", "Which of its request's tokens each row draws.")
    .With(DeclareSettings)
    .Arg("allowed_mask", &SampleTokens::allowed, "[>=B, W]", kMaskMeaning)
    .OrNone()
    .Arg("num_logprobs", &SampleTokens::num_logprobs, "N",
         "How many of the likeliest tokens to report, up to V.")
    .Range(0)
    .Arg("return_logprob", &SampleTokens::wants_logprob, "", "Reports the drawn token's even if N is 0.")
    .Arg("filtered_logprobs", &SampleTokens::is_filtered, "",
         "Logprobs are those of the distribution that is drawn from, not of the logits as given.")
    .Size("N", &SampleTokens::TopCount)
    .ResultsAs("SampleResult")
    .Result("tokens", &SampleTokens::tokens, "[B]")
    .Result("logprob", &SampleTokens::logprob, "[B]", "The drawn token's.")
    .RequestedBy("num_logprobs, return_logprob")
    .Result("top_ids", &SampleTokens::top_ids, "[B, N]",
            "Likeliest first, and then -1 if too few are possible.")
    .RequestedBy("num_logprobs")
    .Result("top_logprobs", &SampleTokens::top_logprobs, "[B, N]", "-inf where the id is -1.")
    .RequestedBy("num_logprobs")
    .Result("invalid", &SampleTokens::invalid, "[B]", "The row had no usable logit, and its token is 0.");

// Every row draws its token into `accept_tokens`. This then keeps each slot's tokens up to the first that
// was not guessed.
struct VerifyTokens : SamplingJob {
  Span<int64_t> step_idx;
  Span<const int64_t> max_dec_len, end_ids;
  Span<int32_t> accept_num;
  Span<bool> invalid_slots;
  bool stops_after_prefill;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const Span<int64_t> run = tokens.Part(slot * drafts.width, drafts.width);
    const int64_t step = Bounded(step_idx[slot]);
    const RunLimits limits{end_ids, Bounded(max_dec_len[slot]) - step};
    const bool is_skipped = stop[slot] | parked.Get(slot, false);
    drafts[slot].Prefetch(team.rank());
    end_ids.Prefetch(0);
    const auto token_at = [&](int64_t i) { return Max(run[i], 0); };
    const int64_t length = FirstWhere(team, run.size, [&](int64_t i) {
      return run[i] == kNoRow || (i > 0 && token_at(i - 1) != drafts[slot][i]);
    });
    const int64_t first_invalid =
        FirstWhere(team, length, [&](int64_t i) { return run[i] == kNoUsableLogit; });
    team.Sync();
    const Verdict verdict = limits.Emit(team, length, token_at, run);
    team.Sync();
    for (int64_t i = verdict.emitted + team.rank(); i < run.size; i += Team::kSize) run[i] = -1;
    if (team.rank() != 0) return;
    accept_num[slot] = verdict.emitted;
    invalid_slots[slot] = first_invalid < verdict.emitted;
    if (verdict.emitted > 0) step_idx[slot] = step + verdict.emitted;
    if (verdict.stops || (stops_after_prefill && !is_skipped)) stop[slot] = true;
  }

  void Run(const Device& device) const {
    CheckSettings(*this, accept_num.size);
    if (drafts.width == 0 && accept_num.size > 0)
      throw ArgumentError("draft_tokens", "at least one column", "none");
    DrawTokens(device, *this);
    VerifyTokens op = *this;
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP");
    ForEachInTeams<32>(device, accept_num.size, 256, op);
  }
};

PD_BUILD_STATIC_OP(verify_tokens, VerifyTokens)
    .Doc(
        R"(Accept each request's guesses for as long as `sample_tokens` would have drawn them, and add its next token.

The output is identical to that of decoding without guesses. A slot's row j is drawn at `positions + j`, with its
own mask, and with the first j guesses added to the history. A guess of -1 ends the guesses. A prefilling slot has
one row, and so no guesses.

As in `speculate_verify`, an end token stops the slot. So does reaching `max_dec_len`, where the token becomes
`end_tokens[0]`. If PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops. A slot that is stopped, parked or
without a row gets no tokens.)")
    .Arg("logits", &VerifyTokens::logits, "[R, V]", "The target model's, packed.")
    .Arg("draft_tokens", &VerifyTokens::drafts, "[>=B, D]",
         "The last committed token, which is not read, then the guesses.")
    .Arg("cu_seqlens_q_output", &VerifyTokens::first_rows, "[B+1]",
         "Each slot's first row, then the end of the last.")
    .Arg("seeds", &VerifyTokens::seeds, "[>=B]")
    .Arg("positions", &VerifyTokens::positions, "[>=B]",
         "That of each slot's first row. It may be `step_idx` itself.")
    .Arg("step_idx", &VerifyTokens::step_idx, "[>=B]", "Grows by `accept_num`.")
    .Arg("stop_flags", &VerifyTokens::stop, "[>=B]")
    .Arg("max_dec_len", &VerifyTokens::max_dec_len, "[>=B]")
    .Arg("end_tokens", &VerifyTokens::end_ids, "[>=1]")
    .With(DeclareSettings)
    .Arg("allowed_mask", &VerifyTokens::allowed, "[>=R, W]", kMaskMeaning)
    .OrNone()
    .Arg("is_block_step", &VerifyTokens::parked, "[>=B]", "Marks parked slots.")
    .OrNone()
    .ResultsAs("VerifyResult")
    .Result("accept_tokens", &VerifyTokens::tokens, "[B, D]", "-1 past each slot's count.")
    .Result("accept_num", &VerifyTokens::accept_num, "[B]")
    .Result("invalid", &VerifyTokens::invalid_slots, "[B]",
            "One of the tokens is from a row without a usable logit.");

}  // namespace
}  // namespace fd
