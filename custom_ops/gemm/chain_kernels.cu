// The GPU's kernels for chains of GEMMs, in all formats.
#ifdef __CUDACC__

#include "gemm/chain_sm90.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

template <typename T>
void LaunchChain(const Device& device, const GemmChain& chain) {
  const GemmWeight& weight = chain.jobs[0].weight;
  if (weight.format == WeightFormat::kRows)
    return GemmChainSm90<ChainLayout<T, Rows16, false>>::Launch(device, chain);
  if (weight.format == WeightFormat::kFp8)
    return GemmChainSm90<ChainLayout<T, Fp8, false>>::Launch(device, chain);
  DispatchPacked(weight.format, [&](auto format) {
    if (weight.has_groups)
      return GemmChainSm90<ChainLayout<T, decltype(format), true>>::Launch(device, chain);
    GemmChainSm90<ChainLayout<T, decltype(format), false>>::Launch(device, chain);
  });
}

void ChainOnGpu(const Device& device, const GemmChain& chain) {
  DispatchHalf(chain.jobs[0].out.dtype, [&](auto zero) { LaunchChain<decltype(zero)>(device, chain); });
}

const LazyKernels chain_kernels("gemm/chain", ChainOnGpu);

}  // namespace
}  // namespace fd

#endif
