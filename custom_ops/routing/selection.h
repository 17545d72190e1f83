// Choosing each token's experts: the largest first, and the lower expert on ties.
#pragma once

#include <cmath>

#include "primitives/atomics.h"
#include "primitives/order.h"
#include "routing/tuning.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {

// A sort counts them all in shared memory.
constexpr int kMostExperts = 8192;

inline void CheckChoices(const char* argument, int64_t experts, const char* count_argument, int64_t count) {
  if (experts > kMostExperts)
    throw ArgumentError(argument, "at most " + std::to_string(kMostExperts) + " experts",
                        std::to_string(experts));
  if (count > experts) {
    throw ArgumentError(count_argument,
                        "at most the " + std::to_string(experts) + " experts of '" + argument + "'",
                        std::to_string(count));
  }
}

// Redundant experts: a busy one has several replicas, which take turns by token.
struct Replicas {
  Array<const int32_t> ids;
  Span<const int32_t> counts;
  Span<int32_t> loads;
  int64_t most;  // 0 without replicas.

  FD_HD int64_t Assign(int64_t token, int expert) const {
    if (most == 0) return expert;
    AtomicIncrement(loads[expert]);
    const uint32_t count = Clamp(counts[expert], 1, most);
    return ids.data[expert * most + static_cast<uint32_t>(token) % count];
  }

  // The first table that is too small for this many experts, if any.
  std::optional<ArgumentError> Fault(int64_t experts) const {
    const auto text = [](int64_t size) { return std::to_string(size); };
    const auto [rows, width] = std::pair{ids.sizes[0], ids.sizes[1]};
    if (rows * width < experts * most || (rows > 1 && width != most)) {
      return ArgumentError(
          "expert_id_to_ep_rank_array",
          "shape [" + text(experts) + ", " + text(most) + "], by 'redundant_ep_rank_num_plus_one'",
          "[" + (rows == 1 ? "" : text(rows) + ", ") + text(width) + "]");
    }
    const std::string expected = "an entry for each of " + text(experts) + " experts";
    if (counts.size < experts) return ArgumentError("expert_in_rank_num_list", expected, text(counts.size));
    if (loads.size < experts)
      return ArgumentError("tokens_per_expert_stats_list", expected, text(loads.size));
    return std::nullopt;
  }
};

template <typename Op>
void DeclareReplicaTables(Declare<Op>& op) {
  op.Arg("expert_id_to_ep_rank_array", &Op::ids, "[X?, Y]", "[E, n]: the ids of each expert's replicas.")
      .Arg("expert_in_rank_num_list", &Op::counts, "[U]", "[E]: how many each has.")
      .Arg("tokens_per_expert_stats_list", &Op::loads, "[V]",
           "[E]: each choice adds 1 to its expert's entry.");
}

template <typename Op>
void DeclareMostReplicas(Declare<Op>& op) {
  op.Arg("redundant_ep_rank_num_plus_one", &Op::most, "", "n.").Range(1, INT32_MAX);
}

// A team's view of one token's experts. With kOwn = 0 their orders are in memory.
template <int kOwn, typename Team>
class Candidates {
 public:
  FD_HD Candidates(const Team& team, int experts, Order* memory)
      : team_(team), experts_(experts), memory_(memory) {}

