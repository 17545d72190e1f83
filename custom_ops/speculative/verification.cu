// Judging each slot's guesses by the target model's rows.
#include <atomic>

#include "primitives/random.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"
#include "step/row_map.h"
#include "step/tokens.h"

namespace fd {
namespace {

// Which guesses a row accepts.
enum class Accepts : uint8_t { kNone, kAll, kSample, kFirstCandidate, kAnyCandidate };
// Which token follows them.
enum class Closes : uint8_t { kWithSample, kWithFirstCandidate, kWithDraw };

// FastDeploy 2.6 puts this token in place of a guessed end token when it accepts all, so that no slot stops.
constexpr int64_t kFillerToken = 5;

// Tensor-parallel ranks must draw alike. They need not share Paddle's seed, but they make the same calls.
RandomSource NextDraws(const Device& device) {
  static std::atomic<uint64_t> calls;
  return FreshInEachReplay(device, {0, calls++});
}

// What both ops read, and how they judge one slot.
struct Judge : RowMap {
  Rows<int64_t> accept_tokens;
  Span<int32_t> accept_num;
  Rows<const int64_t> draft_tokens, candidates;
  Rows<const float> scores;
  Span<const int64_t> samples, max_dec_len, end_ids;
  Span<const int32_t> candidate_lens, this_time, encoder, reasoning_status;
  Span<const float> top_p;
  Span<const bool> parked;
  int64_t window;
  bool rejects_all, accepts_all;

  // Run sets these.
  Accepts accepts;
  Closes closes;
  bool has_window, keeps_end_token_at_limit, hides_guessed_ends;
  int64_t rows;
  RandomSource random;

  void Choose(const Device& device, Accepts rule, Closes closing, const char* candidates_name) {
    if (closing != Closes::kWithSample && candidates.count > 0 && candidates.width == 0) {
      throw ArgumentError(candidates_name, "at least one candidate in a row", "none");
    }
    accepts = rejects_all ? Accepts::kNone : accepts_all ? Accepts::kAll : rule;
    closes = closing;
    rows = closing == Closes::kWithSample ? samples.size : candidates.count;
    if (closing == Closes::kWithDraw) random = NextDraws(device);
  }

  FD_HD Span<const int64_t> SetOf(int64_t row) const { return candidates[row].Part(0, candidate_lens[row]); }

  FD_HD bool IsAccepted(int64_t row, int64_t guess) const {
    if (accepts == Accepts::kAnyCandidate) return Contains(SetOf(row), guess);
    if (accepts == Accepts::kFirstCandidate) return guess == candidates[row][0];
    return accepts == Accepts::kAll || guess == samples[row];
  }

  // Whether a refused guess is its row's second choice, and the next `window` are all first choices.
  template <typename Team>
  FD_HD bool PassesWindow(const Team& team, int64_t row, Span<const int64_t> guesses) const {
    if (!has_window || candidates.width < 2 || guesses.size <= window) return false;
    const bool is_padding = guesses[0] == 0 && candidate_lens[row] < 2;
    if (guesses[0] != candidates[row][1] || is_padding) return false;
    return FirstWhere(team, window,
                      [&](int64_t i) { return guesses[1 + i] != candidates[row + 1 + i][0]; }) == window;
  }

  template <typename Team>
  FD_HD int64_t CountAccepted(const Team& team, int64_t first_row, Span<const int64_t> guesses) const {
    const int64_t accepted =
        FirstWhere(team, guesses.size, [&](int64_t i) { return !IsAccepted(first_row + i, guesses[i]); });
    return PassesWindow(team, first_row + accepted, guesses.Part(accepted)) ? accepted + window + 1
                                                                            : accepted;
  }

  FD_HD int64_t ClosingToken(int64_t row, float threshold) const {
    if (closes == Closes::kWithSample) return samples[row];
    const Span<const int64_t> set = closes == Closes::kWithDraw ? SetOf(row) : Span<const int64_t>{};
    float sum = 0;
    for (int64_t i = 0; i < set.size; ++i) {
      sum += scores[row][i];
      if (sum >= threshold) return set[i];
    }
    return candidates[row][0];
  }

