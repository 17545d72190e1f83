// Root-mean-square normalisation of hidden states and of attention heads.
#include "model/norm.h"

#include "model/tuning.h"
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

#ifdef __CUDACC__
#include "primitives/l2.cuh"
#endif

namespace fd {
namespace {

#ifdef __CUDACC__
// The GEMM can then fetch its weights while the kernel before the norm drains. The gains are cold too.
template <int kTeam, typename Body>
struct NormBeforeGemm : StartsEarly {
  static constexpr int kThreads = kTeam, kBlocksPerSm = 1;
  Body body;
  int gain_bytes;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    if (blockIdx.x == 0 && threadIdx.x == 0) PrefetchToL2(body.op.weight.data, gain_bytes);
    AwaitPreviousKernel();
    body(BlockTeam<kThreads>{}, int64_t{blockIdx.x});
  }
};
#endif

// An item is one run of `weight.size` columns, which is a whole row or one head.
struct RmsNorm {
  Rows<const AnyFloat> x, residual;
  Span<const AnyFloat> weight;
  float epsilon;
  Rows<AnyFloat> out, residual_out;
  bool precedes_gemm;
  int64_t heads;  // Run sets it.

  // The residual sum is rounded before it is normalised, since that is the value that the next layer gets.
  template <int kWidth, typename T>
  static FD_HD Piece<T, kWidth> LoadSum(const T* from, const T* addend, int64_t column) {
    auto sum = LoadPiece<kWidth>(from + column);
    if (!addend) return sum;
    const auto other = LoadPiece<kWidth>(addend + column);
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) sum.at[j] = FromFloat<T>(ToFloat(sum.at[j]) + ToFloat(other.at[j]));
    return sum;
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    constexpr int kKept = kNormPiecesPerThread, kStride = Team::kSize * kWidth;
    const int64_t size = weight.size, row = heads == 1 ? item : item / heads, first = team.rank() * kWidth;
    const T* const from = x.As<const T>()[row].data + (item - row * heads) * size;
    const T* const addend = residual.given ? residual.As<const T>()[row].data : nullptr;
    const T* const gains = weight.As<const T>().data;

    Piece<T, kWidth> kept[kKept], kept_gains[kKept];
    FD_UNROLL
    for (int i = 0; i < kKept; ++i) {
      // A thread past the row's end repeats a load, so that no branch separates the loads.
      const int64_t column = Min(first + i * kStride, size - kWidth);
      kept[i] = LoadSum<kWidth>(from, addend, column);
      kept_gains[i] = LoadPiece<kWidth>(gains + column);
    }

    Piece<float, kWidth> squares = {};
    const auto add_squares = [&](const Piece<T, kWidth>& sum, int64_t column) {
      if (addend) StorePiece(residual_out.As<T>()[row].data + column, sum);
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j) squares.at[j] += ToFloat(sum.at[j]) * ToFloat(sum.at[j]);
    };
    FD_UNROLL
    for (int i = 0; i < kKept; ++i) {
      if (first + i * kStride < size) add_squares(kept[i], first + i * kStride);
    }
    for (int64_t column = first + kKept * kStride; column < size; column += kStride) {
      add_squares(LoadSum<kWidth>(from, addend, column), column);
    }
    float own = 0;
    FD_UNROLL
    for (const float part : squares.at) own += part;
    const float inverse = InverseRoot(team.Reduce(own) / size + epsilon);

    const auto write = [&](Piece<T, kWidth> sum, const Piece<T, kWidth>& gain, int64_t column) {
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j)
        sum.at[j] = FromFloat<T>(ToFloat(sum.at[j]) * inverse * ToFloat(gain.at[j]));
      StorePiece(out.As<T>().data + item * size + column, sum);
    };
    FD_UNROLL
    for (int i = 0; i < kKept; ++i) {
      if (first + i * kStride < size) write(kept[i], kept_gains[i], first + i * kStride);
    }
    for (int64_t column = first + kKept * kStride; column < size; column += kStride) {
      write(LoadSum<kWidth>(from, addend, column), LoadPiece<kWidth>(gains + column), column);
    }
  }

  void Run(const Device& device) const {
    if (x.width == 0) return;
    const int64_t size = weight.size;
    if (size == 0 || x.width % size != 0) {
      throw ArgumentError("norm_weight",
                          "a size that divides the " + std::to_string(x.width) + " columns of 'x'",
                          std::to_string(size));
    }
    RmsNorm op = *this;
    op.heads = x.width / size;
    const bool are_wide = HaveWidePieces(x, residual) && StartsAligned(weight.data) && size % kWidePiece == 0;
    DispatchPieces(x.dtype, are_wide, [&](auto zero, auto width) {
      const Typed<RmsNorm, decltype(zero), width()> body{op};
      const int64_t items = x.count * op.heads, bytes = 16 * size;
      const int64_t threads = CeilDiv(size, kNormPiecesPerThread * width());
      if (threads <= kNormHeadThreads) return ForEachInTeams<kNormHeadThreads>(device, items, bytes, body);
#ifdef __CUDACC__
      if constexpr (width() == kWidePiece) {
        if (device.is_gpu() && precedes_gemm) {
          using Body = std::decay_t<decltype(body)>;
          const int gain_bytes = Min(size * sizeof(zero), kMostPrefetchedGainBytes);
          if (threads <= kNormSmallThreads)
            return Launch(device, {items}, NormBeforeGemm<kNormSmallThreads, Body>{{}, body, gain_bytes});
          return Launch(device, {items}, NormBeforeGemm<kNormLargeThreads, Body>{{}, body, gain_bytes});
        }
      }
#endif
      if (threads <= kNormSmallThreads) return ForEachInTeams<kNormSmallThreads>(device, items, bytes, body);
      ForEachInTeams<kNormLargeThreads>(device, items, bytes, body);
    });
  }
};

PD_BUILD_STATIC_OP(rms_norm, RmsNorm)
    .Doc(R"(Normalise each row by its root mean square, after adding a residual if there is one.

With r = `x + residual`, rounded to the dtype, the result is `r * rsqrt(mean(r^2) + epsilon) * norm_weight`. It is
computed in float32 and rounded once, as in Paddle's `fused_rms_norm`.)")
    .Arg("x", &RmsNorm::x, "[T, H]")
    .Arg("norm_weight", &RmsNorm::weight, "[H]")
    .With(DeclareEpsilon)
    .Arg("residual", &RmsNorm::residual, "[T, H]")
    .StartsKeywords()
    .OrNone()
    .ResultsAs("NormResult")
    .Result("out", &RmsNorm::out, "[T, H]")
    .Result("residual_out", &RmsNorm::residual_out, "[T, H]", "r, the next layer's residual.")
    .RequestedBy("residual");

PD_BUILD_STATIC_OP(rms_norm_per_head, RmsNorm)
    .Doc("Apply `rms_norm` to each head of each row, as Qwen3 does to its queries and keys before RoPE.")
    .Arg("x", &RmsNorm::x, "[T, C]", "The heads side by side.")
    .Arg("norm_weight", &RmsNorm::weight, "[D]", "D is the head size, a divisor of C.")
    .With(DeclareEpsilon)
    .Result("out", &RmsNorm::out, "[T, C]");

}  // namespace

void NormalizeRows(const Device& device, Rows<const AnyFloat> x, Span<const AnyFloat> weight, float epsilon,
                   Rows<AnyFloat> out, Rows<const AnyFloat> residual, Rows<AnyFloat> residual_out,
                   bool precedes_gemm) {
  RmsNorm{x, residual, weight, epsilon, out, residual_out, precedes_gemm}.Run(device);
}

}  // namespace fd
