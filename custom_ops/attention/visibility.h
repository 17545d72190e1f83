// Which keys each query row sees.
#pragma once

#include "kv_cache/paged.h"
#include "primitives/divisor.h"

namespace fd {

// The rows of one (slot, KV head), and the tokens that they read.
struct HeadWork {
  PagedHead int4_part, paged;  // Every row sees all of the first, which is the cache of `pack_kv_cache`.
  int first_token, head, rows;
  int keys;       // Those of `paged`, with this step's.
  int tree_slot;  // Its matrix in the tree mask, or -1.
  Divisor group;
  int first_key;  // Among ragged keys.

  FD_HD int64_t TokenOf(int row) const { return first_token + group.Quotient(row); }
  FD_HD int64_t QueryHeadOf(int row) const { return head * group + group.Remainder(row); }
};

struct KeyRange {
  int first, end;

  FD_HD bool Holds(int key, int count) const { return first <= key && key + count <= end; }
  // Bit i says whether it holds `key + i`.
  FD_HD uint64_t BitsFrom(int key) const { return LowBits(end - key) & ~LowBits(first - key); }

  static FD_HD uint64_t LowBits(int count) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << Max(count, 0)) - 1;
  }
};

// Bounds on what some rows see.
struct Reach {
  KeyRange any;    // No row sees a key outside it.
  KeyRange every;  // Every row sees all of it.

  FD_HD void Add(const Reach& other) {
    any = {Min(any.first, other.any.first), Max(any.end, other.any.end)};
    every = {Max(every.first, other.every.first), Min(every.end, other.every.end)};
  }
};

// Rows past the last stand for the last.
struct Visibility {
  // A first and an end for each token. With a window, the keys between a range's first `sink_tokens` and its
  // window are hidden.
  const int32_t* ranges = nullptr;
  int window = 0, sink_tokens = 0;
  bool is_causal = true;
  // For decoding slots: entry [slot, i, j] hides new key j from token i, unless j is 0.
  TypedCube<const bool> tree;

  // The keys that any of the head's rows may see, found without a pass over them.
  FD_HD KeyRange KeysOf(const HeadWork& work) const {
    return {window > 0 && !ranges ? Min(Max(work.paged.length + 1 - window, 0), work.keys) : 0, work.keys};
  }

  FD_HD Reach ReachOf(const HeadWork& work, int row) const {
    const auto [seen, hole] = RangesOf(work, row);
    return {seen,
            {hole.first < hole.end ? hole.end : seen.first,
             work.tree_slot < 0 ? seen.end : Min(seen.end, work.paged.length + 1)}};
  }

  // Bit i says whether the row sees `key + i`.
  FD_HD uint64_t BitsOf(const HeadWork& work, int row, int key) const {
    const auto [seen, hole] = RangesOf(work, row);
    uint64_t bits = seen.BitsFrom(key) & ~hole.BitsFrom(key);
    const int token = TokenInRun(work, row), first_new = work.paged.length - key;
    if (work.tree_slot < 0 || token >= tree.rows) return bits;
    const bool* const hides = tree[work.tree_slot][token].data;
    const int end = Min(Min(tree.width, token + 1), 64 - first_new);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int j = Max(-first_new, 1); j < end; ++j) bits &= ~(uint64_t{hides[j]} << (first_new + j));
    return bits;
  }

 private:
  struct RowRanges {
    KeyRange seen, hole;
  };

  static FD_HD int TokenInRun(const HeadWork& work, int row) {
    return work.group.Quotient(Min(row, work.rows - 1));
  }

  FD_HD RowRanges RangesOf(const HeadWork& work, int row) const {
    const auto cached = [&](int64_t key) { return static_cast<int>(Clamp(key, 0, work.keys)); };
    const int token = TokenInRun(work, row);
    if (ranges) {
      const int32_t* const own = ranges + 2 * int64_t{work.first_token + token};
      const int64_t first = own[0], end = own[1];
      const KeyRange hole{cached(first + sink_tokens), window > 0 ? cached(end - window) : 0};
      return {{cached(first), cached(end)}, hole};
    }
    const int end = Max(work.paged.length + token + 1, 0);
    return {
        {window > 0 ? Min(Max(end - window, 0), work.keys) : 0, is_causal ? Min(end, work.keys) : work.keys},
        {}};
  }
};

#ifdef __CUDACC__
// For all lanes of a warp, the reach of the rows that they hold between them.
FD_DEVICE Reach ReachOfWarp(const Reach& own) {
  return {{__reduce_min_sync(~0u, own.any.first), __reduce_max_sync(~0u, own.any.end)},
          {__reduce_max_sync(~0u, own.every.first), __reduce_min_sync(~0u, own.every.end)}};
}
#endif

}  // namespace fd
