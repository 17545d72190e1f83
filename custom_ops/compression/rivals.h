// In each round of BlockPress, the survivors so far and the next block of tokens compete. These rivals are
// listed in token order, so that a selection by position gives a tie to the older token.
#pragma once

#include "compression/tuning.h"
#include "runtime/collectives.h"

namespace fd {

struct Rival {
  int token;
  bool survives;
};

// This calls `visit(rival, place)` for each of `rival_at(0)` to `rival_at(count - 1)`. A survivor's place is
// among the survivors, and a loser's among the losers. Every member gets the number of survivors.
template <typename Team, typename RivalAt, typename Visit>
FD_HD int PartitionRivals(const Team& team, int count, const RivalAt& rival_at, const Visit& visit) {
  int survivors = 0;
  for (int first = 0; first < count; first += Team::kSize * kRivalsPerThread) {
    const int begin = first + team.rank() * kRivalsPerThread;
    Rival rivals[kRivalsPerThread];
    int surviving = 0;
    FD_UNROLL
    for (int j = 0; j < kRivalsPerThread; ++j) {
      rivals[j] = rival_at(Min(begin + j, count - 1));
      surviving += begin + j < count && rivals[j].survives;
    }
    const Prefix<int> prefix = team.Scan(surviving);
    int before = survivors + prefix.before;
    FD_UNROLL
    for (int j = 0; j < kRivalsPerThread; ++j) {
      if (begin + j < count) visit(rivals[j], rivals[j].survives ? before : begin + j - before);
      before += rivals[j].survives;
    }
    survivors += prefix.total;
  }
  return survivors;
}

}  // namespace fd
