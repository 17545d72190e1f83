#include "routing/softmax_top_k.h"

namespace fd {
namespace {

using TopKSelect = SoftmaxTopK<int64_t>;

PD_BUILD_STATIC_OP(moe_topk_select, TopKSelect)
    .Doc(R"(Choose each token's experts: those with the largest `softmax(logits) + bias`, the lower on ties.

A NaN logit has probability 0. A row without any other still gets distinct experts, with weights of 0.)")
    .Arg("gating_logits", &TopKSelect::logits, "[A?, S, E]")
    .Arg("bias", &TopKSelect::bias, "[1?, E]", "It affects the choice, and not the weights.")
    .OrNone()
    .Arg("moe_topk", &TopKSelect::top_k, "K")
    .Range(1)
    .Arg("apply_norm_weight", &TopKSelect::normalizes, "", "Divide a token's weights by their sum.")
    .Arg("enable_softmax_top_k_fused", &TopKSelect::is_fused, "", "It has no effect.")
    .Size("T", &TopKSelect::Tokens)
    .Result("topk_ids", &TopKSelect::chosen, "[T, K]", "The best first. T is A S.")
    .Result("topk_weights", &TopKSelect::weights, "[T, K]", "Their probabilities.");

FD_BUILD_OP_LIKE(moe_redundant_topk_select, moe_topk_select)
    .Doc(R"(Like `moe_topk_select`, but give a replica of each chosen expert, and count the choices.

Token t gets replica t modulo the expert's number. Tables that are too small are refused if `apply_norm_weight` is true
and `enable_softmax_top_k_fused` false. Under other flags they are left out, as FastDeploy leaves out any.)")
    .With(DeclareReplicaTables<TopKSelect>)
    .With(DeclareMostReplicas<TopKSelect>)
    .Takes(
        "gating_logits, expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list, "
        "bias, "
        "moe_topk, apply_norm_weight, enable_softmax_top_k_fused, redundant_ep_rank_num_plus_one");

}  // namespace

void ChooseExperts(const Device& device, const SoftmaxChoice& choice, int32_t* ids) {
  SoftmaxTopK<int32_t>{choice, {}, false, false, {ids, choice.tokens(), choice.top_k, choice.top_k}}.Run(
      device);
}

}  // namespace fd
