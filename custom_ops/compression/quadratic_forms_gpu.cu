// Quadratic forms and projected squares on tensor cores.
//
// A block keeps one matrix in shared memory, as the sum of two 16-bit terms, which is nearly as exact as
// float32. Lanes load 16 bytes of a vector straight into tensor-core operands, and the matrix follows their
// order.
#ifdef __CUDACC__

#include "compression/dense_tiles.cuh"
#include "compression/quadratic_forms.h"
#include "runtime/collectives.h"

namespace fd {
namespace {

template <typename T, int kSize, bool kIsNorm>
struct EvaluateForms : FormsJob {
  static constexpr int kThreads = 256, kBlocksPerSm = 2, kSlices = kSize / 16, kWarpTokens = 32;
  struct Shared {
    uint4 terms[kSlices][kSlices][2][kWarp];  // [slice of rows][slice of channels][high or low][lane]
    float4 offsets[kSlices][4];
  };
  int parts;
  // A launch takes up to kSize rows of each matrix, and adds to the norms that earlier rows gave.
  int first_row, row_count;

  // The first of the four channels that a lane, by its place in its quad, has in a slice of 16.
  static FD_DEVICE int ChannelOf(int slice, int place) { return slice / 2 * 32 + 8 * place + slice % 2 * 4; }
  // A form is folded into the lower triangle.
  static FD_DEVICE constexpr int SlicesOf(int rows) { return kIsNorm ? kSlices : rows + 1; }

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    Shared& shared = *reinterpret_cast<Shared*>(DynamicShared());
    const int all_forms = forms(), form = blockIdx.x % all_forms, all_tokens = tokens();
    const float scale = Prepare(shared, form);
    const Vectors head_vectors{vectors.As<uint16_t>() + form / group() * vectors.strides[0],
                               vectors.strides[1]};
    constexpr int kBlockTokens = kThreads / kWarp * kWarpTokens;
#pragma unroll 1
    for (int first = blockIdx.x / all_forms * kBlockTokens + threadIdx.x / kWarp * kWarpTokens;
         first < all_tokens; first += parts * kBlockTokens) {
      Evaluate(shared, head_vectors, first, kIsNorm ? scale * scale : scale,
               results.data + int64_t{form} * all_tokens);
    }
  }

  // Returns what undoes the scaling that brings the matrix into float16's range.
  FD_DEVICE float Prepare(Shared& shared, int form) const {
    const int rows = row_count;
    const float* const matrix = matrices.data + (form * matrix_rows() + first_row) * kSize;
    float largest = 0;
    if constexpr (std::is_same_v<T, Half>) {
#pragma unroll 8
      for (int i = threadIdx.x; i < rows * kSize; i += kThreads) largest = fmaxf(largest, fabsf(matrix[i]));
      largest = BlockTeam<kThreads>{}.Reduce(largest, Larger{});
    }
    const float scale = largest > 1e-15f ? 1024 / largest : 1;

    const int lane = threadIdx.x % kWarp;
#pragma unroll 2
    for (int tile = threadIdx.x / kWarp; tile < kSlices * kSlices; tile += kThreads / kWarp) {
      const int row_slice = tile / kSlices, slice = tile % kSlices, channel = ChannelOf(slice, lane % 4);
      if (slice >= SlicesOf(row_slice)) continue;
      uint32_t high[4], low[4];
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = ChannelOf(row_slice, lane / 8) + i / 2 * 2 + lane / 4 % 2;
        float pair[2];
        FD_UNROLL
        for (int j = 0; j < 2; ++j) {
          const int column = channel + i % 2 * 2 + j;
          const float mirrored = !kIsNorm && slice < row_slice ? matrix[column * kSize + row] : 0;
          pair[j] = row < rows ? (matrix[row * kSize + column] + mirrored) * scale : 0;
        }
        high[i] = PackPair<T>(pair[0], pair[1]);
        const float2 rounded = Unpacked(high[i]);
        low[i] = PackPair<T>(pair[0] - rounded.x, pair[1] - rounded.y);
      }
      shared.terms[row_slice][slice][0][lane] = {high[0], high[1], high[2], high[3]};
      shared.terms[row_slice][slice][1][lane] = {low[0], low[1], low[2], low[3]};
    }
    if (const int i = threadIdx.x; i < kSize) {
      const int channel = ChannelOf(i / 16, i / 4 % 4) + i % 4;
      reinterpret_cast<float*>(shared.offsets)[i] =
          offsets.given ? offsets.data[int64_t{form} * kSize + channel] * scale : 0;
    }
    __syncthreads();
    return 1 / scale;
  }

