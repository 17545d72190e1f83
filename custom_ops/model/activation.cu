// SwiGLU, the activation of a Llama-style MLP.
#include "model/activation.h"
#include "primitives/pieces.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename T, int kWidth>
struct GatePiece {
  Rows<const T> from;
  Rows<T> to;

  FD_HD void operator()(int64_t piece) const {
    const int64_t row = piece * kWidth / to.width, column = piece * kWidth % to.width;
    auto gates = LoadPiece<kWidth>(&from[row][column]);
    const auto ups = LoadPiece<kWidth>(&from[row][to.width + column]);
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      float gate = ToFloat(gates.at[j]);
      GateFor<T>(gate, ToFloat(ups.at[j]));
      gates.at[j] = FromFloat<T>(gate);
    }
    StorePiece(&to[row][column], gates);
  }
};

struct GatedSilu {
  Rows<const AnyFloat> gate_up;
  Rows<AnyFloat> out;

  int64_t HalfWidth(const Device&) const {
    if (gate_up.width % 2 == 0) return gate_up.width / 2;
    throw ArgumentError("gate_up", "an even number of columns", std::to_string(gate_up.width));
  }

  void Run(const Device& device) const {
    if (!device.is_gpu()) {
      return ParallelFor(out.count, 12 * out.width, [&](int64_t row) { GateRowOnHost(gate_up, out, row); });
    }
    DispatchPieces(out.dtype, HaveWidePieces(gate_up, out), [&](auto zero, auto width) {
      using T = decltype(zero);
      ForEach(device, out.count * out.width / width(),
              GatePiece<T, width()>{gate_up.As<const T>(), out.As<T>()});
    });
  }
};

PD_BUILD_STATIC_OP(gated_silu, GatedSilu)
    .Doc("Multiply the SiLU of each row's first half by its second half, in float32.")
    .Arg("gate_up", &GatedSilu::gate_up, "[T, C]")
    .Size("I", &GatedSilu::HalfWidth)
    .Result("out", &GatedSilu::out, "[T, I]", "I is C / 2.");

}  // namespace
}  // namespace fd
