// The GPU's kernels for 16-bit weights [K, N].
#ifdef __CUDACC__

#include "gemm/launch.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {

const LazyKernels kernels("gemm/columns", GemmOnGpu<Columns16>);

}  // namespace fd

#endif
