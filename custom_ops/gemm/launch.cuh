// Which main loop a GPU runs, and with which tile.
#pragma once

#include "gemm/main_loop_sm80.cuh"
#include "gemm/main_loop_sm90.cuh"

namespace fd {

template <int kRows, int kStageBlocks, int kBlocksPerSm, int kPartitions = 1>
using Narrow = TileShape<kRows, 4, 1, kStageBlocks, kBlocksPerSm, kPartitions>;
template <int kRows, int kStageBlocks, int kBlocksPerSm, int kPartitions = 1>
using Wide = TileShape<kRows, 8, 1, kStageBlocks, kBlocksPerSm, kPartitions>;
template <int kRows, int kStageBlocks>
using Widest = TileShape<kRows, 16, 1, kStageBlocks, 1>;

// Calls `visit` with each of a format's tiles on Hopper. Narrow tiles spread a small weight over the GPU, and
// wide ones read the rows less often. Where a multiprocessor gets a single tile, partitions give it the warps
// that hide the widening.
template <typename Format, bool kHasScales, typename Visit>
void ForEachShapeOnSm90(const Visit& visit) {
  const auto visit_all = [&](auto... shapes) { (visit(shapes), ...); };
  if constexpr (std::is_same_v<Format, Int4>) {
    visit_all(Narrow<8, 4, 4>{}, Narrow<8, 8, 2, 2>{}, Narrow<8, 16, 1, 4>{});
    visit_all(Narrow<16, 4, 3>{}, Narrow<16, 8, 1, 4>{}, Wide<16, 4, 2>{});
    visit_all(Narrow<32, 8, 1, 4>{}, Wide<32, 4, 2>{}, Narrow<64, 4, 1, 4>{}, Wide<64, 2, 2>{});
  } else if constexpr (std::is_same_v<Format, Int8>) {
    // A partition scales its sums only if it has whole groups.
    visit_all(Narrow<8, 2, 4>{}, Narrow<8, 4, 2, kHasScales ? 2 : 4>{});
    visit_all(Narrow<16, 2, 4>{}, Narrow<16, 4, 2, 2>{});
    visit_all(Narrow<32, 2, 4>{}, Narrow<32, kHasScales ? 8 : 4, 1, 4>{});
    visit_all(Narrow<64, 4, 1, 4>{}, Wide<64, 2, 2>{});
  } else if constexpr (std::is_same_v<Format, Columns16>) {
    visit_all(Wide<8, 1, 2>{}, Wide<16, 1, 2>{}, Wide<32, 1, 2>{}, Wide<64, 1, 2>{}, Wide<64, 1, 1>{});
  } else {
    visit_all(Narrow<8, 2, 2>{}, Narrow<16, 2, 2>{}, Narrow<32, 2, 2>{}, Narrow<64, 1, 2>{});
    if constexpr (std::is_same_v<Format, Fp8> && kHasScales) {
      visit(Narrow<128, 2, 1, 2>{});
    } else {
      visit_all(Narrow<64, 2, 1>{}, Narrow<128, 1, 1>{});
    }
  }
  if constexpr (kIsPacked<Format>) {
    visit_all(Narrow<128, 2, 1, 2>{}, Wide<128, 2, 1>{}, Widest<128, 1>{});
  } else {
    visit(Wide<128, 1, 1>{});
  }
  visit(Wide<256, 1, 1>{});
}

template <typename T, typename Format, bool kHasScales>
struct Launcher {
  template <typename Shape>
  using TileOf = Tile<StageLayout<T, Format, kHasScales, Shape>>;

  static void OnSm90(const Device& device, const GemmJob& job) {
    GemmPlan best{};
    void (*launch)(const Device&, const GemmJob&, const GemmPlan&) = nullptr;
    ForEachShapeOnSm90<Format, kHasScales>([&, traits = device.traits()](auto shape) {
      using Tile = TileOf<decltype(shape)>;
      if constexpr (!Tile::kHasNorm || Tile::kM <= kMostNormRows) {
        constexpr TileTraits kTile = TileTraits::Of<GemmSm90<Tile>, Tile>();
        if (!Suits(job, kTile)) return;
        const GemmPlan plan = PlanByCost(job, kTile, traits);
        if (launch && plan.nanoseconds >= best.nanoseconds) return;
        best = plan;
        launch = GemmSm90<Tile>::Launch;
      }
    });
    launch(device, job, best);
  }

  static void OnSm80(const Device& device, const GemmJob& job) {
    const auto launch = [&](auto shape) {
      using Tile = TileOf<decltype(shape)>;
      const int splits = SplitsByOccupancy(job, TileTraits::Of<GemmSm80<Tile>, Tile>(), device.traits());
      GemmSm80<Tile>::Launch(device, job, splits);
    };
    const int64_t rows = job.tiles.given() ? job.tiles.tile_rows : job.out.count;
    if (rows <= 16) return launch(TileShape<16, 4, 2, kIsPacked<Format> ? 2 : 1, 2>{});
    // Fp8 needs spare accumulators, for which the tallest tile has no room.
    if constexpr (!std::is_same_v<Format, Fp8>) {
      if (rows > 64) return launch(TileShape<128, 4, 2, 1, 2>{});
    }
    launch(TileShape<64, 4, 2, 1, 2>{});
  }

  static void Run(const Device& device, const GemmJob& job) {
    RunsHopperLoop(device.traits()) ? OnSm90(device, job) : OnSm80(device, job);
  }
};

// The rows of x, the weight, the norm's weight, and a packed weight's scales and zero points must start at
// multiples of 16 bytes.
template <typename Format>
void GemmOnGpu(const Device& device, const GemmJob& job) {
  DispatchHalf(job.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr bool kCanFuseNorm = std::is_same_v<T, BFloat16> && !kIsQuantized<Format>;
    if constexpr (kIsQuantized<Format> || kCanFuseNorm) {
      if (job.weight.has_groups || job.norm_weight.given) return Launcher<T, Format, true>::Run(device, job);
    }
    Launcher<T, Format, false>::Run(device, job);
  });
}

}  // namespace fd
