// A linear layer for few rows, where reading the weights is the whole cost.
#include "model/linear.h"

#include "model/norm.h"

namespace fd {
namespace {

struct FusedLinear : LinearJob {
  int64_t Columns(const Device&) const {
    if (is_gated && weight.count % 2 != 0)
      throw ArgumentError("weight", "an even number of rows, since it is gated",
                          std::to_string(weight.count));
    const int64_t columns = weight.count / (1 + is_gated);
    if (!residual.given || residual.width == columns) return columns;
    throw ArgumentError("residual", "N = " + std::to_string(columns) + " columns",
                        std::to_string(residual.width));
  }

  // The job on rows that have been normalised into scratch memory.
  LinearJob AfterNorm(const Device& device) const {
    LinearJob job = *this;
    if (!norm_weight.given) return job;
    char* const scratch = device.Scratch<char>(x.count * x.width * SizeOf(x.dtype)).data;
    const Rows<AnyFloat> normed{reinterpret_cast<AnyFloat*>(scratch), x.count, x.width, x.width, x.dtype};
    NormalizeRows(device, x, norm_weight, epsilon, normed);
    job.x = normed.As<const AnyFloat>();
    job.norm_weight = {};
    return job;
  }

  void Run(const Device& device) const {
    if (out.count == 0 || out.width == 0) return;
#ifdef __CUDACC__
    if (device.is_gpu())
      return MultiplyOnGpu(device, FusesNorm(*this) ? LinearJob(*this) : AfterNorm(device));
#endif
    MultiplyOnHost(AfterNorm(device));
  }
};

PD_BUILD_STATIC_OP(fused_linear, FusedLinear)
    .Doc(
        R"(Multiply rows by a transposed weight, with the norm before it and the activation or residual after it.

It computes `residual + gate(rms_norm(x) @ weight.T + bias)`, leaving out each part that is not given. Sums are in
float32. On a GPU it is for up to 32 rows, or 128 on Hopper; more work, but `paddle.matmul` is then faster. The tuned kernel needs one
16-bit dtype for `x` and `weight`, and rows that are multiples of 16 bytes. On the CPU, float32 rows with 16-bit
weights give the results of float32 weights from half the bytes.)")
    .Arg("x", &FusedLinear::x, "[T, K]")
    .Arg("weight", &FusedLinear::weight, "[W, K]",
         "A row for each output, as Hugging Face checkpoints store it.")
    .Arg("bias", &FusedLinear::bias, "[W]")
    .StartsKeywords()
    .OrNone()
    .Arg("norm_weight", &FusedLinear::norm_weight, "[K]", "With it, `x` goes through `rms_norm` first.")
    .OrNone()
    .With(DeclareEpsilon<FusedLinear>)
    .Arg("gated", &FusedLinear::is_gated, "",
         "Apply `gated_silu`. The weight's first half is then the gate's.")
    .Arg("residual", &FusedLinear::residual, "[T, R]", "R is N.")
    .OrNone()
    .Size("N", &FusedLinear::Columns)
    .Result("out", &FusedLinear::out, "[T, N]", "N is W, or W / 2 if it is gated.");

}  // namespace
}  // namespace fd
