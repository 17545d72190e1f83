// `fused_linear` on the GPU, with `mma.sync`.
//
// A thread block takes a few rows of the weight, and its warps take turns along them. Each lane loads 16
// bytes straight into tensor-core operands: the order of a sum's terms is free, so long as the tokens follow
// it.
#ifdef __CUDACC__

#include "gemm/linear_tile.cuh"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

constexpr int kChunkWidth = 4 * kWidePiece, kTileTokens = 16;

// Weights leave L1 to the tokens.
FD_DEVICE uint4 LoadOnce(const void* from, uint64_t policy) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from), "l"(policy));
  return words;
}

// A block has kOctets runs of eight weight rows, and kTiles of 16 tokens. A warp's turn is kChunks of 32
// columns.
template <typename T, int kOctets, int kTiles, int kChunks>
struct ProductSm80 : StartsEarly {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarp, kBlocksPerSm = 2;
  static constexpr int kRows = 8 * kOctets, kTokens = kTiles * kTileTokens;
  static constexpr int kTurnWidth = kChunks * kChunkWidth, kRoundWidth = kWarps * kTurnWidth;
  using Tile = ProductTile<T, kRows, kTokens>;
  using Sums = typename Tile::Sums;
  static constexpr int kSharedBytes = kWarps * sizeof(Sums);
  LinearJob job;
  ProductPlan plan;

  FD_DEVICE void Run() const {
    const Tile tile(job, plan);
    Prefetch(tile);
    Sums* const sums = reinterpret_cast<Sums*>(DynamicShared());
    Multiply(tile, sums[threadIdx.x / kWarp]);
    __syncthreads();

    for (int i = threadIdx.x; i < tile.tokens * (kRows + 1); i += kThreads) {
      const int token = i / (kRows + 1), row = i % (kRows + 1);
      float sum = 0;
      FD_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][token][row];
      sums[0][token][row] = sum;
    }
    tile.template Finish<1>(sums[0]);
  }

  FD_DEVICE void Prefetch(const Tile& tile) const {
    const int row = threadIdx.x % kWarp * kWarps + threadIdx.x / kWarp;
    if (row >= kRows || tile.begin >= tile.end || plan.prefetched_width == 0) return;
    PrefetchToL2(&job.weight.As<const T>()[tile.WeightRowOf(row)][tile.begin],
                 Min(plan.prefetched_width, tile.end - tile.begin) * sizeof(T));
  }

  FD_DEVICE void Multiply(const Tile& tile, Sums& to) const {
    const int lane = threadIdx.x % kWarp, stride = job.weight.stride;
    const T* const own_rows = job.weight.As<const T>()[tile.first_column + lane / 4].data;
    const int64_t second_half = int64_t{tile.WeightRowOf(kRows / 2) - tile.first_column} * stride;
    const T* const x = job.x.As<const T>()[tile.first_token + lane / 4].data;
    const uint64_t policy = EvictFirst();
    float sums[kTiles][kOctets][4] = {}, squares[kTiles][2] = {};
    AwaitPreviousKernel();
#pragma unroll 1
    for (int round = tile.begin; round < tile.end; round += kRoundWidth) {
      if (round + (kLinearLeadRounds + 1) * kRoundWidth >= tile.end) TriggerDependentLaunch();
      const int own = round + threadIdx.x / kWarp * kTurnWidth + lane % 4 * kWidePiece;
      uint4 weights[kChunks][kOctets] = {}, inputs[kChunks][kTiles][2] = {}, gains[kChunks] = {};
      FD_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int column = own + chunk * kChunkWidth;
        if (column >= tile.end) continue;
        FD_UNROLL
        for (int octet = 0; octet < kOctets; ++octet) {
          const T* const rows = own_rows + octet / (kOctets / 2) * second_half;
          weights[chunk][octet] = LoadOnce(rows + octet % (kOctets / 2) * 8 * stride + column, policy);
        }
        FD_UNROLL
        for (int i = 0; i < 2 * kTiles; ++i) {
          if (8 * i + lane / 4 < tile.tokens)
            inputs[chunk][i / 2][i % 2] = *reinterpret_cast<const uint4*>(x + 8 * i * job.x.stride + column);
        }
        if (tile.has_norm())
          gains[chunk] = *reinterpret_cast<const uint4*>(&job.norm_weight.As<const T>()[column]);
      }
      FD_UNROLL
      for (int i = 0; i < kChunks * kTiles; ++i) {
        const int chunk = i / kTiles, token_tile = i % kTiles;
        auto& [upper, lower] = inputs[chunk][token_tile];
        if (tile.has_norm()) {
          WeighPiece(upper, gains[chunk], squares[token_tile][0]);
          WeighPiece(lower, gains[chunk], squares[token_tile][1]);
        }
        FD_UNROLL
        for (int octet = 0; octet < kOctets; ++octet) {
          const uint4& w = weights[chunk][octet];
          MmaAccumulate<T>(sums[token_tile][octet], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
          MmaAccumulate<T>(sums[token_tile][octet], {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
        }
      }
    }

    FD_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      float* const row = to[8 * i + lane / 4];
      const float all_squares = SumOfQuad(squares[i / 2][i % 2]);
      if (lane % 4 == 0) row[kRows] = all_squares;
      FD_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const float* const pair = sums[i / 2][octet] + i % 2 * 2;
        *reinterpret_cast<float2*>(row + 8 * octet + lane % 4 * 2) = {pair[0], pair[1]};
      }
    }
  }

  static FD_DEVICE void WeighPiece(uint4& numbers, const uint4& gains, float& squares) {
    const auto weigh = [&](uint32_t& pair, uint32_t gain) {
      AddSquares(pair, squares);
      pair = MultiplyPairs<T>(pair, gain);
    };
    weigh(numbers.x, gains.x);
    weigh(numbers.y, gains.y);
    weigh(numbers.z, gains.z);
    weigh(numbers.w, gains.w);
  }
};

