// What FastDeploy's flash backends and MLA do around attention: their plans, and the merge of two results.
#include "attention/tuning.h"
#include "primitives/copy_rows.h"
#include "primitives/ragged.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

constexpr int64_t kMostPlanEntries = 1 << 26;

struct CachedTiles {
  Span<const int32_t> encoder_lens, decoder_lens, step_lens;
  int64_t longest, block_size;
  Span<int32_t> key_starts, slots, tiles, totals;

  FD_HD int64_t CachedOf(int64_t slot) const {
    return encoder_lens[slot] > 0 ? Max(decoder_lens[slot], 0) : 0;
  }

  FD_HD int64_t Length(int64_t slot) const { return CeilDiv(CachedOf(slot), block_size); }
  FD_HD void OnSlot(int64_t, int64_t, int64_t) const {}
  FD_HD void OnPosition(int64_t entry, int64_t slot, int64_t tile) const {
    slots[entry] = slot;
    tiles[entry] = tile;
  }
  FD_HD void OnUnowned(int64_t entry) const { OnPosition(entry, 0, 0); }
  FD_HD void OnTotal(int64_t total) const { totals[0] = Min(total, slots.size); }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const int64_t total = ScanEach(
        team, step_lens.size, [&](int64_t slot) { return CachedOf(slot) + Max(step_lens[slot], 0); },
        [&](int64_t slot, int64_t start, int64_t) { key_starts[slot] = SaturateToInt32(start); });
    if (team.rank() == 0) totals[1] = key_starts[step_lens.size] = SaturateToInt32(total);
  }

  int64_t Room(const Device&) const {
    const int64_t of_slot = CeilDiv(longest, block_size);
    if (of_slot <= kMostPlanEntries / Max(step_lens.size, 1)) return of_slot * step_lens.size;
    throw ArgumentError("max_dec_len", "at most 2^26 blocks in all slots", std::to_string(longest));
  }

  void Run(const Device& device) const {
    ForEachRagged(device, step_lens.size, slots.size, *this);
    ForEachInTeams<kTileListThreads>(device, 1, 0, *this);
  }
};

PD_BUILD_STATIC_OP(list_cached_tiles, CachedTiles)
    .Doc("The work of `pre_cache_len_concat`, with its two totals on the device.")
    .Internal()
    .Arg("seq_lens_encoder", &CachedTiles::encoder_lens, "[>=B]")
    .Arg("seq_lens_decoder", &CachedTiles::decoder_lens, "[>=B]")
    .Arg("seq_lens_this_time", &CachedTiles::step_lens, "[B]")
    .Arg("max_dec_len", &CachedTiles::longest)
    .Range(0, INT32_MAX)
    .Arg("block_size", &CachedTiles::block_size)
    .Range(1, INT32_MAX)
    .Size("N", &CachedTiles::Room)
    .Result("cu_seqlens_k", &CachedTiles::key_starts, "[B+1]")
    .Result("batch_ids", &CachedTiles::slots, "[N]")
    .Result("tile_ids", &CachedTiles::tiles, "[N]")
    .Result("totals", &CachedTiles::totals, "[2]", "The tiles, and the keys.");

struct UnifiedPlan {
  static constexpr int kTileRows = 16, kEntrySize = 4;
  Span<const int32_t> encoder_lens, decoder_lens, step_lens;
  Span<int32_t> entries, count, chunk_size;
  std::string_view unread_text;
  int64_t group, heads, unread_integer;

  FD_HD int64_t TilesOf(int64_t slot) const {
    return encoder_lens[slot] > 0 ? 0 : Min(CeilDiv(Max(step_lens[slot], 0) * group, kTileRows), INT32_MAX);
  }

  FD_HD int64_t Length(int64_t slot) const { return Min(TilesOf(slot) * heads, INT32_MAX); }
  FD_HD void OnSlot(int64_t, int64_t, int64_t) const {}
  FD_HD void OnPosition(int64_t entry, int64_t slot, int64_t index) const {
    Write(entry, slot, index / TilesOf(slot), index % TilesOf(slot));
  }
  FD_HD void OnUnowned(int64_t entry) const { Write(entry, 0, 0, 0); }
  FD_HD void OnTotal(int64_t total) const {
    count[0] = Min(total, entries.size / kEntrySize);
    chunk_size[0] = INT32_MAX;
  }
  FD_HD void Write(int64_t entry, int slot, int head, int tile) const {
    int32_t* const to = &entries[kEntrySize * entry];
    to[0] = slot;
    to[1] = head;
    to[2] = 0;
    to[3] = tile;
  }

