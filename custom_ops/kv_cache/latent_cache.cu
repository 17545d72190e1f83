// The writers of MLA's cache, in which a token is its compressed vector and then its rotated channels.
#include "kv_cache/table_check.h"
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct WriteLatentCache : ServedBatch {
  Rows<const AnyFloat> compressed;
  Span<const AnyFloat> rotated;
  Array<AnyFloat> cache;
  Span<const int32_t> token_slots;
  std::string_view format_name;
  int64_t unread_integer;
  bool has_drafts;
  volatile uint64_t* fault_word;  // Run sets it on a GPU.

  FD_HD int64_t size() const { return cache.sizes[3]; }

  // The row of the pool that gets the token, or -1.
  FD_HD int64_t PlaceOf(int64_t token) const {
    const TokenRun run = RunWith(token_slots[token], token);
    if (run.count == 0) return -1;
    const PagedHead head = HeadOf(run.slot, 0);
    const int64_t position = head.length + token - run.first, row = head.RowOf(position);
    if (row >= 0 || !fault_word) return row;
    if (position < head.capacity) {
      const bool is_missing = head.blocks[position >> head.shift] < 0;
      *fault_word =
          TableFault{is_missing ? TableFault::kMissingBlock : TableFault::kBlockPastPool, run.slot, position}
              .Packed();
    } else if (!skips_prefills || !has_drafts) {
      *fault_word = TableFault{TableFault::kPastBlockTable, run.slot, position}.Packed();
    }
    return -1;
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t token) const {
    constexpr int kInFlight = 3, kStride = Team::kSize * kWidth;
    const T* const rest = rotated.As<const T>().data + token * (size() - compressed.width);
    int64_t row = -1;
    for (int64_t first = team.rank() * kWidth; first < size(); first += kInFlight * kStride) {
      Piece<T, kWidth> pieces[kInFlight];
      FD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t at = Min(first + i * kStride, size() - kWidth);
        pieces[i] = LoadPiece<kWidth>(at < compressed.width ? &compressed.As<const T>()[token][at]
                                                            : rest + (at - compressed.width));
      }
      if (row < 0) row = PlaceOf(token);
      if (row < 0) return;
      T* const to = reinterpret_cast<T*>(cache.data) + row * size();
      FD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kStride < size()) StorePiece(to + first + i * kStride, pieces[i]);
      }
    }
  }

  void Check() const {
    using std::to_string;
    CheckBlockSize("kv_cache", cache.sizes[2]);
    CheckTableWidth("block_tables", block_tables.width, cache.sizes[2]);
    CheckAllHeads("seq_lens", Max(encoder_lens.size, decoder_lens.size), 1);
    if (compressed.width > size())
      throw ArgumentError("kv_nope", "at most the cache's D = " + to_string(size()) + " columns",
                          to_string(compressed.width));
    const int64_t width = size() - compressed.width;
    if (width == 0 ? rotated.size > 0
                   : rotated.size % width != 0 || rotated.size / width != compressed.count) {
      throw ArgumentError(
          "kv_pe",
          "D - C = " + to_string(width) + " numbers for each of " + to_string(compressed.count) + " tokens",
          to_string(rotated.size) + " in all");
    }
    if (skips_decodes) RefuseSignal();
  }

  void Run(const Device& device) const {
    RaiseDeferredFault();
    Check();
    WriteLatentCache op = *this;
    op.SetSizes(compressed.count, cache);
    op.CountTokensByOffsets();
#ifdef __CUDACC__
    if (device.is_gpu()) op.fault_word = TableFault::DeferredWord();
#endif
    if (!device.is_gpu() && size() > 0) {
      TableCheck{INT64_MAX, has_drafts ? INT32_MAX : 0, 1}.RunOnHost(op, token_slots.data);
    }
    const bool are_wide = HaveWidePieces(compressed) && size() % kWidePiece == 0 &&
                          StartsAligned(rotated.data) && StartsAligned(cache.data);
    DispatchPieces(cache.dtype, are_wide, [&](auto zero, auto width) {
      ForEachInTeams<32>(device, size() > 0 ? compressed.count : 0, 4 * size(),
                         Typed<WriteLatentCache, decltype(zero), width()>{op});
    });
  }
};

PD_BUILD_STATIC_OP(prefill_mla_write_cache, WriteLatentCache)
    .Doc(R"(Append the tokens of the slots that prefill to MLA's cache.

A slot's token i goes to place `seq_lens_decoder + i`. A missing block raises RuntimeError, as in `append_attention`.)")
    .Arg("kv_nope", &WriteLatentCache::compressed, "[T, C]", "Each token's compressed vector.")
    .Arg("kv_pe", &WriteLatentCache::rotated, "[X?, Y, R]", "Each token's D - C rotated channels.")
    .Arg("kv_cache", &WriteLatentCache::cache, "[N, 1, S, D]", "N blocks of S tokens.")
    .Arg("seq_lens", &WriteLatentCache::encoder_lens, "[B]", "Positive for a slot that prefills.")
    .Arg("seq_lens_decoder", &WriteLatentCache::decoder_lens, "[>=B]",
         "Each slot's cached tokens before this step.")
    .Arg("batch_id_per_token", &WriteLatentCache::token_slots, "[>=T]", "Each row's slot, or -1 for padding.")
    .Arg("cu_seqlens_q", &WriteLatentCache::first_tokens, "[U]",
         "Each slot's first row, then the end of the last.")
    .Arg("block_tables", &WriteLatentCache::block_tables, "[>=B, W]")
    .Arg("cache_quant_type_str", &WriteLatentCache::format_name)
    .OneOf("none")
    .Arg("max_seq_len", &WriteLatentCache::unread_integer, "", "Not read.")
    .Sets(&WriteLatentCache::skips_decodes);

FD_BUILD_FORM(prefill_mla_write_cache, signal)
    .Doc("It also takes the signal of disaggregated serving, which must be off.")
    .Ignores("kv_signal_data")
    .OrNone()
    .After("block_tables");

PD_BUILD_STATIC_OP(decode_mla_write_cache, WriteLatentCache)
    .Doc("Like `prefill_mla_write_cache`, for the slots that have cached tokens and do not prefill.")
    .Arg("kv_nope", &WriteLatentCache::compressed, "[T, C]")
    .Arg("kv_pe", &WriteLatentCache::rotated, "[X?, Y, R]")
    .Arg("kv_cache", &WriteLatentCache::cache, "[N, 1, S, D]")
    .Arg("seq_lens", &WriteLatentCache::decoder_lens, "[B]", "Each slot's cached tokens before this step.")
    .Arg("seq_lens_encoder", &WriteLatentCache::encoder_lens, "[>=B]", "Positive for a slot that prefills.")
    .Arg("batch_id_per_token", &WriteLatentCache::token_slots, "[>=T]")
    .Arg("cu_seqlens_q", &WriteLatentCache::first_tokens, "[U]")
    .Arg("block_tables", &WriteLatentCache::block_tables, "[>=B, W]")
    .Arg("cache_quant_type_str", &WriteLatentCache::format_name)
    .OneOf("none")
    .Arg("max_seq_len", &WriteLatentCache::unread_integer, "", "Not read.")
    .Arg("speculate_decoder", &WriteLatentCache::has_drafts, "",
         "Guesses past the end of the tables are dropped.")
    .Sets(&WriteLatentCache::skips_prefills);

}  // namespace
}  // namespace fd
