// The GPU's kernels for plain weights. Each format has a file, so that they compile side by side.
#ifdef __CUDACC__

#include "gemm/launch.cuh"

namespace fd {

template void GemmOnGpu<Plain>(const Device&, const GemmJob&);

}  // namespace fd

#endif
