// Quantising, reading and rewriting the tokens of a paged KV cache.
#include "kv_cache/head_tables.h"
#include "kv_cache/stored.h"
#include "kv_cache/tuning.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename Op>
void ApplyInWarps(const Device& device, int64_t count, int64_t bytes_per_item, const Op& op) {
  DispatchFloat(op.keys.dtype, [&](auto zero) {
    ForEachInTeams<32>(device, count, bytes_per_item, Typed<Op, decltype(zero)>{op});
  });
}

struct QuantizeCache : PlainCache<const AnyFloat>, Int4Cache<int32_t, AnyFloat> {
  int64_t teams_per_head;

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t slot = item / teams_per_head / heads(), head = item / teams_per_head % heads();
    const PagedHead from = PlainHead(slot, head), to = Int4Head(slot, head);
    const int64_t key_groups = head_size() / kGroupChannels, groups = 2 * key_groups;
    for (int64_t i = item % teams_per_head * Team::kSize + team.rank(); i < from.length * groups;
         i += teams_per_head * Team::kSize) {
      const int64_t token = i / groups, group = i % groups;
      const int64_t source = from.RowOf(token), target = to.RowOf(to.length + token);
      if (target < 0) continue;
      const Rows<const T> pool = (group < key_groups ? keys : values).template Flat<const T>();
      QuantizeGroup(source < 0 ? nullptr : &pool[source][group % key_groups * kGroupChannels],
                    CodesOf(target, group), RangeOf<T>(target, group));
    }
  }

  void Run(const Device& device) const {
    CheckPlain();
    CheckInt4(head_size());
    const int64_t all_heads = tables.count * heads(), capacity = tables.width * keys.rows;
    QuantizeCache op = *this;
    op.teams_per_head =
        device.is_gpu() ? Clamp(kQuantizeWarps / Max(all_heads, 1), 1, capacity / kTokensPerQuantizeWarp) : 1;
    ApplyInWarps(device, all_heads * op.teams_per_head, 8 * capacity * head_size(), op);
  }
};

PD_BUILD_STATIC_OP(quantize_cache, QuantizeCache)
    .Doc(R"(Append each head's first `cache_lens` tokens to its packed ones, at 4 bits a number.

Each run of 64 channels gets `scale = (max - min) / 15` and the codes `round((x - min) / scale)`. Tokens that are
already packed, and both lengths, are left as they are. D must be a multiple of 64.)")
    .With(DeclarePlainCache<QuantizeCache, false>)
    .With(DeclareInt4Cache<QuantizeCache>);

struct ReadCache : StoredTokens {
  int64_t length, first;
  TypedCube<AnyFloat> dense_keys, dense_values;

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t own = item / length;
    const uint32_t head = own, count = heads();
    const TokenPlace place = HeadOf(head / count, head % count).Locate(first + item - own * length);
    for (int64_t channel = team.rank() * kWidth; channel < head_size(); channel += 2 * Team::kSize * kWidth) {
      // All four loads are in flight at once.
      Piece<T, kWidth> pieces[4];
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t at = channel + i / 2 * Team::kSize * kWidth;
        if (at < head_size()) pieces[i] = StoredPiece<T, kWidth>(place, at, i % 2);
      }
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int64_t at = channel + i / 2 * Team::kSize * kWidth;
        if (at < head_size()) StorePiece(&(i % 2 ? dense_values : dense_keys).Flat<T>()[item][at], pieces[i]);
      }
    }
  }

  int64_t AllHeads(const Device&) const {
    CheckPlain();
    CheckInt4(head_size());
    return tables.count * heads();
  }
  void Run(const Device& device) const {
    DispatchPieces(keys.dtype, PoolsAreAligned() && head_size() % kWidePiece == 0,
                   [&](auto zero, auto width) {
                     ForEachInTeams<8>(device, dense_keys.count * length, 16 * head_size(),
                                       Typed<ReadCache, decltype(zero), width()>{*this});
                   });
  }
};

