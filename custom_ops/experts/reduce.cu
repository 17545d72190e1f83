#include "experts/placement.h"
#include "experts/tuning.h"
#include "primitives/pieces.h"

namespace fd {
namespace {

// An item is a piece of one token's result.
template <typename T, int kWidth>
struct ReducePiece {
  static constexpr int kResidentThreads = sizeof(T) == 2 ? 768 : 512;
  // As 16-bit numbers, the rows in flight would take twice the registers.
  using Word = std::conditional_t<kWidth == 1, T, uint32_t>;
  static constexpr int kWords = kWidth * sizeof(T) / sizeof(Word);
  Reduction op;

  FD_HD void operator()(int64_t item) const {
    const int64_t pieces = op.out.width / kWidth, token = item / pieces, column = item % pieces * kWidth;
    // A lone token would wait for these in turn: its ids, its rows and its residual.
    if (op.out.count == 1 && !op.follows_gemm) {
      op.residual.As<const T>()[0].Prefetch(column);
      for (int row = 0; row < Min(op.rows.count, kReducedRowsInFlight); ++row)
        op.rows.As<const T>()[row].Prefetch(column);
    }
    Piece<float, kWidth> sum = {};
    float total = 0;
    for (int64_t first = 0; first < op.weights.width; first += kReducedRowsInFlight) {
      int experts[kReducedRowsInFlight], rows[kReducedRowsInFlight];
      float weights[kReducedRowsInFlight];
      Piece<Word, kWords> loaded[kReducedRowsInFlight] = {};
      FD_UNROLL
      for (int i = 0; i < kReducedRowsInFlight; ++i) {
        const int64_t j = Min(first + i, op.weights.width - 1);
        experts[i] = op.ids[token][j];
        rows[i] = op.row_of_choice.data ? op.row_of_choice[j][token] : token * op.weights.width + j;
        weights[i] = op.weights[token][j];
      }
#ifdef __CUDA_ARCH__
      if (op.follows_gemm && first == 0) {
        AwaitPreviousKernel();
        if (op.residual.given && op.out.count <= kMostTokensToPrefetchResidual)
          op.residual.As<const T>()[token].Prefetch(column);
      }
#endif
      const auto counts = [&](int i) {
        return first + i < op.weights.width && experts[i] >= 0 && InRange(rows[i], op.rows.count);
      };
      FD_UNROLL
      for (int i = 0; i < kReducedRowsInFlight; ++i) {
        if (counts(i))
          loaded[i] =
              LoadPiece<kWords>(reinterpret_cast<const Word*>(&op.rows.As<const T>()[rows[i]][column]));
      }
      FD_UNROLL
      for (int i = 0; i < kReducedRowsInFlight; ++i) {
        total += first + i < op.weights.width ? weights[i] : 0;
        if (!counts(i)) continue;
        auto numbers = ToFloats(BitCast<Piece<T, kWidth>>(loaded[i]));
        if (experts[i] < op.bias.count)
          AddScaledTo(numbers, LoadFloats<kWidth>(&op.bias.As<const T>()[experts[i]][column]), 1);
        AddScaledTo(sum, numbers, weights[i]);
      }
    }
    const float divisor = op.normalizes && total != 0 ? total : 1;
    FD_UNROLL
    for (float& number : sum.at) number = number / divisor * op.factor;
    if (op.residual.given) AddScaledTo(sum, LoadFloats<kWidth>(&op.residual.As<const T>()[token][column]), 1);
    StoreFloats(&op.out.As<T>()[token][column], sum);
  }
};

#ifdef __CUDACC__
template <typename Body>
struct ReduceKernel : StartsEarly {
  static constexpr int kThreads = kItemBlockThreads, kBlocksPerSm = Body::kResidentThreads / kThreads;
  Body body;
  int64_t items;

  FD_DEVICE void Run() const {
    if (!body.op.follows_gemm) AwaitPreviousKernel();
    TriggerDependentLaunch();
    const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    if (item < items) body(item);
  }
};
#endif

PD_BUILD_STATIC_OP(moe_expert_reduce, Reduction)
    .Doc(R"(Sum each token's rows by their weights, in float32 and in the order of its choices.

A choice whose id is negative, or whose row does not exist, adds nothing. Its weight still counts in the sum of weights.)")
    .Arg("ffn_out", &Reduction::rows, "[R, H]")
    .Arg("top_k_weight", &Reduction::weights, "[T, K]")
    .Arg("permute_indices_per_token", &Reduction::row_of_choice, "[K, T]")
    .Arg("top_k_indices", &Reduction::ids, "[T, K]")
    .Arg("down_proj_bias", &Reduction::bias, "[E, H]", "An expert's is added to each of its rows.")
    .OrNone()
    .Arg("norm_topk_prob", &Reduction::normalizes, "", "Divide by the sum of the weights, unless that is 0.")
    .Arg("routed_scaling_factor", &Reduction::factor, "", "It multiplies the result.")
    .Result("out", &Reduction::out, "[T, H]");

}  // namespace

void Reduction::Run(const Device& device) const {
  DispatchPieces(out.dtype, HaveWidePieces(rows, bias, out, residual), [&](auto zero, auto width) {
    using Body = ReducePiece<decltype(zero), width()>;
    const int64_t items = out.count * out.width / width();
#ifdef __CUDACC__
    if (device.is_gpu())
      return Launch(device, {CeilDiv(items, kItemBlockThreads)}, ReduceKernel<Body>{{}, {*this}, items});
#endif
    ForEach(device, items, Body{*this});
  });
}

}  // namespace fd
