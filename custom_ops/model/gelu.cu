// GELU by its approximation with tanh.
#include "primitives/pieces.h"
#include "primitives/sigmoid.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename T, int kWidth>
struct GeluPiece {
  const T* from;
  T* to;

  // (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its precision where it is small.
  FD_HD void operator()(int64_t piece) const {
    auto numbers = LoadFloats<kWidth>(from + piece * kWidth);
    FD_UNROLL
    for (float& x : numbers.at) x = TimesSigmoid(x, 2 * 0.7978845608f * x * (1 + 0.044715f * x * x));
    StoreFloats(to + piece * kWidth, numbers);
  }
};

struct GeluTanh {
  Span<const AnyFloat> input;
  Span<AnyFloat> out;

  void Run(const Device& device) const {
    const bool are_wide = StartsAligned(input.data) && input.size % kWidePiece == 0;
    DispatchPieces(input.dtype, are_wide, [&](auto zero, auto width) {
      using T = decltype(zero);
      ForEach(device, input.size / width(),
              GeluPiece<T, width()>{input.As<const T>().data, out.As<T>().data});
    });
  }
};

PD_BUILD_STATIC_OP(gelu_tanh, GeluTanh)
    .Doc("Compute `0.5 x (1 + tanh(0.7978845608 (x + 0.044715 x^3)))` in float32.")
    .Arg("input", &GeluTanh::input, "[A?, B?, T?, D]")
    .Result("out", &GeluTanh::out, "[A?, B?, T?, D]");

}  // namespace
}  // namespace fd
