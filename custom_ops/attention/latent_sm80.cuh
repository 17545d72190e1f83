// MLA decoding with `mma.sync`. Sixteen rows' results are too many for one warp, so each of four computes all
// the scores, and a quarter of the values' channels.
#pragma once

#include "attention/latent_schedule.cuh"
#include "attention/padded_chunk.cuh"

namespace fd {

template <typename T>
struct LatentSm80 : LatentSchedule<kTileRows, kChunkTokens> {
  static constexpr int kThreads = kLatentValueSize / kLatentWarpValues * kWarp, kBlocksPerSm = 2;
  static constexpr int kSharedBytes = kLatentSharedBytes;

  FD_DEVICE void Run() const {
    Begin();
    StreamK schedule(*this, own_share());
    for (Own own; Next(schedule, own);) {
      QueryTile<T, kLatentKeySize, PaddedChunk<T, kLatentKeySize, 0>, kLatentWarpValues> tile(job, own.work,
                                                                                              own.first_row);
      tile.template Attend<1, 1, kThreads, kSharedBytes>({0, own.work.keys}, own.steps, 0, DynamicShared());
      tile.template Store<kLatentValueSize>(false, plan.partials, own.partial,
                                            threadIdx.x / kWarp * kLatentWarpValues);
    }
  }
};

}  // namespace fd
