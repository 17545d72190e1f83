// The moments on tensor cores, in one read of the vectors.
#ifdef __CUDACC__

#include "compression/dense_tiles.cuh"
#include "compression/moments.h"

namespace fd {
namespace {

// A block takes one part of a head's tokens, and each of its four warps a quarter of the matrix.
template <typename T, int kSize>
struct SumMoments : MomentsJob {
  static constexpr int kThreads = 4 * kWarp, kBlocksPerSm = 2, kTiles = kSize / 32;
  using Tiles = DenseTiles<kSize, kThreads, 5>;
  int part_tokens;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    // Neighbouring blocks read neighbouring heads, which lie side by side in a row of queries.
    const int heads = vectors.sizes[0], head = blockIdx.x % heads, first = blockIdx.x / heads * part_tokens;
    const int warp = threadIdx.x / kWarp, top = warp / 2 * kSize / 2, left = warp % 2 * kSize / 2;
    float products[kTiles][2 * kTiles][4] = {}, sums[kTiles][4] = {};
    const Vectors tokens{vectors.As<uint16_t>() + head * vectors.strides[0], vectors.strides[1]};
    Tiles::Stream(tokens, first, Min(int64_t{first} + part_tokens, vectors.sizes[1]),
                  [&](const char* tile, int) {
                    FD_UNROLL
                    for (int token = 0; token < kDenseTileRows; token += 16) {
                      uint32_t rows[kTiles][4], columns[4];
                      FD_UNROLL
                      for (int i = 0; i < kTiles; ++i) {
                        Tiles::template Read<true>(tile, token, top + 16 * i, rows[i]);
                        MmaAccumulate<T>(sums[i], rows[i], kPairOfOnes<T>, kPairOfOnes<T>);
                      }
                      FD_UNROLL
                      for (int j = 0; j < kTiles; ++j) {
                        Tiles::template Read<true>(tile, token, left + 16 * j, columns);
                        FD_UNROLL
                        for (int i = 0; i < kTiles; ++i) {
                          MmaAccumulate<T>(products[i][2 * j], rows[i], columns[0], columns[2]);
                          MmaAccumulate<T>(products[i][2 * j + 1], rows[i], columns[1], columns[3]);
                        }
                      }
                    }
                  });

    float* const matrix = squares.data + int64_t{blockIdx.x} * kSize * kSize;
    const int lane = threadIdx.x % kWarp;
    FD_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = top + 8 * i + lane / 4;
      if (left == 0 && lane % 4 == 0) totals.data[int64_t{blockIdx.x} * kSize + row] = sums[i / 2][i % 2 * 2];
      FD_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) {
        const float* const pair = products[i / 2][j] + i % 2 * 2;
        *reinterpret_cast<float2*>(matrix + row * kSize + left + 8 * j + lane % 4 * 2) = {pair[0], pair[1]};
      }
    }
  }
};

}  // namespace

void MomentsOnTensorCores(const Device& device, const MomentsJob& job) {
  const int part_tokens = CeilDiv(job.vectors.sizes[1], job.parts() * kDenseTileRows) * kDenseTileRows;
  DispatchVectors(job.vectors, [&](auto zero, auto size) {
    using Body = SumMoments<decltype(zero), size()>;
    Launch(device, {job.parts() * job.vectors.sizes[0], 1, Body::Tiles::kSharedBytes},
           Body{job, part_tokens});
  });
}

}  // namespace fd

#endif
