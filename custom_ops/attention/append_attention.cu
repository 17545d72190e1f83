// FastDeploy's attention: rotation, the write to its cache, and attention, for any mix of slots.
#include "attention/served_attention.h"

namespace fd {
namespace {

struct AppendAttention : ServedAttention {
  void Run(const Device& device) const {
    RaiseDeferredFault();
    if (is_given_output) QueryWidth(device);
    CheckOptions();
    const AppendJob append = Appending();
    const AttentionJob attention = Attending(append);
    CheckAttention(device, attention, "qkv");
    AppendTokens(device, append);
    Attend(device, attention);
  }
};

using Op = AppendAttention;

void DeclareAttributes(Declare<Op>& op) {
  const char* const unread = "Not read.";
  op.With(DeclareWriting)
      .Arg("compute_type", &Op::unread_text, "", unread)
      .After("rms_norm_eps")
      .With(DeclareUnreadLimits)
      .Arg("out_linear_in_scale", &Op::output_scale, "", "Must not be positive.")
      .Requires("0 or less, since the output cannot be quantised", [](double scale) { return !(scale > 0); });
  for (const char* name : {"encoder_block_shape_q", "decoder_block_shape_q", "max_partition_size",
                           "encoder_max_partition_size"}) {
    op.Arg(name, &Op::unread_integer, "", unread);
  }
  op.Arg("speculate_max_draft_token_num", &Op::draft_rows, "",
         "With `speculate_decoder`, the most rows of a decoding slot. Such a slot may pass the end of the "
         "tables by twice as many.")
      .With(DeclareVisibility)
      .Arg("speculate_decoder", &Op::has_drafts, "", "Decoding slots may have draft tokens.")
      .After("causal");
}

void DeclareSinkSize(Declare<Op>& op) {
  op.Arg("sink_size", &Op::sink_tokens, "",
         "With `mask_offset` and a window, a row sees this many keys at the start of its range, and the "
         "window at "
         "its end.")
      .Sets(&Op::has_sink_tokens);
}

constexpr char kDoc[] =
    R"(Rotate a packed batch's queries and keys, append the keys and values to the cache, and attend.

A slot takes part if its `seq_lens_encoder` or `seq_lens_decoder` is positive. Its token i has the position
`seq_lens_decoder + i`, and sees the cached keys up to there, with scores scaled by 1 / sqrt(D). Other rows get zeros.
A row of `block_tables` that ends in -2^30 - n says that a press has evicted n of the slot's cached tokens.
On a GPU, the dtype must be float16 or bfloat16, and D 64 or 128. A quantised cache is uint8, in FastDeploy's layout,
with S = 64 and D = 128. int32 input, quantised output and the signal of disaggregated serving are refused.

A slot that needs a missing block, or a position past `block_tables` or `rotary_embs`, raises RuntimeError: at once on the
CPU, and on a GPU in the first call of any op after the kernel has run. With `FD_DETERMINISTIC_MODE=1`, a token's result has
the same bits in any batch, and whether it is prefilled or decoded.)";

PD_BUILD_STATIC_OP(append_attention, AppendAttention)
    .Doc(kDoc)
    .With(DeclareBatch)
    .With(DeclareOptionalTensors)
    .With(DeclareAttributes)
    .Size("F", &Op::QueryWidth)
    .Result("fmha_out", &Op::out, "[T, F]", "F is the width of the queries.");

FD_BUILD_FORM(append_attention, sink_size).With(DeclareSinkSize);

FD_BUILD_OP_LIKE(layer_attention, append_attention)
    .Doc("`append_attention` in a fused layer, where each head can be normalised before its rotation.")
    .Internal()
    .With(DeclareSinkSize)
    .Arg("q_gains", &Op::query_gains, "[D]", "With both gains, `rms_norm_per_head` comes first.")
    .OrNone()
    .Arg("k_gains", &Op::key_gains, "[D]")
    .OrNone()
    .Arg("head_epsilon", &Op::head_epsilon)
    .Arg("starts_early", &Op::starts_early, "",
         "The previous kernel is ours, and writes no argument but `qkv`.");

PD_BUILD_STATIC_OP(append_attention_with_output, AppendAttention)
    .Doc("`append_attention` into a given tensor, which it returns. Rows of no slot are left as they are.")
    .With(DeclareBatch)
    .Arg("fmha_out", &Op::out, "[T, F]", "F is the width of the queries.")
    .With(DeclareOptionalTensors)
    .With(DeclareAttributes)
    .Sets(&Op::is_given_output)
    .Returns("fmha_out");

FD_BUILD_FORM(append_attention_with_output, sink_size).With(DeclareSinkSize);

}  // namespace
}  // namespace fd
