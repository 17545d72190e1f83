// Filters that zero the unlikely entries of a row of probabilities.
#include <algorithm>

#include "primitives/radix_select.cuh"
#include "primitives/resident_row.cuh"
#include "primitives/sampled_select.cuh"
#include "primitives/top_k.cuh"
#include "primitives/top_k_host.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/host.h"
#include "sampling/filters_host.h"

namespace fd {
namespace {

struct FilterMinP {
  Rows<const float> probs;
  Span<const float> min_p;
  Rows<float> filtered;

  void RunOnHost(int64_t row) const {
    const Span<const float> values = probs[row];
    if (min_p[row] == 0) {
      std::copy_n(values.data, values.size, filtered[row].data);
    } else {
      KeepFrom(values, min_p[row] * LargestIn(values), 1, filtered[row].data);
    }
  }

  void Run(const Device& device) const;
};

struct FilterTopK {
  static constexpr float kSmallestPositive = 0x1p-149f;

  Rows<const float> probs;
  Span<const int64_t> top_k;
  Rows<float> filtered;

  FD_HD bool Cuts(int64_t k) const { return 0 < k && k < probs.width; }
  FD_HD static float Divisor(float kept_sum) { return Max(kept_sum, 1e-8f); }

  void RunOnHost(int64_t row) const {
    const Span<const float> values = probs[row];
    if (Cuts(top_k[row])) {
      const Order kth = OrderIn(LargestKeys(values, top_k[row]).back());
      const float lowest = ValueOf(Max(kth, OrderOf(kSmallestPositive)));
      KeepFrom(values, lowest, Divisor(SumFrom(values, lowest)), filtered[row].data);
    } else {
      std::copy_n(values.data, values.size, filtered[row].data);
    }
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__

template <typename Row, typename Map>
FD_DEVICE void WriteMapped(const Row& slice, float* to, const Map& map) {
  slice.StreamPacks([&](Pack<float> pack, int index) {
    FD_UNROLL
    for (float& value : pack.at) value = map(value);
    slice.row.Store(to, index, pack);
  });
}

struct MinPKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  FilterMinP op;
  ResidentSplit split;

  FD_DEVICE void Run() const {
    const int64_t row = split.split.cluster.index();
    const ResidentRow slice(op.probs, split);
    const float min_p = op.min_p[row];
    slice.Await();
    float largest = -INFINITY;
    slice.StreamPacks([&](const Pack<float>& pack, int) { largest = fmaxf(largest, Largest(pack)); });
    const float lowest = min_p * ValueOf(slice.row.cluster.Reduce(OrderOf(largest), Larger{}));
    WriteMapped(slice, op.filtered[row].data,
                [&](float value) { return min_p == 0 || value >= lowest ? value : 0; });
  }
};

struct TopKKernel {
  static constexpr int kThreads = kRowThreads, kBlocksPerSm = kRowBlocksPerSm;
  union Memory {
    SelectionMemory selection;
    SortMemory sort;
    RadixMemory<uint32_t> radix;
  };
  FilterTopK op;
  RowSplit split;

  // Writes the kept entries, which are all among the selected, over a row of zeros.
  FD_DEVICE static void Scatter(const SplitRow<float>& slice, const Key* sorted, int count, int k,
                                float* to) {
    const int lane = threadIdx.x % kWarp;
    if (threadIdx.x - lane >= count) return;
    const float lowest = ValueIn(sorted[min(k, count) - 1]);
    const float sum = SumEach(WarpTeam{}, count,
                              [&](int i) { return ValueIn(sorted[i]) >= lowest ? ValueIn(sorted[i]) : 0; });
    for (int i = threadIdx.x; i < count; i += kThreads) {
      const float value = ValueIn(sorted[i]);
      // The block that wrote the zero writes the entry, so that its barriers order the two.
      if (value >= lowest && slice.InSlice(PositionIn(sorted[i]))) {
        to[slice.TokenAt(PositionIn(sorted[i]))] = value / FilterTopK::Divisor(sum);
      }
    }
  }

