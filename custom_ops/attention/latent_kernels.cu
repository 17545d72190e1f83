// The kernels for MLA's decoding.
#ifdef __CUDACC__

#include "attention/latent_sm80.cuh"
#include "attention/latent_sm90.cuh"
#include "attention/launch.cuh"
#include "attention/merge_splits.cuh"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

template <typename T, typename Body, typename... More>
void DecodeAndMerge(const Device& device, const AttentionJob& job, const More&... more) {
  const int blocks = device.traits().ResidentBlocks(Body::kSharedBytes, Body::kBlocksPerSm);
  const int64_t busy_slots = Min(job.slots(), job.q.count);
  const int64_t rows = job.group * Min(job.decode_tokens, job.q.count);
  const int siblings = Min(CeilDiv(rows, Body::kBlockRows), Min(blocks, kMostLatentSiblings));
  const int used_blocks = SharesFor(blocks / siblings, Max(busy_slots, 1)) * siblings;
  const SplitWorkspace workspace(device, 2 * used_blocks * Body::kBlockRows, kLatentValueSize, used_blocks,
                                 0);
  const StreamKPlan plan(job, INT32_MAX, workspace.splits.data, workspace.partials);
  Launch(device, {used_blocks, 1, Body::kSharedBytes}, Body{{{}, job, plan, siblings}, more...});
  MergeSplits<T, kLatentValueSize>::Start(device, job, workspace.splits.As<const SplitTile>(),
                                          workspace.partials,
                                          CeilDiv(Clamp(rows, 1, Body::kBlockRows), kLatentRowsOfMergeBlock));
}

void AttendToLatentCache(const Device& device, const AttentionJob& job) {
  DispatchHalf(job.q.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (LatentSm90<T>::Suits(device.traits(), job))
      return DecodeAndMerge<T, LatentSm90<T>>(device, job, LatentSm90<T>::MapOf(job));
    DecodeAndMerge<T, LatentSm80<T>>(device, job);
  });
}

const LazyKernels kernels("attention/latent", AttendToLatentCache);

}  // namespace
}  // namespace fd

#endif
