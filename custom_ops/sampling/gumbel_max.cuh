// Gumbel-max sampling over a whole row, without a sort. A token's score is its log-weight plus Gumbel noise,
// and the kept token with the highest score is an exact draw.
//
// One pass gives each thread an upper bound on the scores in its best pack, and one on its other packs. Each
// thread then scores a token or two, which gives a floor. Only tokens whose bound reaches the floor get their
// noise computed, and those whose score does are the candidates. Without top-p, the best candidate is drawn.
//
// With top-p, the proposals are the best candidate, the best one with a larger logit, and so on. A second
// pass sums the weight above each proposal. If top-p refuses them all, another round runs among the larger
// logits. The noise stays the same, so the result is the token that a sort would give.
#pragma once
#ifdef __CUDACC__

#include "sampling/weights.cuh"

namespace fd {

struct GumbelMaxMemory {
  static constexpr int kProposals = 3, kQueued = 2048;
  struct alignas(16) Candidate {
    Key perturbed, key;
  };

  Key queue[kQueued];
  Order warp_best[kRowWarps];
  Key proposals[kProposals];  // kNoCeiling where there is none.
  int queued;
  // Read by the other blocks of the cluster. The candidates are all of the block's tokens that reach its
  // floor.
  int candidate_count;
  Key floor;
  Candidate candidates[kWarp];
};

struct RoundResult {
  Key top;  // The row's largest key, or 0 before the first round.
  Key key;  // The drawn token's if `is_final`. Otherwise the filters refuse it and all keys below it.
  bool is_final;
};

template <typename Row>
class GumbelMaxRound {
 public:
  FD_DEVICE GumbelMaxRound(const Row& row, const RowRules& rules, GumbelMaxMemory& memory, RoundResult before)
      : row_(row), rules_(rules), memory_(memory), bound_(before.key), top_(before.top) {}

  // Top-p weighs the keys above `cut`.
  FD_DEVICE RoundResult Run(Key cut) {
    const ThreadBounds bounds = row_.is_aligned() ? FindBounds<true>() : FindBounds<false>();
    const bool has_any = bounds.top > -INFINITY;
    const Stored best_pack = has_any ? row_.Load(bounds.best_index) : Stored{};
    const Stored top_pack = has_any ? row_.Load(bounds.top_index) : Stored{};
    // The best pack's bound combines its largest logit with its group's largest noise. Those can belong to
    // different tokens, so both are scored.
    const Key largest = has_any ? LargestKeyIn(best_pack, bounds.best_index) : 0;
    const GumbelNoise::Floors floors = rules_.noise.FloorsAround(row_.TokenAt(PositionIn(largest)));
    const uint32_t element = row_.PositionOf(floors.first) - bounds.best_index * kSize;
    const Key first = has_any && element < kSize
                          ? KeyAt(row_.ValuesOf(best_pack, bounds.best_index), bounds.best_index, element)
                          : 0;
    if (top_ == 0) {
      top_ = row_.cluster.Reduce(has_any ? LargestKeyIn(top_pack, bounds.top_index) : 0, Larger{});
    }
    if (top_ == 0) return Final(0);

    const auto score = [&](Key key, float noise) {
      return IsEligible(key) ? OrderIn(PerturbedKey(key, noise, scale())) : 0;
    };
    ListCandidates(bounds, best_pack,
                   FloorFrom(max(score(largest, floors.own), score(first, floors.of_first))));
    Propose();
    const Key(&proposals)[kProposals] = memory_.proposals;
    // There is always a proposal, unless another kernel changes the logits during the call.
    if (proposals[0] == kNoCeiling) return Final(0);
    if (!rules_.has_top_p() || proposals[0] == top_) return Final(proposals[0]);

    Weight above[1 + kProposals];
    const auto weigh = [weights = scale()](float value) { return weights.WeightOf(value); };
    WeighAbove(row_, {cut, proposals[0], proposals[1], proposals[2]}, weigh, above);
    const Weight limit = rules_.LimitOf(above[0]);
    Key refused = 0;
    FD_UNROLL
    for (int i = 0; i < kProposals; ++i) {
      if (proposals[i] == kNoCeiling) break;
      if (above[1 + i] < limit) return Final(proposals[i]);
      refused = proposals[i];
    }
    return {top_, refused, false};
  }

 private:
  using Stored = typename Row::Stored;
  using Candidate = GumbelMaxMemory::Candidate;
  static constexpr int kSize = Row::kPackSize, kProposals = GumbelMaxMemory::kProposals;

