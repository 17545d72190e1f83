// The launch plan of FastDeploy's own attention kernels. Ours need none.
#include "attention/tuning.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

enum List { kDecoder, kEncoder, kKv, kLists };
constexpr int kMaxima = 6;
// 2.3 has three zeros before the last of them.
constexpr int kMaximaWithZeros = 9;

// All that the host needs, so that one copy brings it.
struct Summary {
  int64_t counts[kLists];
  int32_t maxima[kMaxima];

  FD_HD Summary operator+(const Summary& other) const {
    Summary both;
    FD_UNROLL
    for (int i = 0; i < kLists; ++i) both.counts[i] = Bounded(counts[i] + other.counts[i]);
    FD_UNROLL
    for (int i = 0; i < kMaxima; ++i) both.maxima[i] = Max(maxima[i], other.maxima[i]);
    return both;
  }
};

struct TileLists {
  Span<const int32_t> encoder_lens, decoder_lens, step_lens;
  Span<int32_t> decoder_slots, decoder_tiles, encoder_slots, encoder_tiles, kv_slots, kv_tiles;
  Span<int32_t> decoder_count, encoder_count, kv_count, maxima, decoder_count_on_device;
  int64_t encoder_tile_rows, decoder_tile_rows, group, block_size, unread;
  bool has_zeros_in_maxima, always_counts_decoder, marks_padding;
  Span<int32_t> chunk_size_on_device;
  // Run sets these. For MLA, the decoder's list has chunks of keys, and there are no others.
  Summary* summary;
  bool is_latent;
  const int32_t* chunk_size;

  FD_HD bool Rewrites(const Summary& all, int list) const {
    return list == kDecoder ? all.maxima[2] > 0 : all.maxima[1] > 0 && !is_latent;
  }

  FD_HD Span<int32_t> SlotsOf(int list) const {
    return list == kDecoder ? decoder_slots : list == kEncoder ? encoder_slots : kv_slots;
  }
  FD_HD Span<int32_t> TilesOf(int list) const {
    return list == kDecoder ? decoder_tiles : list == kEncoder ? encoder_tiles : kv_tiles;
  }
  FD_HD int64_t RoomIn(int list) const { return Min(SlotsOf(list).size, INT32_MAX); }
  FD_HD bool Overflows(const Summary& all, int list) const {
    return Rewrites(all, list) && all.counts[list] > RoomIn(list);
  }

  FD_HD int64_t ChunksOf(int64_t slot, int64_t size) const {
    const bool decodes = step_lens[slot] > 0 && encoder_lens[slot] <= 0;
    return decodes ? CeilDiv(int64_t{Max(decoder_lens[slot], 0)} + step_lens[slot], size) : 0;
  }

  FD_HD int64_t CountOf(int list, int64_t slot) const {
    const int64_t prefilled = encoder_lens[slot];
    if (is_latent) return list == kDecoder ? ChunksOf(slot, *chunk_size) : 0;
    if ((list == kDecoder) == (prefilled > 0)) return 0;
    if (list == kKv) return CeilDiv(prefilled + Max(decoder_lens[slot], 0) % block_size, block_size);
    if (list == kEncoder) return Min(CeilDiv(prefilled * group, encoder_tile_rows), int64_t{1} << 31);
    return Min(CeilDiv(Max(step_lens[slot], 0) * group, decoder_tile_rows), int64_t{1} << 31);
  }

  FD_HD Summary SummaryOf(int64_t slot) const {
    const int32_t prefilled = encoder_lens[slot], cached = decoder_lens[slot], added = step_lens[slot];
    const int32_t total = added > 0 ? SaturateToInt32(int64_t{cached} + added) : 0;
    return {
        {CountOf(kDecoder, slot), CountOf(kEncoder, slot), CountOf(kKv, slot)},
        {added, prefilled, cached, total, added > 0 && prefilled <= 0 ? cached : 0, cached > 0 ? total : 0}};
  }

  // Writes the counts and maxima that are, or are not, in the CPU's memory.
  FD_HD void Report(const Summary& all, bool on_host) const {
    const auto set = [&](const Span<int32_t>& to, int index, int64_t value) {
      if (to.on_host == on_host) to.Set(index, value);
    };
    FD_UNROLL
    for (int i = 0; i < kMaxima - 1; ++i) set(maxima, i, all.maxima[i]);
    const int last = (has_zeros_in_maxima ? kMaximaWithZeros : kMaxima) - 1;
    for (int i = kMaxima - 1; i <= last; ++i) set(maxima, i, i == last ? all.maxima[kMaxima - 1] : 0);
    if (Rewrites(all, kDecoder) || always_counts_decoder) {
      const int64_t count = Rewrites(all, kDecoder) ? all.counts[kDecoder] : 0;
      if (!is_latent) set(decoder_count, 0, count);
      set(decoder_count_on_device, 0, count);
    }
    if (Rewrites(all, kEncoder)) {
      set(encoder_count, 0, all.counts[kEncoder]);
      set(kv_count, 0, all.counts[kKv]);
    }
  }

