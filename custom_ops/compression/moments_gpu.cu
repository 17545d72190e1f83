// Each head's sums of x and of x x^T, in one read of its vectors.
#ifdef __CUDACC__

#include "compression/dense_tiles.cuh"

namespace fd {
namespace {

// A block takes one part of a head's tokens, and each of its four warps a quarter of the matrix.
template <typename T, int kSize>
struct SumMoments {
  static constexpr int kThreads = 4 * kWarp, kBlocksPerSm = 2, kTiles = kSize / 32;
  using Tiles = DenseTiles<kSize, kThreads, 5>;
  View sums, vectors;
  int part_tokens;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    // Neighbouring blocks read neighbouring heads, which lie side by side in a row of queries.
    const int heads = vectors.sizes[0], head = blockIdx.x % heads, first = blockIdx.x / heads * part_tokens;
    const int warp = threadIdx.x / kWarp, top = warp / 2 * kSize / 2, left = warp % 2 * kSize / 2;
    float products[kTiles][2 * kTiles][4] = {}, totals[kTiles][4] = {};
    const Vectors own{vectors.As<const uint16_t>() + head * vectors.strides[0], vectors.strides[1]};
    Tiles::Stream(own, first, Min(int64_t{first} + part_tokens, vectors.sizes[1]),
                  [&](const char* tile, int) {
                    FD_UNROLL
                    for (int token = 0; token < kDenseTileRows; token += 16) {
                      uint32_t rows[kTiles][4], columns[4];
                      FD_UNROLL
                      for (int i = 0; i < kTiles; ++i) {
                        Tiles::template Read<true>(tile, token, top + 16 * i, rows[i]);
                        MmaAccumulate<T>(totals[i], rows[i], kPairOfOnes<T>, kPairOfOnes<T>);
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

    float* const matrix = sums.As<float>() + int64_t{blockIdx.x} * (kSize + 1) * kSize;
    const int lane = threadIdx.x % kWarp;
    FD_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = top + 8 * i + lane / 4;
      if (left == 0 && lane % 4 == 0) matrix[kSize * kSize + row] = totals[i / 2][i % 2 * 2];
      FD_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) {
        const float* const pair = products[i / 2][j] + i % 2 * 2;
        *reinterpret_cast<float2*>(matrix + row * kSize + left + 8 * j + lane % 4 * 2) = {pair[0], pair[1]};
      }
    }
  }
};

// Views: the sums [parts, heads, D + 1, D], whose last row is that of x, and the vectors [heads, tokens, D].
void Moments(const Device& device, const ArrayCall& call) {
  const View &sums = call.views[0], &vectors = call.views[1];
  const int64_t parts = sums.SizeFromEnd(3), heads = vectors.SizeFromEnd(2), size = vectors.SizeFromEnd(0);
  FD_EXPECT(device.is_gpu() && vectors.rank == 3 && SuitsTensorCores(vectors));
  FD_EXPECT(sums.IsDense(DType::kFloat32, {parts, heads, size + 1, size}) && sums.HasAlignedRows());
  const int part_tokens = CeilDiv(vectors.sizes[1], parts * kDenseTileRows) * kDenseTileRows;
  DispatchVectors(vectors, [&](auto zero, auto size) {
    using Body = SumMoments<decltype(zero), size()>;
    Launch(device, {parts * heads, 1, Body::Tiles::kSharedBytes}, Body{sums, vectors, part_tokens});
  });
}

FD_ARRAY_KERNEL(moments, Moments);

}  // namespace
}  // namespace fd

#endif
