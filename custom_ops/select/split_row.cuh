// A row dealt out to a cluster's threads in aligned 16-byte packs: pack i goes to thread i mod threads.
// Positions count from the aligned address at or before the row, and those outside the row read as NaN.
#pragma once
#ifdef __CUDACC__

#include "select/cluster.cuh"
#include "select/order.h"

namespace fd {

template <typename T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

// The hardware's maximum ignores NaN, which agrees with OrderOf.
FD_DEVICE float Largest(const Pack<float>& pack) {
  return fmaxf(fmaxf(pack.at[0], pack.at[1]), fmaxf(pack.at[2], pack.at[3]));
}

template <typename T>
FD_DEVICE T Largest(const Pack<T>& pack) {
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  const uint4 words = BitCast<uint4>(pack);
  const auto pair = [](const uint32_t& word) { return *reinterpret_cast<const Pair*>(&word); };
  const Pair best = __hmax2(__hmax2(pair(words.x), pair(words.y)), __hmax2(pair(words.z), pair(words.w)));
  return BitCast<T>(__hmax(best.x, best.y));
}

template <typename T>
class SplitRow {
 public:
  static constexpr int kPackSize = Pack<T>::kSize;

  FD_DEVICE SplitRow(Span<const T> row, Cluster cluster)
      : cluster(cluster),
        thread(cluster.rank() * kRowThreads + threadIdx.x),
        threads(cluster.size * kRowThreads),
        begin_(reinterpret_cast<uintptr_t>(row.data) % 16 / sizeof(T)),
        end_(begin_ + row.size),
        origin_(row.data - begin_) {}

  FD_DEVICE int packs() const { return (end_ + kPackSize - 1) / kPackSize; }
  FD_DEVICE bool Holds(int position) const { return begin_ <= position && position < end_; }
  FD_DEVICE int TokenAt(int position) const { return position - begin_; }
  FD_DEVICE bool IsWhole(int index) const {
    return index * kPackSize >= begin_ && (index + 1) * kPackSize <= end_;
  }

  FD_DEVICE Pack<T> Load(int index) const { return IsWhole(index) ? LoadWhole(index) : LoadEdge(index); }

  // Calls `visit(pack, index)` for this thread's packs, in ascending order.
  template <int kInFlight = 8, typename Visit>
  FD_DEVICE void ForEachPack(const Visit& visit) const {
    const int whole_end = end_ / kPackSize;
    int index = thread;
    if (index == 0 && begin_ > 0) {
      visit(LoadEdge(0), 0);
      index += threads;
    }
    const bool owns_tail = whole_end < packs() && whole_end >= index && (whole_end & (threads - 1)) == thread;
    for (; index < whole_end; index += kInFlight * threads) {
      Pack<T> loaded[kInFlight] = {};
      FD_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (index + j * threads < whole_end) loaded[j] = LoadWhole(index + j * threads);
      }
      FD_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (index + j * threads < whole_end) visit(loaded[j], index + j * threads);
      }
    }
    if (owns_tail) visit(LoadEdge(whole_end), whole_end);
  }

  // Calls `visit(pack, index)` for the packs of each thread that passes `wanted`. Its whole warp shares
  // the loads, so this suits a few threads.
  template <typename Visit>
  FD_DEVICE void RevisitTogether(bool wanted, const Visit& visit) const {
    const int lane = threadIdx.x % kWarp;
    for (unsigned owners = __ballot_sync(kAllLanes, wanted); owners != 0; owners &= owners - 1) {
      const int owner = thread - lane + __ffs(owners) - 1, step = kWarp * threads;
      for (int first = owner + lane * threads; first < packs(); first += kRevisitsInFlight * step) {
        Pack<T> loaded[kRevisitsInFlight] = {};
        FD_UNROLL
        for (int j = 0; j < kRevisitsInFlight; ++j) {
          if (first + j * step < packs()) loaded[j] = Load(first + j * step);
        }
        FD_UNROLL
        for (int j = 0; j < kRevisitsInFlight; ++j) {
          if (first + j * step < packs()) visit(loaded[j], first + j * step);
        }
      }
    }
  }

  const Cluster cluster;
  const int thread, threads;

 private:
  static constexpr int kRevisitsInFlight = 3;

  FD_DEVICE Pack<T> LoadWhole(int index) const {
    const uint4 words = reinterpret_cast<const uint4*>(origin_)[index];
    return BitCast<Pack<T>>(words);
  }

  FD_DEVICE Pack<T> LoadEdge(int index) const {
    const T nan = BitCast<T>(typename FloatFormat<T>::Bits{FloatFormat<T>::kMagnitude});
    Pack<T> pack;
    FD_UNROLL
    for (int j = 0; j < kPackSize; ++j) {
      pack.at[j] = Holds(index * kPackSize + j) ? origin_[index * kPackSize + j] : nan;
    }
    return pack;
  }

  const int begin_, end_;
  const T* const origin_;
};

}  // namespace fd

#endif
