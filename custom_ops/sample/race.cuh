// The best-ranked kept token of a whole row, without sorting it.
//
// One pass gives each thread a bound on the scores in its best pack, and one on its other packs. Scoring one
// token a thread gives a floor, and only tokens that may reach the floor get their noise worked out. Without
// top-p, the best of these leaders is the token. With it, a second pass weighs what lies above the best
// leader, the best one with a larger logit, and so on. If top-p refuses them all, the race is run again among
// larger logits. The noise stays the same, so the result is the token that a sort would give.
#pragma once
#ifdef __CUDACC__

#include "sample/weights.cuh"

namespace fd {

struct RaceMemory {
  static constexpr int kProposals = 3, kQueued = 2048;
  struct alignas(16) Leader {
    Key rank, key;
  };

  Key queue[kQueued];
  Order warp_best[kRowWarps];
  Key proposals[kProposals];  // kNoCeiling where there is none.
  int queued;
  // Read by the other blocks of the cluster. The leaders are all of the block's tokens that reach its floor.
  int leader_count;
  Key floor;
  Leader leaders[kWarp];
};

struct Heat {
  Key top;  // The row's largest key, or 0 before the first heat.
  Key key;  // The winner, or a key that top-k or top-p refuses with all below it.
  bool is_won;
};

template <typename Row>
class Race {
 public:
  FD_DEVICE Race(const Row& row, const RowRules& rules, RaceMemory& memory, Heat before)
      : row_(row), rules_(rules), memory_(memory), bound_(before.key), top_(before.top) {}

  // Top-p weighs the keys above `cut`.
  FD_DEVICE Heat Run(Key cut) {
    const Survey survey = row_.is_aligned() ? SurveyRow<true>() : SurveyRow<false>();
    const bool has_any = survey.top > -INFINITY;
    const Stored best_pack = has_any ? row_.Load(survey.best_index) : Stored{};
    const Stored top_pack = has_any ? row_.Load(survey.top_index) : Stored{};
    // The best pack owes its bound to its largest logit and its group's shortest wait, so both get scored.
    const Key largest = has_any ? LargestKeyIn(best_pack, survey.best_index) : 0;
    const Noise::Floors floors = rules_.noise.FloorsAround(row_.TokenAt(PositionIn(largest)));
    const uint32_t element = row_.PositionOf(floors.first) - survey.best_index * kSize;
    const Key first = has_any && element < kSize
                          ? KeyAt(row_.ValuesOf(best_pack, survey.best_index), survey.best_index, element)
                          : 0;
    if (top_ == 0) {
      top_ = row_.cluster.Reduce(has_any ? LargestKeyIn(top_pack, survey.top_index) : 0, Larger{});
    }
    if (top_ == 0) return Won(0);

    const auto score = [&](Key key, float noise) {
      return Runs(key) ? OrderIn(RankOf(key, noise, scale())) : 0;
    };
    ListLeaders(survey, best_pack, FloorFrom(max(score(largest, floors.own), score(first, floors.of_first))));
    Propose();
    const Key(&proposals)[kProposals] = memory_.proposals;
    // Only logits that change during the call leave no proposal.
    if (proposals[0] == kNoCeiling) return Won(0);
    if (!rules_.has_top_p() || proposals[0] == top_) return Won(proposals[0]);

    Weight above[1 + kProposals];
    const auto weigh = [weights = scale()](float value) { return weights.WeightOf(value); };
    WeighAbove(row_, {cut, proposals[0], proposals[1], proposals[2]}, weigh, above);
    const Weight limit = rules_.LimitOf(above[0]);
    Key refused = 0;
    FD_UNROLL
    for (int i = 0; i < kProposals; ++i) {
      if (proposals[i] == kNoCeiling) break;
      if (above[1 + i] < limit) return Won(proposals[i]);
      refused = proposals[i];
    }
    return {top_, refused, false};
  }

