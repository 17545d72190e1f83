// The rejection sampler of rejection.h on the GPU. A round tests two proposals in one pass over the row, so
// one round is usually enough. All blocks of the cluster reach the same decisions.
#pragma once
#ifdef __CUDACC__

#include "primitives/resident_row.cuh"
#include "primitives/top_k.cuh"
#include "runtime/collectives.h"
#include "sampling/rejection.h"

namespace fd {

constexpr int kProposals = 2;

struct LaneChoice {
  int lane;
  float total;
};

// Picks a lane in proportion to its weight. If no lane has any, it picks lane 0.
FD_DEVICE LaneChoice ChooseLane(float weight, float uniform) {
  const Prefix<float> prefix = WarpTeam{}.Scan(weight);
  const unsigned reached = __ballot_sync(kAllLanes, weight > 0 && prefix.before <= uniform * prefix.total);
  return {31 - __clz(reached | 1), prefix.total};
}

FD_DEVICE float FromLane(float value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
FD_DEVICE int FromLane(int value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

// The first of the largest positive entries, or token 0.
template <typename Row>
FD_DEVICE int LargestPositive(const Row& slice) {
  float best = 0;
  int best_index = 0;
  slice.StreamPacks([&](const Pack<float>& pack, int index) {
    if (const float largest = Largest(pack); largest > best) {
      best = largest;
      best_index = index;
    }
  });
  Key key = 0;
  if (best > 0) {
    const Pack<float> pack = slice.row.Load(best_index);
    FD_UNROLL
    for (int j = 0; j < Pack<float>::kSize; ++j) key = max(key, KeyAt(pack, best_index, j));
  }
  key = slice.row.cluster.Reduce(key, Larger{});
  return key == 0 ? 0 : slice.row.TokenAt(PositionIn(key));
}

// Warp p draws and tests proposal p. Only a filter with top-k needs `kCounts`.
template <bool kCounts>
class RejectionSampler {
 public:
  struct Proposal {
    float value;
    int position;
  };

  struct alignas(16) Memory {
    // Each thread's mass above each proposal. The first row starts as its mass above the bound.
    float sums[kProposals][kRowThreads];
    int counts[kCounts ? kProposals : 1][kCounts ? kRowThreads : 4];
    Proposal proposals[kProposals];
    bool admitted[kProposals];
    float total;
    // Read by the other blocks of the cluster.
    Proposal block_proposals[kProposals];
    Mass block_larger[kProposals];
    float block_total;
  };

  FD_DEVICE RejectionSampler(Memory& memory, const RandomSource& random, int64_t row_number)
      : memory_(memory), random_(random), row_number_(row_number) {
    DrawUniforms(0);
  }

  // Draws among the entries above `bound`, which must include all that the filter admits.
  template <typename Row>
  FD_DEVICE int Draw(const Row& slice, Filter filter, float bound) {
    float own = 0;
    slice.StreamPacks([&](const Pack<float>& pack, int) { own += SumAbove(pack, bound); });
    memory_.sums[0][threadIdx.x] = own;
    __syncthreads();
    const Cluster cluster = slice.row.cluster;
    for (int round = 1, sums_row = 0;; ++round) {
      Propose(slice, memory_.sums[sums_row], bound);
      if (!(memory_.total > 0 && memory_.total < INFINITY)) return LargestPositive(slice);
      TestProposals(slice, filter);
      for (int p = 0; p < kProposals; ++p) {
        const Proposal proposal = memory_.proposals[p];
        if (memory_.admitted[p]) {
          cluster.DoneReading();
          cluster.AwaitReaders();
          return slice.row.TokenAt(proposal.position);
        }
        if (proposal.value > bound) {
          bound = proposal.value;
          sums_row = p;
        }
      }
      DrawUniforms(round);
    }
  }

 private:
  static constexpr int kThreadsPerLane = kRowThreads / kWarp;
  enum Level { kThreadGroup, kThread, kLane, kEntry, kBlock };

  FD_DEVICE static int lane() { return threadIdx.x % kWarp; }
  FD_DEVICE static int warp() { return threadIdx.x / kWarp; }

  FD_DEVICE static float SumAbove(const Pack<float>& pack, float bound) {
    float sum = 0;
    FD_UNROLL
    for (const float value : pack.at) {
      if (value > bound) sum += value;
    }
    return sum;
  }

  // The sum over this lane's group of threads. Lanes start at different places, to avoid bank conflicts.
  template <typename T>
  FD_DEVICE static T SumOfGroup(const T* of_threads) {
    const Pack<T>* packs = reinterpret_cast<const Pack<T>*>(of_threads + lane() * kThreadsPerLane);
    T sum = 0;
    FD_UNROLL
    for (int i = 0; i < kThreadsPerLane / 4; ++i) {
      const Pack<T> pack = packs[(i + lane() / 2) % (kThreadsPerLane / 4)];
      sum += (pack.at[0] + pack.at[1]) + (pack.at[2] + pack.at[3]);
    }
    return sum;
  }

  // Lane i holds the uniform for level i.
  FD_DEVICE void DrawUniforms(int round) {
    if (warp() < kProposals) uniforms_ = random_.Uniform(row_number_, round * kRowThreads + threadIdx.x);
  }
  FD_DEVICE float Uniform(Level level) const { return FromLane(uniforms_, level); }

  // Each block draws a group of threads, a thread and an entry from its slice, each by mass. Then one block
  // is drawn by its mass.
  template <typename Row>
  FD_DEVICE void Propose(const Row& slice, const float* sums, float bound) {
    const Cluster cluster = slice.row.cluster;
    if (warp() < kProposals) {
      const LaneChoice group = ChooseLane(SumOfGroup(sums), Uniform(kThreadGroup));
      const int first = group.lane * kThreadsPerLane;
      const int thread =
          first + ChooseLane(lane() < kThreadsPerLane ? sums[first + lane()] : 0, Uniform(kThread)).lane;

      float own = 0, before = 0;
      slice.ForEachPackOf(thread, [&](const Pack<float>& pack, int) { own += SumAbove(pack, bound); });
      const float target = Uniform(kEntry) * own;
      Proposal proposal{};
      slice.ForEachPackOf(thread, [&](const Pack<float>& pack, int index) {
        FD_UNROLL
        for (int j = 0; j < Pack<float>::kSize; ++j) {
          if (!(pack.at[j] > bound)) continue;
          if (before <= target) proposal = {pack.at[j], index * Pack<float>::kSize + j};
          before += pack.at[j];
        }
      });
      if (lane() == ChooseLane(own, Uniform(kLane)).lane) memory_.block_proposals[warp()] = proposal;
      if (threadIdx.x == 0) memory_.block_total = group.total;
    }
    cluster.Sync();
    if (warp() < kProposals) {
      const int block = min(lane(), cluster.size - 1);
      const float total = cluster.In(block, memory_.block_total);
      const Proposal proposal = cluster.In(block, memory_.block_proposals[warp()]);
      const LaneChoice choice = ChooseLane(lane() == block ? total : 0, Uniform(kBlock));
      if (lane() == choice.lane) memory_.proposals[warp()] = proposal;
      if (threadIdx.x == 0) memory_.total = choice.total;
    }
    __syncthreads();
  }

  template <typename Row>
  FD_DEVICE void TestProposals(const Row& slice, Filter filter) {
    const Cluster cluster = slice.row.cluster;
    float values[kProposals];
    Mass larger[kProposals] = {};
    FD_UNROLL
    for (int p = 0; p < kProposals; ++p) values[p] = memory_.proposals[p].value;
    slice.StreamPacks([&](const Pack<float>& pack, int) {
      FD_UNROLL
      for (int p = 0; p < kProposals; ++p) {
        FD_UNROLL
        for (const float value : pack.at) {
          if (value > values[p]) larger[p] = larger[p] + Mass{value, 1};
        }
      }
    });
    FD_UNROLL
    for (int p = 0; p < kProposals; ++p) {
      memory_.sums[p][threadIdx.x] = larger[p].sum;
      if constexpr (kCounts) memory_.counts[p][threadIdx.x] = larger[p].count;
    }
    __syncthreads();
    if (warp() < kProposals) {
      Mass of_block{WarpTeam{}.Reduce(SumOfGroup(memory_.sums[warp()])), 0};
      if constexpr (kCounts)
        of_block.count = __reduce_add_sync(kAllLanes, SumOfGroup(memory_.counts[warp()]));
      if (lane() == 0) memory_.block_larger[warp()] = of_block;
    }
    cluster.Sync();
    if (threadIdx.x < kProposals) {
      Mass of_row{};
      FD_UNROLL
      for (int block = 0; block < kMaxCluster; ++block) {
        const Mass of_block = cluster.In(min(block, cluster.size - 1), memory_.block_larger[threadIdx.x]);
        if (block < cluster.size) of_row = of_row + of_block;
      }
      memory_.admitted[threadIdx.x] = filter.Admits(of_row);
    }
    __syncthreads();
  }

  Memory& memory_;
  const RandomSource& random_;
  const int64_t row_number_;
  float uniforms_ = 0;
};

}  // namespace fd

#endif
