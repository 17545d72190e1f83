// The GPU's kernels for fp8 weights.
#ifdef __CUDACC__

#include "gemm/launch.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {

const LazyKernels kernels("gemm/fp8", GemmOnGpu<Fp8>);

}  // namespace fd

#endif
