// The two GEMMs of the experts' gated MLPs.
#pragma once

#include <array>

#include "gemm/arguments.h"
#include "routing/selection.h"

namespace fd {

struct ExpertMlp {
  GemmWeight gate_up, down;
  Span<const AnyFloat> gate_up_bias;
  Gate gate;

  // Without tiles, they are a dense MLP's.
  std::array<GemmJob, 2> Jobs(const Device& device, const Rows<const AnyFloat>& x, const RowSources& sources,
                              const RowTiles& tiles, const Rows<AnyFloat>& out) const {
    GemmJob first{x, gate_up, ScratchRows(device, out.count, down.k, out.dtype), gate_up_bias, gate};
    first.rounds_before_gate = true;
    first.tiles = tiles;
    first.sources = sources;
    GemmJob second{first.out.As<const AnyFloat>(), down, out};
    second.tiles = tiles;
    second.follows_same_tiles = true;
    return {first, second};
  }

  // The MLP takes `rows` rows like those of the argument `x`.
  static ExpertMlp Checked(const Device& device, const WeightArguments& gate_up, const WeightArguments& down,
                           const char* argument, const Rows<const AnyFloat>& x, int64_t rows) {
    const GemmWeight first = gate_up.Checked(x.dtype), second = down.Checked(x.dtype);
    using std::to_string;
    CheckDTypeOfRows(device, argument, x.dtype, first);
    CheckK(argument, x.width, gate_up.weight.name, first);
    if (second.n != x.width)
      throw ArgumentError(down.weight.name,
                          "H = " + to_string(x.width) + " outputs, the width of '" + argument + "'",
                          to_string(second.n));
    if (first.n != int64_t{2} * second.k)
      throw ArgumentError(
          gate_up.weight.name,
          "2 I = " + to_string(int64_t{2} * second.k) + " outputs, by '" + down.weight.name + "'",
          to_string(first.n));
    CheckChoices(gate_up.weight.name, first.experts, "", 0);
    CheckRowsOfGemm(argument, rows, first.n > second.n ? first : second);
    return {first, second, {}, Gate::kSwiglu};
  }
};

struct ExpertWeights {
  Array<const AnyWeight> gate_up, down;
  Array<const AnyWeightScale> gate_up_scales, down_scales;
  Array<const uint8_t> gate_up_zero_points, down_zero_points;
  std::string_view format;

  ExpertMlp Checked(const Device& device, const char* argument, const Rows<const AnyFloat>& x,
                    int64_t rows) const {
    return ExpertMlp::Checked(device,
                              {FormatNamed(format),
                               {"up_gate_proj_weight", gate_up, 3},
                               {"up_gate_proj_scale", gate_up_scales, 3},
                               {"up_gate_proj_zero_points", gate_up_zero_points, 3}},
                              {FormatNamed(format),
                               {"down_proj_weight", down, 3},
                               {"down_proj_scale", down_scales, 3},
                               {"down_proj_zero_points", down_zero_points, 3}},
                              argument, x, rows);
  }
};

template <typename Op>
void DeclareExpertWeights(Declare<Op>& op) {
  op.Arg("up_gate_proj_weight", &Op::gate_up, "[E, A, B]",
         "[E, H, 2 I] if it is not quantised. The gates are the first I outputs.")
      .Arg("down_proj_weight", &Op::down, "[E, C, D]", "[E, I, H] if it is not quantised.");
}

template <typename Op>
void DeclareExpertScales(Declare<Op>& op) {
  op.Arg("up_gate_proj_scale", &Op::gate_up_scales, "[F?, G?, J]",
         "Each expert's scales, if the weights are quantised.")
      .OrNone()
      .Arg("down_proj_scale", &Op::down_scales, "[L?, M?, N]")
      .OrNone();
}

}  // namespace fd
