// DeepSeek-V3's routing, which first chooses groups of experts.
#include "primitives/divisor.h"
#include "primitives/sigmoid.h"
#include "routing/selection.h"
#include "runtime/collectives.h"

namespace fd {
namespace {

struct GroupedTopK : Replicas {
  Rows<float> scores;
  Rows<const float> biased;
  int64_t groups, kept_groups, top_k;
  bool renormalizes;
  float factor;
  Rows<float> weights;
  Rows<int64_t> chosen;
  Divisor group_size;  // Run sets it.
  // With these, the scores and their biased values are made first.
  Rows<const AnyFloat> logits;
  Span<const float> bias;

  template <typename Team>
  FD_HD void MakeScores(const Team& team, int64_t token) const {
    const auto logit_at = [&](int expert) {
      if (logits.dtype == DType::kFloat32) return logits.As<const float>()[token][expert];
      if (logits.dtype == DType::kFloat16) return ToFloat(logits.As<const Half>()[token][expert]);
      return ToFloat(logits.As<const BFloat16>()[token][expert]);
    };
    constexpr int kInFlight = 8;
    for (int first = team.rank(); first < scores.width; first += kInFlight * Team::kSize) {
      float own[kInFlight], biases[kInFlight];
      FD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int expert = Min(first + i * Team::kSize, scores.width - 1);
        own[i] = logit_at(expert);
        biases[i] = bias[expert];
      }
      FD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const float score = TimesSigmoid(1, own[i]);
        scores[token].Set(first + i * Team::kSize, score);
        Span<float>{const_cast<float*>(biased[token].data), scores.width}.Set(first + i * Team::kSize,
                                                                              score + biases[i]);
      }
    }
    team.Sync();
  }

  static FD_HD float Finite(float value) { return fabsf(value) < INFINITY ? value : -INFINITY; }

  // The sum of the group's two largest values, or the value of a group of one.
  FD_HD float ScoreOf(const float* group) const {
    float first = -INFINITY, second = -INFINITY;
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
    for (int i = 0; i < group_size; ++i) {
      const float value = Finite(group[i]);
      second = Max(second, Min(first, value));
      first = Max(first, value);
    }
    return group_size == 1 ? first : first + second;
  }

  // Drops the experts outside the best groups. Returns whether enough groups have a finite score.
  template <int kOwn, typename Team>
  FD_HD bool KeepBestGroups(const Team& team, const float* row, Candidates<kOwn, Team>& experts,
                            Order* memory) const {
    if (groups == 1) {
      int finite = 0;
      experts.Each([&](int, Order order, bool) { finite += order > OrderOf(-INFINITY); });
      return team.Reduce(finite) >= Min(int{group_size}, 2);
    }
    Candidates<Min(kOwn, 1), Team> own(team, groups, memory);
    const bool has_register_groups = kOwn > 0 && group_size == Team::kSize;
    const Order of_own_group = has_register_groups ? ScoreRegisters(team, experts) : 0;
    own.Each([&](int group, Order& order, bool exists) {
      order = !exists ? 0 : has_register_groups ? of_own_group : OrderOf(ScoreOf(row + group * group_size));
    });
    const Order last = own.Choose(kept_groups, memory + groups);
    // With the orders in registers, there is a lane for each group.
    uint32_t kept = 0;
    if constexpr (kOwn > 0) {
      own.Each([&](int group, Order order, bool exists) { kept = uint32_t{exists && order == 0} << group; });
#ifdef __CUDA_ARCH__
      kept = __reduce_or_sync(kAllLanes, kept);
#endif
    }
    team.Sync();
    experts.Each([&](int expert, Order& order, bool) {
      const int group = group_size.Quotient(expert);
      order = (kOwn > 0 ? kept >> group & 1 : memory[group] == 0) ? order : 0;
    });
    return ValueOf(last) > -INFINITY;
  }

  // If each register is a group, lane g gets the order of group g's score.
  template <int kOwn, typename Team>
  static FD_HD Order ScoreRegisters(const Team& team, Candidates<kOwn, Team>& experts) {
    Order first = 0, second = 0;
#ifdef __CUDA_ARCH__
    int group = 0;
    experts.Each([&](int, Order order, bool) {
      const Order best = experts.Largest(order), next = experts.Largest(order == best ? 0 : order);
      const bool is_tied = __popc(__ballot_sync(kAllLanes, order == best)) > 1;
      if (group++ == team.rank()) {
        first = best;
        second = is_tied ? best : next;
      }
    });
#endif
    return OrderOf(ValueOf(first) + ValueOf(second));
  }