  // Calls `visit(expert, its order, whether it exists)` for each of the member's experts. Registers past the
  // last expert repeat its number, so that no branch separates the calls.
  template <typename Visit>
  FD_HD void Each(const Visit& visit) {
    if constexpr (kOwn == 0) {
      for (int expert = team_.rank(); expert < experts_; expert += Team::kSize)
        visit(expert, memory_[expert], true);
    } else {
      FD_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        const int expert = i * Team::kSize + team_.rank();
        visit(Min(expert, experts_ - 1), own_[i], expert < experts_);
      }
    }
  }

  // The largest order, for every member.
  FD_HD Order Largest(Order own) const {
#ifdef __CUDA_ARCH__
    return __reduce_max_sync(kAllLanes, own);
#else
    return own;
#endif
  }

  // Finds the `count` best, and gives them the order 0, which one that does not exist must have already.
  // Returns the order of the last. Member j % kSize then knows the j-th.
  template <typename Id>
  FD_HD Order Choose(int count, Id* memory) {
    Order last = 0;
    for (int j = 0; j < count; ++j) {
      Order best = 0;
      Each([&](int, Order order, bool) { best = Max(best, order); });
      last = Largest(best);
      int lowest = kMostExperts;
      Each([&](int expert, Order order, bool) { lowest = order == last ? Min(lowest, expert) : lowest; });
      // Inverting the number makes the lowest expert the largest.
      const int chosen = ~Largest(~Order(lowest));
      Each([&](int expert, Order& order, bool) { order = expert == chosen ? 0 : order; });
      if (j == team_.rank()) first_chosen_ = chosen;
      if (j >= Team::kSize && j % Team::kSize == team_.rank()) memory[j] = chosen;
    }
    return last;
  }
  template <typename Id>
  FD_HD int Chosen(int j, const Id* memory) const {
    return j < Team::kSize ? first_chosen_ : memory[j];
  }

 private:
  const Team& team_;
  int experts_, first_chosen_ = 0;
  Order* memory_;
  Order own_[Max(kOwn, 1)] = {};
};

// The sum of `weight_of(j)` over the choices. `first` is that of the member's rank.
template <typename Team, typename WeightOf>
FD_HD float SumChoices(const Team& team, int count, float first, const WeightOf& weight_of) {
  float sum = team.rank() < count ? first : 0;
  for (int j = team.rank() + Team::kSize; j < count; j += Team::kSize) sum += weight_of(j);
  return team.Reduce(sum);
}

template <typename Op, int kOwn>
struct RouteToken {
  Op op;
  Order* memory;
  int64_t memory_each;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t token) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    op.template Route<kOwn>(team, token, memory + token * memory_each);
  }
};

#ifdef __CUDACC__
template <int kOwn, typename Op>
void RouteInRegisters(const Device& device, const Op& op, int64_t tokens, int64_t experts) {
  if constexpr (kOwn < kMostExpertsPerLane) {
    if (experts > kWarp * kOwn) return RouteInRegisters<2 * kOwn>(device, op, tokens, experts);
  }
  using Lanes = detail::LanesPerItem<WarpTeam, RouteToken<Op, kOwn>>;
  Launch(device, {CeilDiv(tokens * kWarp, Lanes::kThreads)}, Lanes{{op, nullptr, 0}, tokens});
}
#endif

// Calls `op.Route<kOwn>(team, token, memory)`. With kOwn = 0, `memory` has `memory_each` entries.
template <typename Op>
void RouteTokens(const Device& device, const Op& op, int64_t tokens, int64_t experts, int64_t memory_each,
                 [[maybe_unused]] bool suits_registers = true) {
#ifdef __CUDACC__
  if (device.is_gpu() && suits_registers && experts <= kWarp * kMostExpertsPerLane)
    return RouteInRegisters<kFewExpertsPerLane>(device, op, tokens, experts);
#endif
  ForEachInTeams<32>(device, tokens, 128 * experts,
                     RouteToken<Op, 0>{op, device.Scratch<Order>(tokens * memory_each).data, memory_each});
}

// Softmax routing, for the ops that do more than route.
struct SoftmaxChoice {
  TypedCube<const float> logits;
  Span<const float> bias;
  int64_t top_k;
  bool skips_softmax;
  Rows<float> weights;

  FD_HD int64_t tokens() const { return logits.count * logits.rows; }
  FD_HD int64_t experts() const { return logits.width; }
};

// The weights are not normalised.
void ChooseExperts(const Device& device, const SoftmaxChoice& choice, int32_t* ids);

}  // namespace fd