  // An item is a slice of one list. Each sums up the batch again, which costs less than a second kernel.
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const Summary all = SumEach(team, step_lens.size, [&](int64_t slot) { return SummaryOf(slot); });
    const bool fits = !Overflows(all, kDecoder) && !Overflows(all, kEncoder) && !Overflows(all, kKv);
    if (item == 0 && team.rank() == 0) {
      *summary = all;
      if (fits) Report(all, false);
      if (fits && is_latent && Rewrites(all, kDecoder)) chunk_size_on_device[0] = *chunk_size;
    }
    const int list = item % kLists;
    if (!fits || !Rewrites(all, list)) return;
    const int64_t first = item / kLists * kTileListSlice, end = first + kTileListSlice;
    const auto set = [&](int64_t entry, int64_t slot, int64_t tile) {
      SlotsOf(list).Set(entry, slot);
      TilesOf(list).Set(entry, tile);
    };
    for (int64_t entry = Max(first, all.counts[list]) + team.rank(); entry < end; entry += Team::kSize) {
      // FastDeploy's decode kernel has a fixed grid in a graph, and a thread block stops at this mark.
      marks_padding && !is_latent && list == kDecoder ? decoder_slots.Set(entry, -1) : set(entry, 0, 0);
    }
    if (first >= all.counts[list]) return;
    ScanEach(
        team, step_lens.size, [&](int64_t slot) { return CountOf(list, slot); },
        [&](int64_t slot, int64_t start, int64_t count) {
          for (int64_t entry = Max(start, first); entry < Min(start + count, end); ++entry)
            set(entry, slot, entry - start);
        });
  }

  void ChooseChunks(const Device& device);

  void CheckTiles() const {
    const std::pair<const char*, int64_t> sizes[] = {{"encoder_block_shape_q", encoder_tile_rows},
                                                     {"decoder_block_shape_q", decoder_tile_rows},
                                                     {"group_size", group}};
    for (const auto& [name, size] : sizes) {
      if (size < 1) throw ArgumentError(name, "1 or more, unless the backend is MLA's", std::to_string(size));
    }
  }

  void Run(const Device& device) const {
    const char* const backend = std::getenv("FD_ATTENTION_BACKEND");
    TileLists op = *this;
    op.is_latent = backend && (!strcmp(backend, "MLA_ATTN") || !strcmp(backend, "DSA_ATTN"));
    if (op.is_latent) {
      op.ChooseChunks(device);
    } else {
      CheckTiles();
    }
    int64_t longest = 1;
    for (int list = 0; list < kLists; ++list) longest = Max(longest, TilesOf(list).size);
    Summary all;
    op.summary = device.is_gpu() ? device.Scratch<Summary>(1).data : &all;
    ForEachInTeams<kTileListThreads>(device, kLists * CeilDiv(longest, kTileListSlice), 8 * kTileListSlice,
                                     op);
    // As in FastDeploy, the host's tensors keep their values in a graph.
    if (device.IsCapturing()) return;
    if (device.is_gpu()) device.CopyToHost("max_len_tensor_cpu", &all, op.summary, sizeof(all));
    constexpr const char* kNames[kLists] = {"decoder_batch_ids", "encoder_batch_ids", "kv_batch_ids"};
    for (int list = 0; list < kLists; ++list) {
      if (!op.Overflows(all, list)) continue;
      throw ArgumentError(kNames[list], "room for " + std::to_string(all.counts[list]) + " tiles",
                          std::to_string(RoomIn(list)));
    }
    op.Report(all, true);
  }
};

// FastDeploy's choice: the largest size whose chunks best fill their last wave.
struct ChooseChunkSize {
  static constexpr int kSizes = 12;
  TileLists lists;
  int64_t fixed_size;
  int multiprocessors;
  int32_t* chosen;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    int64_t best = fixed_size, fullest = 0;
    for (int shift = 1; shift < kSizes && fixed_size <= 0; ++shift) {
      const int64_t size = Min(lists.block_size << shift, INT32_MAX);
      const int64_t last_wave =
          SumEach(team, lists.step_lens.size, [&](int64_t slot) { return lists.ChunksOf(slot, size); }) %
          multiprocessors;
      if (last_wave < fullest) continue;
      best = size;
      fullest = last_wave;
    }
    if (team.rank() == 0) *chosen = best;
  }
};

