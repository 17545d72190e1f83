// A linear layer on int8 or int4 weights.
#include "gemm/arguments.h"

namespace fd {
namespace {

struct WeightOnlyLinear {
  Array<const AnyHalf> x, scales;
  Array<const int8_t> codes;
  Array<const uint8_t> zero_points;
  Span<const AnyHalf> bias;
  std::string_view format;
  int64_t group_size;
  Array<AnyHalf> out;

  void Run(const Device& device) const {
    const GemmWeight weight = WeightArguments{FormatNamed(format),
                                              {"weight", codes, 2},
                                              {"weight_scale", scales, 2},
                                              {"zero_points", zero_points, 2},
                                              group_size}
                                  .Checked(x.dtype);
    const int64_t rows = x.sizes[0] * x.sizes[1] * x.sizes[2];
    CheckRowsOfGemm("x", rows, weight);
    Gemm(device, {{reinterpret_cast<const AnyFloat*>(x.data), rows, weight.k, weight.k, x.dtype},
                  weight,
                  {reinterpret_cast<AnyFloat*>(out.data), rows, weight.n, weight.n, x.dtype},
                  {reinterpret_cast<const AnyFloat*>(bias.data), bias.size, x.dtype, bias.given}});
  }
};

PD_BUILD_STATIC_OP(weight_only_linear, WeightOnlyLinear)
    .Internal()
    .Doc("Multiply rows by a weight in Paddle's packed layout, and add the bias.")
    .Arg("x", &WeightOnlyLinear::x, "[A?, B?, M?, K]")
    .Arg("weight", &WeightOnlyLinear::codes, "[P, K]", "P is N for int8, and N / 2 for int4.")
    .Arg("weight_scale", &WeightOnlyLinear::scales, "[G?, N]")
    .Arg("bias", &WeightOnlyLinear::bias, "[N]")
    .OrNone()
    .Arg("weight_dtype", &WeightOnlyLinear::format)
    .OneOf("int8, int4")
    .Arg("group_size", &WeightOnlyLinear::group_size)
    .Arg("zero_points", &WeightOnlyLinear::zero_points, "[G?, N]")
    .OrNone()
    .Result("out", &WeightOnlyLinear::out, "[A?, B?, M?, N]");

}  // namespace
}  // namespace fd
