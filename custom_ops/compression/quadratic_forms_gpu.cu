// x (M x + b), or the squared norm of M x, for each of a head's vectors and each of its matrices.
//
// A block keeps one matrix in shared memory, as the sum of two 16-bit terms, which is nearly as exact as
// float32. Lanes load 16 bytes of a vector straight into tensor-core operands, and the matrix follows their
// order.
#ifdef __CUDACC__

#include "compression/dense_tiles.cuh"
#include "runtime/collectives.h"

namespace fd {
namespace {

template <typename T, int kSize, bool kIsNorm>
struct EvaluateForms {
  static constexpr int kThreads = 256, kBlocksPerSm = 2, kSlices = kSize / 16, kWarpTokens = 32;
  struct Shared {
    uint4 terms[kSlices][kSlices][2][kWarp];  // [slice of rows][slice of channels][high or low][lane]
    float4 offsets[kSlices][4];
  };
  View out, vectors, matrices, offsets;
  int parts;

  // The first of the four channels that a lane, by its place in its quad, has in a slice of 16.
  static FD_DEVICE int ChannelOf(int slice, int place) { return slice / 2 * 32 + 8 * place + slice % 2 * 4; }
  // A form is folded into the lower triangle.
  static FD_DEVICE constexpr int SlicesOf(int rows) { return kIsNorm ? kSlices : rows + 1; }

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    Shared& shared = *reinterpret_cast<Shared*>(DynamicShared());
    const int forms = out.sizes[0] * out.sizes[1], form = blockIdx.x % forms, tokens = out.sizes[2];
    const float scale = Prepare(shared, form);
    const Vectors own{vectors.As<const uint16_t>() + form / out.sizes[1] * vectors.strides[0],
                      vectors.strides[1]};
    constexpr int kBlockTokens = kThreads / kWarp * kWarpTokens;
#pragma unroll 1
    for (int first = blockIdx.x / forms * kBlockTokens + threadIdx.x / kWarp * kWarpTokens; first < tokens;
         first += parts * kBlockTokens) {
      Evaluate(shared, own, first, kIsNorm ? scale * scale : scale, out.As<float>() + int64_t{form} * tokens);
    }
  }

  // Returns what undoes the scaling that brings the matrix into float16's range.
  FD_DEVICE float Prepare(Shared& shared, int form) const {
    const int rows = matrices.sizes[2];
    const float* const matrix = matrices.As<const float>() + int64_t{form} * rows * kSize;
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
          offsets.given ? offsets.As<const float>()[int64_t{form} * kSize + channel] * scale : 0;
    }
    __syncthreads();
    return 1 / scale;
  }

  static FD_DEVICE float2 Unpacked(uint32_t pair) {
    return {ToFloat(T{static_cast<uint16_t>(pair)}), ToFloat(T{static_cast<uint16_t>(pair >> 16)})};
  }

  FD_DEVICE void Evaluate(const Shared& shared, Vectors own, int first, float factor, float* results) const {
    const int lane = threadIdx.x % kWarp, tokens = out.sizes[2];
    uint32_t x[2][kSlices][4];  // [which 16 tokens]
    FD_UNROLL
    for (int row = 0; row < 4; ++row) {
      const uint4* const pieces =
          reinterpret_cast<const uint4*>(own[Min(first + 8 * row + lane / 4, tokens - 1)]);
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
      if (kIsNorm && rows / 2 * 32 >= matrices.sizes[2]) break;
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
      if (lane % 4 == row && token < tokens) results[token] = total;
    }
  }
};

// Views: the results [H, G, tokens], the vectors [H, tokens, D], the matrices [H, G, rows, D], and the
// offsets [H, G, D]. Without offsets it gives norms, and the matrices may have fewer than D rows.
void QuadraticForms(const Device& device, const ArrayCall& call) {
  const View &out = call.views[0], &vectors = call.views[1], &matrices = call.views[2],
             &offsets = call.views[3];
  const int64_t heads = out.SizeFromEnd(2), group = out.SizeFromEnd(1), tokens = out.SizeFromEnd(0);
  const int64_t size = vectors.SizeFromEnd(0), rows = matrices.SizeFromEnd(1);
  FD_EXPECT(device.is_gpu() && SuitsTensorCores(vectors) && vectors.HasShape({heads, tokens, size}));
  FD_EXPECT(out.IsDense(DType::kFloat32, {heads, group, tokens}));
  FD_EXPECT(matrices.IsDense(DType::kFloat32, {heads, group, rows, size}) && rows <= size);
  FD_EXPECT(!offsets.given || (offsets.IsDense(DType::kFloat32, {heads, group, size}) && rows == size));
  DispatchVectors(vectors, [&](auto zero, auto size) {
    const auto launch = [&](auto is_norm) {
      using Body = EvaluateForms<decltype(zero), size(), is_norm()>;
      constexpr int kBytes = sizeof(typename Body::Shared);
      const int resident = device.traits().ResidentBlocks(kBytes, Body::kBlocksPerSm);
      const int parts = Clamp(resident / (heads * group), 1, CeilDiv(tokens, Body::kThreads));
      Launch(device, {heads * group * parts, 1, kBytes}, Body{out, vectors, matrices, offsets, parts});
    };
    offsets.given ? launch(std::false_type{}) : launch(std::true_type{});
  });
}

FD_ARRAY_KERNEL(quadratic_forms, QuadraticForms);

}  // namespace
}  // namespace fd

#endif
