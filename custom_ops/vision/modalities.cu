// ERNIE-VL has experts for text and others for images, so it takes a batch's tokens apart and joins them
// again.
#include "primitives/copy_rows.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

enum Modality { kText, kImage };

// An item is a run of the tokens. Each counts those before it again, which costs less than a second kernel.
struct IndexModalities {
  static constexpr int kThreads = 1024, kMostRuns = 64;
  Span<const int32_t> kinds;
  Span<int32_t> text_rows, image_rows;
  int64_t run;

  // The images are counted in the upper half.
  FD_HD uint64_t CountOf(int64_t token) const {
    return (kinds[token] == kText) | uint64_t{kinds[token] == kImage} << 32;
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int64_t first = item * run;
    const uint64_t earlier = SumEach(team, first, [&](int64_t token) { return CountOf(token); });
    ScanEach(
        team, Min(run, kinds.size - first), [&](int64_t i) { return CountOf(first + i); },
        [&](int64_t i, uint64_t before, uint64_t own) {
          if (own == 1) text_rows[first + i] = static_cast<uint32_t>(earlier + before);
          if (own > 1) image_rows[first + i] = (earlier + before) >> 32;
        });
  }

  void Run(const Device& device) const {
    if (kinds.size > INT32_MAX)
      throw ArgumentError("token_type_ids", "fewer than 2^31 tokens", std::to_string(kinds.size));
    IndexModalities op = *this;
    op.run = Max(device.is_gpu() ? CeilDiv(kinds.size, kMostRuns) : kinds.size, int{kThreads});
    ForEachInTeams<kThreads>(device, CeilDiv(kinds.size, op.run), 0, op);
  }
};

PD_BUILD_STATIC_OP(text_image_index_out, IndexModalities)
    .Doc(
        "Give each token of text its rank among those, and each token of an image its rank. Other entries "
        "are kept.")
    .Arg("token_type_ids", &IndexModalities::kinds, "[T]", "0 is text, and 1 an image.")
    .Arg("text_input", &IndexModalities::text_rows, "[>=T]")
    .Arg("image_input", &IndexModalities::image_rows, "[>=T]");

struct MoveModalities {
  Rows<AnyFloat> mixed, text, images;
  Span<const int32_t> kinds, text_rows, image_rows;
  bool takes_apart;

  struct Token {
    void *mixed, *apart;
    int64_t rows = 1;
  };
  template <typename Team>
  FD_HD Token Locate(const Team&, int64_t token, bool) const {
    void *const as_text = RowOrNull(text, text_rows[token]), *const as_image =
                                                                 RowOrNull(images, image_rows[token]);
    const int kind = kinds[token];
    return {RowOrNull(mixed, token), kind == kText ? as_text : kind == kImage ? as_image : nullptr};
  }
  FD_HD RowMove Move(const Token& token, int64_t) const {
    return takes_apart ? MoveIfBothExist(token.apart, token.mixed)
                       : MoveIfBothExist(token.mixed, token.apart);
  }

  void Run(const Device& device) const {
    if (mixed.width > 0) CopyRows(device, mixed.count, mixed.count, mixed.width * SizeOf(mixed.dtype), *this);
  }
};

PD_BUILD_STATIC_OP(text_image_gather_scatter, MoveModalities)
    .Doc(R"(Copy each token's row to that of its modality, or back.

A token of another kind is skipped, and so is one whose index is no row.)")
    .Arg("input", &MoveModalities::mixed, "[T, H]")
    .Arg("text_input", &MoveModalities::text, "[U, H]")
    .Arg("image_input", &MoveModalities::images, "[V, H]")
    .Arg("token_type_ids", &MoveModalities::kinds, "[>=T]", "0 is text, and 1 an image.")
    .Arg("text_index", &MoveModalities::text_rows, "[>=T]", "From `text_image_index_out`.")
    .Arg("image_index", &MoveModalities::image_rows, "[>=T]")
    .Arg("is_scatter", &MoveModalities::takes_apart, "", "Copy from `input`, and not to it.")
    .Returns();

}  // namespace
}  // namespace fd
