// `fused_linear` with Hopper's `wgmma`.
//
// A thread block is one warpgroup. One of its threads has TMA load rounds of 64 columns: of the tile's
// weights, its tokens and the norm's weight. The tokens go through registers, where the norm weighs them.
#ifdef __CUDACC__

#include "model/linear_tile.cuh"
#include "primitives/wgmma.cuh"

namespace fd {
namespace {

constexpr int kTileRows = 64;

struct ProductMaps {
  CUtensorMap weight, x, norm_weight;
};

template <typename T, int kTileTokens>
struct ProductSm90 : StartsEarly {
  static constexpr int kRows = kTileRows, kTokens = kTileTokens, kRoundWidth = kSwizzleRowBytes / sizeof(T);
  static constexpr int kThreads = kWarpgroup, kBlocksPerSm = 2;
  static_assert(kTokens <= kWarpgroupRows);
  using Tile = ProductTile<T, kRows, kTokens>;

  struct alignas(kSwizzleGroupBytes) Round {
    char weights[kRows][kSwizzleRowBytes], x[kTokens][kSwizzleRowBytes];
    uint32_t gains[kRoundWidth / 2];
  };
  static constexpr int kStages = kLinearStagesBytes / sizeof(Round);
  struct Buffers {
    union {
      Round rounds[kStages];
      typename Tile::Sums sums;
    };
    Ring<kStages> ring;
  };
  static constexpr int kSharedBytes = sizeof(Buffers) + alignof(Buffers);

  ProductMaps maps;
  LinearJob job;
  ProductPlan plan;

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    auto& buffers =
        *reinterpret_cast<Buffers*>(DynamicShared() + -SharedAddress(DynamicShared()) % alignof(Buffers));
    const Tile tile(job, plan);
    const int rounds = (tile.end - tile.begin + kRoundWidth - 1) / kRoundWidth;
    const bool is_loader = threadIdx.x == kThreads - kWarp;
    tile.PrefetchWeights(plan.prefetched_width);
    if (is_loader) {
      PrefetchMap(maps.weight);
      PrefetchMap(maps.x);
      if (tile.has_norm()) PrefetchMap(maps.norm_weight);
      buffers.ring.Init(kThreads / kWarp);
      FenceForAsyncUnits();
    }
    __syncthreads();
    AwaitPreviousKernel();

#pragma unroll 1
    for (int turn = 0; is_loader && turn < Min(rounds, int{kStages}); ++turn) Load(tile, buffers, turn);
    float sums[kRows / 2] = {}, squares[2] = {};
#pragma unroll 1
    for (int turn = 0; turn < rounds; ++turn) {
      // The next kernel's prefetch then fills the pause between the two.
      if (turn + kStages >= rounds) TriggerDependentLaunch();
      buffers.ring.AwaitFilled(turn);
      __syncwarp();
      Multiply(tile, buffers.rounds[buffers.ring.StageOf(turn)], sums, squares);
      buffers.ring.ReleaseForWarp(turn);
      if (is_loader && turn + kStages < rounds) Load(tile, buffers, turn + kStages);
    }
    __syncthreads();
    if (first_token() < tile.tokens) Store(sums, squares, buffers.sums);
    tile.template Finish<kWidePiece>(buffers.sums);
#else
    __trap();
#endif
  }

  // Lane 4g + t has tokens g and g + 8 of its warp's 16.
  static FD_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE int first_token() { return threadIdx.x / kWarp * 16; }

  FD_DEVICE void Load(const Tile& tile, Buffers& buffers, int turn) const {
    const int first = tile.begin + turn * kRoundWidth;
    const uint64_t policy = EvictFirst();
    Round& round = buffers.rounds[buffers.ring.StageOf(turn)];
    Barrier& filled = buffers.ring.AwaitEmpty(turn);
    filled.ArriveExpecting((kRows + kTokens + tile.has_norm()) * kSwizzleRowBytes);
    FD_UNROLL
    for (int row = 0; row < kRows; row += kRows / 2)
      CopyBoxWithPolicy(round.weights[row], maps.weight, first, tile.WeightRowOf(row), filled, policy);
    CopyBox(round.x[0], maps.x, first, tile.first_token, filled);
    if (tile.has_norm()) CopyBox(reinterpret_cast<char*>(round.gains), maps.norm_weight, first, 0, filled);
  }

