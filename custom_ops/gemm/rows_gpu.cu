// The GPU's kernels for 16-bit weights [N, K]. Each format has a file, so that they compile side by side.
#ifdef __CUDACC__

#include "gemm/launch.cuh"

namespace fd {

template void GemmOnGpu<Rows16>(const Device&, const GemmJob&);

}  // namespace fd

#endif
