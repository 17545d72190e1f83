// A split row for algorithms that pass over it several times. Each block keeps as much of its slice as
// fits in shared memory, so a row of a usual size is read from memory once.
#pragma once
#ifdef __CUDACC__

#include <cuda_pipeline_primitives.h>

#include "primitives/split_row.cuh"

namespace fd {

struct ResidentSplit {
  RowSplit split;
  int kept_packs;

  static ResidentSplit For(const Device& device, int64_t rows, int64_t row_bytes) {
    RowSplit split = RowSplit::For(device, rows, row_bytes);
    const GpuTraits traits = device.traits();
    const int free_bytes = traits.SharedBytesForEachOf(kRowBlocksPerSm) - kResidentRowReserveBytes;
    // Every thread keeps the same number of packs.
    const int room = free_bytes / sizeof(Pack<float>) / kRowThreads * kRowThreads;
    while (traits.has_clusters && split.slice_packs > room && split.cluster.size < kMaxCluster) {
      split = {split.cluster.size + 1, row_bytes};
    }
    return {split, Min(split.slice_packs, room)};
  }

  Grid GridFor(int64_t rows) const {
    return {rows * split.cluster.size, split.cluster.size, kept_packs * 16};
  }
};

class ResidentRow {
 public:
  // Starts to load the cluster's row. A thread must call Await before it visits its packs.
  FD_DEVICE ResidentRow(Rows<const float> rows, ResidentSplit split)
      : row(rows[split.split.cluster.index()], split.split),
        kept_end_(min(row.slice_begin + split.kept_packs, row.slice_end)) {
    int index = row.slice_begin + threadIdx.x;
    const auto keep_if_edge = [&] {
      if (index >= kept_end_ || row.IsWhole(index)) return;
      Kept(index) = row.Load(index);
      index += kRowThreads;
    };
    keep_if_edge();
    const int whole_end = kept_end_ - !row.IsWhole(kept_end_ - 1);
#pragma unroll 4
    for (; index < whole_end; index += kRowThreads) {
      __pipeline_memcpy_async(&Kept(index), row.AddressOf(index), sizeof(Pack<float>));
    }
    __pipeline_commit();
    keep_if_edge();
  }

  FD_DEVICE void Await() const { __pipeline_wait_prior(0); }

  // These two work as SplitRow's do.
  template <typename Visit>
  FD_DEVICE void StreamPacks(const Visit& visit) const {
#pragma unroll 4
    for (int index = row.slice_begin + threadIdx.x; index < kept_end_; index += kRowThreads) {
      visit(Pack<float>(Kept(index)), index);
    }
    if (kept_end_ < row.slice_end) row.From(kept_end_).StreamPacks<kHeavyPassLoads>(visit);
  }

  template <typename Visit>
  FD_DEVICE void ForEachPackOf(int owner, const Visit& visit) const {
    int index = row.slice_begin + owner + threadIdx.x % kWarp * kRowThreads;
#pragma unroll 1
    for (; index < row.slice_end; index += kWarp * kRowThreads) {
      visit(index < kept_end_ ? Kept(index) : row.Load(index), index);
    }
  }

  const SplitRow<float> row;

 private:
  FD_DEVICE Pack<float>& Kept(int index) const {
    extern __shared__ Pack<float> kept[];
    return kept[index - row.slice_begin];
  }

  const int kept_end_;
};

// The same interface over a row that stays in global memory.
struct StreamedRow {
  const SplitRow<float>& row;

  template <typename Visit>
  FD_DEVICE void StreamPacks(const Visit& visit) const {
    row.StreamPacks<kHeavyPassLoads>(visit);
  }
  template <typename Visit>
  FD_DEVICE void ForEachPackOf(int owner, const Visit& visit) const {
    row.ForEachPackOf(owner, visit);
  }
};

}  // namespace fd

#endif