PD_BUILD_STATIC_OP(read_cache, ReadCache)
    .Doc(R"(Copy each head's first tokens out of a paged cache, as attention sees them.

Packed tokens come first, restored as `scale * code + min`. Places past a head's length hold zeros.)")
    .With(DeclarePlainCache<ReadCache, false>)
    .Arg("length", &ReadCache::length, "N", "How many tokens to read.")
    .Range(0, 2 * kMaxHeadTokens)
    .With(DeclareInt4Cache<ReadCache>)
    .Arg("first", &ReadCache::first, "", "How many tokens to skip.")
    .Range(0, 2 * kMaxHeadTokens)
    .Size("R", &ReadCache::AllHeads)
    .Result("keys", &ReadCache::dense_keys, "[R, N, D]", "R is B * H.")
    .Result("values", &ReadCache::dense_values, "[R, N, D]");

// Replaces one token's key.
struct WriteKeys : HeadTables {
  TypedCube<const AnyFloat> dense;
  TypedCube<AnyFloat> keys;

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t row = RowOfToken(keys, item / dense.rows, item % dense.rows);
    for (int64_t i = team.rank(); row >= 0 && i < keys.width; i += Team::kSize) {
      keys.Flat<T>()[row][i] = dense.Flat<const T>()[item][i];
    }
  }
  void Run(const Device& device) const {
    CheckTables("key_cache", keys.rows);
    CheckHeads(dense.count);
    ApplyInWarps(device, dense.count * dense.rows, 8 * keys.width, *this);
  }
};

constexpr char kNewKeysMeaning[] = "As `read_cache` returns them. R is B * H.";

PD_BUILD_STATIC_OP(write_cache_keys, WriteKeys)
    .Doc("Replace the keys of each head's first N tokens, as far as they are at full precision.")
    .Arg("keys", &WriteKeys::dense, "[R, N, D]", kNewKeysMeaning)
    .Arg("key_cache", &WriteKeys::keys, "[P, S, D]")
    .With(DeclarePlainTables)
    .With(DeclareTokensBefore);

struct WriteInt4Keys : HeadTables {
  TypedCube<const AnyFloat> keys;
  TypedCube<int32_t> codes;
  TypedCube<AnyFloat> ranges;
  bool as_values;

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t row = RowOfToken(codes, item / keys.rows, item % keys.rows);
    const Int4Cache<int32_t, AnyFloat> pools{codes, ranges};
    for (int64_t group = team.rank(); row >= 0 && group < keys.width / kGroupChannels; group += Team::kSize) {
      const int64_t stored = group + as_values * keys.width / kGroupChannels;
      QuantizeGroup(&keys.Flat<const T>()[item][group * kGroupChannels], pools.CodesOf(row, stored),
                    pools.RangeOf<T>(row, stored));
    }
  }
  void Run(const Device& device) const {
    CheckTables("packed_codes", codes.rows);
    CheckHeads(keys.count);
    CheckInt4Widths("keys", keys.width, codes.width, ranges.width);
    DispatchFloat(keys.dtype, [&](auto zero) {
      ForEachInTeams<2>(device, keys.count * keys.rows, 32 * keys.width,
                        Typed<WriteInt4Keys, decltype(zero)>{*this});
    });
  }
};

PD_BUILD_STATIC_OP(write_packed_keys, WriteInt4Keys)
    .Doc(
        "Quantize new keys for each head's first N tokens, as far as they are packed. Their values stay as "
        "they are.")
    .Arg("keys", &WriteInt4Keys::keys, "[R, N, D]", kNewKeysMeaning)
    .Arg("packed_codes", &WriteInt4Keys::codes, "[Q, S, W]")
    .Arg("packed_ranges", &WriteInt4Keys::ranges, "[Q, S, G]")
    .With(DeclareInt4Tables)
    .Arg("as_values", &WriteInt4Keys::as_values, "", "Replace the values instead, and leave the keys.")
    .StartsKeywords();

}  // namespace
}  // namespace fd
