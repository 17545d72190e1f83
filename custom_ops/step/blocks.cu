// The device scheduler's (V0) block manager.
#include "primitives/batch_flag.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "step/block_pool.h"

namespace fd {
namespace {

struct ManageBlocks : BlockPool {
  Span<bool> stop;
  Span<int32_t> this_time;
  Span<const int32_t> prompt_lens;
  Span<int32_t> encoder, decoder;
  Span<bool> parked;
  Span<int32_t> parked_stack, parked_count, resumed, resumed_count, need_list, need_count;
  Rows<int64_t> input_ids;
  Rows<const int64_t> history;
  Span<const int64_t> step_idx, next_tokens;
  Span<int64_t> first_tokens;
  int64_t block_size;
  int64_t unused;

  FD_HD int64_t slots() const { return this_time.size; }
  FD_HD int64_t MostBlocks() const { return input_ids.width / block_size; }
  FD_HD bool Finished(int64_t slot) const { return stop[slot] & !parked[slot]; }
  FD_HD bool Requests(int64_t slot) const {
    const bool feeds = this_time[slot] != 0, finished = Finished(slot);
    return LacksBlockFor(tables[slot], decoder[slot], block_size) & feeds & !finished;
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    int64_t free = Free(), waiting = Clamp(parked_count[0], 0, parked_stack.size);
    const auto requests = [&](int64_t slot) { return Requests(slot); };
    const auto finished = [&](int64_t slot) {
      const bool is_finished = Finished(slot);
      if (is_finished) first_tokens[slot] = -1;
      return is_finished;
    };
    int64_t wanted = Collect(team, slots(), free, finished, requests);
    while (wanted > free && Evict(team, free, wanted, waiting)) {
    }
    if (wanted > 0)
      Grant(team, slots(), free, requests, [&](int64_t slot) { return decoder[slot] / block_size; });
    if (waiting > 0) Resume(team, free, waiting);

    for (int64_t i = team.rank(); i < need_list.size; i += Team::kSize) need_list[i] = -1;
    if (team.rank() != 0) return;
    free_count[0] = Max(free, 0);
    parked_count[0] = waiting;
    resumed_count[0] = need_count[0] = 0;
  }

  template <typename Team>
  FD_HD bool Evict(const Team& team, int64_t& free, int64_t& wanted, int64_t& waiting) const {
    const int64_t victim = Victim::Choose(team, slots(), [&](int64_t slot) -> uint64_t {
      const int64_t held = parked[slot] ? 0 : Held(slot).size;
      if (held > 0) return Victim::Rank(held == MostBlocks() ? 2 : 3, held, slot);
      return Requests(slot) ? Victim::LastResort(slot) : 0;
    });
    if (victim < 0) return false;
    wanted -= Requests(victim);
    const bool was_parked = parked[victim];
    team.Sync();
    if (!was_parked) Release(team, victim, free);
    if (team.rank() == 0) {
      if (!was_parked) parked_stack.Set(waiting, victim);
      stop[victim] = parked[victim] = true;
      this_time[victim] = decoder[victim] = 0;
    }
    waiting = Min(waiting + !was_parked, parked_stack.size);
    team.Sync();
    return true;
  }

  // The blocks that a parked slot needs. A slot past this step's batch never fits, and a negative one needs
  // none, which drops it from the stack.
  FD_HD int64_t Needs(int64_t slot, int64_t free) const {
    if (slot < 0) return 0;
    if (slot >= slots()) return free + 1;
    return Clamp(used[slot] + int64_t{1}, 0, Min(MostBlocks(), tables.width) - Max(host_blocks[slot], 0));
  }

  template <typename Team>
  FD_HD void Resume(const Team& team, int64_t& free, int64_t& waiting) const {
    // Needs are not negative, so the slots that fit are a run from the top of the stack.
    Tally fitting{};
    const auto slot_at = [&](int64_t depth) { return parked_stack[waiting - 1 - depth]; };
    ScanEach(
        team, waiting, [&](int64_t depth) { return Needs(slot_at(depth), free); },
        [&](int64_t depth, int64_t before, int64_t needs) {
          if (before + needs > free) return;
          fitting = fitting + Tally{needs, 1};
          const int64_t slot = slot_at(depth);
          resumed.Set(depth, slot);
          if (slot >= 0) Unpark(slot, needs, free - before);
        });
    fitting = team.Reduce(fitting);
    RefillPrompts(team, fitting.slots, slot_at);
    team.Sync();
    for (int64_t depth = team.rank(); depth < fitting.slots; depth += Team::kSize) {
      parked_stack[waiting - 1 - depth] = -1;
    }
    free -= fitting.blocks;
    waiting -= fitting.slots;
  }