  // A slice has 16 columns. A warp past the tile's tokens multiplies zeros.
  static FD_DEVICE void Multiply(const Tile& tile, const Round& round, float (&sums)[kRows / 2],
                                 float (&squares)[2]) {
    constexpr int kSlices = kRoundWidth / 16;
    uint32_t x[kSlices][4] = {};
    if (first_token() < tile.tokens) {
      FD_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        const uint32_t piece = 2 * slice + lane() / 16;
        LoadMatrices<false>(round.x[first_token() + lane() % 16] + 16 * ((piece ^ lane()) % 8), x[slice]);
      }
      if (tile.has_norm()) {
        FD_UNROLL
        for (int i = 0; i < 4 * kSlices; ++i)
          Weigh(x[i / 4][i % 4], round.gains[i / 2 * 4 + lane() % 4], squares[i % 2]);
      }
    }
    __syncwarp();
    const uint64_t weights = MatrixDescriptor(SharedAddress(round.weights));
    Pin(x);
    BeginProducts(sums);
    FD_UNROLL
    for (int slice = 0; slice < kSlices; ++slice)
      StartProduct<T, false>(sums, x[slice], Advanced(weights, 32 * slice), true);
    CommitProducts();
    AwaitProducts<0>(sums);
  }

  static FD_DEVICE void Store(const float (&sums)[kRows / 2], const float (&squares)[2],
                              typename Tile::Sums& to) {
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float* const row = to[first_token() + lane() / 4 + 8 * own];
      const float all_squares = SumOfQuad(squares[own]);
      if (lane() % 4 == 0) row[kRows] = all_squares;
      FD_UNROLL
      for (int i = 2 * own; i < kRows / 2; i += 4)
        *reinterpret_cast<float2*>(row + i / 4 * 8 + lane() % 4 * 2) = {sums[i], sums[i + 1]};
    }
  }
};

template <typename T, int kTokens>
void LaunchProduct(const Device& device, const LinearJob& job) {
  using Body = ProductSm90<T, kTokens>;
  const auto map_of = [&](const void* data, int64_t count, int64_t stride, int box_rows) {
    // A lone row may have any stride.
    return TensorMapOf<2>(data, {job.x.width, count}, {2 * (count > 1 ? stride : job.x.width)},
                          {Body::kRoundWidth, box_rows}, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
  };
  const ProductMaps maps{map_of(job.weight.data, job.weight.count, job.weight.stride, kTileRows / 2),
                         map_of(job.x.data, job.x.count, job.x.stride, kTokens),
                         job.norm_weight.given ? map_of(job.norm_weight.data, 1, 0, 1) : CUtensorMap{}};
  const ProductPlan plan = PlanProduct<Body>(device.traits(), job, kWgmmaProduct);
  Launch(device, GridOf<Body>(job, plan), Body{{}, maps, job, plan});
}

}  // namespace

bool SuitsHopper(const GpuTraits& traits, const LinearJob& job) {
  return traits.has_wgmma && traits.shared_bytes_per_block >= ProductSm90<Half, 32>::kSharedBytes &&
         job.weight.count >= 128 && HaveWidePieces(job.out, job.residual) &&
         job.weight.stride >= job.x.width && (job.x.count == 1 || job.x.stride >= job.x.width);
}

void MultiplyOnHopper(const Device& device, const LinearJob& job) {
  const auto launch = [&](auto zero) {
    if (job.x.count <= 32) return LaunchProduct<decltype(zero), 32>(device, job);
    LaunchProduct<decltype(zero), 64>(device, job);
  };
  job.x.dtype == DType::kFloat16 ? launch(Half{}) : launch(BFloat16{});
}

}  // namespace fd

#endif
