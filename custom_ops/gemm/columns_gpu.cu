// The GPU's kernels for 16-bit weights [K, N]. Each format has a file, so that they compile side by side.
#ifdef __CUDACC__

#include "gemm/launch.cuh"

namespace fd {

template void GemmOnGpu<Columns16>(const Device&, const GemmJob&);

}  // namespace fd

#endif
