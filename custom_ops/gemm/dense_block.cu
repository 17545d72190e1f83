// All of a dense decoder that lies between one layer's attention and the next one's.
#include "gemm/arguments.h"
#include "gemm/chain.h"
#include "primitives/epsilon.h"

namespace fd {
namespace {

enum ProjectionIndex { kOutput, kGateUp, kDown, kQkv };

constexpr struct {
  const char *weight, *scales, *zero_points, *bias;
  const char *weight_shape, *scales_shape, *bias_shape;
} kProjections[] = {
    {"output_weight", "output_scale", "output_zero_points", "output_bias", "[P0, Q0]", "[G0?, S0]", "[H]"},
    {"up_gate_weight", "up_gate_scale", "up_gate_zero_points", "up_gate_bias", "[P1, Q1]", "[G1?, S1]",
     "[W1]"},
    {"down_weight", "down_scale", "down_zero_points", "down_bias", "[P2, Q2]", "[G2?, S2]", "[H]"},
    {"qkv_weight", "qkv_scale", "qkv_zero_points", "qkv_bias", "[P3, Q3]", "[G3?, S3]", "[W3]"},
};

template <int kIndex>
struct Projection {
  static constexpr auto kNames = kProjections[kIndex];
  Array<const AnyWeight> weight;
  Array<const AnyWeightScale> scales;
  Array<const uint8_t> zero_points;
  Span<const AnyFloat> bias;

  GemmWeight Checked(const Device& device, std::string_view format, const Rows<const AnyFloat>& x) const {
    const GemmWeight checked = WeightArguments{DenseFormatNamed(format),
                                               {kNames.weight, weight, 2},
                                               {kNames.scales, scales, 2},
                                               {kNames.zero_points, zero_points, 2}}
                                   .Checked(x.dtype);
    CheckDTypeOfRows(device, "attended", x.dtype, checked);
    CheckRowsOfGemm("attended", x.count, checked);
    return checked;
  }

  // `inputs` says what the inputs are.
  void CheckSizes(const GemmWeight& checked, const char* inputs, int64_t k, int64_t n) const {
    CheckK(inputs, k, kNames.weight, checked);
    if (checked.n != n)
      throw ArgumentError(kNames.weight, std::to_string(n) + " outputs", std::to_string(checked.n));
    if (bias.given && bias.size != n)
      throw ArgumentError(kNames.bias, std::to_string(n) + " numbers", std::to_string(bias.size));
  }
};

struct DenseBlock : Projection<kOutput>, Projection<kGateUp>, Projection<kDown>, Projection<kQkv> {
  Rows<const AnyFloat> attended, hidden;
  Span<const AnyFloat> mlp_norm, qkv_norm;
  float epsilon;
  std::string_view format;
  Rows<AnyFloat> out, qkv;

  template <int kIndex>
  const Projection<kIndex>& Part() const {
    return *this;
  }

  int64_t QkvWidth(const Device& device) const {
    if (Part<kQkv>().weight.given != qkv_norm.given) {
      throw ArgumentError("qkv_norm_weight", "both it and 'qkv_weight', or neither",
                          qkv_norm.given ? "it alone" : "None");
    }
    return qkv_norm.given ? Part<kQkv>().Checked(device, format, attended).n : 0;
  }

  void Run(const Device& device) const {
    const GemmWeight output = Part<kOutput>().Checked(device, format, attended),
                     gate_up = Part<kGateUp>().Checked(device, format, attended),
                     down = Part<kDown>().Checked(device, format, attended),
                     next = qkv_norm.given ? Part<kQkv>().Checked(device, format, attended) : GemmWeight{};
    Part<kOutput>().CheckSizes(output, "attended", attended.width, hidden.width);
    Part<kGateUp>().CheckSizes(gate_up, "hidden_states", hidden.width, int64_t{2} * down.k);
    Part<kDown>().CheckSizes(down, "", down.k, hidden.width);
    if (qkv_norm.given) Part<kQkv>().CheckSizes(next, "hidden_states", hidden.width, next.n);

    Rows<AnyFloat> middle = ScratchRows(device, out.count, out.width, out.dtype);
    const Rows<AnyFloat> inner = ScratchRows(device, out.count, down.k, out.dtype);
    Rows<const AnyFloat> residual = hidden, later_residual = middle.As<const AnyFloat>();
    residual.given = later_residual.given = true;
    GemmChain chain;
    chain.Add({attended, output, middle, Part<kOutput>().bias, Gate::kNone, residual});
    chain.Add(
        {later_residual, gate_up, inner, Part<kGateUp>().bias, Gate::kSwiglu, {}, {}, mlp_norm, epsilon});
    chain.Add({inner.As<const AnyFloat>(), down, out, Part<kDown>().bias, Gate::kNone, later_residual});
    if (qkv_norm.given)
      chain.Add(
          {out.As<const AnyFloat>(), next, qkv, Part<kQkv>().bias, Gate::kNone, {}, {}, qkv_norm, epsilon});
    Gemms(device, chain);
  }
};

template <int kIndex>
void DeclareWeight(Declare<DenseBlock>& op) {
  op.Arg(kProjections[kIndex].weight, &Projection<kIndex>::weight, kProjections[kIndex].weight_shape);
}

template <int kIndex>
void DeclareScalesAndBias(Declare<DenseBlock>& op) {
  constexpr auto kNames = kProjections[kIndex];
  op.Arg(kNames.scales, &Projection<kIndex>::scales, kNames.scales_shape).OrNone();
  op.Arg(kNames.zero_points, &Projection<kIndex>::zero_points, kNames.scales_shape).OrNone();
  op.Arg(kNames.bias, &Projection<kIndex>::bias, kNames.bias_shape).OrNone();
}

PD_BUILD_STATIC_OP(dense_block, DenseBlock)
    .Internal()
    .Doc(
        R"(Add attention's output projection and then a gated MLP to the hidden states, and project the next QKV.

That is four calls of `fused_linear`, whose weights have one format. With up to eight rows, Hopper runs them as one kernel.
No kernel that may still run writes any argument but the first two.)")
    .Arg("attended", &DenseBlock::attended, "[T, A]")
    .Arg("hidden_states", &DenseBlock::hidden, "[T, H]")
    .With(DeclareWeight<kOutput>)
    .Arg("mlp_norm_weight", &DenseBlock::mlp_norm, "[H]")
    .With(DeclareWeight<kGateUp>)
    .With(DeclareWeight<kDown>)
    .Arg("qkv_norm_weight", &DenseBlock::qkv_norm, "[H]")
    .StartsKeywords()
    .OrNone()
    .With(DeclareWeight<kQkv>)
    .OrNone()
    .With(DeclareEpsilon<DenseBlock>)
    .Arg("weight_format", &DenseBlock::format)
    .OneOf("columns, int8, int4, fp8")
    .With(DeclareScalesAndBias<kOutput>)
    .With(DeclareScalesAndBias<kGateUp>)
    .With(DeclareScalesAndBias<kDown>)
    .With(DeclareScalesAndBias<kQkv>)
    .Size("N", &DenseBlock::QkvWidth)
    .ResultsAs("DenseBlockResult")
    .Result("out", &DenseBlock::out, "[T, H]")
    .Result("qkv", &DenseBlock::qkv, "[T, N]")
    .RequestedBy("qkv_weight");

}  // namespace
}  // namespace fd
