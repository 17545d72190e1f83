// The GPU's kernels for 16-bit weights [N, K].
#ifdef __CUDACC__

#include "gemm/launch.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {

const LazyKernels kernels("gemm/rows", GemmOnGpu<Rows16>);

}  // namespace fd

#endif
