// A linear layer on fp8 rows and weights.
#include "gemm/scaled_mm.h"

namespace fd {
namespace {

struct DenseScaledMm : ScaledMm {
  void Run(const Device& device) const {
    const TensorArgument of_rows("a_scales", a_scales);
    TensorArgument of_weight("b_scales", b_scales);
    // FastDeploy's op counts the scales, so it takes them as a row too.
    if (of_rows.SizeAt(1) == 1 && of_weight.SizeAt(0) == 1 && of_weight.SizeAt(1) == b.sizes[0])
      of_weight.layout = {1, {b.sizes[0]}, {of_weight.StepAt(1)}};
    GemmJob job = JobFor(2, of_weight);
    SetRowScales(job, of_rows);
    Gemm(device, job);
  }
};

PD_BUILD_STATIC_OP(cutlass_scaled_mm, DenseScaledMm)
    .Doc(R"(Multiply fp8 rows by a transposed fp8 weight, each with its scales, and add the bias.

N and K are multiples of 16. Both operands have scales for each block of 128 along K, or neither has.)")
    .Arg("c", &DenseScaledMm::c, "[M, N]", "The results.")
    .Arg("a", &DenseScaledMm::a, "[M, K]")
    .Arg("b", &DenseScaledMm::b, "[N, K]")
    .Arg("a_scales", &DenseScaledMm::a_scales, "[R?, G?]",
         "[1], [M, 1], or [M, K / 128] in blocks. It may have spare rows, and any strides.")
    .WithAnyStrides()
    .Arg("b_scales", &DenseScaledMm::b_scales, "[S?, H?]",
         "[1], [N, 1], or [N / 128, K / 128] in blocks. Quotients round up.")
    .WithAnyStrides()
    .Arg("bias", &DenseScaledMm::bias, "[N]")
    .OrNone();

}  // namespace
}  // namespace fd
