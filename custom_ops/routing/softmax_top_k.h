// Routing by softmax.
#pragma once

#include <cfloat>

#include "routing/selection.h"

namespace fd {

template <typename Id>
struct SoftmaxTopK : SoftmaxChoice, Replicas {
  bool normalizes, is_fused;
  Rows<Id> chosen;

  // NaN has no chance, and infinities share all of it.
  static FD_HD float Tamed(float logit) { return logit == logit ? Min(logit, FLT_MAX) : -INFINITY; }

  template <int kOwn, typename Team>
  FD_HD void Route(const Team& team, int64_t token, Order* memory) const {
    RouteRow<kOwn>(team, token, logits.Flat()[token], memory);
  }

  template <int kOwn, typename Team>
  FD_HD void RouteRow(const Team& team, int64_t token, Span<const float> row, Order* memory) const {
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

}  // namespace fd
