// The residual sum, the norm and the fp8 quantisation before a layer's product, in one pass.
#include "model/norm.h"
#include "quantization/block_quant.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct NormQuant : BlockQuant {
  TypedCube<const AnyFloat> residual;
  Span<const AnyFloat> weight;
  float epsilon = 0;
  Rows<AnyFloat> residual_out;

  NormQuant() : BlockQuant{} { block_size = kUsualRun; }

  bool RunFused(const Device& device) const;

  void Run(const Device& device) const {
    if (!codes.data || RunFused(device)) return;
    char* const scratch = device.Scratch<char>(input.rows * input.width * SizeOf(input.dtype)).data;
    const Rows<AnyFloat> normed{reinterpret_cast<AnyFloat*>(scratch), input.rows, input.width, input.width,
                                input.dtype};
    Rows<const AnyFloat> addend = residual.Flat();
    addend.given = residual.given;
    NormalizeRows(device, input.Flat(), weight, epsilon, normed, addend, residual_out);
    BlockQuant quantize = *this;
    quantize.input.data = normed.data;
    quantize.Run(device);
  }
};

#ifdef __CUDACC__

// A thread block has a row, and each thread one piece of it.
template <typename T, int kRowThreads>
struct NormQuantRow {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = 1536 / kThreads;
  NormQuant op;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const int row = blockIdx.x, width = op.input.width, column = threadIdx.x * kCodePiece;
    const bool has_piece = column < width;
    const int at = has_piece ? column : 0;
    op.weight.As<const T>().Prefetch(at);
    auto sum = LoadPiece<kCodePiece>(&op.input.Flat<const T>()[row][at]);
    if (op.residual.given) {
      auto numbers = ToFloats(sum);
      AddScaledTo(numbers, LoadFloats<kCodePiece>(&op.residual.Flat<const T>()[row][at]), 1);
      sum = FromFloats<T>(numbers);
      if (has_piece) StorePiece(&op.residual_out.As<T>()[row][at], sum);
    }
    auto numbers = ToFloats(sum);
    const float squares = BlockTeam<kThreads>{}.Reduce(has_piece ? Dot(numbers, numbers) : 0);
    if (!has_piece) return;
    const auto gains = LoadPiece<kCodePiece>(&op.weight.As<const T>()[at]);
    const float inverse = InverseRoot(squares / width + op.epsilon);
    FD_UNROLL
    for (int j = 0; j < kCodePiece; ++j) numbers.at[j] = numbers.at[j] * inverse * ToFloat(gains.at[j]);
    numbers = ToFloats(FromFloats<T>(numbers));
    const float range = op.RangeOf(LaneTeam<kLanesPerRun>{}.Reduce(LargestMagnitude(numbers), Larger{}));
    op.StoreCodes(&op.codes[0][row][column], numbers, range);
    if (column % op.kUsualRun == 0)
      op.StoreScale(op.ScalesOf(0, row), row == gridDim.x - 1, column / op.kUsualRun, range);
  }
};

template <typename T, int kThreads = kItemBlockThreads>
bool LaunchRows(const Device& device, const NormQuant& op) {
  if (op.input.width <= kThreads * kCodePiece) {
    Launch(device, {op.input.rows}, NormQuantRow<T, kThreads>{op});
    return true;
  }
  if constexpr (kThreads < 1024) return LaunchRows<T, 2 * kThreads>(device, op);
  return false;
}

#endif

bool NormQuant::RunFused([[maybe_unused]] const Device& device) const {
#ifdef __CUDACC__
  if (device.is_gpu() && input.dtype != DType::kFloat32 && input.width % kUsualRun == 0 &&
      StartsAligned(input.data) && StartsAligned(residual.data) && StartsAligned(weight.data)) {
    NormQuant op = *this;
    op.Prepare();
    return input.dtype == DType::kFloat16 ? LaunchRows<Half>(device, op) : LaunchRows<BFloat16>(device, op);
  }
#endif
  return false;
}

PD_BUILD_STATIC_OP(rms_norm_quant, NormQuant)
    .Doc(R"(Apply `rms_norm` and then `per_token_quant`, with runs of 128 channels.

On a GPU it is one pass, for 16-bit rows of up to 16,384 channels in whole runs.)")
    .Arg("x", &NormQuant::input, "[T, H]")
    .Arg("norm_weight", &NormQuant::weight, "[H]")
    .With(DeclareEpsilon<NormQuant>)
    .Arg("residual", &NormQuant::residual, "[T, H]")
    .StartsKeywords()
    .OrNone()
    .Arg("padded", &NormQuant::is_padded, "", "Lay out the scales as `per_token_quant_padding` does.")
    .Arg("use_ue8m0", &NormQuant::use_ue8m0, "", kUe8m0Meaning)
    .Size("P", &NormQuant::ScaleRows)
    .Size("R", &NormQuant::ScaleColumns)
    .ResultsAs("QuantizedNormResult")
    .Result("codes", &NormQuant::codes, "[T, H]")
    .Result("scales", &NormQuant::scales, "[P, R]", "P is T, unless it is padded.")
    .DTypeFrom(&NormQuant::ScaleDType)
    .ColumnStrideFrom(&NormQuant::ColumnStride)
    .Result("residual_out", &NormQuant::residual_out, "[T, H]", "`x + residual`, the next layer's residual.")
    .RequestedBy("residual");

}  // namespace
}  // namespace fd
