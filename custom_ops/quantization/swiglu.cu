// SwiGLU on the rows that each expert has received.
#include "quantization/masked_rows.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct MaskedSwiglu : MaskedRows {
  TypedCube<AnyFloat> out;

  int64_t Width(const Device&) const {
    CheckWidth("x");
    return width();
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    ForRowsOf(item, [&](int64_t expert, int64_t row, int64_t part) {
      const int64_t end = Min((part + 1) * kLanesPerRun * kWidth, out.width);
      for (int64_t at = (part * kLanesPerRun + team.rank()) * kWidth; at < end; at += Team::kSize * kWidth)
        StoreFloats(&out.Flat<T>()[expert * out.rows + row][at], Load<T, kWidth>(expert, row, at));
    });
  }

  void Run(const Device& device) const {
    if (!out.data) return;
    DispatchPieces(out.dtype, HaveWidePieces(input.Flat(), out.Flat()), [&](auto zero, auto piece) {
      Typed<MaskedSwiglu, decltype(zero), piece()> body{*this};
      const int64_t items = body.op.PlanItems("x", CeilDiv(out.width, kLanesPerRun * piece()), kLanesPerRun);
      ForEachInTeams<kLanesPerRun>(device, items, 32 * kLanesPerRun * piece(), body);
    });
  }
};

PD_BUILD_STATIC_OP(group_swiglu_with_masked, MaskedSwiglu)
    .Doc("Apply `gated_silu` to the rows that each expert has.")
    .Arg("x", &MaskedSwiglu::input, "[E, C, G]")
    .Arg("counts", &MaskedSwiglu::counts, "[E]", kCountsMeaning)
    .Sets(&MaskedSwiglu::is_gated)
    .Size("I", &MaskedSwiglu::Width)
    .Result("out", &MaskedSwiglu::out, "[E, C, I]", "I is G / 2.");

}  // namespace
}  // namespace fd
