// A linear layer with its neighbours, on a weight of any format.
#include "gemm/arguments.h"
#include "primitives/epsilon.h"

namespace fd {
namespace {

using AnyNextWeight = DTypeVariable<3, float, Half, BFloat16, int8_t, Float8>;

struct FusedLinear {
  Rows<const AnyFloat> x, residual;
  Rows<const AnyWeight> weight;
  Span<const AnyFloat> bias, norm_weight;
  float epsilon;
  bool is_gated;
  std::string_view format;
  Array<const AnyWeightScale> scales;
  Array<const uint8_t> zero_points;
  Array<const AnyNextWeight> next_weight;
  bool has_settled_weight;
  Rows<AnyFloat> out;

  GemmWeight CheckedWeight() const {
    const TensorArgument matrix("weight", weight.data, weight.dtype, {weight.count, weight.width});
    const GemmWeight checked =
        WeightArguments{
            DenseFormatNamed(format), matrix, {"weight_scale", scales, 2}, {"zero_points", zero_points, 2}}
            .Checked(x.dtype);
    CheckK("x", x.width, "weight", checked);
    return checked;
  }

  int64_t Columns(const Device&) const {
    const int64_t outputs = CheckedWeight().n, columns = outputs / (1 + is_gated);
    if (is_gated && outputs % 2 != 0)
      throw ArgumentError("weight", "an even number of outputs, since it is gated", std::to_string(outputs));
    if (bias.given && bias.size != outputs)
      throw ArgumentError("bias", "shape [" + std::to_string(outputs) + "], by 'weight'",
                          "[" + std::to_string(bias.size) + "]");
    if (!residual.given || residual.width == columns) return columns;
    throw ArgumentError("residual", "N = " + std::to_string(columns) + " columns",
                        std::to_string(residual.width));
  }

  void Run(const Device& device) const {
    if (out.count == 0 || out.width == 0) return;
    const GemmWeight checked = CheckedWeight();
    CheckRowsOfGemm("x", x.count, checked);
    CheckDTypeOfRows(device, "x", x.dtype, checked);
    GemmJob job{x,        checked, out,         bias,   is_gated ? Gate::kSwiglu : Gate::kNone,
                residual, {},      norm_weight, epsilon};
    job.has_settled_weight = has_settled_weight;
    if (weight.data && weight.count > 1 && weight.stride != weight.width) {
      const Strided layout{2, {weight.count, weight.width}, {weight.stride, 1}};
      job.weight.data = static_cast<const char*>(ContiguousCopy(device, weight.data, layout, weight.dtype));
      job.has_settled_weight = false;
    }
    if (next_weight.data) {
      job.next_weight = {reinterpret_cast<const char*>(next_weight.data),
                         next_weight.sizes[0] * next_weight.sizes[1] * SizeOf(next_weight.dtype)};
    }
    Gemm(device, job);
  }
};

PD_BUILD_STATIC_OP(fused_linear, FusedLinear)
    .Doc(R"(Multiply rows by a weight, with the norm before it and the activation or residual after it.

It computes `residual + gate(rms_norm(x) @ weight.T + bias)`, leaving out each part that is not given. Sums are in
float32. Tensor cores need one 16-bit dtype for `x` and an unquantised `weight`, and rows that are multiples
of 16 bytes. On the CPU, float32 rows with 16-bit weights give the results of float32 weights from half the bytes.
Only the CPU takes float32 rows with a quantised weight.)")
    .Arg("x", &FusedLinear::x, "[T, K]")
    .Arg("weight", &FusedLinear::weight, "[P, Q]",
         "By default it is [W, K], with a row for each of W outputs, as Hugging Face checkpoints store it.")
    .Arg("bias", &FusedLinear::bias, "[W]")
    .StartsKeywords()
    .OrNone()
    .Arg("norm_weight", &FusedLinear::norm_weight, "[K]", "With it, `x` goes through `rms_norm` first.")
    .OrNone()
    .With(DeclareEpsilon<FusedLinear>)
    .Arg("gated", &FusedLinear::is_gated, "",
         "Apply `gated_silu`. The first half of the outputs are then the gates.")
    .Arg("residual", &FusedLinear::residual, "[T, R]", "R is N.")
    .OrNone()
    .Arg("weight_format", &FusedLinear::format, "",
         "`columns` is an unquantised [K, W], as Paddle stores it. The others are quantised. With `fp8`, the "
         "op quantises a 16-bit `x`.")
    .OneOf("columns, int8, int4, fp8")
    .Arg("weight_scale", &FusedLinear::scales, "[G?, S]",
         "A quantised weight's scales. Their shape gives the groups.")
    .OrNone()
    .Arg("zero_points", &FusedLinear::zero_points, "[G?, S]", "Those of an int8 or int4 weight.")
    .OrNone()
    .Size("N", &FusedLinear::Columns)
    .Result("out", &FusedLinear::out, "[T, N]", "N is W, or W / 2 if it is gated.");

FD_BUILD_OP_LIKE(layer_linear, fused_linear)
    .Doc("`fused_linear` in a fused layer, which knows more about its weights.")
    .Internal()
    .Arg("next_weight", &FusedLinear::next_weight, "[A, B]", "A later op reads it. It changes no result.")
    .OrNone()
    .Arg("settled_weight", &FusedLinear::has_settled_weight, "",
         "No kernel that may still run writes the weight, its scales and zero points, or `norm_weight`.");

}  // namespace
}  // namespace fd