 private:
  using Stored = typename Row::Stored;
  using Leader = RaceMemory::Leader;
  static constexpr int kSize = Row::kPackSize, kProposals = RaceMemory::kProposals;

  // `best` and `second` are logits with the noise's ceiling added, since the top is not yet known.
  struct Survey {
    float best = -INFINITY, second = -INFINITY, top = -INFINITY;
    int best_index = 0, top_index = 0;
  };

  FD_DEVICE static Heat Won(Key key) { return {0, key, true}; }
  FD_DEVICE static int lane() { return threadIdx.x % kWarp; }
  FD_DEVICE Scale scale() const { return rules_.scale.Under(top_); }
  FD_DEVICE bool Runs(Key key) const { return key > bound_ && scale().Gap(ValueIn(key)) >= rules_.least_gap; }

  // A pack of an unaligned row can hold tokens of two groups.
  FD_DEVICE float CeilingOf(const Noise& noise, int index, bool is_aligned) const {
    const int first = row_.TokenAt(index * kSize);
    return is_aligned ? noise.Ceiling(first) : fmaxf(noise.Ceiling(first), noise.Ceiling(first + kSize - 1));
  }

  template <bool kAligned>
  FD_DEVICE Survey SurveyRow() const {
    const Threshold threshold(bound_, (PositionIn(bound_) + kSize - 1) / kSize);
    const Noise noise = rules_.noise;
    const float logits_per_bit = 1 / rules_.scale.bits_per_logit;
    Survey survey;
    row_.template StreamPacks<kAligned ? 5 : 4>([&](const Stored& pack, int index) {
      float largest = row_.LargestOf(pack, index);
      largest = largest > threshold.In(index) ? largest : -INFINITY;
      const float reach = __fmaf_ru(CeilingOf(noise, index, kAligned), logits_per_bit, largest);
      survey.second = fmaxf(survey.second, fminf(survey.best, reach));
      survey.best_index = reach > survey.best ? index : survey.best_index;
      survey.best = fmaxf(survey.best, reach);
      survey.top_index = largest > survey.top ? index : survey.top_index;
      survey.top = fmaxf(survey.top, largest);
    });
    return survey;
  }

  FD_DEVICE Key LargestKeyIn(const Stored& pack, int index) const {
    const auto values = row_.ValuesOf(pack, index);
    const float largest = Largest(values);
    int first = kSize - 1;
    FD_UNROLL
    for (int j = kSize - 2; j >= 0; --j) first = values.at[j] == largest ? j : first;
    return MakeKey(OrderOf(largest), index * kSize + first);
  }

  // A rank that some token of the row reaches. Top-p wants a few, to have proposals in reserve.
  FD_DEVICE Key FloorFrom(Order score) const {
    score = __reduce_max_sync(kAllLanes, score);
    if (lane() == 0) memory_.warp_best[threadIdx.x / kWarp] = score;
    if (threadIdx.x == 0) memory_.queued = memory_.leader_count = 0;
    __syncthreads();
    const Order of_warp = memory_.warp_best[lane() % kRowWarps];
    Order floor = __reduce_max_sync(kAllLanes, of_warp);
    for (int i = 0; rules_.has_top_p() && i < kProposals; ++i) {
      floor = __reduce_max_sync(kAllLanes, of_warp < floor ? of_warp : 0);
    }
    // The top token is always kept, and scores at least the least noise.
    return Key{max(floor, OrderOf(Noise::kLeast))} << 32;
  }

  FD_DEVICE void Score(Key key, Key floor) const {
    const Key rank = RankOf(key, rules_.noise.Of(row_.TokenAt(PositionIn(key))), scale());
    if (rank < floor) return;
    if (const int i = atomicAdd(&memory_.leader_count, 1); i < kWarp) memory_.leaders[i] = {rank, key};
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
      if (const int i = atomicAdd(&memory_.queued, 1); i < RaceMemory::kQueued) {
        memory_.queue[i] = key;
      } else {
        Score(key, floor);
      }
    }
  }