  void Run(const Device& device) const {
    ForEachRagged(device, step_lens.size, entries.size / kEntrySize, *this);
  }
};

PD_BUILD_STATIC_OP(config_for_attention, UnifiedPlan)
    .Doc(
        R"(Plan FastDeploy's own unified decode kernel, with each slot's keys as one chunk. Ours does not read the plan.

It never waits for the GPU. `get_block_shape_and_split_kv_block`, which FastDeploy calls first, gives the maxima.)")
    .Arg("seq_lens_encoder", &UnifiedPlan::encoder_lens, "[>=B]")
    .Arg("seq_lens_decoder", &UnifiedPlan::decoder_lens, "[>=B]")
    .Arg("seq_lens_this_time", &UnifiedPlan::step_lens, "[B]")
    .Arg("block_indices", &UnifiedPlan::entries, "[X?, Y]",
         "It gets a slot, a KV head, a 0 and a number for each tile of 16 decoding rows, and then zeros.")
    .Arg("num_blocks", &UnifiedPlan::count, "[>=1]", "It gets the number of tiles that fit.")
    .Arg("chunk_size", &UnifiedPlan::chunk_size, "[>=1]", "It gets 2^31 - 1.")
    .Ignores("max_len_tensor_cpu")
    .Arg("cache_quant_type", &UnifiedPlan::unread_text, "", "Not read.")
    .Arg("group_size", &UnifiedPlan::group, "", "A token's rows for each KV head.")
    .Range(1, INT32_MAX)
    .Arg("kv_num_heads", &UnifiedPlan::heads)
    .Range(1, INT32_MAX)
    .Arg("max_tokens_per_batch", &UnifiedPlan::unread_integer, "", "Not read.");

struct MergeResults {
  Rows<AnyFloat> of_prefills;
  Rows<const AnyFloat> of_decodes;
  Span<const int32_t> encoder_lens, decoder_lens, step_lens, first_tokens;
  int64_t heads, head_size, usual_tokens;

  struct Tokens {
    int64_t first, rows;
  };
  template <typename Team>
  FD_HD Tokens Locate(const Team&, int64_t slot, bool) const {
    const int64_t first = Clamp(first_tokens[slot], 0, of_decodes.count);
    const bool decodes = encoder_lens[slot] <= 0 && decoder_lens[slot] > 0;
    return {first, decodes ? Clamp(step_lens[slot], 0, of_decodes.count - first) : 0};
  }
  FD_HD RowMove Move(const Tokens& tokens, int64_t row) const {
    return {RowOrNull(of_prefills, tokens.first + row), RowOrNull(of_decodes, tokens.first + row)};
  }

  void Run(const Device& device) const {
    if (of_decodes.width != heads * head_size) {
      throw ArgumentError("encoder_res",
                          "head_num * head_dim = " + std::to_string(heads * head_size) + " columns",
                          std::to_string(of_decodes.width));
    }
    const int64_t expected = Min(of_decodes.count, step_lens.size * Clamp(usual_tokens, 1, INT32_MAX));
    CopyRows(device, step_lens.size, expected, of_decodes.width * SizeOf(of_decodes.dtype), *this);
  }
};

PD_BUILD_STATIC_OP(merge_prefill_decode_output, MergeResults)
    .Doc(
        "Copy the rows of the slots that have cached tokens and do not prefill from `decoder_res` to "
        "`encoder_res`.")
    .Arg("encoder_res", &MergeResults::of_prefills, "[T, C]")
    .Arg("decoder_res", &MergeResults::of_decodes, "[T, C]")
    .Arg("seq_lens_encoder", &MergeResults::encoder_lens, "[>=B]")
    .Arg("seq_lens_decoder", &MergeResults::decoder_lens, "[>=B]")
    .Arg("seq_lens_this_time", &MergeResults::step_lens, "[B]")
    .Arg("cu_seq_q", &MergeResults::first_tokens, "[>=B]", "Each slot's first row.")
    .Arg("head_num", &MergeResults::heads)
    .Range(1, INT32_MAX)
    .Arg("head_dim", &MergeResults::head_size)
    .Range(1, INT32_MAX)
    .Arg("max_token", &MergeResults::usual_tokens, "",
         "A slot's usual rows. A wrong number only costs time.");

}  // namespace
}  // namespace fd
