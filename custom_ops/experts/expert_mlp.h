// The two products of the experts' gated MLPs.
#pragma once

#include "experts/grouped_product.h"
#include "routing/selection.h"
#include "runtime/environment.h"

namespace fd {

inline Rows<AnyFloat> ScratchRows(const Device& device, int64_t count, int64_t width, DType dtype) {
  return {reinterpret_cast<AnyFloat*>(device.Scratch<char>(count * width * SizeOf(dtype)).data), count, width,
          width, dtype};
}

struct ExpertMlp {
  TypedCube<const AnyWeight> gate_up, down;
  Span<const AnyFloat> gate_up_bias;
  Gate gate;

  void Check() const {
    const auto text = [](int64_t size) { return std::to_string(size); };
    if (gate_up.width != 2 * down.rows) {
      throw ArgumentError("up_gate_proj_weight",
                          "2 I = " + text(2 * down.rows) + " columns, by 'down_proj_weight'",
                          text(gate_up.width));
    }
    CheckChoices("up_gate_proj_weight", gate_up.count, "", 0);
    if (Max(gate_up.width, down.width) >= 1 << 30)
      throw ArgumentError("up_gate_proj_weight", "axes below 2^30", text(Max(gate_up.width, down.width)));
    if (gate_up_bias.given && gate_up_bias.size != gate_up.count * gate_up.width) {
      throw ArgumentError("up_gate_proj_bias",
                          "2 I numbers for each expert, " + text(gate_up.count * gate_up.width) + " in all",
                          text(gate_up_bias.size));
    }
  }

  // `expected_rows` chooses a kernel. Nothing promises that the two round alike, so a deterministic mode has
  // one.
  int TileRows([[maybe_unused]] const Device& device, [[maybe_unused]] const Rows<const AnyFloat>& x,
               [[maybe_unused]] int64_t expected_rows) const {
#ifdef __CUDACC__
    if (device.is_gpu() && expected_rows >= kLeastRowsForLargeTiles * gate_up.count && x.stride >= x.width &&
        CanMultiplyOnHopper(device.traits()) && SuitsTensorCores(x, gate_up, down.rows) &&
        StartsAligned(down.data) && !StartsWithOne("FD_DETERMINISTIC_MODE"))
      return kLargeTileRows;
#endif
    return kSmallTileRows;
  }

  void Apply(const Device& device, const Rows<const AnyFloat>& x, const RowSources& sources,
             const RowTiles& tiles, const Rows<AnyFloat>& out) const {
    const auto multiply = [&](const GroupedProduct& job) {
#ifdef __CUDACC__
      if (device.is_gpu()) return MultiplyOnGpu(device, job);
#endif
      MultiplyOnHost(job);
    };
    const Rows<AnyFloat> hidden = ScratchRows(device, out.count, down.rows, out.dtype);
    multiply({x, gate_up, gate, gate_up_bias, hidden, tiles, sources});
    multiply({hidden.As<const AnyFloat>(), down, Gate::kNone, {}, out, tiles, {}, /*starts_early=*/true});
  }
};

template <typename Op>
void DeclareExpertWeights(Declare<Op>& op) {
  op.Arg("up_gate_proj_weight", &Op::gate_up, "[E, H, G]", "G is 2 I. The gate's columns come first.")
      .Arg("down_proj_weight", &Op::down, "[E, I, H]");
}

}  // namespace fd
