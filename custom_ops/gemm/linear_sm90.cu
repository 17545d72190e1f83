// `fused_linear` with Hopper's `wgmma`.
//
// One thread has TMA load rounds of 64 columns: of the tile's weights, its tokens and the norm's weight. A
// warpgroup takes 64 tokens into registers, where the norm weighs them, and multiplies them by all the rows.
#ifdef __CUDACC__

#include "gemm/linear_tile.cuh"
#include "primitives/wgmma.cuh"

namespace fd {
namespace {

struct ProductMaps {
  CUtensorMap weight, x, norm_weight;
};

template <typename T, int kTileRows, int kTileTokens>
struct ProductSm90 : StartsEarly {
  static constexpr int kRows = kTileRows, kTokens = kTileTokens, kRoundWidth = kSwizzleRowBytes / sizeof(T);
  static constexpr int kConsumers = (kTokens + kWarpgroupRows - 1) / kWarpgroupRows * kWarpgroup;
  static constexpr int kThreads = kConsumers + kWarp;
  static constexpr int kBlocksPerSm = kTokens > kWarpgroupRows&& kRows > 64 ? 1 : 2;
  // One `wgmma` has at most 128 of the rows.
  static constexpr int kPanelRows = kRows < 128 ? kRows : 128, kPanels = kRows / kPanelRows;
  // The slices of 16 columns that are in registers at once. Two panels leave room for only half a round.
  static constexpr int kSlices = kRoundWidth / 16 / kPanels;
  using Tile = ProductTile<T, kRows, kTokens>;
  using Sums = float[kPanels][kPanelRows / 2];

  struct alignas(kSwizzleGroupBytes) Round {
    char weights[kRows][kSwizzleRowBytes], x[kTokens][kSwizzleRowBytes];
    uint32_t gains[kRoundWidth / 2];
  };
  static constexpr int kStages = Max<int, int>(kLinearStagesBytes / sizeof(Round), kBlocksPerSm == 1 ? 4 : 3);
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
    if (threadIdx.x == 0) {
      PrefetchMap(maps.x);
      if (tile.has_norm()) PrefetchMap(maps.norm_weight);
      buffers.ring.Init(kConsumers / kWarp);
      FenceForAsyncUnits();
    }
    __syncthreads();
    // The shuffle tells the compiler that whole warps take each branch.
    if (__shfl_sync(kAllLanes, threadIdx.x < kConsumers, 0)) {
      AwaitPreviousKernel();
      tile.has_norm() ? Consume<true>(tile, buffers, rounds) : Consume<false>(tile, buffers, rounds);
    } else {
      if (IsElected()) Produce(tile, buffers, rounds);
      __syncwarp();
      AwaitPreviousKernel();
    }
    tile.template Finish<kWidePiece>(buffers.sums);
#else
    __trap();
#endif
  }

  FD_DEVICE void Produce(const Tile& tile, Buffers& buffers, int rounds) const {
    const uint64_t policy = EvictFirst();
    const int bytes = (kRows + kTokens + tile.has_norm()) * kSwizzleRowBytes;
    const int upper = tile.WeightRowOf(0), lower = tile.WeightRowOf(kRows / 2);
    PrefetchMap(maps.weight);
#pragma unroll 1
    for (int turn = 0; turn < Min(plan.prefetched_width / kRoundWidth, rounds); ++turn) {
      PrefetchBox(maps.weight, tile.begin + turn * kRoundWidth, upper);
      if (job.is_gated) PrefetchBox(maps.weight, tile.begin + turn * kRoundWidth, lower);
    }
    AwaitPreviousKernel();
#pragma unroll 1
    for (int turn = 0; turn < rounds; ++turn) {
      if (turn == Max(rounds - 1 - kLinearLeadRounds, 0)) TriggerDependentLaunch();
      const int first = tile.begin + turn * kRoundWidth;
      Round& round = buffers.rounds[buffers.ring.StageOf(turn)];
      Barrier& filled = buffers.ring.AwaitEmpty(turn);
      filled.ArriveExpecting(bytes);
      CopyBox(round.x[0], maps.x, first, tile.first_token, filled);
      CopyBoxWithPolicy(round.weights[0], maps.weight, first, upper, filled, policy);
      if (job.is_gated)
        CopyBoxWithPolicy(round.weights[kRows / 2], maps.weight, first, lower, filled, policy);
      if (tile.has_norm()) CopyBox(reinterpret_cast<char*>(round.gains), maps.norm_weight, first, 0, filled);
    }
  }

  // Lane 4g + t has tokens g and g + 8 of its warp's 16.
  static FD_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE int first_token() { return threadIdx.x / kWarp * 16; }

  template <bool kHasNorm>
  static FD_DEVICE void Consume(const Tile& tile, Buffers& buffers, int rounds) {
    Sums sums = {};
    float squares[2] = {};
#pragma unroll 1
    for (int turn = 0; turn < rounds; ++turn) {
      buffers.ring.AwaitFilled(turn);
      __syncwarp();
      FD_UNROLL
      for (int slice = 0; slice < kRoundWidth / 16; slice += kSlices)
        Multiply<kHasNorm>(buffers.rounds[buffers.ring.StageOf(turn)], slice, sums, squares);
      buffers.ring.ReleaseForWarp(turn);
    }
    // The sums take the place of rounds that other warps may still read.
    asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory");
    if (first_token() < tile.tokens) Store(sums, squares, buffers.sums);
  }

