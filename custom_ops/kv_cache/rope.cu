// Rotary position embeddings, alone or with the write to a paged KV cache.
#include "kv_cache/paged.h"
#include "kv_cache/rotation.h"
#include "kv_cache/tuning.h"
#include "primitives/divisor.h"
#include "primitives/epsilon.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct Rotation {
  Span<const int64_t> positions;
  Rows<const float> cos, sin;
  bool is_interleaved;
  int64_t size;
  Divisor pairs_of_pieces;  // In a head.

  // Returns whether 16-byte loads can be used.
  bool Prepare(int64_t head_size, int64_t tokens, bool heads_are_wide) {
    if (2 * cos.width > head_size) {
      throw ArgumentError("cos", "at most D / 2 = " + std::to_string(head_size / 2) + " columns",
                          std::to_string(cos.width));
    }
    if (cos.count == 0 && tokens > 0) throw ArgumentError("cos", "at least one row", "none");
    const bool are_wide = heads_are_wide && head_size % kWidePiece == 0 && HaveWidePieces(cos, sin);
    size = head_size;
    pairs_of_pieces = Divisor(CeilDiv(size, 2 * (are_wide ? kWidePiece : 1)));
    return are_wide;
  }

  FD_HD int64_t PositionOf(int64_t token) const { return Clamp(positions[token], 0, cos.count - 1); }

  // Copies two pieces of a head. It rotates them by row `angles` of the tables, unless that is negative.
  template <int kWidth, typename T>
  FD_HD void MovePieces(int piece, int64_t angles, const T* from, T* to, const T* gains = nullptr,
                        float factor = 1) const {
    const int64_t row = Max(angles, 0);
    const Angles own{cos[row].data, sin[row].data, angles < 0 ? 0 : cos.width, is_interleaved};
    LoadRotated<T, kWidth>(from, size, piece, own, gains, factor).StoreIn(to);
  }
};

template <typename Op>
void DeclareAngles(Declare<Op>& op) {
  op.Arg("positions", &Op::positions, "[>=T]", "Each token's row of `cos` and `sin`, clamped to them.")
      .Arg("cos", &Op::cos, "[N, R]", "One column for each pair. Channels from 2 * R on are not rotated.")
      .Arg("sin", &Op::sin, "[N, R]");
}

template <typename Op>
void DeclareStyle(Declare<Op>& op) {
  op.Arg("interleaved", &Op::is_interleaved, "",
         "Pair j is channels 2j and 2j + 1, as in ERNIE, and not j and j + R, as in Llama and Qwen.")
      .StartsKeywords();
}

struct ApplyRope : Rotation {
  Rows<const AnyFloat> heads;
  int64_t head_size;
  Rows<AnyFloat> rotated;

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t count = heads.width / size, token = item / count, at = item % count * size;
    for (int piece = team.rank(); piece < pairs_of_pieces; piece += Team::kSize) {
      MovePieces<kWidth>(piece, PositionOf(token), &heads.As<const T>()[token][at],
                         &rotated.As<T>()[token][at]);
    }
  }

  void Run(const Device& device) const {
    if (heads.width % head_size != 0) {
      throw ArgumentError("x", "a multiple of head_size = " + std::to_string(head_size) + " columns",
                          std::to_string(heads.width));
    }
    ApplyRope op = *this;
    DispatchPieces(
        heads.dtype, op.Prepare(head_size, heads.count, HaveWidePieces(heads)), [&](auto zero, auto width) {
          ForEachInTeams<kLanesPerRotatedHead>(device, heads.count * (heads.width / head_size),
                                               16 * head_size, Typed<ApplyRope, decltype(zero), width()>{op});
        });
  }
};

PD_BUILD_STATIC_OP(apply_rope, ApplyRope)
    .Doc("Rotate each token's heads as `rope_and_cache` does, without a cache.")
    .Arg("x", &ApplyRope::heads, "[T, C]", "The heads side by side.")
    .With(DeclareAngles)
    .Arg("head_size", &ApplyRope::head_size, "", "D, a divisor of C.")
    .Range(1, kMaxHeadTokens)
    .With(DeclareStyle)
    .Result("rotated", &ApplyRope::rotated, "[T, C]");

struct RopeAndCache : RaggedBatch, PlainCache<AnyFloat>, Rotation {
  Rows<const AnyFloat> k, v;
  Span<const AnyFloat> q_norm, k_norm;
  float epsilon;
  Rows<AnyFloat> rotated;
  bool starts_early;
  int group;

  // The row of the pools that gets the token, or -1.
  FD_HD int64_t PlaceOf(int64_t token, int64_t head) const {
    const TokenRun run = RunWith(token);
    if (run.count == 0) return -1;
    const PagedHead paged = PlainHead(run.slot, head);
    return paged.RowOf(paged.length + token - run.first);
  }

