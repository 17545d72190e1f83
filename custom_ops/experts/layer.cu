// A whole mixture of experts, from the router's logits to the result.
#include "experts/expert_mlp.h"
#include "experts/placement.h"
#include "experts/tuning.h"

namespace fd {
namespace {

struct MoeLayer : ExpertWeights, SoftmaxChoice {
  Rows<const AnyFloat> x, residual;
  bool keeps_raw_weights;
  Rows<AnyFloat> out;

  void Run(const Device& device) const {
    CheckChoices("router_logits", experts(), "top_k", top_k);
    const int64_t rows = out.data ? x.count * top_k : 0;
    const ExpertMlp mlp = Checked("hidden_states", x, rows);
    if (rows == 0) return;
    int32_t* const numbers = device.Scratch<int32_t>(4 * rows).data;
    const Rows<int32_t> ids{numbers, x.count, top_k, top_k};
    SoftmaxChoice choice = *this;
    choice.weights = {reinterpret_cast<float*>(numbers + rows), x.count, top_k, top_k};
    ChooseExperts(device, choice, ids.data);

    Placement placement{};
    RowSources sources;
    const int tile_rows = TileRowsFor(device, mlp.gate_up, rows);
    const bool gathers = GemmGathers(device, tile_rows);
    if (gathers && (x.count == 1 || rows * kLeastExpertsForUnsorted <= experts())) {
      placement.tiles = {{nullptr, rows}, tile_rows, ids.data};
      sources.repeats = Divisor(top_k);
    } else {
      placement = {{numbers + 2 * rows, top_k, x.count, x.count}, numbers + 3 * rows};
      placement.tiles = RowTiles::InScratch(device, RowTiles::MostFor(rows, experts(), tile_rows), tile_rows);
      placement.Sort(device, ids.data, experts());
      sources.list = placement.token_of_row;
    }

    const Rows<AnyFloat> results = ScratchRows(device, rows, x.width, x.dtype);
    if (gathers) {
      mlp.Apply(device, x, sources, placement.tiles, results);
    } else {
      // TMA cannot gather. The second GEMM's results replace the copies.
      GatherRows(device, x, placement.token_of_row, results.data, rows);
      mlp.Apply(device, results.As<const AnyFloat>(), {}, placement.tiles, results);
    }
    Reduction{results.As<const AnyFloat>(),
              choice.weights.As<const float>(),
              placement.row_of_choice.As<const int32_t>(),
              ids.As<const int32_t>(),
              {},
              !keeps_raw_weights,
              1,
              out,
              residual}
        .Run(device);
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
