// The GPU's kernels for int8 weights.
#ifdef __CUDACC__

#include "gemm/launch.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {

const LazyKernels kernels("gemm/int8", GemmOnGpu<Int8>);

}  // namespace fd

#endif
