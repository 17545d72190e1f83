// What the tensor-core kernels of `fused_linear` share: a thread block's tile, and the way from sums to
// results.
//
// A block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe even
// if the previous kernel writes them. With few tiles to share out, a cluster of blocks splits each one's
// sums.
#pragma once

#include "gemm/linear.h"
#include "gemm/linear_tuning.h"
#include "primitives/cluster.cuh"
#include "primitives/divisor.h"
#include "primitives/l2.cuh"
#include "primitives/mma.cuh"
#include "primitives/pieces.h"

namespace fd {

// A thread block's tile, and how far its sums are split.
struct ProductShape {
  int rows, tokens;
  int eighths;  // The most thread blocks, in eighths of one for each multiprocessor.
  int most_splits = kMostLinearSplits;
};

struct ProductPlan {
  Divisor column_tiles;
  int splits, split_width;  // The blocks of a cluster, and each one's share of a weight's row.
  int prefetched_width;
};

// A Body multiplies kRows of the weight by kTokens, in rounds of kRoundWidth.
template <typename Body>
ProductPlan PlanProduct(const GpuTraits& traits, const LinearJob& job, const ProductShape& shape) {
  const int column_tiles = CeilDiv(job.weight.count, Body::kRows);
  const int64_t tiles = column_tiles * CeilDiv(job.x.count, Body::kTokens);
  const int64_t rounds = CeilDiv(job.x.width, Body::kRoundWidth);
  const int64_t most_blocks = shape.eighths * traits.multiprocessors / 8;
  const int splits = traits.has_clusters ? Clamp(Min(most_blocks / tiles, rounds), 1, shape.most_splits) : 1;
  const int64_t resident = Min(tiles * splits, Body::kBlocksPerSm * traits.multiprocessors);
  const int prefetched = kPrefetchedWeightBytes / (2 * resident * Body::kRows) / 64 * 64;
  return {Divisor(column_tiles), splits, static_cast<int>(CeilDiv(rounds, splits) * Body::kRoundWidth),
          prefetched};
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
    // Unpacking the residual here would wait for it.
    using Bits = std::conditional_t<kWidth == 1, uint16_t, uint4>;
    Bits residual = {};
    if (job.residual.given)
      residual = reinterpret_cast<const Bits&>(job.residual.As<const T>()[token][column]);
    Piece<float, kWidth> sums = {}, ups = {};
    float squares = 0;
#pragma unroll 2
    for (int rank = 0; rank < cluster.size; ++rank) {
      const float* const theirs = cluster.In(rank, own);
      AddScaledTo(sums, LoadPiece<kWidth>(theirs + row), 1);
      if (job.is_gated) AddScaledTo(ups, LoadPiece<kWidth>(theirs + row + kRows / 2), 1);
      if (has_norm()) squares += theirs[kRows];
    }
    const float gain =
        has_norm() ? rsqrtf(__fdividef(squares, static_cast<int>(job.x.width)) + job.epsilon) : 1;
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) sums.at[j] *= gain, ups.at[j] *= gain;
    StorePiece(&job.out.As<T>()[token][column],
               job.Results(column, sums, ups, BitCast<Piece<T, kWidth>>(residual)));
  }
};

// Of a pair of bfloat16 numbers. The norm's weight multiplies the tokens, and its root mean square the sums.
FD_DEVICE void AddSquares(uint32_t pair, float& squares) {
  const float low = BitCast<float>(pair << 16), high = BitCast<float>(pair & 0xffff0000);
  squares = fmaf(low, low, fmaf(high, high, squares));
}

bool SuitsHopper(const GpuTraits& traits, const LinearJob& job);
void MultiplyOnHopper(const Device& device, const LinearJob& job, const ProductShape& shape);

}  // namespace fd
