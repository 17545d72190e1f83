#include "routing/stored_router.h"

#include "model/norm.h"
#include "primitives/pieces.h"
#include "routing/softmax_top_k.h"
#include "runtime/dtype_names.h"

#ifdef __CUDACC__
#include "routing/routing_cluster.cuh"
#endif

namespace fd {
namespace {

// An item is a piece of one token's logits.
template <typename T, typename Weight, int kWidth>
struct LogitsPiece {
  Rows<const T> x;
  Rows<const Weight> router;
  Rows<float> logits;

  FD_HD void operator()(int64_t item) const {
    const int64_t token = item * kWidth / router.width, expert = item * kWidth % router.width;
    Piece<float, kWidth> sums = {};
    for (int64_t k = 0; k < x.width; ++k)
      AddScaledTo(sums, LoadFloats<kWidth>(&router[k][expert]), ToFloat(x[token][k]));
    StoreFloats(&logits[token][expert], ToFloats(FromFloats<Weight>(sums)));
  }
};

}  // namespace

void StoredRouter::CheckRouter() const {
  CheckChoices("router_weight", router.width, "top_k", top_k);
  if (router.dtype != DType::kFloat32 && router.dtype != x.dtype)
    throw ArgumentError("router_weight", "dtype float32, or that of 'hidden_states'", NameOf(router.dtype));
}

void StoredRouter::Choose(const Device& device, const Rows<AnyFloat>& normed, const Rows<int32_t>& ids,
                          const Rows<float>& weights) const {
  SoftmaxChoice choice{{{nullptr, 1, x.count, router.width}}, bias, top_k, false, weights};
  DispatchPieces(x.dtype, HaveWidePieces(router), [&](auto zero, auto width) {
    const auto run = [&](auto weight_zero) {
      using T = decltype(zero);
      using Weight = decltype(weight_zero);
#ifdef __CUDACC__
      if constexpr (sizeof(T) == 2) {
        using Kernel = RoutingCluster<T, Weight>;
        if (device.is_gpu() && Kernel::Suits(*this)) return Kernel::Start(device, *this, normed, choice, ids);
      }
#endif
      if (norm_weight.given) NormalizeRows(device, x, norm_weight, epsilon, normed);
      const Rows<const T> rows = norm_weight.given ? normed.As<const T>() : x.As<const T>();
      const Span<float> logits = device.Scratch<float>(x.count * router.width);
      ForEach(device, logits.size / width(),
              LogitsPiece<T, Weight, width()>{
                  rows, router.As<const Weight>(), {logits.data, x.count, router.width, router.width}});
      choice.logits.data = logits.data;
      ChooseExperts(device, choice, ids.data);
    };
    router.dtype == DType::kFloat32 ? run(float{}) : run(zero);
  });
}

}  // namespace fd