template <typename Body>
void LaunchProduct(const Device& device, const LinearJob& job, int eighths) {
  const ProductPlan plan = PlanProduct<Body>(device.traits(), job, {Body::kRows, Body::kTokens, eighths});
  Launch(device, GridOf<Body>(job, plan), Body{{}, job, plan});
}

// For any dtypes and alignment. An item is one result.
template <typename T, typename Weight>
struct PlainProduct {
  LinearJob job;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int64_t token = item % job.x.count, column = item / job.x.count;
    const auto sum_with = [&](int64_t row) {
      return SumEach(team, job.x.width, [&](int64_t i) {
        return ToFloat(job.x.As<const T>()[token][i]) * ToFloat(job.weight.As<const Weight>()[row][i]);
      });
    };
    const float sum = sum_with(column), up = job.is_gated ? sum_with(job.out.width + column) : 0;
    if (team.rank() == 0) job.Finish<T>(token, column, sum, up);
  }
};

bool SuitsTensorCores(const LinearJob& job) {
  constexpr int64_t kMostSize = 1 << 24;  // It keeps offsets within a tile, and the tiles' count, in 32 bits.
  return job.x.dtype != DType::kFloat32 && job.x.dtype == job.weight.dtype &&
         HaveWidePieces(job.x, job.weight) && job.weight.count >= 64 && job.x.width > 0 &&
         job.weight.stride < kMostSize && job.x.count * job.weight.count < kMostSize * 1024 &&
         Max(job.x.count, job.weight.count) < kMostSize * 64;
}

// The shapes below are the fastest that a search found for each product of two Llama models, in whole steps
// on an H200. It gives none where `mma.sync` wins: a few tokens by a small weight, or by one that follows
// attention.
std::optional<ProductShape> HopperShapeFor(const GpuTraits& traits, const LinearJob& job) {
  const int64_t tokens = job.x.count, rows_per_sm = job.weight.count / traits.multiprocessors;
  const bool is_tall = rows_per_sm >= 96, is_deep = job.x.width >= 2 * job.weight.count;
  const bool is_small = job.weight.count * job.x.width < 1 << 23;
  if (tokens <= kTileTokens) {
    if (is_tall) return ProductShape{128, 32, 6};
    if (is_deep) return ProductShape{128, 32, 16};
    if (job.residual.given || (is_small && tokens > 4)) return std::nullopt;
    return ProductShape{128, 32, 12, 4};
  }
  if (tokens <= 64) {
    const int tile_tokens = tokens <= 32 ? 32 : 64;
    if (is_tall) return ProductShape{tokens <= 32 && rows_per_sm < 768 ? 64 : 128, tile_tokens, 6};
    return ProductShape{64, tile_tokens, rows_per_sm > 32 || (rows_per_sm < 16 && is_deep) ? 12 : 8};
  }
  if (is_tall) return ProductShape{rows_per_sm >= 192 ? 256 : 128, 128, 6};
  if (is_small) return ProductShape{64, 64, job.residual.given ? 8 : 12};
  return ProductShape{128, 128, job.residual.given ? 6 : 8};
}

template <typename T>
void MultiplyOnTensorCores(const Device& device, const LinearJob& job) {
  const GpuTraits traits = device.traits();
  const auto on_hopper = SuitsHopper(traits, job) ? HopperShapeFor(traits, job) : std::nullopt;
  if (on_hopper) return MultiplyOnHopper(device, job, *on_hopper);
  if (job.x.count > kTileTokens) return LaunchProduct<ProductSm80<T, 8, 2, 1>>(device, job, 16);
  // Small tiles balance the load best, if there are enough. Each reads all the tokens, so it suits few.
  if (job.weight.count >= 24 * traits.multiprocessors && job.x.count <= 8)
    return LaunchProduct<ProductSm80<T, 2, 1, 4>>(device, job, 16);
  if (job.weight.count >= 16 * traits.multiprocessors && job.x.count <= 8)
    return LaunchProduct<ProductSm80<T, 8, 1, 1>>(device, job, 8);
  LaunchProduct<ProductSm80<T, 4, 1, 2>>(device, job, 12);
}

}  // namespace

// A number times the norm's weight can overflow float16, before the root mean square brings it back.
bool FusesNorm(const LinearJob& job) {
  return job.x.dtype == DType::kBFloat16 && SuitsTensorCores(job) && StartsAligned(job.norm_weight.data);
}

void MultiplyOnGpu(const Device& device, const LinearJob& job) {
  if (SuitsTensorCores(job)) {
    return job.x.dtype == DType::kFloat16 ? MultiplyOnTensorCores<Half>(device, job)
                                          : MultiplyOnTensorCores<BFloat16>(device, job);
  }
  DispatchFloat(job.x.dtype, [&](auto zero) {
    DispatchFloat(job.weight.dtype, [&](auto weight_zero) {
      ForEachInTeams<kWarp>(device, job.out.count * job.out.width, 0,
                            PlainProduct<decltype(zero), decltype(weight_zero)>{job});
    });
  });
}

}  // namespace fd

#endif
