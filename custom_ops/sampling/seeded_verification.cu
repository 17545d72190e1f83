// Verification that draws from the logits itself, as `sample_tokens` does.
#include "runtime/collectives.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"
#include "sampling/seeded_op.h"
#include "step/tokens.h"

namespace fd {
namespace {

// Every row draws its token into `accept_tokens`. This then keeps each slot's tokens up to the first that
// was not guessed.
struct VerifyTokens : SeededOp {
  Span<const int32_t> first_rows, cum_offsets;
  int64_t max_seq_len;
  Span<int64_t> step_idx;
  Span<const int64_t> max_dec_len;
  Rows<int64_t> out_tokens;
  Span<int32_t> accept_num, out_lens;
  Span<bool> invalid_slots;
  bool leaves_state;

  // Run sets these. Logprobs need the state as it was, so with them the verdicts wait in `deferred`.
  bool stops_after_prefill;
  Span<Verdict> deferred;

  FD_HD bool IsSkipped(int64_t slot) const { return stop[slot] | parked.Get(slot, false); }

  FD_HD void Commit(int64_t slot, Verdict verdict, int64_t step, bool is_skipped) const {
    if (leaves_state) return;
    if (verdict.emitted > 0) step_idx[slot] = step + verdict.emitted;
    if (verdict.stops || (stops_after_prefill && !is_skipped)) stop[slot] = true;
  }

  FD_HD void operator()(int64_t slot) const {
    Commit(slot, deferred[slot], Bounded(step_idx[slot]), IsSkipped(slot));
  }

  template <typename Team>
  FD_HD void ClearTail(const Team& team, int64_t slot, int64_t emitted) const {
    if (!leaves_state || slot >= out_tokens.count) return;
    for (int64_t i = emitted + team.rank(); i < out_tokens.width; i += Team::kSize) out_tokens[slot][i] = -1;
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    if (slot >= accept_num.size) {
      if (team.rank() == 0) out_lens.Set(slot, 0);
      return ClearTail(team, slot, 0);
    }
    const Span<int64_t> run = tokens.Part(slot * drafts.width, drafts.width);
    const int64_t step = Bounded(step_idx[slot]);
    const RunLimits limits{end_ids, Bounded(max_dec_len[slot]) - step, leaves_state};
    const bool is_skipped = IsSkipped(slot);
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
    for (int64_t i = team.rank(); i < verdict.emitted; i += Team::kSize) out_tokens[slot].Set(i, run[i]);
    ClearTail(team, slot, verdict.emitted);
    if (team.rank() != 0) return;
    accept_num[slot] = verdict.emitted;
    if (leaves_state || !is_skipped) out_lens.Set(slot, verdict.emitted);
    invalid_slots[slot] = first_invalid < verdict.emitted;
    if (deferred.size == 0) return Commit(slot, verdict, step, is_skipped);
    deferred[slot] = verdict;
  }

  void Check() const {
    if (drafts.width == 0 && accept_num.size > 0)
      throw ArgumentError("draft_tokens", "at least one column", "none");
    if (first_rows.given == cum_offsets.given) {
      throw ArgumentError("cu_seqlens_q_output", "it or 'output_cum_offsets'",
                          first_rows.given ? "both" : "neither");
    }
    if (cum_offsets.given && max_seq_len == 0)
      throw ArgumentError("max_seq_len", "at least 1, since 'output_cum_offsets' is given", "0");
    if (candidates > 0 && is_filtered)
      throw ArgumentError("filtered_logprobs", "False, since 'max_candidate_len' is set", "True");
  }