  // Prefetches all that a slot's rows may need. Otherwise each load would wait for the one before.
  template <typename Team>
  FD_HD void PrefetchRows(const Team& team, int64_t first_row) const {
    samples.Prefetch(first_row + team.rank());
    if (closes == Closes::kWithSample) return;
    candidate_lens.Prefetch(first_row + team.rank());
    const int64_t row = first_row + team.rank() / 2, column = team.rank() % 2 ? candidates.width - 1 : 0;
    if (row >= rows) return;
    candidates[row].Prefetch(column);
    scores[row].Prefetch(column);
  }

  // Writes the slot's accepted tokens and their count. A slot without a row emits none.
  template <typename Team>
  FD_HD Verdict Emit(const Team& team, int64_t slot, bool is_skipped, int64_t step) const {
    const int64_t first_row = FirstRow(slot), tokens = this_time[slot];
    const RunLimits limits{end_ids, Bounded(max_dec_len[slot]) - step, keeps_end_token_at_limit};
    const bool refuses =
        (encoder[slot] != 0) | (reasoning_status.Get(slot, 0) == 1) | (accepts == Accepts::kNone);
    const float threshold = closes == Closes::kWithDraw ? (1 - random.Uniform(slot, 0)) * top_p[slot] : 0;
    draft_tokens[slot].Prefetch(team.rank());
    end_ids.Prefetch(0);
    if (is_skipped || tokens <= 0 || !InRange(first_row, rows)) return {0, false};
    PrefetchRows(team, first_row);

    const int64_t most = Min(tokens, Min(rows - first_row, accept_tokens.width));
    const Span<const int64_t> guesses = draft_tokens[slot].Part(1, refuses ? 0 : most - 1);
    const int64_t accepted = CountAccepted(team, first_row, guesses);
    const int64_t closing = ClosingToken(first_row + accepted, threshold);
    const auto token_at = [&](int64_t i) -> int64_t {
      if (i >= accepted) return closing;
      return hides_guessed_ends && Contains(end_ids, guesses[i]) ? kFillerToken : guesses[i];
    };
    return limits.Emit(team, accepted + 1, token_at, accept_tokens[slot]);
  }
};

struct VerifyAndAdvance : Judge {
  Span<int64_t> step_idx;
  Span<bool> stop;
  Span<const int32_t> unused;
  bool draws, stops_after_prefill;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const int64_t step = Bounded(step_idx[slot]);
    const bool is_skipped = stop[slot] | parked[slot];
    const Verdict verdict = Emit(team, slot, is_skipped, step);
    team.Sync();
    if (is_skipped || team.rank() != 0) return;
    accept_num[slot] = verdict.emitted;
    if (verdict.emitted > 0) step_idx[slot] = step + verdict.emitted;
    if (verdict.stops || stops_after_prefill) stop[slot] = true;
  }

