// The GPU's kernels for int4 weights.
#ifdef __CUDACC__

#include "gemm/launch.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {

const LazyKernels kernels("gemm/int4", GemmOnGpu<Int4>);

}  // namespace fd

#endif
