// Which main loop a GPU runs, and with which tile.
#pragma once

#include "gemm/main_loop_sm80.cuh"
#include "gemm/main_loop_sm90.cuh"

namespace fd {

template <template <typename> class MainLoop, typename Format, typename Shape>
void LaunchTile(const Device& device, const GemmJob& job, const GemmPlan& plan) {
  DispatchHalf(job.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (job.weight.has_groups) return MainLoop<Tile<T, Format, true, Shape>>::Launch(device, job, plan);
    MainLoop<Tile<T, Format, false, Shape>>::Launch(device, job, plan);
  });
}

template <template <typename> class MainLoop, typename Format, typename Shape>
void LaunchByOccupancy(const Device& device, const GemmJob& job, bool is_bound_by_memory = true) {
  LaunchTile<MainLoop, Format, Shape>(device, job,
                                      PlanByOccupancy<Shape>(job, device.traits(), is_bound_by_memory));
}

template <typename Format>
void GemmOnSm90(const Device& device, const GemmJob& job) {
  // A stage of int4 has twice the blocks, and so the same bytes.
  constexpr int kBlocks = 8 / Format::kBits;
  constexpr bool kIsInt8 = Format::kBits == 8;
  const int64_t rows = job.x.count;
  if (rows <= 8) return LaunchByOccupancy<GemmSm90, Format, TileShape<8, 4, 1, 2 * kBlocks, 4>>(device, job);
  if (rows <= 16)
    return LaunchByOccupancy<GemmSm90, Format, TileShape<16, 4, 1, 2 * kBlocks, kIsInt8 ? 4 : 3>>(device, job,
                                                                                                  kIsInt8);
  if (rows <= 32) return LaunchByOccupancy<GemmSm90, Format, TileShape<32, 4, 1, 2, 4>>(device, job, kIsInt8);

  GemmPlan best{1, false, INT64_MAX};
  void (*launch)(const Device&, const GemmJob&, const GemmPlan&) = nullptr;
  const auto consider = [&, traits = device.traits()](auto shape, const TileCost& cost) {
    const GemmPlan plan = PlanByCost<decltype(shape)>(job, traits, cost);
    if (plan.nanoseconds >= best.nanoseconds) return;
    best = plan;
    launch = LaunchTile<GemmSm90, Format, decltype(shape)>;
  };
  consider(TileShape<64, 4, 2, kBlocks, 2>{}, kCostOf64Rows);
  consider(TileShape<128, 4, 2, 1, 2>{}, kCostOf128RowsInPairs);
  consider(TileShape<128, 8, 1, 2, 1>{}, kCostOf128Rows);
  consider(TileShape<256, 8, 1, 1, 1>{}, kCostOf256Rows);
  launch(device, job, best);
}

template <typename Format>
void GemmOnSm80(const Device& device, const GemmJob& job) {
  const int64_t rows = job.x.count;
  if (rows <= 16) return LaunchByOccupancy<GemmSm80, Format, TileShape<16, 4, 2, 2, 2>>(device, job);
  if (rows <= 64) return LaunchByOccupancy<GemmSm80, Format, TileShape<64, 4, 2, 1, 2>>(device, job);
  LaunchByOccupancy<GemmSm80, Format, TileShape<128, 4, 2, 1, 2>>(device, job);
}

template <typename Format>
void GemmOnGpu(const Device& device, const GemmJob& job) {
  const GpuTraits traits = device.traits();
  if (traits.has_wgmma && traits.shared_bytes_per_block >= kGemmStagesBytesPerSm)
    return GemmOnSm90<Format>(device, job);
  GemmOnSm80<Format>(device, job);
}

}  // namespace fd