  void Run(const Device& device) const {
    const bool by_samples = samples.given && IntegerVariable("SPECULATE_VERIFY_USE_TARGET_SAMPLING", 0) != 0;
    const bool by_first = IntegerVariable("SPECULATE_VERIFY_USE_TOPK", 0) != 0;
    if (by_samples && samples.size < candidates.count) {
      throw ArgumentError("sampled_token_ids",
                          "a token for each of " + std::to_string(candidates.count) + " rows",
                          std::to_string(samples.size));
    }
    VerifyAndAdvance op = *this;
    op.stops_after_prefill = StartsWithOne("PREFILL_NODE_ONE_STEP_STOP");
    op.Choose(device,
              by_samples ? Accepts::kSample
              : by_first ? Accepts::kFirstCandidate
                         : Accepts::kAnyCandidate,
              by_samples ? Closes::kWithSample
              : draws    ? Closes::kWithDraw
                         : Closes::kWithFirstCandidate,
              "verify_tokens");
    op.has_window = op.accepts == Accepts::kAnyCandidate;
    ForEachInTeams<32>(device, this_time.size, 256, op);
  }
};

constexpr char kDraftMeaning[] = "The last committed token, then the guesses.";
constexpr char kReasoningMeaning[] = "1 refuses all of the slot's guesses.";

PD_BUILD_STATIC_OP(speculate_verify, VerifyAndAdvance)
    .Doc(R"(Accept each running slot's guesses up to the first refusal, and add one token from the next row.

By default a row accepts any of its candidates. A refused guess that is its row's second candidate passes too if
the next `verify_window` guesses are their rows' first, and no more are judged after those. This does not preserve
the model's distribution. With SPECULATE_VERIFY_USE_TOPK=1 a row accepts only its first candidate. With
SPECULATE_VERIFY_USE_TARGET_SAMPLING=1 it accepts only its sampled token, which is also the one added; that
preserves the distribution. A prefilling slot has no guesses.

An end token stops the slot. So does reaching `max_dec_len`, where the token becomes `end_tokens[0]`. If
PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops. Stopped and parked slots are untouched.)")
    .Arg("sampled_token_ids", &VerifyAndAdvance::samples, "[N]", "One for each row, under target sampling.")
    .Arg("accept_tokens", &VerifyAndAdvance::accept_tokens, "[>=B, >=1]", "Its width limits a slot's run.")
    .Arg("accept_num", &VerifyAndAdvance::accept_num, "[>=B]")
    .Arg("step_idx", &VerifyAndAdvance::step_idx, "[>=B]", "Grows by `accept_num`.")
    .Arg("stop_flags", &VerifyAndAdvance::stop, "[>=B]")
    .Arg("seq_lens_encoder", &VerifyAndAdvance::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &VerifyAndAdvance::unused, "[>=0]", "Not read.")
    .Arg("draft_tokens", &VerifyAndAdvance::draft_tokens, "[>=B, D]", kDraftMeaning)
    .Arg("seq_lens_this_time", &VerifyAndAdvance::this_time, "[B]")
    .Arg("verify_tokens", &VerifyAndAdvance::candidates, "[R, K]", "From `top_p_candidates`.")
    .Arg("verify_scores", &VerifyAndAdvance::scores, "[>=R, K]")
    .Arg("max_dec_len", &VerifyAndAdvance::max_dec_len, "[>=B]")
    .Arg("end_tokens", &VerifyAndAdvance::end_ids, "[>=1]")
    .Arg("is_block_step", &VerifyAndAdvance::parked, "[>=B]")
    .Arg("output_cum_offsets", &VerifyAndAdvance::slot_entries, "[>=B]", kCumOffsetsMeaning)
    .Arg("actual_candidate_len", &VerifyAndAdvance::candidate_lens, "[>=R]")
    .Arg("actual_draft_token_nums", &VerifyAndAdvance::unused, "[>=0]", "Not read.")
    .Arg("topp", &VerifyAndAdvance::top_p, "[>=B]")
    .Arg("max_seq_len", &VerifyAndAdvance::max_seq_len)
    .Arg("verify_window", &VerifyAndAdvance::window)
    .Range(0)
    .Arg("enable_topp", &VerifyAndAdvance::draws, "",
         "The added token is drawn from the row's candidates against `topp`. Otherwise it is the first.")
    .Arg("benchmark_mode", &VerifyAndAdvance::rejects_all, "", "Refuses every guess.")
    .Arg("accept_all_drafts", &VerifyAndAdvance::accepts_all);

FD_BUILD_FORM(speculate_verify, no_samples).Doc("There is no target sampling.").Without("sampled_token_ids");

FD_BUILD_FORM(speculate_verify, first_rows)
    .Doc("A slot can refuse all its guesses, and each slot's first row is given as it is.")
    .Arg("reasoning_status", &VerifyAndAdvance::reasoning_status, "[>=B]", kReasoningMeaning)
    .After("topp")
    .Arg("cu_seqlens_q_output", &VerifyAndAdvance::slot_entries, "[>=B]", kFirstRowMeaning)
    .InPlaceOf("output_cum_offsets")
    .Sets(&VerifyAndAdvance::is_direct);

struct VerifyOnly : Judge {
  Span<const int64_t> step_idx;
  Span<const bool> stop;
  int64_t strategy;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    Verdict verdict{};
    if (slot < this_time.size) verdict = Emit(team, slot, stop[slot] | parked[slot], Bounded(step_idx[slot]));
    if (team.rank() == 0) accept_num.Set(slot, verdict.emitted);
    if (slot >= accept_tokens.count) return;
    const Span<int64_t> tail = accept_tokens[slot].Part(verdict.emitted);
    for (int64_t i = team.rank(); i < tail.size; i += Team::kSize) tail[i] = -1;
  }

