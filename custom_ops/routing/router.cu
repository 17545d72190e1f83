// The router's product. Its results stay in float32, since rounding them would change the choice of experts.
#include "primitives/pieces.h"
#include "routing/tuning.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

#ifdef __CUDACC__
#include "primitives/l2.cuh"
#endif

namespace fd {
namespace {

// An item is kTile tokens by kTile experts. A sum's order does not depend on kTile.
template <typename T, int kWidth, int kTile>
struct MultiplyTile {
  Rows<const T> x;
  Rows<const float> weight;
  Rows<float> logits;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int64_t across = CeilDiv(weight.count, kTile), token = item / across * kTile,
                  expert = item % across * kTile;
    float sums[kTile][kTile] = {};
#ifdef __CUDA_ARCH__
#pragma unroll(kTile == 1 ? 8 : 1)
#endif
    for (int64_t column = team.rank() * kWidth; column < x.width; column += Team::kSize * kWidth) {
      Piece<float, kWidth> numbers[kTile], weights[kTile];
      FD_UNROLL
      for (int i = 0; i < kTile; ++i) {
        numbers[i] = LoadFloats<kWidth>(&x[Min(token + i, x.count - 1)][column]);
        weights[i] = LoadFloats<kWidth>(&weight[Min(expert + i, weight.count - 1)][column]);
      }
      FD_UNROLL
      for (int i = 0; i < kTile * kTile; ++i)
        sums[i / kTile][i % kTile] += Dot(numbers[i / kTile], weights[i % kTile]);
    }
    FD_UNROLL
    for (int i = 0; i < kTile * kTile; ++i) {
      const float sum = team.Reduce(sums[i / kTile][i % kTile]);
      if (team.rank() == 0 && token + i / kTile < x.count)
        logits[token + i / kTile].Set(expert + i % kTile, sum);
    }
  }
};

#ifdef __CUDACC__
// A block of one warp for each logit. A layer's router is cold, so L2 fetches it while the previous kernel
// runs.
template <typename T, int kWidth>
struct FewLogitsKernel : StartsEarly {
  static constexpr int kThreads = kWarp, kBlocksPerSm = 1;
  MultiplyTile<T, kWidth, 1> tile;

  FD_DEVICE void Run() const {
    if (kWidth == kWidePiece && blockIdx.x < tile.weight.count && threadIdx.x == 0)
      PrefetchToL2(tile.weight[blockIdx.x].data, Min(tile.x.width * sizeof(float), kPrefetchedRouterBytes));
    AwaitPreviousKernel();
    tile(WarpTeam{}, blockIdx.x);
  }
};
#endif

struct RouterLogits {
  Rows<const AnyFloat> x;
  Rows<const float> weight;
  Rows<float> logits;

  void Run(const Device& device) const {
    if (!logits.data) return;
    DispatchPieces(x.dtype, HaveWidePieces(x, weight), [&](auto zero, auto width) {
      using T = decltype(zero);
      const auto run = [&](auto tile) {
        ForEachInTeams<32>(device, CeilDiv(x.count, tile()) * CeilDiv(weight.count, tile()),
                           8 * tile() * x.width,
                           MultiplyTile<T, width(), tile()>{x.As<const T>(), weight, logits});
      };
      if (x.count * weight.count > kMostUntiledLogits) return run(std::integral_constant<int, kRouterTile>{});
#ifdef __CUDACC__
      if (device.is_gpu() && x.width > 0)
        return Launch(device, {x.count * weight.count},
                      FewLogitsKernel<T, width()>{{}, {x.As<const T>(), weight, logits}});
#endif
      run(std::integral_constant<int, 1>{});
    });
  }
};

PD_BUILD_STATIC_OP(moe_router_logits, RouterLogits)
    .Doc("Compute `x @ weight.T` in float32, without a float32 copy of `x`.")
    .Arg("x", &RouterLogits::x, "[T, H]")
    .Arg("weight", &RouterLogits::weight, "[E, H]", "A row for each expert.")
    .Result("logits", &RouterLogits::logits, "[T, E]");

}  // namespace
}  // namespace fd
