// The experts' MLPs, on rows that are already sorted by expert.
#include "experts/expert_mlp.h"
#include "experts/sorted_rows.h"

namespace fd {
namespace {

struct ExpertFfn : ExpertWeights {
  TypedCube<const AnyFloat> input;
  Span<const int64_t> sums;
  Span<const AnyFloat> bias;
  std::string_view activation;
  bool is_masked;
  int64_t expected_rows, hadamard_block_size;
  TypedCube<AnyFloat> out;

  void Run(const Device& device) const {
    const Rows<const AnyFloat> x = input.Flat();
    ExpertWeights weights = *this;
    // As in FastDeploy, other methods do not read the scales.
    if (format != "weight_only_int8" && format != "weight_only_int4") weights = {gate_up, down};
    ExpertMlp mlp = weights.Checked(device, "permute_input", x, out.data ? x.count : 0);
    const int64_t biases = int64_t{mlp.gate_up.experts} * mlp.gate_up.n;
    if (bias.given && bias.size != biases) {
      throw ArgumentError("up_gate_proj_bias",
                          "2 I numbers for each expert, " + std::to_string(biases) + " in all",
                          std::to_string(bias.size));
    }
    if (is_masked ? input.count != sums.size : input.count != 1) {
      throw ArgumentError("permute_input",
                          is_masked ? "shape [E, C, H] with E = " + std::to_string(sums.size) +
                                          ", by 'used_in_ep_low_latency'"
                                    : "shape [R, H], without 'used_in_ep_low_latency'",
                          "a first axis of " + std::to_string(input.count));
    }
    if (!out.data) return;
    const int tile_rows = TileRowsFor(device, mlp.gate_up,
                                      is_masked && expected_rows > 0 ? Min(expected_rows, x.count) : x.count);
    mlp.gate_up_bias = bias;
    if (activation == "swigluoai") mlp.gate = Gate::kClampedSwiglu;
    const RowTiles tiles = TilesOfSortedRows(device, sums, is_masked ? input.rows : 0, tile_rows, out.Flat());
    for (const GemmJob& job : mlp.Jobs(device, x, {}, tiles, out.Flat())) Gemm(device, job);
  }
};

PD_BUILD_STATIC_OP(moe_expert_ffn, ExpertFfn)
    .Doc(R"(Run each expert's gated MLP on its rows.

With `y = x W1 + bias`, the result is `(silu(y[:I]) * y[I:]) W2`. Sums are in float32, and y, the activation and the result
are each rounded to the dtype. An expert without rows is not read. With unquantised weights, tensor cores need one
16-bit dtype, and H and I that are multiples of 8. With packed weights, H and I are multiples of 64.)")
    .Arg("permute_input", &ExpertFfn::input, "[X?, R, H]", "Rows sorted by expert.")
    .Arg("tokens_expert_prefix_sum", &ExpertFfn::sums, "[E]",
         "Where each expert's rows end. Later rows get zeros.")
    .With(DeclareExpertWeights<ExpertFfn>)
    .Arg("up_gate_proj_bias", &ExpertFfn::bias, "[U?, V?, W]", "2 I numbers for each expert.")
    .OrNone()
    .With(DeclareExpertScales<ExpertFfn>)
    .Ignores("down_proj_in_scale")
    .OrNone()
    .Ignores("expert_idx_per_token")
    .OrNone()
    .Arg("quant_method", &ExpertFfn::format, "",
         "With `weight_only_int8` or `weight_only_int4`, each expert's weight and scales are as "
         "`weight_quantize` returns them. Other names mean unquantised weights.")
    .NoneOf("w4a8, w4afp8")
    .Arg("used_in_ep_low_latency", &ExpertFfn::is_masked, "",
         "The input is [E, R, H], and the sums are each expert's count. Its later rows are neither used nor "
         "written.")
    .Arg("estimate_total_token_nums", &ExpertFfn::expected_rows, "",
         "In that mode, it helps to choose a kernel.")
    .Arg("hadamard_block_size", &ExpertFfn::hadamard_block_size, "", "It has no effect.")
    .Arg("activation", &ExpertFfn::activation, "",
         "With `swigluoai`, gates g and their partners u alternate. The activation is then `g sigmoid(1.702 "
         "g) (u + 1)`, "
         "with g at most 7 and u from -7 to 7.")
    .OneOf("swiglu, swigluoai")
    .Result("out", &ExpertFfn::out, "[X?, R, H]");

FD_BUILD_FORM(moe_expert_ffn, in_scale)
    .Doc("It also takes the scales of fp8 rows.")
    .Ignores("up_proj_in_scale")
    .OrNone()
    .After("down_proj_weight");
FD_BUILD_FORM_LIKE(moe_expert_ffn, max_tokens, in_scale)
    .Doc("It also takes the eighth result of `moe_expert_dispatch`, which only `w4afp8` needs.")
    .Ignores("max_tokens_per_expert")
    .OrNone()
    .After("expert_idx_per_token");

}  // namespace
}  // namespace fd
