// Writing, packing and reading the tokens of a paged KV cache.
#include "cache/packed.h"
#include "runtime/divisor.h"
#include "runtime/for_each.h"
#include "runtime/pieces.h"

namespace fd {
namespace {

// Runs `op.Apply<T>(team, item)`.
template <typename Op, typename T, int... kWidth>
struct Typed {
  Op op;
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    op.template Apply<T, kWidth...>(team, item);
  }
};

template <typename Op>
void ApplyInWarps(const Device& device, int64_t count, int64_t bytes_per_item, const Op& op) {
  DispatchFloat(op.keys.dtype, [&](auto zero) {
    ForEachInTeams<32>(device, count, bytes_per_item, Typed<Op, decltype(zero)>{op});
  });
}

struct RopeAndCache : PackedBatch, PlainCache<AnyFloat> {
  Rows<const AnyFloat> k, v;
  Span<const int64_t> positions;
  Rows<const float> cos, sin;
  bool is_interleaved;
  Rows<AnyFloat> rotated;
  int group;
  Divisor pairs_of_pieces;  // In a head.

  // Moves two pieces of a head, and turns them if `angles` is a row of the tables.
  template <int kWidth, typename T>
  FD_HD void MovePieces(int piece, int64_t angles, const T* from, T* to) const {
    const int64_t pair = int64_t{piece} * kWidth;
    const bool turns = angles >= 0 && pair < cos.width, has_halves = turns && !is_interleaved;
    const int64_t first = has_halves ? pair : 2 * pair;
    const int64_t second = Min(first + (has_halves ? cos.width : kWidth), head_size() - kWidth);
    Piece<T, kWidth> pieces[2] = {LoadPiece<kWidth>(from + first), LoadPiece<kWidth>(from + second)};
    if (turns) {
      const auto c = LoadPiece<kWidth>(&cos[angles][pair]), s = LoadPiece<kWidth>(&sin[angles][pair]);
      const auto turn = [&](int j, T& a, T& b) {
        const float x = ToFloat(a), y = ToFloat(b);
        a = FromFloat<T>(x * c.at[j] - y * s.at[j]);
        b = FromFloat<T>(y * c.at[j] + x * s.at[j]);
      };
      const auto nth = [&](int i) -> T& { return pieces[i / kWidth].at[i % kWidth]; };
      if (is_interleaved) {
        FD_UNROLL
        for (int j = 0; j < kWidth; ++j) turn(j, nth(2 * j), nth(2 * j + 1));
      } else {
        FD_UNROLL
        for (int j = 0; j < kWidth; ++j) turn(j, nth(j), nth(kWidth + j));
      }
    }
    StorePiece(to + first, pieces[0]);
    StorePiece(to + second, pieces[1]);
  }

  // An item is one KV head of one token, or the query heads that read it.
  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t token = item / 2 / heads(), head = item / 2 % heads(), size = head_size();
    const int64_t position = Clamp(positions[token], 0, cos.count - 1);
    if (item % 2 == 0) {
      for (int i = team.rank(); i < group * pairs_of_pieces; i += Team::kSize) {
        const int64_t at = (head * group + pairs_of_pieces.Quotient(i)) * size;
        MovePieces<kWidth>(pairs_of_pieces.Remainder(i), position, &q.As<const T>()[token][at],
                           &rotated.As<T>()[token][at]);
      }
      return;
    }
    const TokenRun run = RunWith(token);
    if (run.count == 0) return;
    const PagedHead paged = PlainHead(run.slot, head);
    const int64_t row = paged.RowOf(paged.length + token - run.first);
    for (int i = team.rank(); row >= 0 && i < 2 * pairs_of_pieces; i += Team::kSize) {
      const bool is_key = i < pairs_of_pieces;
      MovePieces<kWidth>(is_key ? i : i - pairs_of_pieces, is_key ? position : -1,
                         &(is_key ? k : v).template As<const T>()[token][head * size],
                         (is_key ? keys : values).template Flat<T>()[row].data);
    }
  }

  void Run(const Device& device) const {
    CheckPlain();
    if (k.width != heads() * head_size()) {
      throw ArgumentError("k", "H * D = " + std::to_string(heads() * head_size()) + " columns",
                          std::to_string(k.width));
    }
    if (2 * cos.width > head_size()) {
      throw ArgumentError("cos", "at most D / 2 = " + std::to_string(head_size() / 2) + " columns",
                          std::to_string(cos.width));
    }
    if (cos.count == 0 && q.count > 0) throw ArgumentError("cos", "at least one row", "none");
    RopeAndCache op = *this;
    op.group = GroupOf(q.width);
    const bool are_wide = HaveWidePieces(q, k, v, cos, sin, keys.Flat(), values.Flat());
    op.pairs_of_pieces = Divisor(CeilDiv(head_size(), 2 * (are_wide ? kWidePiece : 1)));
    DispatchPieces(q.dtype, are_wide, [&](auto zero, auto width) {
      ForEachInTeams<32>(device, 2 * q.count * heads(), 8 * (op.group + 2) * head_size(),
                         Typed<RopeAndCache, decltype(zero), width()>{op});
    });
  }
};

