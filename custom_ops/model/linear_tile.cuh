// What the tensor-core kernels of `fused_linear` share: a thread block's tile, and the way from sums to
// results.
//
// A block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe even
// if the previous kernel writes them. With few tiles to share out, a cluster of blocks splits each one's
// sums.
#pragma once

#include "model/linear.h"
#include "model/tuning.h"
#include "primitives/cluster.cuh"
#include "primitives/divisor.h"
#include "primitives/mma.cuh"
#include "primitives/pieces.h"

namespace fd {

struct ProductPlan {
  Divisor column_tiles;
  int splits, split_width;  // The blocks of a cluster, and each one's share of a weight's row.
  int prefetched_width;
};

// A Body multiplies kRows of the weight by kTokens, in rounds of kRoundWidth.
template <typename Body>
ProductPlan PlanProduct(const GpuTraits& traits, const LinearJob& job, const ProductTuning& tuning) {
  const int column_tiles = CeilDiv(job.weight.count, Body::kRows);
  const int64_t tiles = column_tiles * CeilDiv(job.x.count, Body::kTokens);
  const int64_t rounds = CeilDiv(job.x.width, Body::kRoundWidth);
  const int64_t most_blocks = tuning.blocks_per_sm * traits.multiprocessors;
  const int splits = traits.has_clusters ? Clamp(Min(most_blocks / tiles, rounds), 1, kMostLinearSplits) : 1;
  const int64_t resident = Min(tiles * splits, Body::kBlocksPerSm * traits.multiprocessors);
  const int split_width = CeilDiv(rounds, splits) * Body::kRoundWidth;
  const int lines = tuning.prefetched_bytes / (resident * Body::kRows) / 128;
  return {Divisor(column_tiles), splits, split_width, 64 * lines};
}

template <typename Body>
Grid GridOf(const LinearJob& job, const ProductPlan& plan) {
  const int64_t tiles = CeilDiv(job.weight.count, Body::kRows) * CeilDiv(job.x.count, Body::kTokens);
  return {tiles * plan.splits, plan.splits, Body::kSharedBytes};
}

// If the job is gated, the second half of a tile's rows belongs to the first half's columns.
template <typename T, int kRows, int kTokens>
struct ProductTile {
  // Entry kRows is the sum of the token's squares. The rest keeps the stores free of bank conflicts.
  using Sums = float[kTokens][kRows + 8];
  const LinearJob& job;
  Cluster cluster;
  int first_token, tokens, first_column;
  int begin, end;  // The block's share of a row.

  FD_DEVICE ProductTile(const LinearJob& job, const ProductPlan& plan) : job(job), cluster{plan.splits} {
    first_token = plan.column_tiles.Quotient(cluster.index()) * kTokens;
    tokens = Min<int64_t, int>(job.x.count - first_token, kTokens);
    // The last tile overlaps the one before it, so that all its rows exist.
    first_column = Min(plan.column_tiles.Remainder(cluster.index()) * columns(), job.out.width - columns());
    begin = cluster.rank() * plan.split_width;
    end = Min(begin + plan.split_width, job.x.width);
  }

  FD_DEVICE int columns() const { return job.is_gated ? kRows / 2 : kRows; }
  FD_DEVICE bool has_norm() const { return std::is_same_v<T, BFloat16> && job.norm_weight.given; }
  FD_DEVICE int WeightRowOf(int row) const {
    const int second_half = job.is_gated ? job.out.width : kRows / 2;
    return first_column + row / (kRows / 2) * second_half + row % (kRows / 2);
  }

  FD_DEVICE void PrefetchWeights([[maybe_unused]] int width) const {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x >= kRows || begin >= end || width == 0) return;
    const T* const from = job.weight.As<const T>()[WeightRowOf(threadIdx.x)].data + begin;
    const int bytes = Min(width, end - begin) * sizeof(T);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
  }

  // The cluster's blocks share out the results, in pieces of kWidth columns.
  template <int kWidth>
  FD_DEVICE void Finish(Sums& sums) const {
    cluster.Sync();
    const int pieces = columns() / kWidth, shift = __ffs(pieces) - 1;
#pragma unroll 1
    for (int i = threadIdx.x + cluster.rank() * ShareOf(tokens * pieces);
         i < Min((cluster.rank() + 1) * ShareOf(tokens * pieces), tokens * pieces); i += blockDim.x)
      FinishPiece<kWidth>(sums[i >> shift], first_token + (i >> shift), (i & pieces - 1) * kWidth);
    cluster.DoneReading();
    cluster.AwaitReaders();
  }

 private:
  FD_DEVICE int ShareOf(uint32_t items) const { return (items + cluster.size - 1) / cluster.size; }

  template <int kWidth>
  FD_DEVICE void FinishPiece(float (&own)[kRows + 8], int token, int row) const {
    const int column = first_column + row;
    Piece<T, kWidth> result = {};
    if (job.residual.given) result = LoadPiece<kWidth>(&job.residual.As<const T>()[token][column]);
    Piece<float, kWidth> sums = {}, ups = {};
    float squares = 0;
#pragma unroll 2
    for (int rank = 0; rank < cluster.size; ++rank) {
      const float* const theirs = cluster.In(rank, own);
      AddScaledTo(sums, LoadPiece<kWidth>(theirs + row), 1);
      if (job.is_gated) AddScaledTo(ups, LoadPiece<kWidth>(theirs + row + kRows / 2), 1);
      if (has_norm()) squares += theirs[kRows];
    }
    const float gain = has_norm() ? rsqrtf(squares / job.x.width + job.epsilon) : 1;
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      const float value = job.Activated<T>(column + j, sums.at[j] * gain, ups.at[j] * gain);
      result.at[j] = FromFloat<T>(value + ToFloat(result.at[j]));
    }
    StorePiece(&job.out.As<T>()[token][column], result);
  }
};

// The norm's weight is applied to a pair of a token's bfloat16 numbers, and its root mean square to the sums.
FD_DEVICE void Weigh(uint32_t& pair, uint32_t gains, float& squares) {
  const float low = BitCast<float>(pair << 16), high = BitCast<float>(pair & 0xffff0000);
  squares = fmaf(low, low, fmaf(high, high, squares));
  pair = MultiplyPairs<BFloat16>(pair, gains);
}

// Weights are read once, so they leave L2 before small tensors do. Do not give this policy to `cp.async`:
// ptxas 13.0 then emits an illegal instruction.
FD_DEVICE uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

bool SuitsHopper(const GpuTraits& traits, const LinearJob& job);
void MultiplyOnHopper(const Device& device, const LinearJob& job);

}  // namespace fd
