// `fused_linear` on the GPU, with `mma.sync`.
//
// A thread block takes a few rows of the weight, and its warps take turns along them. Each lane loads 16
// bytes straight into tensor-core operands: the order of a sum's terms is free, so long as the tokens follow
// it.
#ifdef __CUDACC__

#include "model/linear_tile.cuh"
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
    TriggerDependentLaunch();
    const Tile tile(job, plan);
    tile.PrefetchWeights(plan.prefetched_width);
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
    Weigh(numbers.x, gains.x, squares);
    Weigh(numbers.y, gains.y, squares);
    Weigh(numbers.z, gains.z, squares);
    Weigh(numbers.w, gains.w, squares);
  }
};

template <typename Body>
void LaunchProduct(const Device& device, const LinearJob& job) {
  const ProductPlan plan = PlanProduct<Body>(device.traits(), job, kMmaProduct);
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

template <typename T>
void MultiplyOnTensorCores(const Device& device, const LinearJob& job) {
  const GpuTraits traits = device.traits();
  if (job.x.count > kTileTokens) {
    if (SuitsHopper(traits, job)) return MultiplyOnHopper(device, job);
    return LaunchProduct<ProductSm80<T, 8, 2, 1>>(device, job);
  }
  // Small tiles balance the load best, unless large ones make one nearly full wave.
  using Large = ProductSm80<T, 8, 1, 1>;
  const int64_t tiles = CeilDiv(job.weight.count, Large::kRows),
                wave = Large::kBlocksPerSm * traits.multiprocessors;
  if (tiles <= wave && 4 * tiles >= 3 * wave) return LaunchProduct<Large>(device, job);
  // Each tile reads all the tokens, which should be at most half its rows.
  if (job.x.count > 8) return LaunchProduct<ProductSm80<T, 4, 1, 2>>(device, job);
  LaunchProduct<ProductSm80<T, 2, 1, 4>>(device, job);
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
