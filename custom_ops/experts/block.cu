// The half of a decoder layer that has the experts: its norm, the router, the experts and the residual.
#include "experts/mixture.h"
#include "primitives/epsilon.h"
#include "routing/stored_router.h"

namespace fd {
namespace {

using AnySharedWeight = DTypeVariable<4, float, Half, BFloat16, int8_t, Float8>;
using AnySharedScale = DTypeVariable<5, float, Half, BFloat16>;

struct MoeBlock : ExpertWeights, StoredRouter {
  Array<const AnySharedWeight> shared_gate_up, shared_down;
  Array<const AnySharedScale> shared_gate_up_scales, shared_down_scales;
  std::string_view shared_format;
  Rows<AnyFloat> out;

  std::optional<ExpertMlp> CheckedShared(const Device& device) const {
    if (shared_gate_up.given != shared_down.given) {
      throw ArgumentError(shared_down.given ? "shared_up_gate_weight" : "shared_down_weight",
                          "a tensor, since the other shared weight is given", "None");
    }
    if (!shared_gate_up.given) return std::nullopt;
    const WeightFormat own_format = DenseFormatNamed(shared_format);
    return ExpertMlp::Checked(
        device,
        {own_format,
         {"shared_up_gate_weight", shared_gate_up, 2},
         {"shared_up_gate_scale", shared_gate_up_scales, 2}},
        {own_format, {"shared_down_weight", shared_down, 2}, {"shared_down_scale", shared_down_scales, 2}},
        "hidden_states", x, out.data ? x.count : 0);
  }

  void Run(const Device& device) const {
    CheckRouter();
    Mixture mixture{Checked(device, "hidden_states", x, out.data ? x.count * top_k : 0),
                    CheckedShared(device), x};
    if (!out.data) return;
    Rows<AnyFloat> normed;
    if (norm_weight.given) {
      normed = ScratchRows(device, x.count, x.width, x.dtype);
      mixture.x = normed.As<const AnyFloat>();
      mixture.residual = x;
    }
    mixture.normalizes = true;
    mixture.out = out;
    mixture.AllocateChoices(device, top_k);
    Choose(device, normed, mixture.ids, mixture.weights);
    mixture.Run(device);
  }
};

PD_BUILD_STATIC_OP(moe_block, MoeBlock)
    .Doc(R"(Compute `fused_moe_layer` with the router's product before it, and add a shared MLP's results.

The logits are rounded to the router's dtype. With `norm_weight`, the tokens go through `rms_norm` first, and are added to
the result as they came. No kernel that may still run writes the router or the norm's weight.)")
    .Internal()
    .Arg("hidden_states", &MoeBlock::x, "[T, H]")
    .Arg("norm_weight", &MoeBlock::norm_weight, "[H]")
    .OrNone()
    .With(DeclareEpsilon<MoeBlock>)
    .Arg("router_weight", &MoeBlock::router, "[H, E]", "It is float32, or has the tokens' dtype.")
    .Arg("bias", &MoeBlock::bias, "[1?, E]", "As in `moe_topk_select`.")
    .OrNone()
    .Arg("top_k", &MoeBlock::top_k)
    .Range(1)
    .With(DeclareExpertWeights<MoeBlock>)
    .Arg("weight_format", &MoeBlock::format)
    .StartsKeywords()
    .OneOf("int8, int4, fp8")
    .With(DeclareExpertScales<MoeBlock>)
    .Arg("shared_format", &MoeBlock::shared_format, "",
         "The shared weights are as `fused_linear` takes them.")
    .OneOf("columns, int8, int4, fp8")
    .Arg("shared_up_gate_weight", &MoeBlock::shared_gate_up, "[P, Q]")
    .OrNone()
    .Arg("shared_down_weight", &MoeBlock::shared_down, "[R, S]")
    .OrNone()
    .Arg("shared_up_gate_scale", &MoeBlock::shared_gate_up_scales, "[U?, V]")
    .OrNone()
    .Arg("shared_down_scale", &MoeBlock::shared_down_scales, "[W?, X]")
    .OrNone()
    .Result("out", &MoeBlock::out, "[T, H]");

}  // namespace
}  // namespace fd