  template <int kOwn, typename Team>
  FD_HD void Route(const Team& team, int64_t token, Order* memory) const {
    if (logits.given) MakeScores(team, token);
    const Span<float> own_scores = scores[token];
    int64_t* const own_ids = chosen[token].data;
    Candidates<kOwn, Team> experts(team, scores.width, memory);
    experts.Each([&](int expert, Order& order, bool exists) {
      if (expert % 32 == 0) own_scores.Prefetch(expert);
      const Order own = OrderOf(Finite(biased[token][expert]));
      order = exists ? own : 0;
    });
    if (!KeepBestGroups(team, biased[token].data, experts, memory + scores.width)) {
      for (int j = team.rank(); j < top_k; j += Team::kSize) {
        weights[token][j] = 1.0f / top_k;
        own_ids[j] = Assign(token, j);
      }
      return;
    }
    experts.Choose(top_k, own_ids);
    const auto score_of = [&](int j) { return own_scores[experts.Chosen(j, own_ids)]; };
    const float first_score = score_of(team.rank());
    const float total = renormalizes ? SumChoices(team, top_k, first_score, score_of) + 1e-20f : 1;
    const float first_weight = first_score / total * factor;
    for (int j = team.rank(); j < top_k; j += Team::kSize)
      weights[token][j] = j < Team::kSize ? first_weight : score_of(j) / total * factor;
    team.Sync();
    experts.Each([&](int expert, Order, bool exists) {
      if (exists) own_scores[expert] = 0;
    });
    team.Sync();
    for (int j = team.rank(); j < top_k; j += Team::kSize) {
      const int expert = experts.Chosen(j, own_ids);
      own_scores[expert] = j < Team::kSize ? first_weight : weights[token][j];
      own_ids[j] = Assign(token, expert);
    }
  }

  int64_t Choices(const Device&) const {
    const auto text = [](int64_t number) { return std::to_string(number); };
    const char* const source = logits.given ? "gating_output" : "scores";
    const int64_t experts = logits.given ? logits.width : scores.width;
    CheckChoices(source, experts, "topk", top_k);
    if (experts % groups != 0)
      throw ArgumentError("n_group", "a divisor of the " + text(experts) + " experts of '" + source + "'",
                          text(groups));
    if (kept_groups > groups)
      throw ArgumentError("topk_group", "at most 'n_group' = " + text(groups), text(kept_groups));
    if (const int64_t kept = experts / groups * kept_groups; top_k > kept)
      throw ArgumentError("topk", "at most the " + text(kept) + " experts of the kept groups", text(top_k));
    if (const auto fault = most ? Fault(scores.width) : std::nullopt) throw *fault;
    return top_k;
  }

  void Run(const Device& device) const {
    GroupedTopK op = *this;
    op.group_size = Divisor(scores.width / groups);
    if (logits.given)
      op.biased = {device.Scratch<float>(scores.count * scores.width).data, scores.count, scores.width,
                   scores.width};
    RouteTokens(device, op, scores.count, scores.width, scores.width + 2 * groups, groups <= 32);
  }
};

PD_BUILD_STATIC_OP(noaux_tc, GroupedTopK)
    .Doc(R"(Choose each token's experts from its best groups, as DeepSeek-V3 does.

A group's score is the sum of its two largest biased values, and one that is not finite counts as minus infinity. Ties go
to the lower group or expert. If too few groups have a finite score, the token gets the first K experts with weights of
1 / K, and its `scores` stay.)")
    .Arg("scores", &GroupedTopK::scores, "[T, E]",
         "It gets the weights at the chosen experts, and 0 elsewhere.")
    .Arg("scores_with_bias", &GroupedTopK::biased, "[T, E]", "What the choice goes by.")
    .Arg("n_group", &GroupedTopK::groups, "", "The experts form this many equal runs.")
    .Range(1)
    .Arg("topk_group", &GroupedTopK::kept_groups)
    .Range(1)
    .Arg("topk", &GroupedTopK::top_k, "K")
    .Range(1)
    .Arg("renormalize", &GroupedTopK::renormalizes, "", "Divide the chosen scores by their sum plus 1e-20.")
    .Arg("routed_scaling_factor", &GroupedTopK::factor, "", "It then multiplies them.")
    .Size("K", &GroupedTopK::Choices)
    .ResultFrom("scores", "sparse_scores", "`scores` itself.")
    .Result("topk_weights", &GroupedTopK::weights, "[T, K]")
    .Result("topk_ids", &GroupedTopK::chosen, "[T, K]", "The best first.");

FD_BUILD_OP_LIKE(grouped_topk, noaux_tc)
    .Doc("Like `noaux_tc`, with the sigmoids of the logits as scores, and those plus the bias to choose by.")
    .Arg("gating_output", &GroupedTopK::logits, "[T, E]")
    .InPlaceOf("scores")
    .Arg("e_score_correction_bias", &GroupedTopK::bias, "[1?, E]")
    .InPlaceOf("scores_with_bias")
    .Result("sparse_scores", &GroupedTopK::scores, "[T, E]",
            "The weights at the chosen experts, and 0 elsewhere.");

FD_BUILD_OP_LIKE(noaux_tc_redundant, noaux_tc)
    .Doc("Like `noaux_tc`, with the replicas and counts of `moe_redundant_topk_select`.")
    .With(DeclareReplicaTables<GroupedTopK>)
    .With(DeclareMostReplicas<GroupedTopK>)
    .Takes(
        "scores, scores_with_bias, expert_id_to_ep_rank_array, expert_in_rank_num_list, "
        "tokens_per_expert_stats_list, "
        "n_group, topk_group, topk, renormalize, routed_scaling_factor, redundant_ep_rank_num_plus_one");
FD_BUILD_FORM(noaux_tc_redundant, returns_stats)
    .Doc("It has a fourth result.")
    .ResultFrom("tokens_per_expert_stats_list", "stats", "`tokens_per_expert_stats_list` itself.");

}  // namespace
}  // namespace fd
