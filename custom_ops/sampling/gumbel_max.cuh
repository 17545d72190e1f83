// Gumbel-max sampling over a whole row, without a sort. A token's score is its log-weight plus Gumbel noise,
// and the kept token with the highest score is an exact draw.
//
// One pass gives each thread an upper bound on the scores in its best pack, and one on its other packs. Each
// thread then scores a token or two, which gives a floor. Only tokens whose bound reaches the floor get their
// noise computed, and those whose score does are the candidates. Without top-p, the best candidate is drawn.
//
// With top-p, the proposals are the best candidate, the best one with a larger logit, and so on. If top-p
// refuses them all, another round runs among the larger logits. The noise stays the same, so the result is
// the token that a sort would give.
//
// The steps are not inlined, and meet in shared memory, where the row is too. A register that spilled would
// have to come back from as far as device memory, since a pass evicts it.
#pragma once
#ifdef __CUDACC__

#include "runtime/collectives.h"
#include "sampling/top_p_check.cuh"

namespace fd {

// `best` and `second` are logits with the noise's ceiling added, since the top is not yet known.
struct alignas(16) ThreadBounds {
  float best = -INFINITY, second = -INFINITY;
  int best_index = 0;
  LargestPacks largest;
};

struct GumbelMaxMemory {
  static constexpr int kQueued = 1024;
  struct alignas(16) Candidate {
    Key perturbed, key;
  };

  FD_DEVICE ThreadBounds& own_bounds() { return bounds[threadIdx.x].Alias(); }

  cub::Uninitialized<ThreadBounds> bounds[kRowThreads];
  Key queue[kQueued];
  Order warp_best[kRowWarps];
  Proposals proposals;
  int queued;
  // Read by the other blocks of the cluster. The candidates are all of the block's tokens that reach its
  // floor.
  int candidate_count;
  Key floor;
  Candidate candidates[kWarp];
};

// A pack of an unaligned row can hold tokens of two groups.
template <typename Row>
FD_DEVICE float NoiseCeiling(const Row& row, const GumbelNoise& noise, int index, bool is_aligned) {
  const int first = row.TokenAt(index * Row::kPackSize);
  return is_aligned ? noise.Ceiling(first)
                    : fmaxf(noise.Ceiling(first), noise.Ceiling(first + Row::kPackSize - 1));
}

// The pass, over the keys above `bound`.
template <bool kAligned, bool kBoundsNucleus, typename Row>
static __device__ __noinline__ void FindBounds(const Row& shared_row, const RowRules& rules, Key bound,
                                               GumbelMaxMemory& memory) {
  AssumeShared(rules, memory);
  constexpr bool kIsLight = kAligned && !kBoundsNucleus && !Row::kIsAdjusted;
  constexpr int kLoads = (Row::kIsAdjusted ? kGumbelAdjustedLoads : kGumbelLoads) * Row::kPackSize / 8;
  const auto row = FromShared(shared_row).InEights();
  const Threshold threshold(bound, (PositionIn(bound) + row.kPackSize - 1) / row.kPackSize);
  const GumbelNoise noise = rules.noise;
  const float logits_per_bit = 1 / rules.scale.bits_per_logit;
  ThreadBounds bounds;
  bounds.largest.weights.scale.bits_per_logit = rules.scale.bits_per_logit;
  row.template StreamPacks<kLoads, kIsLight ? Code::kFast : Code::kSmall>([&](const auto& pack, int index) {
    const auto values = row.ValuesOf(pack, index);
    float largest = Row::kIsAdjusted || kBoundsNucleus ? Largest(values) : row.LargestOf(pack, index);
    largest = largest > threshold.In(index) ? largest : -INFINITY;
    const float ceiling = __fmaf_ru(NoiseCeiling(row, noise, index, kAligned), logits_per_bit, largest);
    bounds.second = fmaxf(bounds.second, fminf(bounds.best, ceiling));
    bounds.best_index = ceiling > bounds.best ? index : bounds.best_index;
    bounds.best = fmaxf(bounds.best, ceiling);
    if constexpr (kBoundsNucleus) {
      bounds.largest.Add(largest, index);
      bounds.largest.weights.Add(values);
    } else {
      bounds.largest.KeepFirst(largest, index);
    }
  });
  memory.own_bounds() = bounds;
}

// From the threads' bounds to the proposals. The row has packs of eight.
template <typename Row>
class Proposer {
 public:
  FD_DEVICE Proposer(const Row& row, const RowRules& rules, GumbelMaxMemory& memory, Key bound)
      : row_(row), rules_(rules), memory_(memory), bound_(bound) {}