  FD_DEVICE void ListLeaders(const Survey& survey, const Stored& best_pack, Key floor) const {
    const bool may_run = scale().Gap(survey.top) >= rules_.least_gap;
    while (true) {
      const bool several = may_run && scale().Gap(survey.second) >= ValueIn(floor);
      if (may_run && !several && scale().Gap(survey.best) >= ValueIn(floor))
        Enqueue(best_pack, survey.best_index, floor);
      row_.RevisitTogether(several, [&](const Stored& pack, int index) { Enqueue(pack, index, floor); });
      __syncthreads();
      const int queued = min(memory_.queued, RaceMemory::kQueued);
#pragma unroll 1
      for (int i = threadIdx.x; i < queued; i += kRowThreads) Score(memory_.queue[i], floor);
      if (threadIdx.x == 0) memory_.floor = floor;
      __syncthreads();
      if (memory_.leader_count <= kWarp) return;
      // The heavy tokens crowd into a few warps. Those that fitted give a higher floor.
      floor = WarpTeam{}.Reduce(memory_.leaders[lane()].rank, Larger{});
      __syncthreads();
      if (threadIdx.x == 0) memory_.queued = memory_.leader_count = 0;
      __syncthreads();
    }
  }

  // Each proposal is the best-ranked token with a larger key than the one before.
  FD_DEVICE void Propose() const {
    const Cluster cluster = row_.cluster;
    if (cluster.size > 1) cluster.Sync();
    if (threadIdx.x < kWarp) {
      Leader leaders[kMaxCluster];
      const int own_block = min(lane(), cluster.size - 1);
      const int count = cluster.In(own_block, memory_.leader_count);
      const Key block_floor = cluster.In(own_block, memory_.floor);
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block)
        leaders[block] = cluster.In(min(block, cluster.size - 1), memory_.leaders[lane()]);
      // Below this, another block may have left out a better token.
      const Key floor = WarpTeam{}.Reduce(block_floor, Larger{});
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block) {
        if (lane() >= __shfl_sync(kAllLanes, count, block) || leaders[block].rank < floor)
          leaders[block] = {};
      }
      Key last = 0;
#pragma unroll 1
      for (int i = 0; i < (rules_.has_top_p() ? kProposals : 1); ++i) {
        Leader own{};
        FD_UNROLL
        for (const Leader& leader : leaders) {
          if (leader.key > last && leader.rank > own.rank) own = leader;
        }
        const Key best = WarpTeam{}.Reduce(own.rank, Larger{});
        last = best == 0 ? kNoCeiling : WarpTeam{}.Reduce(own.rank == best ? own.key : 0, Larger{});
        if (lane() == 0) memory_.proposals[i] = last;
      }
    }
    cluster.DoneReading();
    __syncthreads();
    cluster.AwaitReaders();
  }

  const Row& row_;
  const RowRules& rules_;
  RaceMemory& memory_;
  const Key bound_;
  Key top_;
};

// Inlined into the loop below, it would have its addresses worked out ahead and spilled.
template <typename Row>
static __device__ __noinline__ Heat RunHeat(Row row, const RowRules& rules, RaceMemory& memory, Key cut,
                                            Heat before) {
  __builtin_assume(__isGlobal(row.AddressOf(0)));
  __builtin_assume(__isShared(&rules));
  __builtin_assume(__isShared(&memory));
  return Race<Row>(row, rules, memory, before).Run(cut);
}

// The winner among the keys above `cut`, or 0 if there are none.
template <typename Row>
FD_DEVICE Key WinnerOfRace(const Row& row, const RowRules& rules, RaceMemory& memory, Key cut) {
  Heat heat{0, cut, false};
  while (!heat.is_won) heat = RunHeat(row, rules, memory, cut, heat);
  return heat.key;
}

}  // namespace fd

#endif
