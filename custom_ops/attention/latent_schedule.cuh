// What MLA's decoding kernels share. All query heads read one KV head, so a slot can have more rows than a
// thread block holds. Neighbouring thread blocks, its siblings, then take the same share of the stream-K
// schedule, each for rows of its own. So the cache comes from memory once.
#pragma once

#include "attention/stream_k.cuh"

namespace fd {

template <int kRows, int kTokens>
struct LatentSchedule : StartsEarly {
  static constexpr int kBlockRows = kRows, kStepTokens = kTokens;
  AttentionJob job;
  StreamKPlan plan;
  int siblings;

  FD_DEVICE int tile_rows() const { return siblings * kBlockRows; }
  FD_DEVICE int shares() const { return gridDim.x / siblings; }
  // With fewer slots than shares, every share starts one tile or two, whatever its length.
  FD_DEVICE int start_steps() const {
    return 2 * plan.items <= shares() ? 0 : kLatentStartTokens / kStepTokens;
  }
  FD_DEVICE int least_share() const {
    return CeilDiv(tile_rows(), 64) * kLeastLatentShareTokens / kStepTokens;
  }
  static FD_DEVICE Steps StepsOfTile(const HeadWork& work) {
    return {0, Max<int, int>((work.keys + kStepTokens - 1u) / kStepTokens, 1), 1};
  }

  FD_DEVICE int own_share() const { return blockIdx.x / siblings; }

  // The thread block's part of a piece.
  struct Own {
    HeadWork work;
    Steps steps;
    int first_row, rows;
    int partial;  // Its first row in the Partials, or -1 if it has all the keys.
  };

  // Every warp goes through all the pieces, and the first tells the merge of them.
  template <typename Schedule>
  FD_DEVICE bool Next(Schedule& schedule, Own& own) const {
    const int offset = blockIdx.x % siblings * kBlockRows;
#pragma unroll 1
    for (TilePiece piece; schedule.Next(piece);) {
      const int rows = Min(piece.work.rows - piece.first_row - offset, int{kBlockRows});
      if (rows <= 0) continue;
      if (piece.part > 0 && threadIdx.x == 0) plan.splits[blockIdx.x] = schedule.SplitOf(piece, offset, rows);
      own = {piece.work, piece.steps, piece.first_row + offset, rows,
             piece.is_whole ? -1 : schedule.PartialOf(piece) + offset};
      return true;
    }
    return false;
  }

  FD_DEVICE void Begin() const {
    AwaitPreviousKernel();
    TriggerDependentLaunch();
    if (threadIdx.x == 0) plan.splits[blockIdx.x].rows = 0;
  }
};

}  // namespace fd