  // Filters by a large k, or returns false. `shared_slice` is in shared memory. It is not inlined, so that a
  // small k pays no registers for it.
  static __device__ __noinline__ bool FilterSorted(const SplitRow<float>& shared_slice, int k, float* to,
                                                   SortMemory& memory) {
    __builtin_assume(__isGlobal(to));
    AssumeShared(memory);
    const SplitRow<float> slice = FromShared(shared_slice);
    const int count = SortLargest(slice, k, FilterTopK::kSmallestPositive, memory,
                                  [&](const Pack<float>&, int index) { slice.Store(to, index, {}); });
    if (count <= 0 || slice.cluster.rank() != 0) return count >= 0;
    const auto value_at = [&](int i) { return ValueIn(memory.sorted[i]); };
    const float lowest = value_at(min(k, count) - 1);
    float sum = 0;
    for (int i = threadIdx.x; i < count && value_at(i) >= lowest; i += kThreads) sum += value_at(i);
    const float divisor = FilterTopK::Divisor(Cluster{1}.Reduce(sum));
    for (int i = threadIdx.x; i < count && value_at(i) >= lowest; i += kThreads)
      to[slice.TokenAt(PositionIn(memory.sorted[i]))] = value_at(i) / divisor;
    return true;
  }

  FD_DEVICE void Run() const {
    __shared__ Memory memory;
    const int64_t row = split.cluster.index();
    const SplitRow<float> slice(op.probs[row], split);
    const StreamedRow streamed{slice};
    float* const to = op.filtered[row].data;
    slice.PrefetchStart();
    const int64_t k = op.top_k[row];
    if (!op.Cuts(k)) return WriteMapped(streamed, to, [](float value) { return value; });

    float lowest;
    if (k < kMaxSelected) {
      const auto write_zeros = [&](const Pack<float>&, int index) { slice.Store(to, index, {}); };
      const EntriesAbove selected =
          SelectAbove(slice, SummarizeAbove<kLightPassLoads>(slice, 0, write_zeros), k, memory.selection);
      if (selected.count >= k || selected.bound == 0) {
        return Scatter(slice, memory.selection.sorted, selected.count, k, to);
      }
      lowest = selected.bound;
    } else {
      if (k <= kMaxSorted && FilterSorted(InShared(slice), k, to, memory.sort)) return;
      lowest = ValueIn(BoundOfLargest(slice, MakeKey(kZeroOrder, 0), k, Ties::kTogether, memory.radix) + 1);
    }
    double sum = 0;  // In a float, the rounding errors of hundreds of equal entries would add up.
    streamed.StreamPacks([&](const Pack<float>& pack, int) {
      float in_pack = 0;
      FD_UNROLL
      for (const float value : pack.at) in_pack += value >= lowest ? value : 0;
      sum += in_pack;
    });
    const float divisor = FilterTopK::Divisor(split.cluster.Reduce(static_cast<float>(sum)));
    WriteMapped(streamed, to, [&](float value) { return value >= lowest ? value / divisor : 0; });
  }
};

#endif

void FilterMinP::Run(const Device& device) const {
  CheckRowWidth("probs", probs.width);
  const int64_t row_bytes = probs.width * sizeof(float);
#ifdef __CUDACC__
  if (device.is_gpu()) {
    const ResidentSplit split = ResidentSplit::For(device, probs.count, row_bytes);
    return Launch(device, split.GridFor(probs.count), MinPKernel{*this, split});
  }
#endif
  ParallelFor(probs.count, 2 * row_bytes, [&](int64_t row) { RunOnHost(row); });
}

void FilterTopK::Run(const Device& device) const {
  CheckRowWidth("probs", probs.width);
  const int64_t row_bytes = probs.width * sizeof(float);
#ifdef __CUDACC__
  if (device.is_gpu()) {
    const RowSplit split = RowSplit::For(device, probs.count, row_bytes);
    return Launch(device, split.GridFor(probs.count), TopKKernel{*this, split});
  }
#endif
  ParallelFor(probs.count, 2 * row_bytes, [&](int64_t row) { RunOnHost(row); });
}

PD_BUILD_STATIC_OP(min_p_sampling, FilterMinP)
    .Doc(R"(Zero the entries below `min_p` times their row's largest.

It neither samples nor renormalises. NaN counts as below, except that `min_p = 0` copies the row.)")
    .Arg("probs", &FilterMinP::probs, "[B, V]")
    .Arg("min_p", &FilterMinP::min_p, "[>=B]")
    .Result("filtered_probs", &FilterMinP::filtered, "[B, V]");

PD_BUILD_STATIC_OP(top_k_renorm_probs, FilterTopK)
    .Doc(R"(Keep each row's `top_k` largest entries, with all ties, and scale them to sum to 1.

The divisor is at least 1e-8. Entries that are not positive become 0. A row whose `top_k` is 0 or less, or V or
more, is copied as it is.)")
    .Arg("probs", &FilterTopK::probs, "[B, V]")
    .Arg("top_k", &FilterTopK::top_k, "[>=B]")
    .Result("renorm_probs", &FilterTopK::filtered, "[B, V]");

}  // namespace
}  // namespace fd
