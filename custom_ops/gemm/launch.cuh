// Which main loop a GPU runs, and with which tile.
#pragma once

#include "gemm/main_loop_sm80.cuh"
#include "gemm/main_loop_sm90.cuh"

namespace fd {

template <template <typename> class MainLoop, typename Format, typename Shape>
void LaunchTile(const Device& device, const GemmJob& job, const GemmPlan& plan) {
  DispatchHalf(job.out.dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (kIsQuantized<Format> || (std::is_same_v<T, BFloat16> && Shape::kM <= kMostNormRows)) {
      if (job.weight.has_groups || job.norm_weight.given)
        return MainLoop<Tile<StageLayout<T, Format, true, Shape>>>::Launch(device, job, plan);
    }
    MainLoop<Tile<StageLayout<T, Format, false, Shape>>>::Launch(device, job, plan);
  });
}

template <template <typename> class MainLoop, typename Format, typename Shape>
void LaunchByOccupancy(const Device& device, const GemmJob& job, bool is_bound_by_memory = true) {
  LaunchTile<MainLoop, Format, Shape>(device, job,
                                      PlanByOccupancy<Shape>(job, device.traits(), is_bound_by_memory));
}

// A short tile's stage has 8 KiB of weights, or a plain weight's two panels.
template <typename Format>
struct ShapesSm90 {
  static constexpr bool kIsInt4 = Format::kBits == 4, kIsColumns = std::is_same_v<Format, Columns16>;
  static constexpr int kBlocks = Format::kLineRows;
  template <int kRows, int kStageBlocks, int kResident>
  using Short = std::conditional_t<kIsColumns, TileShape<kRows, 4, 2, 1, 2>,
                                   TileShape<kRows, 4, 1, kStageBlocks, kResident>>;

  using Rows8 = Short<8, kBlocks, 4>;
  using Rows16 = Short<16, kBlocks, kIsInt4 ? 3 : 4>;
  using Rows32 = Short<32, Min(kBlocks, 2), 4>;
  using Rows64 = std::conditional_t<kIsPacked<Format> || kIsColumns, TileShape<64, 4, 2, kIsInt4 ? 2 : 1, 2>,
                                    TileShape<64, 4, 1, 1, 3>>;
  using Rows128InPairs = TileShape<128, 4, 2, 1, 2>;
  using Rows128 = TileShape<128, 8, 1, kIsPacked<Format> ? 2 : 1, 1>;
  using Rows256 = TileShape<256, 8, 1, 1, 1>;
};

template <typename Format>
void GemmOnSm90(const Device& device, const GemmJob& job) {
  using Shapes = ShapesSm90<Format>;
  const int64_t rows = HeightOf(job);
  if (rows <= 8) return LaunchByOccupancy<GemmSm90, Format, typename Shapes::Rows8>(device, job);
  if (rows <= 16)
    return LaunchByOccupancy<GemmSm90, Format, typename Shapes::Rows16>(device, job, !Shapes::kIsInt4);
  if (rows <= 32)
    return LaunchByOccupancy<GemmSm90, Format, typename Shapes::Rows32>(device, job, !Shapes::kIsInt4);

  GemmPlan best{1, false, false, INT64_MAX};
  void (*launch)(const Device&, const GemmJob&, const GemmPlan&) = nullptr;
  const auto consider = [&, traits = device.traits()](auto shape, const TileCost& cost) {
    using Shape = decltype(shape);
    if (job.tiles.given() && Shape::kM != rows) return;
    if (job.norm_weight.given && Shape::kM > kMostNormRows) return;
    const GemmPlan plan = PlanByCost<Shape>(job, traits, cost);
    if (plan.nanoseconds >= best.nanoseconds) return;
    best = plan;
    launch = LaunchTile<GemmSm90, Format, Shape>;
  };
  consider(typename Shapes::Rows64{}, kCostOf64Rows);
  if constexpr (kIsPacked<Format>) consider(typename Shapes::Rows128InPairs{}, kCostOf128RowsInPairs);
  consider(typename Shapes::Rows128{}, kCostOf128Rows);
  consider(typename Shapes::Rows256{}, kCostOf256Rows);
  launch(device, job, best);
}

template <typename Format>
void GemmOnSm80(const Device& device, const GemmJob& job) {
  const int64_t rows = HeightOf(job);
  if (rows <= 16)
    return LaunchByOccupancy<GemmSm80, Format, TileShape<16, 4, 2, kIsPacked<Format> ? 2 : 1, 2>>(device,
                                                                                                  job);
  // Fp8 needs spare accumulators, for which the tallest tile has no room.
  if constexpr (!std::is_same_v<Format, Fp8>) {
    if (rows > 64) return LaunchByOccupancy<GemmSm80, Format, TileShape<128, 4, 2, 1, 2>>(device, job);
  }
  LaunchByOccupancy<GemmSm80, Format, TileShape<64, 4, 2, 1, 2>>(device, job);
}

// The rows of x, the weight, the norm's weight, and a packed weight's scales and zero points must start at
// multiples of 16 bytes.
template <typename Format>
void GemmOnGpu(const Device& device, const GemmJob& job) {
  if (RunsHopperLoop(device.traits())) return GemmOnSm90<Format>(device, job);
  GemmOnSm80<Format>(device, job);
}

}  // namespace fd
