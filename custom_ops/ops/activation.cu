// The engine's one activation. Paddle's own is not vectorised on the CPU.
#include "runtime/declaration.h"
#include "runtime/for_each.h"
#include "step/silu.h"

namespace fd {
namespace {

template <typename T>
struct GateElement {
  Rows<const T> from;
  Rows<T> to;

  FD_HD void operator()(int64_t element) const {
    const int64_t row = element / to.width, column = element % to.width;
    float gate = ToFloat(from[row][column]);
    GateWithSilu<uint32_t>(gate, ToFloat(from[row][to.width + column]));
    to[row][column] = FromFloat<T>(gate);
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
    DispatchFloat(out.dtype, [&](auto zero) {
      using T = decltype(zero);
      ForEach(device, out.count * out.width, GateElement<T>{gate_up.As<const T>(), out.As<T>()});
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
