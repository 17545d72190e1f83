// Routing by softmax.
#include <cfloat>

#include "routing/selection.h"
#include "runtime/collectives.h"

namespace fd {
namespace {

template <typename Id>
struct SoftmaxTopK : SoftmaxChoice, Replicas {
  bool normalizes, is_fused;
  Rows<Id> chosen;

  // NaN has no chance, and infinities share all of it.
  static FD_HD float Tamed(float logit) { return logit == logit ? Min(logit, FLT_MAX) : -INFINITY; }

  template <int kOwn, typename Team>
  FD_HD void Route(const Team& team, int64_t token, Order* memory) const {
    const Span<const float> row = logits.Flat()[token];
    Candidates<kOwn, Team> candidates(team, experts(), memory);
    // Until the last pass, an order holds the bits of a number.
    float largest = -FLT_MAX, sum = 0;
    // The bias is needed only after the softmax. A lane asks for one line of it.
    if (tokens() <= kMostTokensToPrefetchBias) bias.Prefetch(32 * team.rank());
    candidates.Each([&](int expert, Order& bits, bool) {
      // A cast straight from memory would read single bytes.
      const float logit = row[expert];
      bits = BitCast<Order>(logit);
    });
    if (!skips_softmax) {
      candidates.Each([&](int, Order bits, bool) { largest = Max(largest, Tamed(BitCast<float>(bits))); });
      largest = ValueOf(candidates.Largest(OrderOf(largest)));
      candidates.Each([&](int, Order& bits, bool exists) {
        const float power = expf(Tamed(BitCast<float>(bits)) - largest);
        bits = BitCast<Order>(power);
        sum += exists ? power : 0;
      });
      sum = team.Reduce(sum);
    }
    const float inverse = sum > 0 ? 1 / sum : 1;
    candidates.Each([&](int expert, Order& order, bool exists) {
      const Order biased = OrderOf(BitCast<float>(order) * inverse + (bias.size > 0 ? bias[expert] : 0));
      order = exists ? biased : 0;
    });

    Id* const own_ids = chosen[token].data;
    candidates.Choose(top_k, own_ids);
    const auto weight_of = [&](int j) {
      const float logit = row[candidates.Chosen(j, own_ids)];
      return skips_softmax ? logit : expf(Tamed(logit) - largest) * inverse;
    };
    const float first_weight = weight_of(team.rank());
    const float total = normalizes ? SumChoices(team, top_k, first_weight, weight_of) : 0;
    for (int j = team.rank(); j < top_k; j += Team::kSize) {
      const float weight = j < Team::kSize ? first_weight : weight_of(j);
      weights[token][j] = total == 0 ? weight : weight / total;
      own_ids[j] = Assign(token, candidates.Chosen(j, own_ids));
    }
  }

  int64_t Tokens(const Device&) const {
    CheckChoices("gating_logits", experts(), "moe_topk", top_k);
    return tokens();
  }

  void Run(const Device& device) const {
    SoftmaxTopK op = *this;
    if (const auto fault = most ? Fault(experts()) : std::nullopt) {
      // FastDeploy reads the tables under these flags alone, so other callers may have none.
      if (normalizes && !is_fused) throw *fault;
      op.most = 0;
    }
    RouteTokens(device, op, tokens(), experts(), experts());
  }
};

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
