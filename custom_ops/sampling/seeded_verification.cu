// The op `verify_tokens`: acceptance alone, or under FastDeploy's state machine.
#include "sampling/stateful_acceptance.h"

namespace fd {
namespace {

struct VerifyTokens : StatefulAcceptance {
  void Run(const Device& device) const {
    CheckStateIsWholeOrAbsent();
    if (step_idx.given) return StatefulAcceptance::Run(device);
    Acceptance::Run(device);
  }
};

PD_BUILD_STATIC_OP(verify_tokens, VerifyTokens)
    .Doc(
        R"(Accept each request's guesses for as long as `sample_tokens` would have drawn them, and add its next token.

The output is identical to that of decoding without guesses. A slot's row j is drawn at `positions + j`, with its
own mask, and with the first j guesses added to the history. A guess of -1 ends the guesses. A prefilling slot has
one row, and so no guesses. A slot without a row gets no tokens, and rows past the last slot's end are padding. A
slot's tokens end before its first row without a usable logit.

With `step_idx`, `stop_flags`, `max_dec_len` and `end_tokens`, which come together, it also advances FastDeploy's
state. As in `speculate_verify`, an end token then stops the slot. So does reaching `max_dec_len`, where the token
becomes `end_tokens[0]`. If PREFILL_NODE_ONE_STEP_STOP starts with 1, every slot stops. A stopped or parked slot
gets no tokens, and a row without a usable logit gives token 0. `is_block_step`, `out_tokens`, `out_lens` and
`leave_state` need the state.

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
    .OrNone()
    .Arg("stop_flags", &VerifyTokens::stop_flags, "[>=B]")
    .OrNone()
    .Arg("max_dec_len", &VerifyTokens::max_dec_len, "[>=B]")
    .OrNone()
    .Arg("end_tokens", &VerifyTokens::end_ids, "[>=1]",
         "They are banned in row j while `step_idx + j < min_dec_len`. Without the state they serve only "
         "that ban, which then counts from `positions`.")
    .OrNone()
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
            "The slot's run reached a row without a usable logit.")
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
