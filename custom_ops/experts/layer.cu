// A whole mixture of experts, from the router's logits to the result.
#include "experts/mixture.h"

namespace fd {
namespace {

struct MoeLayer : ExpertWeights, SoftmaxChoice {
  Rows<const AnyFloat> x, residual;
  bool keeps_raw_weights;
  Rows<AnyFloat> out;

  void Run(const Device& device) const {
    CheckChoices("router_logits", experts(), "top_k", top_k);
    const int64_t rows = out.data ? x.count * top_k : 0;
    Mixture mixture{Checked(device, "hidden_states", x, rows), {}, x, residual};
    if (rows == 0) return;
    mixture.normalizes = !keeps_raw_weights;
    mixture.out = out;
    mixture.AllocateChoices(device, top_k);
    SoftmaxChoice choice = *this;
    choice.weights = mixture.weights;
    ChooseExperts(device, choice, mixture.ids.data);
    mixture.Run(device);
  }
};

PD_BUILD_STATIC_OP(fused_moe_layer, MoeLayer)
    .Doc(R"(Route the tokens, run their experts and sum the results.

It gives the bits of `moe_expert_dispatch`, `moe_expert_ffn` and `moe_expert_reduce` in turn. While experts have few rows, it
makes no sorted copy of the tokens. On the CPU, float32 tokens with 16-bit weights give the results of float32 weights.)")
    .Arg("hidden_states", &MoeLayer::x, "[T, H]")
    .Arg("router_logits", &MoeLayer::logits, "[T, E]")
    .With(DeclareExpertWeights<MoeLayer>)
    .Arg("top_k", &MoeLayer::top_k)
    .Range(1)
    .Arg("bias", &MoeLayer::bias, "[1?, E]", "As in `moe_topk_select`.")
    .StartsKeywords()
    .OrNone()
    .Arg("raw_weights", &MoeLayer::keeps_raw_weights, "", "Do not divide a token's weights by their sum.")
    .Arg("residual", &MoeLayer::residual, "[T, H]", "It is added before the result is rounded.")
    .OrNone()
    .Arg("weight_format", &MoeLayer::format, "",
         "Each expert's quantised weight is as `fused_linear` takes it.")
    .OneOf("int8, int4, fp8")
    .With(DeclareExpertScales<MoeLayer>)
    .Arg("up_gate_proj_zero_points", &MoeLayer::gate_up_zero_points, "[F?, G?, J]",
         "Those of int8 or int4 weights.")
    .OrNone()
    .Arg("down_proj_zero_points", &MoeLayer::down_zero_points, "[L?, M?, N]")
    .OrNone()
    .Result("out", &MoeLayer::out, "[T, H]");

}  // namespace
}  // namespace fd
