// The device scheduler's (V0) block manager for the draft model.
#include "primitives/batch_flag.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "step/block_pool.h"

namespace fd {
namespace {

struct ManageDraftBlocks : BlockPool {
  Span<const bool> target_stop;
  Span<bool> stop, dropped;
  Span<int32_t> this_time, decoder;
  int64_t block_size;
  int64_t max_draft_tokens;

  FD_HD int64_t slots() const { return this_time.size; }
  FD_HD bool Finished(int64_t slot) const { return target_stop[slot] | dropped[slot]; }
  FD_HD int64_t LastPosition(int64_t slot) const { return decoder[slot] + max_draft_tokens + 1; }
  FD_HD bool Requests(int64_t slot) const {
    const bool finished = Finished(slot);
    return LacksBlockFor(tables[slot], LastPosition(slot), block_size) & !finished;
  }
  FD_HD void Drop(int64_t slot) const {
    stop[slot] = dropped[slot] = true;
    this_time[slot] = decoder[slot] = 0;
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    int64_t free = Free();
    const auto requests = [&](int64_t slot) { return Requests(slot); };
    const int64_t wanted =
        Collect(team, slots(), free, [&](int64_t slot) { return Finished(slot); }, requests);
    // As in FastDeploy, a dropped slot's request still counts here.
    while (wanted > free && Evict(team, free)) {
    }
    if (wanted > free) {
      ScanEach(
          team, slots(), [&](int64_t slot) -> int32_t { return Requests(slot); },
          [&](int64_t slot, int32_t before, int32_t own) {
            if (own && before >= free) Drop(slot);
          });
    }
    if (wanted > 0)
      Grant(team, slots(), free, requests, [&](int64_t slot) { return LastPosition(slot) / block_size; });
    if (team.rank() == 0) free_count[0] = Max(free, 0);
  }

  template <typename Team>
  FD_HD bool Evict(const Team& team, int64_t& free) const {
    const int64_t victim = Victim::Choose(team, slots(), [&](int64_t slot) -> uint64_t {
      const int64_t held = Finished(slot) ? 0 : Held(slot).size;
      return held > 0 ? Victim::Rank(1, held, slot) : 0;
    });
    if (victim < 0) return false;
    Release(team, victim, free);
    if (team.rank() == 0) {
      used[victim] = 0;
      Drop(victim);
    }
    team.Sync();
    return true;
  }

  void Run(const Device& device) const { WithWholeBatch(device, slots(), *this); }
};

PD_BUILD_STATIC_OP(mtp_step_paddle, ManageDraftBlocks)
    .Doc(R"(Hand out and take back the draft model's KV-cache blocks, under the device scheduler (V0).

Slots that are dropped, or whose target has stopped, give their blocks back. Any other requests one if it has
none for position `seq_lens_decoder + max_draft_tokens + 1`. While the requests made outnumber free blocks, the
slot that holds the most is dropped, and when none holds any, the last requesters are. Each remaining requester
gets a block, in slot order.)")
    .Arg("base_model_stop_flags", &ManageDraftBlocks::target_stop, "[>=B]")
    .Arg("stop_flags", &ManageDraftBlocks::stop, "[>=B]")
    .Arg("batch_drop", &ManageDraftBlocks::dropped, "[>=B]")
    .Arg("seq_lens_this_time", &ManageDraftBlocks::this_time, "[B]")
    .Ignores("seq_lens_encoder")
    .Arg("seq_lens_decoder", &ManageDraftBlocks::decoder, "[>=B]")
    .Arg("block_tables", &ManageDraftBlocks::tables, "[>=B, W]")
    .Arg("encoder_block_lens", &ManageDraftBlocks::host_blocks, "[>=B]",
         "Leading columns that the host owns.")
    .Arg("used_list_len", &ManageDraftBlocks::used, "[>=B]", "Pool blocks held, after the host's columns.")
    .Arg("free_list", &ManageDraftBlocks::free_list, "[F]",
         "The stack of free blocks, with room for the whole pool.")
    .Arg("free_list_len", &ManageDraftBlocks::free_count, "[1]")
    .Arg("block_size", &ManageDraftBlocks::block_size)
    .Range(1)
    .Arg("max_draft_tokens", &ManageDraftBlocks::max_draft_tokens)
    .Range(0, INT32_MAX);

}  // namespace
}  // namespace fd