  void Require(const char* argument, bool given) const {
    if (given) return;
    throw ArgumentError(argument, "a tensor, since 'verify_strategy' is " + std::to_string(strategy), "None");
  }

  void Run(const Device& device) const {
    VerifyOnly op = *this;
    op.is_direct = op.keeps_end_token_at_limit = true;
    op.hides_guessed_ends = accepts_all;
    if (strategy == 0) {
      Require("candidate_ids", candidates.given);
      Require("candidate_scores", scores.given);
      Require("candidate_lens", candidate_lens.given);
      op.Choose(device, Accepts::kAnyCandidate, Closes::kWithDraw, "candidate_ids");
    } else {
      Require("target_tokens", samples.given);
      op.Choose(device, Accepts::kSample, Closes::kWithSample, "");
    }
    ForEachInTeams<32>(device, Max(accept_num.size, accept_tokens.count), 256, op);
  }
};

PD_BUILD_STATIC_OP(verify_draft_tokens, VerifyOnly)
    .Doc(
        R"(`speculate_verify` with its mode as an argument, leaving the state to `unified_update_model_status`.

Strategy 0 is that op's default mode with a drawn token and without a window. Strategies 1 and 2 accept and add
`target_tokens`. An end token at the length limit is kept. Stopped and parked slots, and those past B, get
length 0.)")
    .Arg("step_output_ids", &VerifyOnly::accept_tokens, "[>=B, >=1]",
         "Its width limits a slot's run. The rest of every row becomes -1.")
    .Arg("step_output_len", &VerifyOnly::accept_num, "[>=B]")
    .Arg("step_input_ids", &VerifyOnly::draft_tokens, "[>=B, D]", kDraftMeaning)
    .Arg("target_tokens", &VerifyOnly::samples, "[N]", "One for each row. Strategies 1 and 2 need it.")
    .OrNone()
    .Arg("candidate_ids", &VerifyOnly::candidates, "[R, K]", "Strategy 0 needs it and the next two.")
    .OrNone()
    .Arg("candidate_scores", &VerifyOnly::scores, "[>=R, K]")
    .OrNone()
    .Arg("candidate_lens", &VerifyOnly::candidate_lens, "[>=R]")
    .OrNone()
    .Arg("topp", &VerifyOnly::top_p, "[>=B]")
    .Arg("stop_flags", &VerifyOnly::stop, "[>=B]")
    .Arg("seq_lens_encoder", &VerifyOnly::encoder, "[>=B]")
    .Arg("seq_lens_this_time", &VerifyOnly::this_time, "[B]")
    .Arg("end_tokens", &VerifyOnly::end_ids, "[>=1]")
    .Arg("is_block_step", &VerifyOnly::parked, "[>=B]")
    .Arg("cu_seqlens_q_output", &VerifyOnly::slot_entries, "[>=B]", kFirstRowMeaning)
    .Arg("reasoning_status", &VerifyOnly::reasoning_status, "[>=B]", kReasoningMeaning)
    .Arg("max_dec_len", &VerifyOnly::max_dec_len, "[>=B]")
    .Arg("step_idx", &VerifyOnly::step_idx, "[>=B]")
    .Arg("max_seq_len", &VerifyOnly::max_seq_len, "", "Not read.")
    .Arg("verify_window", &VerifyOnly::window, "", "Not read.")
    .Arg("verify_strategy", &VerifyOnly::strategy, "", "0 top-p, 1 greedy, 2 target match.")
    .Range(0, 2)
    .Arg("reject_all", &VerifyOnly::rejects_all)
    .Arg("accept_all", &VerifyOnly::accepts_all, "", "A guessed end token then becomes token 5.");

}  // namespace
}  // namespace fd