  // Returns false if no token is usable.
  FD_DEVICE bool Run() {
    const ThreadBounds& bounds = memory_.own_bounds();
    const LargestPacks& packs = bounds.largest;
    const bool has_any = packs.first > -INFINITY;
    const Stored best_pack = has_any ? row_.Load(bounds.best_index) : Stored{};
    const Stored top_pack = has_any ? row_.Load(packs.first_index) : Stored{};
    // The best pack's bound combines its largest logit with its group's largest noise. Those can belong to
    // different tokens, so both are scored.
    const Key largest = has_any ? LargestKeyIn(best_pack, bounds.best_index) : 0;
    const GumbelNoise::Floors floors = rules_.noise.FloorsAround(row_.TokenAt(PositionIn(largest)));
    const uint32_t element = row_.PositionOf(floors.first) - bounds.best_index * kSize;
    const Key first = has_any && element < kSize
                          ? KeyAt(row_.ValuesOf(best_pack, bounds.best_index), bounds.best_index, element)
                          : 0;
    top_ = row_.cluster.Reduce(has_any ? LargestKeyIn(top_pack, packs.first_index) : 0, Larger{});
    if (top_ == 0) return false;

    const auto score = [&](Key key, float noise) {
      return IsEligible(key) ? OrderIn(PerturbedKey(key, noise, scale())) : 0;
    };
    ListCandidates(bounds, best_pack,
                   FloorFrom(max(score(largest, floors.own), score(first, floors.of_first))));
    Propose();
    // There is always a proposal, unless another kernel changes the logits during the call.
    return memory_.proposals.keys[0] != kNoCeiling;
  }

 private:
  using Stored = typename Row::Stored;
  using Candidate = GumbelMaxMemory::Candidate;
  static constexpr int kSize = Row::kPackSize;

  FD_DEVICE Scale scale() const { return rules_.scale.Under(top_); }
  FD_DEVICE static int lane() { return threadIdx.x % kWarp; }
  FD_DEVICE bool IsEligible(Key key) const {
    return key > bound_ && scale().Gap(ValueIn(key)) >= rules_.least_gap;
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
    for (int i = 0; rules_.has_top_p() && i < kProposed; ++i) {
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
        fmaxf(ValueIn(floor) - NoiseCeiling(row_, rules_.noise, index, row_.is_aligned()), rules_.least_gap);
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
    const bool may_be_eligible = scale().Gap(bounds.largest.first) >= rules_.least_gap;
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
      for (int i = 0; i < (rules_.has_top_p() ? kProposed : 1); ++i) {
        Candidate own{};
        FD_UNROLL
        for (const Candidate& candidate : candidates) {
          if (candidate.key > last && candidate.perturbed > own.perturbed) own = candidate;
        }
        const Key best = WarpTeam{}.Reduce(own.perturbed, Larger{});
        last = best == 0 ? kNoCeiling : WarpTeam{}.Reduce(own.perturbed == best ? own.key : 0, Larger{});
        if (lane() == 0) memory_.proposals.keys[i] = last;
      }
      if (lane() == 0) memory_.proposals.top = top_;
    }
    cluster.DoneReading();
    __syncthreads();
    cluster.AwaitReaders();
  }

  const Row& row_;
  const RowRules& rules_;
  GumbelMaxMemory& memory_;
  const Key bound_;
  Key top_ = 0;
};

template <typename Row>
static __device__ __noinline__ bool FindProposals(const Row& row, const RowRules& rules, Key bound,
                                                  GumbelMaxMemory& memory) {
  AssumeShared(rules, memory);
  return Proposer(FromShared(row).InEights(), rules, memory, bound).Run();
}

// Draws among the keys above `cut`, of a row in shared memory. Returns the drawn key, or 0 if there are none.
template <typename Row>
FD_DEVICE Key GumbelMax(const Row& row, const RowRules& rules, GumbelMaxMemory& memory, Key cut) {
  TopPVerdict verdict{cut, false};
  while (!verdict.is_kept) {
    const auto pass_over = [&](const auto& aligned) {
      TriesWithoutPass(row, rules, cut) ? FindBounds<true, true>(aligned, rules, verdict.key, memory)
                                        : FindBounds<true, false>(aligned, rules, verdict.key, memory);
    };
    // Unaligned rows are rare, so they have one pass for all cases.
    if (!row.is_aligned()) {
      FindBounds<false, true>(row, rules, verdict.key, memory);
    } else if (row.reads_as_stored()) {
      pass_over(static_cast<const typename Row::Raw&>(row));
    } else {
      pass_over(row);
    }
    if (!FindProposals(row, rules, verdict.key, memory)) return 0;
    verdict = CheckTopP(row, rules, memory.proposals, cut, memory.own_bounds().largest);
  }
  return verdict.key;
}

}  // namespace fd

#endif
