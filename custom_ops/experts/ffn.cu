// The experts' MLPs, on rows that are already sorted by expert.
#include "experts/expert_mlp.h"
#include "routing/sort_by_expert.h"
#include "runtime/collectives.h"

namespace fd {
namespace {

constexpr int kPlanThreads = 256;

struct PlanTiles {
  Span<const int64_t> sums;
  int64_t capacity;  // If it is not 0, each expert has this many rows to itself, and `sums` has counts.
  Rows<char> out;    // In bytes.
  RowTiles tiles;

  FD_HD int EndOf(int64_t expert) const { return expert < 0 ? 0 : Clamp(sums[expert], 0, out.count); }
  FD_HD int RowsOf(int64_t expert) const {
    return capacity ? Clamp(sums[expert], 0, capacity) : Max(EndOf(expert) - EndOf(expert - 1), 0);
  }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int64_t count = ScanEach(
        team, sums.size, [&](int64_t expert) { return CeilDiv(RowsOf(expert), tiles.tile_rows); },
        [&](int64_t expert, int64_t first_tile, int64_t) {
          tiles.Add(SoloTeam{}, first_tile, expert, capacity ? expert * capacity : EndOf(expert - 1),
                    RowsOf(expert));
        });
    tiles.EndAt(team, count);
    if (capacity) return;
    for (int64_t i = EndOf(sums.size - 1) * out.width + team.rank(); i < out.count * out.width;
         i += Team::kSize)
      out.data[i] = 0;
  }
};

struct ExpertFfn : ExpertMlp {
  TypedCube<const AnyFloat> input;
  Span<const int64_t> sums;
  std::string_view quant_method, activation;
  bool is_masked;
  int64_t expected_rows, hadamard_block_size;
  TypedCube<AnyFloat> out;

  void Run(const Device& device) const {
    Check();
    if (is_masked ? input.count != sums.size : input.count != 1) {
      throw ArgumentError("permute_input",
                          is_masked ? "shape [E, C, H] with E = " + std::to_string(sums.size) +
                                          ", by 'used_in_ep_low_latency'"
                                    : "shape [R, H], without 'used_in_ep_low_latency'",
                          "a first axis of " + std::to_string(input.count));
    }
    if (!out.data) return;
    const Rows<const AnyFloat> x = input.Flat();
    CheckSortedCount("permute_input", x.count);
    const int tile_rows = TileRows(device, x, is_masked ? Min(expected_rows, x.count) : x.count);
    const int64_t most = is_masked ? sums.size * CeilDiv(input.rows, tile_rows)
                                   : RowTiles::MostFor(x.count, sums.size, tile_rows);
    const RowTiles tiles = RowTiles::InScratch(device, most, tile_rows);
    const Rows<char> bytes{reinterpret_cast<char*>(out.data), x.count, x.width * SizeOf(x.dtype)};
    ForEachInTeams<kPlanThreads>(device, 1, 0, PlanTiles{sums, is_masked ? input.rows : 0, bytes, tiles});
    ExpertMlp mlp = *this;
    mlp.gate = activation == "swigluoai" ? Gate::kClampedSwiglu : Gate::kSwiglu;
    mlp.Apply(device, x, {}, tiles, out.Flat());
  }
};

PD_BUILD_STATIC_OP(moe_expert_ffn, ExpertFfn)
    .Doc(R"(Run each expert's gated MLP on its rows.

With `y = x W1 + bias`, the result is `(silu(y[:I]) * y[I:]) W2`. Sums are in float32, and y, the activation and the result
are each rounded to the dtype. An expert without rows is not read. The tuned kernels need one 16-bit dtype, and H and I that
are multiples of 8.)")
    .Arg("permute_input", &ExpertFfn::input, "[X?, R, H]", "Rows sorted by expert.")
    .Arg("tokens_expert_prefix_sum", &ExpertFfn::sums, "[E]",
         "Where each expert's rows end. Later rows get zeros.")
    .With(DeclareExpertWeights<ExpertFfn>)
    .Arg("up_gate_proj_bias", &ExpertFfn::gate_up_bias, "[U?, V?, W]", "G numbers for each expert.")
    .OrNone()
    .Ignores("up_gate_proj_scale")
    .OrNone()
    .Ignores("down_proj_scale")
    .OrNone()
    .Ignores("down_proj_in_scale")
    .OrNone()
    .Ignores("expert_idx_per_token")
    .OrNone()
    .Arg("quant_method", &ExpertFfn::quant_method, "",
         "Those of packed weights are refused: `weight_only_int8`, `weight_only_int4`, `w4a8` and `w4afp8`.")
    .NoneOf("weight_only_int8, weight_only_int4, w4a8, w4afp8")
    .Arg("used_in_ep_low_latency", &ExpertFfn::is_masked, "",
         "The input is [E, R, H], and the sums are each expert's count. Its later rows are neither used nor "
         "written.")
    .Arg("estimate_total_token_nums", &ExpertFfn::expected_rows, "",
         "In that mode, it helps to choose a kernel.")
    .Arg("hadamard_block_size", &ExpertFfn::hadamard_block_size, "", "It has no effect.")
    .Arg("activation", &ExpertFfn::activation, "",
         "With `swigluoai`, gates g and their partners u alternate. The activation is then `g sigmoid(1.702 "
         "g) (u + 1)`, "
         "with g at most 7 and u from -7 to 7.")
    .OneOf("swiglu, swigluoai")
    .Result("out", &ExpertFfn::out, "[X?, R, H]");

FD_BUILD_FORM(moe_expert_ffn, in_scale)
    .Doc("It also takes the scales of fp8 rows.")
    .Ignores("up_proj_in_scale")
    .OrNone()
    .After("down_proj_weight");
FD_BUILD_FORM_LIKE(moe_expert_ffn, max_tokens, in_scale)
    .Doc("It also takes the eighth result of `moe_expert_dispatch`, which only packed weights need.")
    .Ignores("max_tokens_per_expert")
    .OrNone()
    .After("expert_idx_per_token");

}  // namespace
}  // namespace fd