void TileLists::ChooseChunks(const Device& device) {
  constexpr int kSizeForOneSlot = 64, kMultiprocessorsOfCpu = 132;
  int32_t* const chosen = device.Scratch<int32_t>(1).data;
  const int64_t fixed_size =
      step_lens.size > 1 ? IntegerVariable("FLAGS_mla_dec_chunk_size", -1) : kSizeForOneSlot;
  const int multiprocessors = device.is_gpu() ? device.traits().multiprocessors : kMultiprocessorsOfCpu;
  ForEachInTeams<32>(device, 1, 0, ChooseChunkSize{*this, fixed_size, multiprocessors, chosen});
  chunk_size = chosen;
}

PD_BUILD_STATIC_OP(get_block_shape_and_split_kv_block, TileLists)
    .Doc(
        R"(Plan the launches of FastDeploy's own attention kernels. Our `append_attention` does not read the plan.

Each of three lists gets a (slot, tile number) for every tile, and then zeros. The decoder's list and count are
rewritten only if some slot has cached tokens, and the other two only if some slot prefills. On a GPU the call waits
for one copy to the host. In a CUDA graph it skips that, and tensors on the CPU keep their values. If a list is too
short, nothing is written, and outside a graph the call raises.

With FD_ATTENTION_BACKEND=MLA_ATTN, the decoder's list has chunks of each decoding slot's keys, and
`decoder_chunk_size_device` gets their size. The other lists and the decoder's count on the CPU are then left as they are.)")
    .Arg("seq_lens_encoder", &TileLists::encoder_lens, "[>=B]")
    .Arg("seq_lens_decoder", &TileLists::decoder_lens, "[>=B]")
    .Arg("seq_lens_this_time", &TileLists::step_lens, "[B]")
    .Arg("decoder_batch_ids", &TileLists::decoder_slots, "[X]",
         "Tiles of the query rows of slots that do not prefill.")
    .Arg("decoder_tile_ids_per_batch", &TileLists::decoder_tiles, "[>=X]")
    .Arg("decoder_num_blocks_cpu", &TileLists::decoder_count, "[1]")
    .OrOnHost()
    .Arg("decoder_num_blocks_device", &TileLists::decoder_count_on_device, "[1]")
    .OrOnHost()
    .Arg("decoder_chunk_size_device", &TileLists::chunk_size_on_device, "[>=1]", "Only for MLA.")
    .Arg("max_len_tensor_cpu", &TileLists::maxima, "[>=6]",
         "With `this`, `enc` and `dec` for the lengths, it gets the maxima of: this; enc; dec; dec + this "
         "where this "
         "is positive; dec of decoding slots; dec + this where both are positive.")
    .OrOnHost()
    .Arg("encoder_batch_ids", &TileLists::encoder_slots, "[Y]",
         "Tiles of the query rows of slots that prefill.")
    .Arg("encoder_tile_ids_per_batch", &TileLists::encoder_tiles, "[>=Y]")
    .Arg("encoder_num_blocks_x_cpu", &TileLists::encoder_count, "[1]")
    .OrOnHost()
    .Arg("kv_batch_ids", &TileLists::kv_slots, "[Z]", "The blocks that those slots write.")
    .Arg("kv_tile_ids_per_batch", &TileLists::kv_tiles, "[>=Z]")
    .Arg("kv_num_blocks_x_cpu", &TileLists::kv_count, "[1]")
    .OrOnHost()
    .Arg("encoder_block_shape_q", &TileLists::encoder_tile_rows, "",
         "The rows of a tile. A token has `group_size` rows.")
    .Range(-1, INT32_MAX)
    .Arg("decoder_block_shape_q", &TileLists::decoder_tile_rows)
    .Range(-1, INT32_MAX)
    .Arg("group_size", &TileLists::group)
    .Range(-1, INT32_MAX)
    .Arg("block_size", &TileLists::block_size)
    .Range(1, INT32_MAX);

FD_BUILD_FORM(get_block_shape_and_split_kv_block, step_tokens)
    .Doc("If no slot has cached tokens, the decoder's count becomes 0.")
    .Arg("max_len_tensor_cpu", &TileLists::maxima, "[>=6]",
         "The last of the maxima is at index 8, after three zeros. What does not fit is left out.")
    .OrOnHost()
    .Arg("decoder_step_token_num", &TileLists::unread, "", "Not read.")
    .Sets(&TileLists::has_zeros_in_maxima)
    .Sets(&TileLists::always_counts_decoder);

FD_BUILD_FORM(get_block_shape_and_split_kv_block, marked_padding)
    .Doc("Past the decoder's tiles, `decoder_batch_ids` gets -1, and the tile numbers keep their values.")
    .Sets(&TileLists::marks_padding);

}  // namespace
}  // namespace fd
