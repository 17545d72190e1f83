// How Hopper's kernels bring weights into their stages, and into L2.
#pragma once

#include "gemm/stage.cuh"
#include "primitives/l2.cuh"
#include "primitives/tma.cuh"

namespace fd {

// With kHasBlocks, K must be whole blocks, and one box brings all those of a stage.
template <typename Layout, bool kHasBlocks = kIsPacked<typename Layout::Format>>
CUtensorMap WeightsMapOf(const GemmJob& job) {
  using Format = typename Layout::Format;
  const GemmWeight& weight = job.weight;
  constexpr int kWidth = kLineBytes / 2, kLines = Layout::kLines;
  const int64_t n = weight.n, k = weight.k;
  if constexpr (Layout::kIsColumns) {
    return TensorMapOf<4>(weight.data, {n, k, weight.experts, 1}, {2 * n, 2 * n * k, kLineBytes},
                          {kWidth, Columns16::kBlockK, 1, 1});
  } else {
    // The axes are a line or all of K, the outputs, the halves of their pairs, and the blocks.
    const int halves = Layout::IsInHalves(job) ? 2 : 1;
    const int64_t bytes = weight.LineRowBytes<Format>(),
                  apart = (halves - 1) * job.pairs() / Format::kLineRows;
    const int64_t outputs = weight.experts * n / Format::kLineRows - apart,
                  strides[] = {bytes, Max(apart, 1) * bytes, kLineBytes};
    return TensorMapOf<4>(
        weight.data, {kHasBlocks ? kWidth : bytes / 2, outputs, halves, kHasBlocks ? weight.blocks() : 1},
        strides, {kWidth, kLines / halves, halves, kHasBlocks ? Layout::kStageBlocks : 1});
  }
}

// The map must have blocks.
template <typename Format>
FD_DEVICE void CopyWeightBlocks(char* to, const CUtensorMap& map, uint32_t first_output, int first_block,
                                Barrier& filled, uint64_t policy) {
  CopyBoxWithPolicy(to, map, 0, first_output / Format::kLineRows, 0, first_block, filled, policy);
}

// The runs go to the thread blocks in turn, and to some warps of each.
FD_DEVICE void PrefetchAcrossGrid(const Span<const char>& bytes, int warp, int warps) {
  if (threadIdx.x % kWarp > 0) return;
#pragma unroll 1
  for (int64_t run = warp * gridDim.x + blockIdx.x; run * kNextWeightRunBytes < bytes.size;
       run += warps * gridDim.x) {
    const Span<const char> part = bytes.Part(run * kNextWeightRunBytes, kNextWeightRunBytes);
    PrefetchToL2(part.data, part.size);
  }
}

}  // namespace fd