  template <bool kHasNorm>
  static FD_DEVICE void Multiply(const Round& round, int first_slice, Sums& sums, float (&squares)[2]) {
    // A warp past the round's tokens repeats the last ones, and stores nothing.
    const char* const row = round.x[Min(first_token(), kTokens - 16) + lane() % 16];
    uint32_t x[kSlices][4], unweighed[4 * kSlices];
    FD_UNROLL
    for (int i = 0; i < kSlices; ++i) {
      const uint32_t piece = 2 * (first_slice + i) + lane() / 16;
      LoadMatrices<false>(row + 16 * ((piece ^ lane()) % 8), x[i]);
    }
    if constexpr (kHasNorm) {
      FD_UNROLL
      for (int i = 0; i < 4 * kSlices; ++i) {
        uint32_t& pair = x[i / 4][i % 4];
        if (kPanels > 1) AddSquares(pair, squares[i % 2]);
        unweighed[i] = pair;
        pair = MultiplyPairs<T>(pair, round.gains[8 * first_slice + i / 2 * 4 + lane() % 4]);
      }
    }
    __syncwarp();
    const uint64_t weights = MatrixDescriptor(SharedAddress(round.weights));
    Pin(x);
    Pin(sums[kPanels - 1]);
    BeginProducts(sums[0]);
    FD_UNROLL
    for (int i = 0; i < kSlices * kPanels; ++i) {
      const int slice = i / kPanels, panel = i % kPanels;
      const int offset = panel * kPanelRows * kSwizzleRowBytes + 32 * (first_slice + slice);
      StartProduct<T, false>(sums[panel], x[slice], Advanced(weights, offset), true);
    }
    CommitProducts();
    // With one panel, there are registers to put this off until the tensor cores are busy.
    if constexpr (kPanels == 1 && kHasNorm) {
      FD_UNROLL
      for (int i = 0; i < 4 * kSlices; ++i) AddSquares(unweighed[i], squares[i % 2]);
    }
    AwaitProducts<0>(sums[0]);
    Pin(sums[kPanels - 1]);
  }

  static FD_DEVICE void Store(const Sums& sums, const float (&squares)[2], typename Tile::Sums& to) {
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float* const row = to[first_token() + lane() / 4 + 8 * own];
      const float all_squares = SumOfQuad(squares[own]);
      if (lane() % 4 == 0) row[kRows] = all_squares;
      FD_UNROLL
      for (int column = 0; column < kRows; column += 8) {
        const float* const pair = sums[column / kPanelRows] + column % kPanelRows / 2 + 2 * own;
        *reinterpret_cast<float2*>(row + column + lane() % 4 * 2) = {pair[0], pair[1]};
      }
    }
  }
};

template <typename T, int kRows, int kTokens>
void LaunchProduct(const Device& device, const LinearJob& job, const ProductShape& shape) {
  using Body = ProductSm90<T, kRows, kTokens>;
  const auto map_of = [&](const void* data, int64_t count, int64_t stride, int box_rows) {
    // A lone row may have any stride.
    return TensorMapOf<2>(data, {job.x.width, count}, {2 * (count > 1 ? stride : job.x.width)},
                          {Body::kRoundWidth, box_rows});
  };
  const ProductMaps maps{
      map_of(job.weight.data, job.weight.count, job.weight.stride, job.is_gated ? kRows / 2 : kRows),
      map_of(job.x.data, job.x.count, job.x.stride, kTokens),
      job.norm_weight.given ? map_of(job.norm_weight.data, 1, 0, 1) : CUtensorMap{}};
  const ProductPlan plan = PlanProduct<Body>(device.traits(), job, shape);
  Launch(device, GridOf<Body>(job, plan), Body{{}, maps, job, plan});
}

template <typename T>
void LaunchShape(const Device& device, const LinearJob& job, const ProductShape& shape) {
  if (shape.rows == 256) return LaunchProduct<T, 256, 128>(device, job, shape);
  if (shape.tokens == 128) return LaunchProduct<T, 128, 128>(device, job, shape);
  if (shape.rows == 128 && shape.tokens == 64) return LaunchProduct<T, 128, 64>(device, job, shape);
  if (shape.rows == 128) return LaunchProduct<T, 128, 32>(device, job, shape);
  if (shape.tokens == 64) return LaunchProduct<T, 64, 64>(device, job, shape);
  LaunchProduct<T, 64, 32>(device, job, shape);
}

}  // namespace

bool SuitsHopper(const GpuTraits& traits, const LinearJob& job) {
  return traits.has_wgmma && job.weight.count >= 128 && HaveWidePieces(job.out, job.residual) &&
         StartsAligned(job.bias.data) && job.weight.stride >= job.x.width &&
         (job.x.count == 1 || job.x.stride >= job.x.width);
}

void MultiplyOnHopper(const Device& device, const LinearJob& job, const ProductShape& shape) {
  job.x.dtype == DType::kFloat16 ? LaunchShape<Half>(device, job, shape)
                                 : LaunchShape<BFloat16>(device, job, shape);
}

}  // namespace fd

#endif
