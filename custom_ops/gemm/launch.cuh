// Which main loop a GPU runs, and with which tile.
#pragma once

#include "gemm/main_loop_sm80.cuh"
#include "gemm/main_loop_sm90.cuh"

namespace fd {

template <int kRows, int kStageBlocks, int kBlocksPerSm>
using Narrow = TileShape<kRows, 4, 1, kStageBlocks, kBlocksPerSm>;
template <int kRows, int kStageBlocks, int kBlocksPerSm>
using Wide = TileShape<kRows, 8, 1, kStageBlocks, kBlocksPerSm>;

// Calls `visit` with each of a format's tiles on Hopper. Narrow tiles spread a small weight over the GPU, and
// wide ones read the rows less often. A short tile's stage has 8 or 16 KiB of weights.
template <typename Format, typename Visit>
void ForEachShapeOnSm90(const Visit& visit) {
  const auto visit_all = [&](auto... shapes) { (visit(shapes), ...); };
  if constexpr (std::is_same_v<Format, Int4>) {
    visit_all(Narrow<8, 4, 4>{}, Narrow<16, 4, 3>{}, Narrow<32, 2, 4>{}, Narrow<64, 2, 3>{},
              Narrow<128, 1, 3>{});
    visit_all(Wide<16, 4, 2>{}, Wide<32, 4, 2>{}, Wide<64, 2, 2>{}, Wide<128, 2, 1>{});
  } else if constexpr (std::is_same_v<Format, Int8>) {
    visit_all(Narrow<8, 2, 4>{}, Narrow<16, 2, 4>{}, Narrow<32, 2, 4>{}, Narrow<64, 1, 4>{});
    visit_all(Wide<64, 2, 2>{}, Wide<128, 2, 1>{});
  } else if constexpr (std::is_same_v<Format, Columns16>) {
    visit_all(Wide<8, 1, 2>{}, Wide<16, 1, 2>{}, Wide<32, 1, 2>{}, Wide<64, 1, 2>{}, Wide<128, 1, 1>{});
  } else {
    if constexpr (std::is_same_v<Format, Fp8>) {
      visit_all(Narrow<8, 1, 4>{}, Narrow<16, 1, 4>{});
    } else {
      visit_all(Narrow<8, 2, 2>{}, Narrow<16, 2, 2>{});
    }
    visit_all(Narrow<32, 2, 2>{}, Narrow<64, 1, 2>{}, Narrow<128, 1, 2>{});
    visit_all(Wide<64, 1, 2>{}, Wide<128, 1, 1>{});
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
    ForEachShapeOnSm90<Format>([&, traits = device.traits()](auto shape) {
      using Tile = TileOf<decltype(shape)>;
      if constexpr (!Tile::kHasNorm || Tile::kM <= kMostNormRows) {
        if (!SuitsHeight(job, Tile::kM)) return;
        const GemmPlan plan = PlanByCost<Tile>(job, traits, GemmSm90<Tile>::kStages);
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
      GemmSm80<Tile>::Launch(device, job, SplitsByOccupancy<Tile>(job, device.traits()));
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