  void Run(const Device& device) const {
    const int64_t slots = accept_num.size;
    Check();
    VerifyTokens op = *this;
    op.row_map = {{}, first_rows.given ? first_rows : cum_offsets, max_seq_len, first_rows.given};
    op.generated = step_idx.As<const int64_t>();
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP");
    op.Prepare(device, slots);
    if (reports()) op.deferred = device.Scratch<Verdict>(slots);
    op.DrawTokens(device);
    ForEachInTeams<32>(device, leaves_state ? Max(slots, Max(out_lens.size, out_tokens.count)) : slots, 256,
                       op);
    op.Report(device);
    ForEach(device, op.deferred.size, op);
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
without a row gets no tokens.

With `max_candidate_len` it applies FastDeploy's top-p rule instead, which accepts more guesses and does not keep
the model's distribution. A row's candidates are its likeliest tokens, up to that many, top-k, min-p, or the one
that takes their probability to top-p. Any candidate is accepted. Otherwise the token is the candidate at which that
sum passes a seeded, uniform share of top-p, or else the first.)")
    .Arg("logits", &VerifyTokens::logits, "[R, V]", "The target model's, packed.")
    .Arg("draft_tokens", &VerifyTokens::drafts, "[>=B, D]",
         "The last committed token, which is not read, then the guesses.")
    .Arg("cu_seqlens_q_output", &VerifyTokens::first_rows, "[B+1]",
         "Each slot's first row, then the end of the last. None with `output_cum_offsets`.")
    .OrNone()
    .Arg("seeds", &VerifyTokens::seeds, "[>=B]")
    .OrOnHost()
    .Arg("positions", &VerifyTokens::positions, "[>=B]",
         "That of each slot's first row. It may be `step_idx` itself.")
    .Arg("step_idx", &VerifyTokens::step_idx, "[>=B]", "Grows by `accept_num`.")
    .Arg("stop_flags", &VerifyTokens::stop, "[>=B]")
    .Arg("max_dec_len", &VerifyTokens::max_dec_len, "[>=B]")
    .Arg("end_tokens", &VerifyTokens::end_ids, "[>=1]",
         "They are banned in row j while `step_idx + j < min_dec_len`.")
    .With(DeclareSettings)
    .Arg("allowed_mask", &VerifyTokens::allowed, "[>=R, W]", kMaskMeaning)
    .OrNone()
    .Arg("is_block_step", &VerifyTokens::parked, "[>=B]", "Marks parked slots.")
    .OrNone()
    .Arg("output_cum_offsets", &VerifyTokens::cum_offsets, "[B]", kCumOffsetsMeaning)
    .OrNone()
    .Arg("max_seq_len", &VerifyTokens::max_seq_len, "", "For `output_cum_offsets`.")
    .Range(0)
    .Arg("reasoning_status", &VerifyTokens::reasoning_status, "[>=B]", "1 refuses all of the slot's guesses.")
    .OrNone()
    .Arg("max_candidate_len", &VerifyTokens::candidates, "", "Up to 256. 0 is the exact rule.")
    .Range(0, kMaxSelected)
    .Arg("unpenalized_guesses", &VerifyTokens::ignores_guesses, "",
         "The penalties do not count this step's guesses, as in FastDeploy.")
    .Arg("out_tokens", &VerifyTokens::out_tokens, "[>=B, >=D]",
         "Also gets each slot's tokens. Its other entries are kept, unless `leave_state` is set.")
    .OrNone()
    .Arg("out_lens", &VerifyTokens::out_lens, "[>=B]",
         "Also gets the count of each slot that is neither stopped nor parked.")
    .OrNone()
    .Arg("leave_state", &VerifyTokens::leaves_state, "",
         "As in `verify_draft_tokens`: `step_idx` and `stop_flags` are only read, an end token at the length "
         "limit is kept, and the other entries of `out_lens` become 0 and of `out_tokens` -1.")
    .With(DeclareReportOptions)
    .ResultsAs("VerifyResult")
    .Result("accept_tokens", &VerifyTokens::tokens, "[B, D]", "-1 past each slot's count.")
    .Result("accept_num", &VerifyTokens::accept_num, "[B]")
    .Result("invalid", &VerifyTokens::invalid_slots, "[B]",
            "One of the tokens is from a row without a usable logit.")
    .Result("logprob", &VerifyTokens::logprob, "[B, D]", "Each token's, and -inf past the count.")
    .RequestedBy("num_logprobs, return_logprob")
    .Result("top_ids", &VerifyTokens::top_ids, "[B, D, N]", kTopIdsMeaning)
    .RequestedBy("num_logprobs")
    .Result("top_logprobs", &VerifyTokens::top_logprobs, "[B, D, N]", "-inf where the id is -1.")
    .RequestedBy("num_logprobs")
    .Result("rank", &VerifyTokens::ranks, "[B, D]", kRankMeaning)
    .RequestedBy("return_rank")
    .Result("probability", &VerifyTokens::probability, "[B, D]", kProbabilityMeaning)
    .RequestedBy("return_probability");

}  // namespace
}  // namespace fd
