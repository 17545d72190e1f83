// A grouped GEMM on fp8 rows and weights.
#include "gemm/scaled_mm.h"

#include "experts/sorted_rows.h"

namespace fd {
namespace {

struct GroupedScaledMm : ScaledMm {
  Span<const int64_t> sums;
  int64_t expected_rows;

  bool is_masked() const { return a.omitted_axes == 0; }

  // The scales of masked rows, as those of one matrix.
  TensorArgument RowScales(const Device& device) const {
    TensorArgument scales("a_scales", a_scales);
    if (!is_masked() && scales.layout.rank < 3) return scales;
    const Strided given = scales.layout;
    if (given.rank != 3 || given.sizes[0] != a.sizes[0] || given.sizes[1] != a.sizes[1])
      throw ArgumentError("a_scales", "a row for each row of 'a', with the same axes", scales.ShapeText());
    scales.layout = {2, {given.sizes[0] * given.sizes[1], given.sizes[2]}};
    scales.layout.SetContiguousStrides();
    if (scales.data && !given.IsContiguous())
      scales.data = ContiguousCopy(device, scales.data, given, scales.dtype);
    return scales;
  }

  void Run(const Device& device) const {
    if (is_masked() && a.sizes[0] != sums.size) {
      throw ArgumentError("a", "shape [R, K], or [E, R, K] with E = " + std::to_string(sums.size),
                          "a first axis of " + std::to_string(a.sizes[0]));
    }
    GemmJob job = JobFor(3, {"b_scales", b_scales});
    SetRowScales(job, RowScales(device));
    if (!c.data) return;
    const int tile_rows =
        TileRowsFor(device, job.weight, expected_rows > 0 ? Min(expected_rows, job.x.count) : job.x.count);
    job.tiles = TilesOfSortedRows(device, sums, is_masked() ? a.sizes[1] : 0, tile_rows, job.out);
    Gemm(device, job);
  }
};

PD_BUILD_STATIC_OP(grouped_scaled_mm, GroupedScaledMm)
    .Doc(R"(Apply `cutlass_scaled_mm` to each expert's rows, with that expert's weight.

With two axes, `a` has rows that are sorted by expert. With three, each expert has R rows to itself, and uses only the
first few. Its later ones are neither used nor written.)")
    .Arg("c", &GroupedScaledMm::c, "[X?, R, N]", "The results.")
    .Arg("a", &GroupedScaledMm::a, "[X?, R, K]")
    .Arg("b", &GroupedScaledMm::b, "[E, N, K]")
    .Arg("a_scales", &GroupedScaledMm::a_scales, "[Y?, S?, G]",
         "For each row of `a`, one scale or one for each block. It may have any strides.")
    .WithAnyStrides()
    .Arg("b_scales", &GroupedScaledMm::b_scales, "[F?, P?, H]",
         "[E], [E, N], or [E, N / 128, K / 128] in blocks.")
    .WithAnyStrides()
    .Arg("rows_of_experts", &GroupedScaledMm::sums, "[E]",
         "Where each expert's sorted rows end, and later rows get zeros. With three axes, it has each "
         "expert's count.")
    .Arg("expected_rows", &GroupedScaledMm::expected_rows, "",
         "About how many rows are used in all, if it is not 0. It helps to choose a kernel.")
    .StartsKeywords();

}  // namespace
}  // namespace fd
