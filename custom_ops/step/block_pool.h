// The pool of KV-cache blocks under the device scheduler. One team manages it for the whole batch.
#pragma once

#include "runtime/collectives.h"
#include "step/slots.h"

namespace fd {

// A slot's table starts with `host_blocks` columns that the host owns. Its `used` pool blocks follow.
struct BlockPool {
  Rows<int32_t> tables;
  Span<int32_t> host_blocks, used, free_list, free_count;

  struct Tally {
    int64_t blocks, slots;
    FD_HD Tally operator+(const Tally& other) const { return {blocks + other.blocks, slots + other.slots}; }
  };

  FD_HD int64_t Free() const { return Clamp(free_count[0], 0, free_list.size); }
  FD_HD Span<int32_t> Held(int64_t slot) const { return tables[slot].Part(host_blocks[slot], used[slot]); }

  // Pushes every `step`-th block of `held`, from `first` on, onto a stack of `top` blocks.
  FD_HD void Push(Span<int32_t> held, int64_t top, int64_t first = 0, int64_t step = 1) const {
    constexpr int kInFlight = 8;
    for (int64_t i = first; i < held.size; i += kInFlight * step) {
      int32_t blocks[kInFlight];
      FD_UNROLL
      for (int j = 0; j < kInFlight; ++j) blocks[j] = held.Get(i + j * step, kNoBlock);
      FD_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (i + j * step >= held.size) break;
        free_list.Set(top + i + j * step, blocks[j]);
        held[i + j * step] = kNoBlock;
      }
    }
  }

  // Releases the slots that are `finished(slot)`, in ascending order, and counts those that
  // `requests(slot)`. Updates `free`.
  template <typename Team, typename Finished, typename Requests>
  FD_HD int64_t Collect(const Team& team, int64_t slots, int64_t& free, const Finished& finished,
                        const Requests& requests) const {
    const auto tally = [&](int64_t slot) {
      // All loads come before any branch, since the time goes to waiting for them.
      const Span<int32_t> held = Held(slot);
      const bool is_requesting = requests(slot), is_finished = finished(slot);
      held.Prefetch(is_finished ? 0 : -1);
      return is_finished ? Tally{held.size, 0} : Tally{0, is_requesting};
    };
    free_list.Prefetch(free - 1 - team.rank());
    const Tally total = ScanEach(team, slots, tally, [&](int64_t slot, Tally before, Tally own) {
      if (own.blocks == 0) return;
      Push(Held(slot), free + before.blocks);
      host_blocks[slot] = used[slot] = 0;
    });
    free = Min(free + total.blocks, free_list.size);
    team.Sync();
    return total.slots;
  }

  // Pushes one slot's blocks with the whole team. Updates `free`.
  template <typename Team>
  FD_HD void Release(const Team& team, int64_t slot, int64_t& free) const {
    const Span<int32_t> held = Held(slot);
    Push(held, free, team.rank(), Team::kSize);
    free = Min(free + held.size, free_list.size);
    team.Sync();
  }

  // Pops a block for each slot that `requests(slot)`, in ascending order, into `column(slot)`.
  template <typename Team, typename Requests, typename Column>
  FD_HD void Grant(const Team& team, int64_t slots, int64_t& free, const Requests& requests,
                   const Column& column) const {
    const auto wants = [&](int64_t slot) -> int32_t { return requests(slot); };
    free -= ScanEach(team, slots, wants, [&](int64_t slot, int32_t before, int32_t own) {
      if (own == 0) return;
      const int64_t held = used[slot];
      tables[slot].Set(column(slot), free_list.Get(free - 1 - before, kNoBlock));
      used[slot] = SaturateToInt32(held + 1);
    });
    team.Sync();
  }
};

// Ranks slots for eviction: by tier, then by blocks held, then lowest slot first. 0 is no candidate.
struct Victim {
  static constexpr int64_t kSlotMask = INT32_MAX;

  FD_HD static uint64_t Rank(uint64_t tier, int64_t held, int64_t slot) {
    return tier << 62 | held << 31 | (kSlotMask - slot);
  }
  // For a slot that holds nothing and is dropped only so that the others' requests fit. The highest goes
  // first.
  FD_HD static uint64_t LastResort(int64_t slot) { return Rank(1, slot, slot); }

  // The slot with the highest `rank(slot)`, or -1.
  template <typename Team, typename RankOf>
  FD_HD static int64_t Choose(const Team& team, int64_t slots, const RankOf& rank) {
    uint64_t best = 0;
    for (int64_t slot = team.rank(); slot < slots; slot += Team::kSize) best = Max(best, rank(slot));
    best = team.Reduce(best, Larger{});
    return best == 0 ? -1 : kSlotMask - static_cast<int64_t>(best & kSlotMask);
  }
};

}  // namespace fd
