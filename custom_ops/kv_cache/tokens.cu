// Quantising, reading and rewriting the tokens of a paged KV cache.
#include "kv_cache/head_tables.h"
#include "kv_cache/quantize_group.h"
#include "kv_cache/stored.h"
#include "kv_cache/tuning.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename Op>
void ApplyInWarps(const Device& device, int64_t count, int64_t bytes_per_item, const Op& op) {
  DispatchFloat(op.keys.dtype, [&](auto zero) {
    ForEachInTeams<32>(device, count, bytes_per_item, Typed<Op, decltype(zero)>{op});
  });
}

// Most heads have nothing to pack, and a prompt's have thousands of tokens. So the tokens of all heads are
// laid end to end, and each team takes an equal share.
struct QuantizeCache : PlainCache<const AnyFloat>, Int4Cache<int32_t, AnyFloat> {
  int64_t teams;

  FD_HD int64_t all_heads() const { return tables.count * heads(); }
  FD_HD int64_t LengthOf(uint32_t head) const {
    const uint32_t count = heads();
    return PlainHead(head / count, head % count).length;
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const auto length_of = [&](int64_t head) { return LengthOf(head); };
    const int64_t total = SumEach(team, all_heads(), length_of);
    if (total == 0) return;
    const int64_t share = Max(CeilDiv(total, teams), Team::kSize * kGroupChannels / (2 * head_size()));
    const int64_t start = item * share;
    if (start >= total) return;

    int64_t head = -1, first = 0;
    ScanEach(team, all_heads(), length_of, [&](int64_t i, int64_t before, int64_t length) {
      if (start < before || start >= before + length) return;
      head = i;
      first = start - before;
    });
    head = team.Reduce(head, Larger{});
    team.Sync();
    first = team.Reduce(first, Larger{});
    for (int64_t left = Min(share, total - start); InRange(head, all_heads()); first = 0) {
      const int64_t count = Min(left, LengthOf(head) - first);
      QuantizeTokens<T, kWidth>(team, head, first, count);
      if ((left -= count) <= 0) return;
      const int64_t next = head + 1;
      team.Sync();
      head = next + FirstWhere(team, all_heads() - next, [&](int64_t i) { return LengthOf(next + i) > 0; });
    }
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void QuantizeTokens(const Team& team, uint32_t head, int64_t first, int64_t count) const {
    const uint32_t slot_heads = heads(), key_groups = head_size() / kGroupChannels, groups = 2 * key_groups;
    const PagedHead from = PlainHead(head / slot_heads, head % slot_heads);
    const PagedHead to = Int4Head(head / slot_heads, head % slot_heads);
    for (int64_t i = team.rank(); i < count * groups; i += Team::kSize) {
      const int64_t token = first + i / groups, group = i % groups;
      const int64_t source = from.RowOf(token), target = to.RowOf(to.length + token);
      if (target < 0) continue;
      const Rows<const T> pool = (group < key_groups ? keys : values).template Flat<const T>();
      QuantizeGroup<kWidth>(source < 0 ? nullptr : &pool[source][group % key_groups * kGroupChannels],
                            CodesOf(target, group), RangeOf<T>(target, group));
    }
  }

  void Run(const Device& device) const {
    CheckPlain();
    CheckInt4(head_size());
    QuantizeCache op = *this;
    op.teams = device.is_gpu() ? kQuantizeBlocksPerSm * device.traits().multiprocessors : kCpuQuantizeShares;
    const int64_t most_bytes = Min(all_heads() * tables.width, keys.count) * keys.rows * 8 * head_size();
    DispatchPieces(keys.dtype, StartsAligned(keys.data) && StartsAligned(values.data),
                   [&](auto zero, auto width) {
                     ForEachInTeams<kQuantizeThreads>(device, op.teams, most_bytes / op.teams,
                                                      Typed<QuantizeCache, decltype(zero), width()>{op});
                   });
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
      QuantizeGroup<1>(&keys.Flat<const T>()[item][group * kGroupChannels], pools.CodesOf(row, stored),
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
