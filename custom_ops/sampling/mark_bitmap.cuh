// A bitmap of a slice's listed tokens. The rank of a token's bit is its place in a dense array.
#pragma once
#ifdef __CUDACC__

#include "primitives/tuning.h"
#include "runtime/collectives.h"

namespace fd {

struct alignas(8) BitmapWord {
  uint32_t bits;
  uint32_t earlier;  // The bits set in all words before it.

  FD_DEVICE uint32_t Before(int bit) const { return earlier + __popc(bits & ((1u << bit) - 1)); }
};

// Fills in `earlier`, and returns the number of bits set. The whole block must call it, between two barriers.
FD_DEVICE int RankBits(BitmapWord* bitmap, int words) {
  // An odd share avoids bank conflicts.
  const int share = CeilDiv(words, kRowThreads) | 1, begin = threadIdx.x * share,
            end = min(begin + share, words);
  int own = 0;
  for (int i = begin; i < end; ++i) own += __popc(bitmap[i].bits);
  Prefix<int> counted = BlockTeam<kRowThreads>{}.Scan(own);
  if (counted.total == 0) return 0;
  for (int i = begin; i < end; ++i) {
    bitmap[i].earlier = counted.before;
    counted.before += __popc(bitmap[i].bits);
  }
  return counted.total;
}

}  // namespace fd

#endif
