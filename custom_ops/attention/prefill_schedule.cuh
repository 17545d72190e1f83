// The work of a persistent prefill kernel: tiles of one head's rows, which thread blocks take from a queue.
//
// The host does not know the slots' lengths, so a small kernel counts the tiles first. In each slot, the
// heads come in groups whose keys stay in the L2 cache, and in each group the latest rows, which cost the
// most, come first. If there are too few tiles to fill the GPU, their keys are split too (split-K).
#pragma once

#include "attention/query_tile.cuh"
#include "attention/results.cuh"
#include "runtime/collectives.h"

namespace fd {

struct PrefillTile {
  HeadWork work;  // Its `rows` end where the tile's do.
  int first_row;
  Reach reach;
  Steps steps;
  int partial;  // Its first row in the Partials, or -1 if it has all the keys.
  bool has_sink;
};

struct PrefillSchedule {
  int tile_rows, workers, first_partial;
  int64_t* tile_starts;  // Each slot's first tile, and then the number of tiles.
  unsigned long long* taken;
  SplitTile* splits;  // One for each item that a split prefill can have.
  Partials partials;
  bool has_all_slots;       // Even those with few rows.
  bool is_batch_invariant;  // It splits no keys.

  // It needs two more than there are slots.
  void UseCounters(int64_t* counters) {
    taken = reinterpret_cast<unsigned long long*>(counters);
    tile_starts = counters + 1;
  }

  FD_HD int most_split_items() const { return is_batch_invariant ? 0 : kMostSplitWaves * workers; }

  FD_DEVICE uint32_t TilesOfHead(const AttentionJob& job, const TokenRun& run) const {
    const uint32_t rows = run.count * job.group;
    return has_all_slots || rows > kMostDecodeRows ? (rows + tile_rows - 1) / tile_rows : 0;
  }

  // An item is a tile, or a part of one. A thread block's first item is its own index.
  FD_DEVICE int64_t TakeItem() const { return workers + atomicAdd(taken, 1); }
  FD_DEVICE int64_t CountItems(const AttentionJob& job) const {
    const int64_t tiles = tile_starts[job.slots()];
    return tiles * SplitsOf(tiles);
  }

  // All lanes of a warp call it. Returns false if the item's tile has too few keys to have that part.
  template <int kStepTokens>
  FD_DEVICE bool Find(const AttentionJob& job, int64_t item, PrefillTile& tile) const {
    const int64_t tiles = tile_starts[job.slots()];
    const int part = item < tiles ? 0 : static_cast<uint32_t>(item) / static_cast<uint32_t>(tiles);
    FindRows(job, item - part * tiles, tile);
    Reach reach = job.visibility.ReachOf(tile.work, tile.first_row + threadIdx.x % kWarp);
#pragma unroll 1
    for (int row = kWarp + threadIdx.x % kWarp; row < kPrefillTileRows; row += kWarp)
      reach.Add(job.visibility.ReachOf(tile.work, tile.first_row + row));
    tile.reach = ReachOfWarp(reach);

    const Steps all = StepsOver(tile.work, tile.reach.any, kStepTokens, kStepTokens);
    const uint32_t count = all.end - all.first;
    const int parts = Clamp(count / (kLeastSplitTokens / kStepTokens), 1, SplitsOf(tiles));
    if (part >= parts) return false;
    const int share = (count + parts - 1) / parts, first = Min(all.first + part * share, all.end);
    tile.steps = {first, Min(first + share, all.end), 1};
    tile.partial = parts > 1 ? first_partial + item * kPrefillTileRows : -1;
    tile.has_sink = part == 0;
    if (part > 0 && threadIdx.x == 0) {
      const int stride = tiles * kPrefillTileRows;
      splits[item] = {tile.work.first_token,
                      tile.work.head,
                      tile.first_row,
                      static_cast<int16_t>(tile.work.rows - tile.first_row),
                      static_cast<int16_t>(part),
                      static_cast<int16_t>(parts),
                      tile.partial - part * stride,
                      tile.partial,
                      stride};
    }
    return true;
  }

 private:
  FD_DEVICE int SplitsOf(int64_t all_tiles) const {
    if (is_batch_invariant || all_tiles == 0 || all_tiles >= workers) return 1;
    const uint32_t tiles = all_tiles, in_one_wave = workers / tiles;
    return in_one_wave * tiles >= kLeastWaveShare * workers ? in_one_wave : most_split_items() / tiles;
  }

  FD_DEVICE void FindRows(const AttentionJob& job, int64_t index, PrefillTile& tile) const {
    int slot = 0;
    for (int end = job.slots(); end - slot > 1;) {
      const int middle = (slot + end) / 2;
      (tile_starts[middle] <= index ? slot : end) = middle;
    }
    const TokenRun run = job.RunOf(slot);
    const uint32_t in_slot = index - tile_starts[slot], heads = job.heads(), per_head = TilesOfHead(job, run);
    const uint32_t cached_tokens =
        static_cast<uint32_t>(kHeadGroupBytes / 4) / static_cast<uint32_t>(job.head_size());
    const uint32_t full_group = Clamp(cached_tokens / Max(job.WorkOf(slot, 0).keys, 1), 1, heads);
    const uint32_t first_head = in_slot / (full_group * per_head) * full_group;
    const uint32_t group = Min(full_group, heads - first_head), in_group = in_slot - first_head * per_head;
    tile.work = job.WorkOf(slot, first_head + in_group % group);
    tile.first_row = (per_head - 1 - in_group / group) * tile_rows;
    tile.work.rows = Min(tile.work.rows, tile.first_row + tile_rows);
  }
};

struct CountPrefillTiles {
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  AttentionJob job;
  PrefillSchedule schedule;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    for (int i = threadIdx.x; i < schedule.most_split_items(); i += kThreads) schedule.splits[i].rows = 0;
    const int64_t tiles = ScanEach(
        BlockTeam<kThreads>(), job.slots(),
        [&](int64_t slot) { return job.heads() * schedule.TilesOfHead(job, job.RunOf(slot)); },
        [&](int64_t slot, int64_t start, int64_t) { schedule.tile_starts[slot] = start; });
    if (threadIdx.x > 0) return;
    schedule.tile_starts[job.slots()] = tiles;
    *schedule.taken = 0;
  }
};

}  // namespace fd