  // An item is one KV head of one token, or the query heads that read it.
  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t token = item / 2 / heads(), head = item / 2 % heads();
    const int64_t position = PositionOf(token), row = item % 2 == 0 ? -1 : PlaceOf(token, head);
#ifdef __CUDA_ARCH__
    AwaitPreviousKernel();
#endif
    if (item % 2 == 0) {
      for (int i = team.rank(); i < group * pairs_of_pieces; i += Team::kSize) {
        const int64_t at = (head * group + pairs_of_pieces.Quotient(i)) * size;
        MovePieces<kWidth>(pairs_of_pieces.Remainder(i), position, &q.As<const T>()[token][at],
                           &rotated.As<T>()[token][at]);
      }
    }
    for (int i = team.rank(); row >= 0 && i < 2 * pairs_of_pieces; i += Team::kSize) {
      const bool is_key = i < pairs_of_pieces;
      MovePieces<kWidth>(is_key ? i : i - pairs_of_pieces, is_key ? position : -1,
                         &(is_key ? k : v).template As<const T>()[token][head * size],
                         (is_key ? keys : values).template Flat<T>()[row].data);
    }
  }

  // With norms, an item is one head of queries, keys or values.
  template <typename T, int kWidth, typename Team>
  FD_HD void ApplyWithNorms(const Team& team, int64_t item) const {
    const int64_t query_heads = group * heads(), token = item / (query_heads + 2 * heads());
    const int64_t number = item - token * (query_heads + 2 * heads());
    const bool is_query = number < query_heads, is_value = number >= query_heads + heads();
    const int64_t head = is_query ? number : number - query_heads - is_value * heads();
    const int64_t position = PositionOf(token), row = is_query ? 0 : PlaceOf(token, head);
    const Span<const T> gains = (is_query ? q_norm : k_norm).template As<const T>();
    gains.Prefetch(team.rank() * kWidth);
    cos[position].Prefetch(team.rank() * kWidth);
    sin[position].Prefetch(team.rank() * kWidth);
#ifdef __CUDA_ARCH__
    AwaitPreviousKernel();
#endif
    if (row < 0) return;
    const T* const from = &(is_query ? q : is_value ? v : k).template As<const T>()[token][head * size];
    T* const to = is_query ? &rotated.As<T>()[token][head * size]
                           : (is_value ? values : keys).template Flat<T>()[row].data;
    const float factor = HeadNormFactor<kWidth>(team, from, size, epsilon);
    for (int piece = team.rank(); piece < pairs_of_pieces; piece += Team::kSize)
      MovePieces<kWidth>(piece, is_value ? -1 : position, from, to, is_value ? nullptr : gains.data, factor);
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__
template <typename T, int kWidth, bool kHasNorms>
struct RopeAndCacheKernel : StartsEarly {
  using Team = std::conditional_t<kHasNorms, LaneTeam<kLanesPerRotatedHead>, WarpTeam>;
  static constexpr int kThreads = kItemBlockThreads, kBlocksPerSm = 1;
  RopeAndCache op;
  int64_t items;

  FD_DEVICE void Run() const {
    if (!op.starts_early) AwaitPreviousKernel();
    TriggerDependentLaunch();
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / Team::kSize;
    if (item < items)
      kHasNorms ? op.ApplyWithNorms<T, kWidth>(Team{}, item) : op.Apply<T, kWidth>(Team{}, item);
  }

  void Start(const Device& device) const { Launch(device, {CeilDiv(items * Team::kSize, kThreads)}, *this); }
};
#endif

void RopeAndCache::Run([[maybe_unused]] const Device& device) const {
  CheckPlain();
  if (k.width != heads() * head_size()) {
    throw ArgumentError("k", "H * D = " + std::to_string(heads() * head_size()) + " columns",
                        std::to_string(k.width));
  }
  if (q_norm.given != k_norm.given) {
    throw ArgumentError(q_norm.given ? "k_norm_weight" : "q_norm_weight",
                        "a tensor, since the other norm is given", "None");
  }
  RopeAndCache op = *this;
  op.group = GroupOf(q.width);
  const bool are_wide = op.Prepare(head_size(), q.count,
                                   HaveWidePieces(q, k, v, keys.Flat(), values.Flat()) &&
                                       StartsAligned(q_norm.data) && StartsAligned(k_norm.data));
  const int64_t items = q.count * heads() * (q_norm.given ? op.group + 2 : 2);
  DispatchPieces(q.dtype, are_wide, [&](auto zero, auto width) {
    using T = decltype(zero);
#ifdef __CUDACC__
    if (device.is_gpu() && q_norm.given)
      return RopeAndCacheKernel<T, width(), true>{{}, op, items}.Start(device);
    if (device.is_gpu()) return RopeAndCacheKernel<T, width(), false>{{}, op, items}.Start(device);
#endif
    if (q_norm.given) {
      return ParallelFor(items, 16 * head_size(),
                         [&](int64_t item) { op.ApplyWithNorms<T, width()>(SoloTeam{}, item); });
    }
    ParallelFor(items, 8 * (op.group + 2) * head_size(),
                [&](int64_t item) { op.Apply<T, width()>(SoloTeam{}, item); });
  });
}

PD_BUILD_STATIC_OP(rope_and_cache, RopeAndCache)
    .Doc(R"(Rotate a packed batch's queries and keys, and append the keys and values to a paged cache.

A slot's token i goes to place `cache_lens + i` of each head, whatever its position. The lengths are left as they
are, for `paged_attention`. A token whose place has no block in the pool is not stored.)")
    .Arg("q", &RopeAndCache::q, "[T, C]", "The query heads side by side. C is a multiple of E.")
    .Arg("k", &RopeAndCache::k, "[T, E]", "E is H * D.")
    .Arg("v", &RopeAndCache::v, "[T, E]")
    .With(DeclareAngles)
    .Arg("cu_seqlens_q", &RopeAndCache::starts, "[B+1]", kStartsMeaning)
    .With(DeclarePlainCache<RopeAndCache, true>)
    .With(DeclareStyle)
    .Arg("starts_early", &RopeAndCache::starts_early, "", kStartsEarlyMeaning)
    .Arg("q_norm_weight", &RopeAndCache::q_norm, "[D]",
         "With these two, `rms_norm_per_head` comes before the rotation.")
    .OrNone()
    .Arg("k_norm_weight", &RopeAndCache::k_norm, "[D]")
    .OrNone()
    .With(DeclareEpsilon)
    .Result("rotated_q", &RopeAndCache::rotated, "[T, C]");

}  // namespace
}  // namespace fd
