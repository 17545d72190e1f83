// Each token's position, and its row in the KV cache.
#include "primitives/ragged.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

struct SlotMapping {
  Span<const int32_t> decoder_lens, step_lens, token_slots;
  Rows<const int32_t> block_tables;
  Span<int64_t> positions, rows;
  int64_t block_size;
  Span<int32_t> positions_alone;

  FD_HD int64_t Length(int64_t slot) const { return Max(step_lens[slot], 0); }
  FD_HD void OnPosition(int64_t token, int64_t slot, int64_t index) const {
    const int64_t position = Max(decoder_lens[slot], 0) + index, owner = token_slots.Get(token, -1);
    if (positions_alone.given) return positions_alone.Set(token, SaturateToInt32(position));
    const int64_t block =
        InRange(owner, block_tables.count) ? block_tables[owner].Get(position / block_size, -1) : -1;
    positions[token] = position;
    rows[token] = block * block_size + position % block_size;
  }
  FD_HD void OnSlot(int64_t, int64_t, int64_t) const {}
  FD_HD void OnUnowned(int64_t) const {}
  FD_HD void OnTotal(int64_t) const {}

  void Run(const Device& device) const {
    ForEachRagged(device, step_lens.size, positions.size + positions_alone.size, *this);
  }
};

PD_BUILD_STATIC_OP(get_position_ids_and_slot_mapping, SlotMapping)
    .Doc(
        R"(Give each token of a packed batch its position, and its row in the cache: its block times `block_size`, plus its offset.

A token without a block has the block -1. Entries past the last token are kept.)")
    .Ignores("seq_lens_encoder")
    .Arg("seq_lens_decoder", &SlotMapping::decoder_lens, "[>=B]", "The position of each slot's first token.")
    .Arg("seq_lens_this_time", &SlotMapping::step_lens, "[B]")
    .Arg("batch_id_per_token", &SlotMapping::token_slots, "[U]", "Each token's row of `block_tables`.")
    .Arg("block_tables", &SlotMapping::block_tables, "[>=B, W]")
    .Arg("position_ids", &SlotMapping::positions, "[T]")
    .Arg("slot_mapping", &SlotMapping::rows, "[>=T]")
    .Arg("block_size", &SlotMapping::block_size)
    .Range(1, INT32_MAX);

PD_BUILD_STATIC_OP(get_position_ids, SlotMapping)
    .Doc("Give only the positions of `get_position_ids_and_slot_mapping`.")
    .Ignores("seq_lens_encoder")
    .Arg("seq_lens_decoder", &SlotMapping::decoder_lens, "[>=B]")
    .Arg("seq_lens_this_time", &SlotMapping::step_lens, "[B]")
    .Arg("position_ids", &SlotMapping::positions_alone, "[T]");

}  // namespace
}  // namespace fd