  // `best` and `second` are logits with the noise's ceiling added, since the top is not yet known.
  struct ThreadBounds {
    float best = -INFINITY, second = -INFINITY, top = -INFINITY;
    int best_index = 0, top_index = 0;
  };

  FD_DEVICE static RoundResult Final(Key key) { return {0, key, true}; }
  FD_DEVICE static int lane() { return threadIdx.x % kWarp; }
  FD_DEVICE Scale scale() const { return rules_.scale.Under(top_); }
  FD_DEVICE bool IsEligible(Key key) const {
    return key > bound_ && scale().Gap(ValueIn(key)) >= rules_.least_gap;
  }

  // A pack of an unaligned row can hold tokens of two groups.
  FD_DEVICE float CeilingOf(const GumbelNoise& noise, int index, bool is_aligned) const {
    const int first = row_.TokenAt(index * kSize);
    return is_aligned ? noise.Ceiling(first) : fmaxf(noise.Ceiling(first), noise.Ceiling(first + kSize - 1));
  }

  template <bool kAligned>
  FD_DEVICE ThreadBounds FindBounds() const {
    const Threshold threshold(bound_, (PositionIn(bound_) + kSize - 1) / kSize);
    const GumbelNoise noise = rules_.noise;
    const float logits_per_bit = 1 / rules_.scale.bits_per_logit;
    ThreadBounds bounds;
    row_.template StreamPacks<kAligned ? kGumbelAlignedLoads : kGumbelUnalignedLoads>(
        [&](const Stored& pack, int index) {
          float largest = row_.LargestOf(pack, index);
          largest = largest > threshold.In(index) ? largest : -INFINITY;
          const float ceiling = __fmaf_ru(CeilingOf(noise, index, kAligned), logits_per_bit, largest);
          bounds.second = fmaxf(bounds.second, fminf(bounds.best, ceiling));
          bounds.best_index = ceiling > bounds.best ? index : bounds.best_index;
          bounds.best = fmaxf(bounds.best, ceiling);
          bounds.top_index = largest > bounds.top ? index : bounds.top_index;
          bounds.top = fmaxf(bounds.top, largest);
        });
    return bounds;
  }

  FD_DEVICE Key LargestKeyIn(const Stored& pack, int index) const {
    const auto values = row_.ValuesOf(pack, index);
    const float largest = Largest(values);
    int first = kSize - 1;
    FD_UNROLL
    for (int j = kSize - 2; j >= 0; --j) first = values.at[j] == largest ? j : first;
    return MakeKey(OrderOf(largest), index * kSize + first);
  }

  // Returns a score that some token of the row reaches. With top-p a few tokens must, to give several
  // proposals.
  FD_DEVICE Key FloorFrom(Order score) const {
    score = __reduce_max_sync(kAllLanes, score);
    if (lane() == 0) memory_.warp_best[threadIdx.x / kWarp] = score;
    if (threadIdx.x == 0) memory_.queued = memory_.candidate_count = 0;
    __syncthreads();
    const Order of_warp = memory_.warp_best[lane() % kRowWarps];
    Order floor = __reduce_max_sync(kAllLanes, of_warp);
    for (int i = 0; rules_.has_top_p() && i < kProposals; ++i) {
      floor = __reduce_max_sync(kAllLanes, of_warp < floor ? of_warp : 0);
    }
    // The top token is always kept, and scores at least the least noise.
    return Key{max(floor, OrderOf(GumbelNoise::kLeast))} << 32;
  }

  FD_DEVICE void Score(Key key, Key floor) const {
    const Key perturbed = PerturbedKey(key, rules_.noise.Of(row_.TokenAt(PositionIn(key))), scale());
    if (perturbed < floor) return;
    if (const int i = atomicAdd(&memory_.candidate_count, 1); i < kWarp)
      memory_.candidates[i] = {perturbed, key};
  }

  // Tokens that may reach the floor go through a queue, which spreads their scoring over the threads.
  FD_DEVICE void Enqueue(const Stored& pack, int index, Key floor) const {
    const auto values = row_.ValuesOf(pack, index);
    const float least =
        fmaxf(ValueIn(floor) - CeilingOf(rules_.noise, index, row_.is_aligned()), rules_.least_gap);
    unsigned passing = 0;
    FD_UNROLL
    for (int j = 0; j < kSize; ++j) passing |= unsigned{scale().Gap(values.at[j]) >= least} << j;
    for (; passing != 0; passing &= passing - 1) {
      const Key key = KeyAt(values, index, __ffs(passing) - 1);
      if (key <= bound_) continue;
      if (const int i = atomicAdd(&memory_.queued, 1); i < GumbelMaxMemory::kQueued) {
        memory_.queue[i] = key;
      } else {
        Score(key, floor);
      }
    }
  }

