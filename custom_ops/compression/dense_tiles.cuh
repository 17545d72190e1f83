// Streams the 16-bit vectors of one head through shared memory, for tensor-core products.
#pragma once

#include "compression/head_vectors.h"
#include "primitives/mma.cuh"

namespace fd {

constexpr int kDenseTileRows = 64;

// Calls `visit` with a value of the vectors' type, and their size as a constant.
template <typename Visit>
void DispatchVectors(const HeadVectors& vectors, const Visit& visit) {
  const auto with_size = [&](auto zero) {
    if (vectors.SizeFromEnd(0) == 64) return visit(zero, std::integral_constant<int, 64>{});
    visit(zero, std::integral_constant<int, 128>{});
  };
  vectors.dtype == DType::kFloat16 ? with_size(Half{}) : with_size(BFloat16{});
}

struct Vectors {
  const uint16_t* data;
  int64_t stride;

  FD_DEVICE const char* operator[](int row) const {
    return reinterpret_cast<const char*>(data + row * stride);
  }
};

template <int kSize, int kThreads, int kStages>
struct DenseTiles {
  static constexpr int kRowBytes = 2 * kSize, kPieces = kRowBytes / 16,
                       kTileBytes = kDenseTileRows * kRowBytes;
  static constexpr int kSharedBytes = kStages * kTileBytes;

  // The swizzle keeps `ldmatrix` free of bank conflicts.
  static FD_DEVICE int OffsetOf(int row, int piece) { return row * kRowBytes + 16 * (piece ^ row % 8); }

  // The four 8 x 8 matrices of 16 rows by 16 channels: the first 8 rows' two, and then the others'.
  template <bool kTransposed>
  static FD_DEVICE void Read(const char* tile, int first_row, int first_channel, uint32_t* to) {
    const uint32_t lane = threadIdx.x % kWarp;
    const int lane_offset = OffsetOf(lane / 16 * 8 + lane % 8, first_channel / 8 + lane / 8 % 2);
    LoadMatrices<kTransposed>(tile + first_row * kRowBytes + lane_offset, to);
  }

  // Calls `use(tile, its first row)` in all threads, for the rows from `first` on. Those from `end` on are
  // zeros.
  template <typename Use>
  static FD_DEVICE void Stream(Vectors vectors, int first, int end, const Use& use) {
    const auto fetch = [&](int start, int stage) {
      FD_UNROLL
      for (int pass = 0; pass < kDenseTileRows; pass += kThreads / kPieces) {
        const int row = pass + threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
        if (start < end) {
          CopyAsync(DynamicShared() + stage * kTileBytes + OffsetOf(row, piece),
                    vectors[Min(start + row, end - 1)] + 16 * piece, start + row < end ? 16 : 0);
        }
      }
      CommitCopies();
    };
    FD_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(first + stage * kDenseTileRows, stage);
#pragma unroll 1
    for (int start = first, stage = 0; start < end; start += kDenseTileRows, stage = (stage + 1) % kStages) {
      AwaitCopies<kStages - 2>();
      __syncthreads();
      fetch(start + (kStages - 1) * kDenseTileRows, (stage + kStages - 1) % kStages);
      use(DynamicShared() + stage * kTileBytes, start);
    }
    __syncthreads();
  }
};

}  // namespace fd
