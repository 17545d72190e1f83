// The stream-K schedule of the decoding kernels.
//
// The steps of all query tiles of all heads are laid end to end, and each team takes an equal share. So
// ragged lengths cost no more than even ones. A tile that spans several shares leaves a partial result in
// each, which a second kernel merges. A share has at most two such tiles: one at each end.
#pragma once

#include "attention/query_tile.cuh"
#include "attention/results.cuh"
#include "runtime/collectives.h"

namespace fd {

// This many threads of a block count the steps.
constexpr int kStepCounters = 128;

struct StreamKPlan {
  int most_rows;
  Divisor heads;
  uint32_t items, items_per_thread;  // An item is a (slot, KV head).
  SplitTile* splits;                 // One for each team: the tile that it continues.
  Partials partials;

  StreamKPlan(const AttentionJob& job, int most_rows, SplitTile* splits, const Partials& partials)
      : most_rows(most_rows),
        heads(job.heads()),
        items(job.slots() * job.heads()),
        items_per_thread(CeilDiv(items, kStepCounters)),
        splits(splits),
        partials(partials) {}
};

// The steps of one tile that fall into a share.
struct TilePiece {
  HeadWork work;
  int first_row;
  Steps steps;
  int part, parts;  // Only a later part knows how many there are.
  bool is_whole;
};

// A Kernel has `job`, `plan`, `kThreads` and these methods:
//   tile_rows(), shares()
//   start_steps()         what starting a tile costs
//   least_share()
//   StepsOfTile(work)     at least one
template <typename Kernel>
class StreamK {
 public:
  // The whole thread block must call it.
  FD_DEVICE StreamK(const Kernel& kernel, int own_share) : kernel_(kernel), own_share_(own_share) {
    const StreamKPlan& plan = kernel.plan;
    const uint32_t own_first = Min(threadIdx.x, uint32_t{kStepCounters}) * plan.items_per_thread;
    const uint32_t own_end = Min(own_first + plan.items_per_thread, plan.items);
    int64_t own_steps = 0;
#pragma unroll 1
    for (uint32_t item = own_first; item < own_end; ++item) own_steps += StepsOf(item);
    const Prefix<int64_t> steps = BlockTeam<Kernel::kThreads>().Scan(own_steps);
    if (threadIdx.x < kStepCounters) steps_before()[threadIdx.x] = steps.before;
    __syncthreads();
    const int64_t share = Max(CeilDiv(steps.total, kernel.shares()), kernel.least_share());
    share_ = Min(share, int64_t{INT32_MAX});
    step_ = own_share * share;
    end_ = Min(step_ + share, steps.total);
  }

  // It goes on from a copy in memory, where the compiler has lost track of the kernel's parameters.
  FD_DEVICE StreamK(const Kernel& kernel, const StreamK& saved)
      : kernel_(kernel),
        own_share_(saved.own_share_),
        share_(saved.share_),
        step_(saved.step_),
        end_(saved.end_) {}

  // All lanes of a warp call it. Returns false at the end of the share.
  FD_DEVICE bool Next(TilePiece& piece) {
#pragma unroll 1
    while (step_ < end_) {
      const Found found = Find();
      piece.work = WorkOf(found.item);
      const Steps all = kernel_.StepsOfTile(piece.work);
      const int busy_steps = all.end - all.first, tile_steps = busy_steps + kernel_.start_steps();
      const int earlier_tiles = found.step < tile_steps ? 0 : found.step / tile_steps;
      const int first = found.step - int64_t{earlier_tiles} * tile_steps;
      const int count = Min(tile_steps - first, end_ - step_);
      step_ += count;
      if (first >= busy_steps) continue;
      const uint32_t size = Min(share_, tile_steps);
      piece.first_row = earlier_tiles * kernel_.tile_rows();
      piece.steps = {all.first + first, all.first + Min(first + count, busy_steps), 1};
      piece.part = first == 0 ? 0 : (first + size - 1) / size;
      piece.parts = first == 0 ? 0 : piece.part + (busy_steps - first + size - 1) / size;
      piece.is_whole = first == 0 && count >= busy_steps;
      return true;
    }
    return false;
  }

  // The piece's first row in the Partials.
  FD_DEVICE int PartialOf(const TilePiece& piece) const { return PartialOf(own_share_, piece.part == 0); }

  // Describes `rows` rows of a later part, from the tile's row `offset` on.
  FD_DEVICE SplitTile SplitOf(const TilePiece& piece, int offset, int rows) const {
    return {piece.work.first_token,
            piece.work.head,
            piece.first_row + offset,
            static_cast<int16_t>(rows),
            static_cast<int16_t>(piece.part),
            static_cast<int16_t>(piece.parts),
            PartialOf(own_share_ - piece.part, true) + offset,
            PartialOf(own_share_, false) + offset,
            2 * kernel_.tile_rows()};
  }

 private:
  struct Found {
    uint32_t item;
    int64_t step;  // Among the item's.
  };

  static FD_DEVICE int64_t* steps_before() {
    __shared__ int64_t of_counters[kStepCounters];
    return of_counters;
  }
  FD_DEVICE int PartialOf(int share, bool starts_in_share) const {
    return (2 * share + starts_in_share) * kernel_.tile_rows();
  }
  FD_DEVICE HeadWork WorkOf(uint32_t item) const {
    return kernel_.job.WorkOf(kernel_.plan.heads.Quotient(item), kernel_.plan.heads.Remainder(item));
  }
  FD_DEVICE int64_t StepsOf(uint32_t item) const {
    const HeadWork work = WorkOf(item);
    const uint32_t rows = kernel_.tile_rows();
    const uint32_t tiles = work.rows <= kernel_.plan.most_rows ? (work.rows + rows - 1) / rows : 0;
    const Steps steps = kernel_.StepsOfTile(work);
    return int64_t{tiles} * (steps.end - steps.first + kernel_.start_steps());
  }

  // A warp finds the thread that counted the step, and then looks at that thread's items side by side.
  FD_DEVICE Found Find() const {
    const StreamKPlan& plan = kernel_.plan;
    const int lane = threadIdx.x % kWarp;
    int counter = -1;
    FD_UNROLL
    for (int first = 0; first < kStepCounters; first += kWarp)
      counter += __popc(__ballot_sync(kAllLanes, steps_before()[first + lane] <= step_));
    Found found{counter * plan.items_per_thread, step_ - steps_before()[counter]};
    if (plan.items_per_thread == 1) return found;
    const uint32_t last = Min(found.item + plan.items_per_thread, plan.items) - 1;
#pragma unroll 1
    while (true) {
      const int64_t own = found.item + lane < last ? StepsOf(found.item + lane) : found.step + 1;
      const Prefix<int64_t> steps = WarpTeam().Scan(own);
      if (const uint32_t past = __ballot_sync(kAllLanes, steps.before + own > found.step)) {
        const int holder = __ffs(past) - 1;
        return {found.item + holder, found.step - __shfl_sync(kAllLanes, steps.before, holder)};
      }
      found = {found.item + kWarp, found.step - steps.total};
    }
  }

  const Kernel& kernel_;
  const int own_share_;
  int share_;
  int64_t step_, end_;
};

// If the heads are equally long and shares end where heads do, no team has to start a second tile.
inline int SharesFor(int teams, int64_t heads) {
  const int aligned = heads <= teams ? teams / heads * heads : CeilDiv(heads, CeilDiv(heads, teams));
  return aligned >= kLeastAlignedGridShare * teams ? aligned : teams;
}

}  // namespace fd