PD_BUILD_STATIC_OP(rope_and_cache, RopeAndCache)
    .Doc(R"(Rotate a packed batch's queries and keys, and append the keys and values to a paged cache.

A slot's token i goes to place `cache_lens + i` of each head, whatever its position. The lengths are left as they
are, for `paged_attention`. A token whose place has no block in the pool is not stored.)")
    .Arg("q", &RopeAndCache::q, "[T, C]", "The query heads side by side. C is a multiple of E.")
    .Arg("k", &RopeAndCache::k, "[T, E]", "E is H * D.")
    .Arg("v", &RopeAndCache::v, "[T, E]")
    .Arg("positions", &RopeAndCache::positions, "[>=T]",
         "Each token's row of `cos` and `sin`, clamped to them.")
    .Arg("cos", &RopeAndCache::cos, "[N, R]",
         "One column for each pair. Channels from 2 * R on are not rotated.")
    .Arg("sin", &RopeAndCache::sin, "[N, R]")
    .Arg("cu_seqlens_q", &RopeAndCache::starts, "[B+1]", kStartsMeaning)
    .With(DeclarePlainCache<RopeAndCache, true>)
    .Arg("interleaved", &RopeAndCache::is_interleaved, "",
         "Pair j is channels 2j and 2j + 1, as in ERNIE, and not j and j + R, as in Llama and Qwen.")
    .StartsKeywords()
    .Result("rotated_q", &RopeAndCache::rotated, "[T, C]");

struct QuantizeCache : PlainCache<const AnyFloat>, PackedCache<int32_t, AnyFloat> {
  int64_t teams_per_head;

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t slot = item / teams_per_head / heads(), head = item / teams_per_head % heads();
    const PagedHead from = PlainHead(slot, head), to = PackedHead(slot, head);
    const int64_t key_groups = head_size() / kGroupChannels, groups = 2 * key_groups;
    for (int64_t i = item % teams_per_head * Team::kSize + team.rank(); i < from.length * groups;
         i += teams_per_head * Team::kSize) {
      const int64_t token = i / groups, group = i % groups;
      const int64_t source = from.RowOf(token), target = to.RowOf(to.length + token);
      if (target < 0) continue;
      const Rows<const T> pool = (group < key_groups ? keys : values).template Flat<const T>();
      PackGroup(source < 0 ? nullptr : &pool[source][group % key_groups * kGroupChannels],
                CodesOf(target, group), RangeOf<T>(target, group));
    }
  }

  void Run(const Device& device) const {
    CheckPlain();
    CheckPacked(head_size());
    // The lengths are not known here. Enough teams to fill a GPU share each head's tokens.
    const int64_t all_heads = tables.count * heads(), capacity = tables.width * keys.rows;
    QuantizeCache op = *this;
    op.teams_per_head = device.is_gpu() ? Clamp(4096 / Max(all_heads, 1), 1, capacity / 8) : 1;
    ApplyInWarps(device, all_heads * op.teams_per_head, 8 * capacity * head_size(), op);
  }
};

PD_BUILD_STATIC_OP(quantize_cache, QuantizeCache)
    .Doc(R"(Append each head's first `cache_lens` tokens to its packed ones, at 4 bits a number.

Each run of 64 channels gets `scale = (max - min) / 15` and the codes `round((x - min) / scale)`. Tokens that are
already packed, and both lengths, are left as they are. D must be a multiple of 64.)")
    .With(DeclarePlainCache<QuantizeCache, false>)
    .With(DeclarePackedCache<QuantizeCache>);

struct ReadCache : PlainCache<const AnyFloat>, PackedCache<const int32_t, const AnyFloat> {
  int64_t length;
  TypedCube<AnyFloat> dense_keys, dense_values;

  template <typename T, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t slot = item / length / heads(), head = item / length % heads(), token = item % length;
    const PagedHead packed = PackedHead(slot, head), plain = PlainHead(slot, head);
    const bool is_packed = token < packed.length;
    const int64_t later = token - packed.length, size = head_size();
    const int64_t row = is_packed ? packed.RowOf(token) : later < plain.length ? plain.RowOf(later) : -1;
    for (int64_t i = team.rank(); i < 2 * size; i += Team::kSize) {
      const bool is_key = i < size;
      const int64_t channel = is_key ? i : i - size, group = i / kGroupChannels;
      T number{};
      if (row >= 0) {
        number = is_packed ? Restored(CodesOf(row, group), RangeOf<const T>(row, group), i % kGroupChannels)
                           : (is_key ? keys : values).template Flat<const T>()[row][channel];
      }
      (is_key ? dense_keys : dense_values).template Flat<T>()[item][channel] = number;
    }
  }

  int64_t AllHeads(const Device&) const {
    CheckPlain();
    CheckPacked(head_size());
    return tables.count * heads();
  }
  void Run(const Device& device) const {
    ApplyInWarps(device, dense_keys.count * length, 16 * head_size(), *this);
  }
};

PD_BUILD_STATIC_OP(read_cache, ReadCache)
    .Doc(R"(Copy each head's first tokens out of a paged cache, as attention sees them.

Packed tokens come first, restored as `scale * code + min`. Places past a head's length hold zeros.)")
    .With(DeclarePlainCache<ReadCache, false>)
    .Arg("length", &ReadCache::length, "N", "How many tokens to read.")
    .Range(0, 2 * kMaxHeadTokens)
    .With(DeclarePackedCache<ReadCache>)
    .Size("R", &ReadCache::AllHeads)
    .Result("keys", &ReadCache::dense_keys, "[R, N, D]", "R is B * H.")
    .Result("values", &ReadCache::dense_values, "[R, N, D]");

}  // namespace
}  // namespace fd
