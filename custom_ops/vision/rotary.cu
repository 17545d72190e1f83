// The rotation of a vision encoder's heads.
#include "primitives/divisor.h"
#include "primitives/pieces.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// Half of a head of 72 has no pieces of eight.
constexpr int kQuad = 4;

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) AlignedPiece : Piece<T, kWidth> {};

struct SplitAndRotate {
  TypedCube<const AnyFloat> qkv;
  Span<const float> cos, sin;
  int64_t heads, size;
  TypedCube<AnyFloat> q, k, v;

  int64_t Tokens(const Device&) const {
    using std::to_string;
    if (size % 2 != 0) throw ArgumentError("head_dim", "an even number", to_string(size));
    if (qkv.width != 3 * heads * size)
      throw ArgumentError("qkv", "3 * num_heads * head_dim = " + to_string(3 * heads * size) + " columns",
                          to_string(qkv.width));
    const int64_t tokens = qkv.count * qkv.rows;
    if (tokens * heads * size / 2 > INT32_MAX)
      throw ArgumentError("qkv", "fewer than 2^32 numbers of queries", to_string(tokens * heads * size));
    for (const auto& [name, table] : {std::pair{"cos_emb", cos}, std::pair{"sin_emb", sin}}) {
      if (table.size < tokens * size)
        throw ArgumentError(name, "head_dim numbers for each of " + to_string(tokens) + " tokens",
                            to_string(table.size) + " in all");
    }
    return tokens;
  }

  void Run(const Device& device) const;
};

// An item is a piece of each half of a head, in the queries, keys and values.
template <typename T, int kWidth>
struct RotatePieces {
  using Numbers = AlignedPiece<T, kWidth>;
  SplitAndRotate op;
  Divisor pieces, heads;

  FD_HD void operator()(int64_t item) const {
    const int64_t head = pieces.Quotient(item), token = heads.Quotient(head), width = op.heads * op.size;
    const int64_t channel = pieces.Remainder(item) * kWidth, at = head * op.size + channel,
                  half = op.size / 2;
    const T* const from = op.qkv.Flat<const T>().data + 2 * token * width + at;
    Numbers halves[3][2];
    FD_UNROLL
    for (int i = 0; i < 6; ++i)
      halves[i / 2][i % 2] = *reinterpret_cast<const Numbers*>(from + i / 2 * width + i % 2 * half);
    const auto cos = LoadPiece<kWidth>(&op.cos[token * op.size + channel]),
               sin = LoadPiece<kWidth>(&op.sin[token * op.size + channel]);
    FD_UNROLL
    for (int i = 0; i < 2 * kWidth; ++i) {
      T &a = halves[i / kWidth][0].at[i % kWidth], &b = halves[i / kWidth][1].at[i % kWidth];
      const float x = ToFloat(a), y = ToFloat(b);
      a = FromFloat<T>(x * cos.at[i % kWidth] - y * sin.at[i % kWidth]);
      b = FromFloat<T>(y * cos.at[i % kWidth] + x * sin.at[i % kWidth]);
    }
    T* const results[] = {op.q.Flat<T>().data, op.k.Flat<T>().data, op.v.Flat<T>().data};
    FD_UNROLL
    for (int i = 0; i < 6; ++i)
      *reinterpret_cast<Numbers*>(results[i / 2] + at + i % 2 * half) = halves[i / 2][i % 2];
  }
};

void SplitAndRotate::Run(const Device& device) const {
  const bool are_wide = size % (2 * kQuad) == 0 && StartsAligned(qkv.data) && StartsAligned(cos.data) &&
                        StartsAligned(sin.data);
  DispatchPieces<kQuad>(qkv.dtype, are_wide, [&](auto zero, auto width) {
    const int pieces = size / 2 / width();
    ForEach(device, q.count * heads * pieces,
            RotatePieces<decltype(zero), width()>{*this, Divisor(pieces), Divisor(heads)});
  });
}

PD_BUILD_STATIC_OP(fused_neox_rope_embedding, SplitAndRotate)
    .Doc(
        "Split a vision encoder's heads, and rotate channels j and j + D / 2 of each query and key by their "
        "token's angle j.")
    .Arg("qkv", &SplitAndRotate::qkv, "[X?, Y, C]", "Each token's queries, keys and values.")
    .Arg("cos_emb", &SplitAndRotate::cos, "[A?, E?, F?, G]",
         "D numbers for each token, of which the first half are read.")
    .Arg("sin_emb", &SplitAndRotate::sin, "[I?, J?, K?, L]")
    .Arg("num_heads", &SplitAndRotate::heads, "H")
    .Range(1, 1 << 20)
    .Arg("head_dim", &SplitAndRotate::size, "D")
    .Range(2, 1 << 20)
    .Size("T", &SplitAndRotate::Tokens)
    .Result("q", &SplitAndRotate::q, "[T, H, D]", "T is X Y.")
    .Result("k", &SplitAndRotate::k, "[T, H, D]")
    .Result("v", &SplitAndRotate::v, "[T, H, D]");

}  // namespace
}  // namespace fd
