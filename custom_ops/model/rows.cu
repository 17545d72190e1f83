// Looking up and adding whole rows: embeddings, biases and adapters.
#include "primitives/copy_rows.h"
#include "primitives/pieces.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

struct EmbeddingLookup {
  Span<const int64_t> ids;
  Rows<const AnyFloat> table;
  Rows<AnyFloat> out;

  struct Token {
    int64_t rows, index;
  };

  template <typename Team>
  FD_HD Token Locate(const Team&, int64_t index, bool) const {
    return {1, index};
  }
  FD_HD RowMove Move(const Token& token, int64_t) const {
    return {RowOrNull(out, token.index), RowOrNull(table, ids[token.index])};
  }

  void Run(const Device& device) const {
    if (out.width > 0) CopyRows(device, ids.size, ids.size, out.width * SizeOf(out.dtype), *this);
  }
};

PD_BUILD_STATIC_OP(embedding_lookup, EmbeddingLookup)
    .Doc("Copy each token's row of a table. An id outside the table gets zeros.")
    .Arg("ids", &EmbeddingLookup::ids, "[T]")
    .Arg("table", &EmbeddingLookup::table, "[V, H]")
    .Result("out", &EmbeddingLookup::out, "[T, H]");

template <typename T, int kWidth>
struct AddPiece {
  Rows<T> x;
  Rows<const T> addend;

  FD_HD void operator()(int64_t piece) const {
    const int64_t row = piece * kWidth / x.width, column = piece * kWidth % x.width;
    auto sum = LoadPiece<kWidth>(&x[row][column]);
    const auto other = LoadPiece<kWidth>(&OwnOrShared(addend, row)[column]);
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) sum.at[j] = FromFloat<T>(ToFloat(sum.at[j]) + ToFloat(other.at[j]));
    StorePiece(&x[row][column], sum);
  }
};

struct AddRows {
  Rows<AnyFloat> x;
  Rows<const AnyFloat> addend;

  void Run(const Device& device) const {
    if (addend.count != 1 && addend.count != x.count) {
      throw ArgumentError("addend", "one row, or as many as the " + std::to_string(x.count) + " of 'x'",
                          std::to_string(addend.count) + " rows");
    }
    DispatchPieces(x.dtype, HaveWidePieces(x, addend), [&](auto zero, auto width) {
      using T = decltype(zero);
      ForEach(device, x.count * x.width / width(), AddPiece<T, width()>{x.As<T>(), addend.As<const T>()});
    });
  }
};

PD_BUILD_STATIC_OP(add_rows, AddRows)
    .Doc("Add a bias to every row of a matrix, or another matrix to it, in float32.")
    .Arg("x", &AddRows::x, "[T, C]")
    .Arg("addend", &AddRows::addend, "[N?, C]", "One row for all, or a row for each.")
    .Returns("x");

}  // namespace
}  // namespace fd