  FD_HD int64_t RestartLength(int64_t slot) const {
    return Clamp(prompt_lens[slot] + Bounded(step_idx[slot]), 0, input_ids.width);
  }

  FD_HD void Unpark(int64_t slot, int64_t blocks, int64_t top) const {
    const Span<int32_t> columns = tables[slot].Part(host_blocks[slot], blocks);
    for (int64_t i = 0; i < columns.size; ++i) columns[i] = free_list[top - 1 - i];
    used[slot] = blocks;
    this_time[slot] = encoder[slot] = RestartLength(slot);
    stop[slot] = parked[slot] = false;
  }

  // A resumed slot prefills its prompt and all that it had generated. If the slots are many, each gets a
  // warp, and otherwise the whole team.
  template <typename Team, typename SlotAt>
  FD_HD void RefillPrompts(const Team& team, int64_t count, const SlotAt& slot_at) const {
    const int lanes = Team::kSize >= 32 && count * 32 > Team::kSize ? 32 : Team::kSize;
    for (int64_t depth = team.rank() / lanes; depth < count; depth += Team::kSize / lanes) {
      const int64_t slot = slot_at(depth);
      if (slot < 0) continue;
      const Span<int64_t> row = input_ids[slot];
      const int64_t prompt = prompt_lens[slot], last = prompt + Bounded(step_idx[slot]) - 1;
      for (int64_t column = Max(prompt, 1) + team.rank() % lanes; column < Min(last, row.size);
           column += lanes) {
        row[column] = history[slot].Get(column - prompt + 1, 0);
      }
      if (team.rank() % lanes != 0) continue;
      row.Set(last, next_tokens[slot]);
      row.Set(0, first_tokens[slot]);
    }
  }

  void Run(const Device& device) const { WithWholeBatch(device, slots(), *this); }
};

PD_BUILD_STATIC_OP(step_paddle, ManageBlocks)
    .Doc(R"(Hand out and take back KV-cache blocks, under the device scheduler (V0).

Finished slots give their blocks back. While requests outnumber free blocks, the slot that holds the most is
parked, and when none holds any, the last requesters are. Each remaining requester gets a block, in slot order.
Parked slots then resume from the top of their stack while they fit, as a prefill of all their tokens.)")
    .Arg("stop_flags", &ManageBlocks::stop, "[>=B]")
    .Arg("seq_lens_this_time", &ManageBlocks::this_time, "[B]")
    .Arg("ori_seq_lens_encoder", &ManageBlocks::prompt_lens, "[>=B]", "Prompt lengths.")
    .Arg("seq_lens_encoder", &ManageBlocks::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &ManageBlocks::decoder, "[>=B]")
    .Arg("block_tables", &ManageBlocks::tables, "[>=B, W]")
    .Arg("encoder_block_lens", &ManageBlocks::host_blocks, "[>=B]", "Leading columns that the host owns.")
    .Arg("is_block_step", &ManageBlocks::parked, "[>=B]")
    .Arg("step_block_list", &ManageBlocks::parked_stack, "[>=B]", "The stack of parked slots, then -1.")
    .Arg("step_lens", &ManageBlocks::parked_count, "[1]")
    .Arg("recover_block_list", &ManageBlocks::resumed, "[>=B]", "Starts with the slots that resumed.")
    .Arg("recover_lens", &ManageBlocks::resumed_count, "[1]", "Becomes 0.")
    .Arg("need_block_list", &ManageBlocks::need_list, "[>=B]", "Becomes all -1.")
    .Arg("need_block_len", &ManageBlocks::need_count, "[1]", "Becomes 0.")
    .Arg("used_list_len", &ManageBlocks::used, "[>=B]", "Pool blocks held, after the host's columns.")
    .Arg("free_list", &ManageBlocks::free_list, "[F]",
         "The stack of free blocks, with room for the whole pool.")
    .Arg("free_list_len", &ManageBlocks::free_count, "[1]")
    .Arg("input_ids", &ManageBlocks::input_ids, "[>=B, L]")
    .Arg("pre_ids", &ManageBlocks::history, "[>=B, P]")
    .Arg("step_idx", &ManageBlocks::step_idx, "[>=B]")
    .Arg("next_tokens", &ManageBlocks::next_tokens, "[>=B]")
    .Arg("first_token_ids", &ManageBlocks::first_tokens, "[>=B]")
    .Arg("block_size", &ManageBlocks::block_size)
    .Range(1)
    .Arg("encoder_decoder_block_num", &ManageBlocks::unused, "", "Not read.")
    .Returns();

}  // namespace
}  // namespace fd
