// A whole mixture of experts, from the router's logits to the result.
#include "experts/expert_mlp.h"
#include "experts/placement.h"

namespace fd {
namespace {

struct MoeLayer : ExpertMlp, SoftmaxChoice {
  Rows<const AnyFloat> x, residual;
  bool keeps_raw_weights;
  Rows<AnyFloat> out;

  void Run(const Device& device) const {
    Check();
    CheckChoices("router_logits", experts(), "top_k", top_k);
    if (!out.data) return;
    const int64_t rows = x.count * top_k;
    CheckSortedCount("hidden_states", rows);
    int32_t* const numbers = device.Scratch<int32_t>(4 * rows).data;
    const Rows<int32_t> ids{numbers, x.count, top_k, top_k};
    SoftmaxChoice choice = *this;
    choice.weights = {reinterpret_cast<float*>(numbers + rows), x.count, top_k, top_k};
    ChooseExperts(device, choice, ids.data);

    Placement placement{};
    RowSources sources;
    if (x.count == 1 || rows * kLeastExpertsForUnsorted <= experts()) {
      placement.tiles = {{nullptr, rows}, kSmallTileRows, ids.data};
      sources.repeats = Divisor(top_k);
    } else {
      const int tile_rows = TileRows(device, x, rows);
      placement = {{numbers + 2 * rows, top_k, x.count, x.count}, numbers + 3 * rows};
      placement.tiles = RowTiles::InScratch(device, RowTiles::MostFor(rows, experts(), tile_rows), tile_rows);
      placement.Sort(device, ids.data, experts());
      sources.list = placement.token_of_row;
    }

    ExpertMlp mlp = *this;
    mlp.gate = Gate::kSwiglu;
    const Rows<AnyFloat> results = ScratchRows(device, rows, x.width, x.dtype);
    if (placement.tiles.tile_rows == kSmallTileRows) {
      mlp.Apply(device, x, sources, placement.tiles, results);
    } else {
      // TMA cannot gather. The second product's results replace the copies.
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
    .Result("out", &MoeLayer::out, "[T, H]");

}  // namespace
}  // namespace fd
