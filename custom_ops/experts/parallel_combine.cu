// Expert parallelism: each received token's weighted sum over this rank's experts.
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// A token has rows for few of its choices. So unlike in `moe_expert_reduce`, a warp finds those together, and
// each lane then sums several pieces.
struct ParallelCombine {
  static constexpr int kPiecesOfItem = 128;
  Rows<const AnyFloat> rows, bias;
  Span<const float> row_weights;
  Rows<const int32_t> row_of_expert, chosen;
  // The masked layout has these instead.
  TypedCube<const AnyFloat> stacks;
  Rows<const int32_t> row_of_choice;
  Rows<const float> weights;
  int64_t tokens;
  bool unread_flag;
  float unread_float;
  Rows<AnyFloat> out;
  int64_t items_of_token;  // Run sets it.

  FD_HD int64_t choices() const { return stacks.given ? row_of_choice.width : row_of_expert.count; }
  FD_HD int RowOf(int64_t token, int64_t choice) const {
    return stacks.given ? row_of_choice[token][choice] : row_of_expert[choice][token];
  }

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    constexpr int kPieces = kPiecesOfItem / Team::kSize, kStride = Team::kSize * kWidth;
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int64_t token = item / items_of_token;
    const int64_t column = ((item - token * items_of_token) * kPiecesOfItem + team.rank()) * kWidth;
    Piece<float, kWidth> sums[kPieces] = {};
    const auto add = [&](Span<const T> row, float weight) {
      Piece<T, kWidth> pieces[kPieces];
      FD_UNROLL
      for (int i = 0; i < kPieces; ++i)
        pieces[i] = LoadPiece<kWidth>(&row[Min(column + i * kStride, out.width - kWidth)]);
      FD_UNROLL
      for (int i = 0; i < kPieces; ++i) AddScaledTo(sums[i], ToFloats(pieces[i]), weight);
    };
    for (int64_t first = 0; first < choices(); first += Team::kSize) {
      const bool has_row =
          first + team.rank() < choices() && InRange(RowOf(token, first + team.rank()), rows.count);
      uint32_t with_rows = team.Reduce(uint32_t{has_row} << team.rank());
      for (int64_t choice = first; with_rows != 0; with_rows >>= 1, ++choice) {
        if (with_rows % 2 == 0) continue;
        const int row = RowOf(token, choice);
        add(rows.As<const T>()[row], stacks.given ? weights[token][choice] : row_weights[row]);
        if (bias.given && InRange(chosen[token][choice], bias.count))
          add(bias.As<const T>()[chosen[token][choice]], 1);
      }
    }
    FD_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (column + i * kStride < out.width) StoreFloats(&out.As<T>()[token][column + i * kStride], sums[i]);
    }
  }

  void Run(const Device& device) const {
    if (!out.data) return;
    ParallelCombine op = *this;
    if (stacks.given) op.rows = stacks.Flat();
    DispatchPieces(out.dtype, HaveWidePieces(op.rows, bias, out), [&](auto zero, auto width) {
      op.items_of_token = CeilDiv(out.width / width(), kPiecesOfItem);
      ForEachInTeams<32>(device, out.count * op.items_of_token, 32 * kPiecesOfItem,
                         Typed<ParallelCombine, decltype(zero), width()>{op});
    });
  }
};

PD_BUILD_STATIC_OP(ep_moe_expert_combine, ParallelCombine)
    .Doc(R"(Sum each token's rows by their weights, in float32 and in the order of the experts.

An index that is no row adds nothing, and a token without rows gets zeros.)")
    .Arg("ffn_out", &ParallelCombine::rows, "[R, H]")
    .Arg("expert_scales_float", &ParallelCombine::row_weights, "[>=R]", "Each row's weight.")
    .Arg("permute_indices_per_token", &ParallelCombine::row_of_expert, "[E, T]")
    .Arg("top_k_indices", &ParallelCombine::chosen, "[T, E]",
         "The row of the bias that goes with each index.")
    .Arg("down_proj_bias", &ParallelCombine::bias, "[F, H]",
         "It is added for each row without its weight, as in FastDeploy.")
    .OrNone()
    .Arg("norm_topk_prob", &ParallelCombine::unread_flag, "", "Not read, as in FastDeploy.")
    .Arg("routed_scaling_factor", &ParallelCombine::unread_float, "", "Not read, as in FastDeploy.")
    .Result("out", &ParallelCombine::out, "[T, H]");

PD_BUILD_STATIC_OP(depermute_prefill_combine, ParallelCombine)
    .Doc(
        "Like `ep_moe_expert_combine`, for the layout of `prefill_permute_to_masked_gemm`, in the order of "
        "the choices.")
    .Arg("x", &ParallelCombine::stacks, "[E, M, H]")
    .Arg("indice_map", &ParallelCombine::row_of_choice, "[>=T, K]", "Each choice's row among all E M.")
    .Arg("topk_weights", &ParallelCombine::weights, "[>=T, K]")
    .Arg("num_worst_tokens", &ParallelCombine::tokens, "T")
    .Range(0)
    .Result("depermuted_x", &ParallelCombine::out, "[T, H]");

}  // namespace
}  // namespace fd
