// The arguments of a GEMM on fp8 rows and weights.
#pragma once

#include "gemm/arguments.h"

namespace fd {

struct ScaledMm {
  Array<AnyHalf> c;
  Array<const Float8> a, b;
  StridedView<const float> a_scales, b_scales;
  Span<const AnyHalf> bias;

  // `rank` is the declared one of c, a and b. Leading axes of c and a count as rows.
  GemmJob JobFor(int rank, const TensorArgument& weight_scales) const {
    const GemmWeight weight =
        WeightArguments{WeightFormat::kFp8, {"b", b, rank}, weight_scales}.Checked(c.dtype);
    const int64_t rows = rank == 3 ? a.sizes[0] * a.sizes[1] : a.sizes[0];
    CheckRowsOfGemm("a", rows, weight);
    return {{reinterpret_cast<const AnyFloat*>(a.data), rows, weight.k, weight.k, DType::kFloat8},
            weight,
            {reinterpret_cast<AnyFloat*>(c.data), rows, weight.n, weight.n, c.dtype},
            {reinterpret_cast<const AnyFloat*>(bias.data), bias.size, c.dtype, bias.given}};
  }
};

}  // namespace fd
