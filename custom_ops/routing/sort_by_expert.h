// A stable counting sort of the tokens' choices by expert.
//
// On a GPU each expert has a thread block, which reads all the choices. So no block waits for another, and
// no order depends on a race.
#pragma once

#include <vector>

#include "routing/selection.h"
#include "runtime/collectives.h"

namespace fd {

// An expert's part of the sorted choices, and of the blocks that hold them without mixing experts.
struct ExpertRun {
  int expert, rows, first_row, blocks, first_block;
  bool is_last;
};

// The ids, counted from the lowest that is sorted.
template <typename Id>
struct ShiftedIds {
  const Id* data;
  int64_t size;
  int lowest;

  FD_HD Id operator[](int64_t i) const { return static_cast<std::make_unsigned_t<Id>>(data[i]) - lowest; }
};

#ifdef __CUDACC__
namespace detail {

template <typename Id, typename Output>
struct SortChoices {
  static constexpr int kThreads = kSortThreads, kBlocksPerSm = 2, kWarps = kThreads / kWarp,
                       kLoadsInFlight = 8, kMarkedTurns = 64;
  ShiftedIds<Id> ids;
  int block_rows;
  Output output;

  FD_DEVICE int BlocksFor(uint32_t rows) const { return (rows + block_rows - 1) / block_rows; }

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    __shared__ int lower_counts[kMostExperts], of_warp[kWarps];
    const int expert = blockIdx.x, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    for (int i = threadIdx.x; i < expert; i += kThreads) lower_counts[i] = 0;
    __syncthreads();

    const uint32_t share = CeilDiv(ids.size, kThreads) * kWarp, begin = warp * share,
                   end = Min(begin + share, ids.size);
    int own = 0;
    // A lane marks the turns in which it has met the expert, which spares reading those ids again.
    uint64_t marks = 0;
    for (uint32_t first = begin + lane, turn = 0; first < end;
         first += kLoadsInFlight * kWarp, turn += kLoadsInFlight) {
      const ShiftedIds<Id> rest{ids.data + first, 0, ids.lowest};
      std::make_unsigned_t<Id> loaded[kLoadsInFlight];
      FD_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = i * kWarp < end - first ? rest[i * kWarp] : -1;
      uint32_t found = 0;
      FD_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        // As unsigned numbers, negative ids are above every expert's.
        const uint32_t id = loaded[i] <= blockIdx.x ? loaded[i] : UINT32_MAX;
        if (id < blockIdx.x) atomicAdd(&lower_counts[id], 1);
        if (id == blockIdx.x) found |= 1 << i;
      }
      own += __popc(found);
      if (turn < kMarkedTurns) marks |= uint64_t{found} << turn;
    }
    own = __reduce_add_sync(kAllLanes, own);
    if (lane == 0) of_warp[warp] = own;
    __syncthreads();

    const BlockTeam<kThreads> team;
    const uint64_t before = SumEach(team, expert, [&](int64_t lower) {
      return uint64_t(BlocksFor(lower_counts[lower])) << 32 | lower_counts[lower];
    });
    const int counted = lane < kWarps ? of_warp[lane] : 0, rows = __reduce_add_sync(kAllLanes, counted);
    const ExpertRun run{expert,
                        rows,
                        static_cast<int>(before),
                        BlocksFor(rows),
                        static_cast<int>(before >> 32),
                        blockIdx.x == gridDim.x - 1};
    int rank = __reduce_add_sync(kAllLanes, lane < warp ? counted : 0);
    const int end_rank = rank + own;
    const auto place = [&](int64_t first, bool matches) {
      const unsigned lanes = __ballot_sync(kAllLanes, matches);
      if (matches) output.Place(first + lane, run, rank + __popc(lanes & ((1u << lane) - 1)));
      rank += __popc(lanes);
    };
    uint64_t turns = uint64_t{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(marks >> 32))} << 32 |
                     __reduce_or_sync(kAllLanes, static_cast<uint32_t>(marks));
    for (; turns != 0; turns &= turns - 1) {
      const int turn = __ffsll(turns) - 1;
      place(begin + turn * kWarp, marks >> turn & 1);
    }
    for (int64_t first = begin + kMarkedTurns * kWarp; rank < end_rank && first < end; first += kWarp)
      place(first, first + lane < end && ids[first + lane] == expert);
    output.Close(team, run);
  }
};

}  // namespace detail
#endif

// Expert 0 is the id `lowest`, and an id that is no expert's is skipped. There are fewer than 2^31 choices.
// The Output has:
//   Place(choice, run, its rank in the run)
//   Close(team, run)                          once for each expert
template <typename Id, typename Output>
void SortByExpert([[maybe_unused]] const Device& device, Span<const Id> given, int experts, int block_rows,
                  const Output& output, int lowest = 0) {
  const ShiftedIds<Id> ids{given.data, given.size, lowest};
#ifdef __CUDACC__
  if (device.is_gpu())
    return Launch(device, {experts}, detail::SortChoices<Id, Output>{ids, block_rows, output});
#endif
  std::vector<ExpertRun> runs(experts);
  for (int64_t i = 0; i < ids.size; ++i) {
    if (InRange(ids[i], experts)) ++runs[ids[i]].rows;
  }
  for (int expert = 0, row = 0, block = 0; expert < experts; ++expert) {
    ExpertRun& run = runs[expert];
    run = {
        expert, run.rows, row, static_cast<int>(CeilDiv(run.rows, block_rows)), block, expert == experts - 1};
    output.Close(SoloTeam{}, run);
    row += run.rows;
    block += run.blocks;
  }
  std::vector<int> placed(experts);
  for (int64_t i = 0; i < ids.size; ++i) {
    if (InRange(ids[i], experts)) output.Place(i, runs[ids[i]], placed[ids[i]]++);
  }
}

inline void CheckSortedCount(const char* argument, int64_t count) {
  if (count > INT32_MAX)
    throw ArgumentError(argument, "fewer than 2^31 choices, with any padding", std::to_string(count));
}

}  // namespace fd
