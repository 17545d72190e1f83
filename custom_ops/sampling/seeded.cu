// From logits to tokens in one op.
#include "sampling/seeded_op.h"

namespace fd {
namespace {

struct SampleTokens : SeededOp {
  void Run(const Device& device) const {
    SampleTokens op = *this;
    op.generated = positions;
    op.Prepare(device, logits.count);
    op.DrawTokens(device);
    op.Report(device);
  }
};

PD_BUILD_STATIC_OP(sample_tokens, SampleTokens)
    .Doc(R"(Draw one token from each row of logits, with the row's own settings, seed and position.

In order: the bias, penalties and masks, temperature, top-k, top-p, min-p. The filters are exact, and of equal logits the
lower token id counts as the larger. NaN counts as -inf. A row's token depends on nothing but its logits,
settings, seed and position. A setting is a tensor with an entry for each row, one number for all, or None for
off.)")
    .Arg("logits", &SampleTokens::logits, "[B, V]")
    .Arg("seeds", &SampleTokens::seeds, "[>=B]")
    .OrOnHost()
    .Arg("positions", &SampleTokens::positions, "[>=B]", "Which of its request's tokens each row draws.")
    .With(DeclareSettings)
    .Arg("allowed_mask", &SampleTokens::allowed, "[>=B, W]", kMaskMeaning)
    .OrNone()
    .Arg("end_tokens", &SampleTokens::end_ids, "[E]", "They are banned while `positions < min_dec_len`.")
    .OrNone()
    .ResultsAs("SampleResult")
    .With(DeclareReportOptions)
    .Result("tokens", &SampleTokens::tokens, "[B]")
    .Result("logprob", &SampleTokens::logprob, "[B]", "The drawn token's.")
    .RequestedBy("num_logprobs, return_logprob")
    .Result("top_ids", &SampleTokens::top_ids, "[B, N]", kTopIdsMeaning)
    .RequestedBy("num_logprobs")
    .Result("top_logprobs", &SampleTokens::top_logprobs, "[B, N]", "-inf where the id is -1.")
    .RequestedBy("num_logprobs")
    .Result("invalid", &SampleTokens::invalid, "[B]", "The row had no usable logit, and its token is 0.")
    .Result("rank", &SampleTokens::ranks, "[B]", kRankMeaning)
    .RequestedBy("return_rank")
    .Result("probability", &SampleTokens::probability, "[B]", kProbabilityMeaning)
    .RequestedBy("return_probability");

}  // namespace
}  // namespace fd
