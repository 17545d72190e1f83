// The GPU's kernels for fp8 weights. Each format has a file, so that they compile side by side.
#ifdef __CUDACC__

#include "gemm/launch.cuh"

namespace fd {

template void GemmOnGpu<Fp8>(const Device&, const GemmJob&);

}  // namespace fd

#endif