  static FD_DEVICE float2 Unpacked(uint32_t pair) {
    return {ToFloat(T{static_cast<uint16_t>(pair)}), ToFloat(T{static_cast<uint16_t>(pair >> 16)})};
  }

  FD_DEVICE void Evaluate(const Shared& shared, Vectors head_vectors, int first, float factor,
                          float* to) const {
    const int lane = threadIdx.x % kWarp, all_tokens = tokens();
    uint32_t x[2][kSlices][4];  // [which 16 tokens]
    FD_UNROLL
    for (int row = 0; row < 4; ++row) {
      const uint4* const pieces =
          reinterpret_cast<const uint4*>(head_vectors[Min(first + 8 * row + lane / 4, all_tokens - 1)]);
      FD_UNROLL
      for (int slice = 0; slice < kSlices; slice += 2) {
        const uint4 words = pieces[2 * slice + lane % 4];
        x[row / 2][slice][row % 2] = words.x, x[row / 2][slice][row % 2 + 2] = words.y;
        x[row / 2][slice + 1][row % 2] = words.z, x[row / 2][slice + 1][row % 2 + 2] = words.w;
      }
    }
    float totals[4] = {};
    FD_UNROLL
    for (int rows = 0; rows < kSlices; ++rows) {
      if (kIsNorm && rows / 2 * 32 >= row_count) break;
      const float4 b = shared.offsets[rows][lane % 4];
      float y[2][2][4] = {{{b.x, b.y, b.x, b.y}, {b.z, b.w, b.z, b.w}},
                          {{b.x, b.y, b.x, b.y}, {b.z, b.w, b.z, b.w}}};
      FD_UNROLL
      for (int i = 0; i < 2 * SlicesOf(rows); ++i) {
        const uint4 term = shared.terms[rows][i / 2][i % 2][lane];
        FD_UNROLL
        for (int tile = 0; tile < 2; ++tile) {
          MmaAccumulate<T>(y[tile][0], x[tile][i / 2], term.x, term.y);
          MmaAccumulate<T>(y[tile][1], x[tile][i / 2], term.z, term.w);
        }
      }
      FD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int row = i / 2, half = i % 2;
        const float* const pair = y[row / 2][half] + row % 2 * 2;
        const float2 other =
            kIsNorm ? float2{pair[0], pair[1]} : Unpacked(x[row / 2][rows][row % 2 + 2 * half]);
        totals[row] = fmaf(pair[0], other.x, fmaf(pair[1], other.y, totals[row]));
      }
    }
    FD_UNROLL
    for (int row = 0; row < 4; ++row) {
      const float total = SumOfQuad(totals[row]) * factor;
      const int token = first + 8 * row + lane / 4;
      if (lane % 4 == row && token < all_tokens)
        to[token] = kIsNorm && first_row > 0 ? to[token] + total : total;
    }
  }
};

}  // namespace

void FormsOnTensorCores(const Device& device, const FormsJob& job) {
  DispatchVectors(job.vectors, [&](auto zero, auto size) {
    const auto launch = [&](auto is_norm) {
      using Body = EvaluateForms<decltype(zero), size(), is_norm()>;
      constexpr int kBytes = sizeof(typename Body::Shared);
      const int resident = device.traits().ResidentBlocks(kBytes, Body::kBlocksPerSm);
      const int parts = Clamp(resident / job.forms(), 1, CeilDiv(job.tokens(), Body::kThreads));
      const int step = job.vectors.sizes[2];
      for (int first_row = 0; first_row < job.matrix_rows(); first_row += step) {
        const int row_count = Min(job.matrix_rows() - first_row, step);
        Launch(device, {job.forms() * parts, 1, kBytes}, Body{job, parts, first_row, row_count});
      }
    };
    job.offsets.given ? launch(std::false_type{}) : launch(std::true_type{});
  });
}

}  // namespace fd

#endif