  FD_DEVICE void ListCandidates(const ThreadBounds& bounds, const Stored& best_pack, Key floor) const {
    const bool may_be_eligible = scale().Gap(bounds.top) >= rules_.least_gap;
    while (true) {
      const bool several = may_be_eligible && scale().Gap(bounds.second) >= ValueIn(floor);
      if (may_be_eligible && !several && scale().Gap(bounds.best) >= ValueIn(floor))
        Enqueue(best_pack, bounds.best_index, floor);
      row_.RevisitTogether(several, [&](const Stored& pack, int index) { Enqueue(pack, index, floor); });
      __syncthreads();
      const int queued = min(memory_.queued, GumbelMaxMemory::kQueued);
#pragma unroll 1
      for (int i = threadIdx.x; i < queued; i += kRowThreads) Score(memory_.queue[i], floor);
      if (threadIdx.x == 0) memory_.floor = floor;
      __syncthreads();
      if (memory_.candidate_count <= kWarp) return;
      // Too many tokens reached the floor. Try again with a higher one, taken from those that fitted.
      floor = WarpTeam{}.Reduce(memory_.candidates[lane()].perturbed, Larger{});
      __syncthreads();
      if (threadIdx.x == 0) memory_.queued = memory_.candidate_count = 0;
      __syncthreads();
    }
  }

  // Each proposal is the best-scoring token with a larger key than the one before.
  FD_DEVICE void Propose() const {
    const Cluster cluster = row_.cluster;
    if (cluster.size > 1) cluster.Sync();
    if (threadIdx.x < kWarp) {
      Candidate candidates[kMaxCluster];
      const int own_block = min(lane(), cluster.size - 1);
      const int count = cluster.In(own_block, memory_.candidate_count);
      const Key block_floor = cluster.In(own_block, memory_.floor);
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block)
        candidates[block] = cluster.In(min(block, cluster.size - 1), memory_.candidates[lane()]);
      // Below this floor, another block may have left out a better token.
      const Key floor = WarpTeam{}.Reduce(block_floor, Larger{});
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block) {
        if (lane() >= __shfl_sync(kAllLanes, count, block) || candidates[block].perturbed < floor)
          candidates[block] = {};
      }
      Key last = 0;
#pragma unroll 1
      for (int i = 0; i < (rules_.has_top_p() ? kProposals : 1); ++i) {
        Candidate own{};
        FD_UNROLL
        for (const Candidate& candidate : candidates) {
          if (candidate.key > last && candidate.perturbed > own.perturbed) own = candidate;
        }
        const Key best = WarpTeam{}.Reduce(own.perturbed, Larger{});
        last = best == 0 ? kNoCeiling : WarpTeam{}.Reduce(own.perturbed == best ? own.key : 0, Larger{});
        if (lane() == 0) memory_.proposals[i] = last;
      }
    }
    cluster.DoneReading();
    __syncthreads();
    cluster.AwaitReaders();
  }

  const Row& row_;
  const RowRules& rules_;
  GumbelMaxMemory& memory_;
  const Key bound_;
  Key top_;
};

// It is not inlined, because the compiler would hoist its addresses out of the loop below and spill them.
template <typename Row>
static __device__ __noinline__ RoundResult RunRound(Row row, const RowRules& rules, GumbelMaxMemory& memory,
                                                    Key cut, RoundResult before) {
  __builtin_assume(__isGlobal(row.AddressOf(0)));
  __builtin_assume(__isShared(&rules));
  __builtin_assume(__isShared(&memory));
  return GumbelMaxRound<Row>(row, rules, memory, before).Run(cut);
}

// Draws among the keys above `cut`. Returns the drawn key, or 0 if there are none.
template <typename Row>
FD_DEVICE Key GumbelMax(const Row& row, const RowRules& rules, GumbelMaxMemory& memory, Key cut) {
  RoundResult result{0, cut, false};
  while (!result.is_final) result = RunRound(row, rules, memory, cut, result);
  return result.key;
}

}  // namespace fd

#endif
