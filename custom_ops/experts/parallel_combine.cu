// Expert parallelism: each received token's weighted sum over this rank's experts.
#include "experts/placement.h"

namespace fd {
namespace {

struct ParallelCombine {
  Rows<const AnyFloat> rows, bias;
  Span<const float> row_weights;
  Rows<const int32_t> row_of_expert, chosen;
  bool unread_flag;
  float unread_float;
  Rows<AnyFloat> out;
  // Run makes these. A token has few of the experts, so its choices are first put at the front.
  Rows<int32_t> row_of_choice, ids;
  Rows<float> weights;
  int32_t* counts;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t token) const {
    const int count = ScanEach(
        team, row_of_expert.count,
        [&](int64_t expert) { return int{InRange(row_of_expert[expert][token], rows.count)}; },
        [&](int64_t expert, int choice, int has_row) {
          if (!has_row) return;
          const int row = row_of_expert[expert][token];
          row_of_choice[choice][token] = row;
          ids[token][choice] = chosen[token][expert] < 0 ? INT32_MAX : chosen[token][expert];
          weights[token][choice] = row_weights[row];
        });
    if (team.rank() == 0) counts[token] = count;
  }

  void Run(const Device& device) const {
    if (!out.data) return;
    const int64_t tokens = chosen.count, experts = chosen.width, size = tokens * experts;
    int32_t* const numbers = device.Scratch<int32_t>(3 * size + tokens).data;
    ParallelCombine op = *this;
    op.row_of_choice = {numbers, experts, tokens, tokens};
    op.ids = {numbers + size, tokens, experts, experts};
    op.weights = {reinterpret_cast<float*>(numbers + 2 * size), tokens, experts, experts};
    op.counts = numbers + 3 * size;
    ForEachInTeams<32>(device, tokens, 16 * experts, op);
    Reduction reduction{rows,
                        op.weights.As<const float>(),
                        op.row_of_choice.As<const int32_t>(),
                        op.ids.As<const int32_t>(),
                        bias,
                        false,
                        1,
                        out};
    reduction.choice_counts = op.counts;
    reduction.adds_whole_bias = true;
    reduction.Run(device);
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

struct MaskedCombine {
  TypedCube<const AnyFloat> stacks;
  Rows<const int32_t> row_of_choice;
  Rows<const float> weights;
  int64_t tokens;
  Rows<AnyFloat> out;

  void Run(const Device& device) const {
    Reduction reduction{stacks.Flat(), weights, {}, row_of_choice, {}, false, 1, out};
    reduction.ids_are_rows = true;
    reduction.Run(device);
  }
};

PD_BUILD_STATIC_OP(depermute_prefill_combine, MaskedCombine)
    .Doc(
        "Like `ep_moe_expert_combine`, for the layout of `prefill_permute_to_masked_gemm`, in the order of "
        "the choices.")
    .Arg("x", &MaskedCombine::stacks, "[E, M, H]")
    .Arg("indice_map", &MaskedCombine::row_of_choice, "[>=T, K]", "Each choice's row among all E M.")
    .Arg("topk_weights", &MaskedCombine::weights, "[>=T, K]")
    .Arg("num_worst_tokens", &MaskedCombine::tokens, "T")
    .Range(0)
    .Result("depermuted_x", &MaskedCombine::out, "[T, H]");

}  // namespace
}  // namespace fd
