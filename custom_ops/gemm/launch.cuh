// Which main loop a GPU runs, and with which tiles.
#pragma once

#include "gemm/main_loop_sm80.cuh"
#include "gemm/main_loop_sm90.cuh"

namespace fd {

template <typename Format>
void GemmOnGpu(const Device& device, const GemmJob& job) {
  if (device.traits().has_wgmma) return LaunchFittingTile<GemmSm90, Format, 8, 16, 32, 64, 128>(device, job);
  LaunchFittingTile<GemmSm80, Format, 16, 64, 128>(device, job);
}

}  // namespace fd
