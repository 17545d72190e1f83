// Constants that affect only the speed of the samplers and penalties.
#pragma once

#include <cstdint>

namespace fd {

// Loads in flight for each thread, as in primitives/tuning.h. More would leave too few registers for the
// pass.
constexpr int kAdjustedRowLoads = 5;
constexpr int kGumbelLoads = 4;
constexpr int kGumbelAdjustedLoads = 2;
constexpr int kOneWeightSumLoads = 4;
constexpr int kSeveralWeightSumsLoads = 5;
constexpr int kLogprobLoads = 5;
constexpr int kPenaltyLoads = 5;
constexpr int kSparsePenaltyLoads = 3;

// With fewer tokens for each thread block, a second pass for top-p costs less than avoiding it.
constexpr int kLeastTokensForOnePass = 40'000;
// A row counts as flat where a thread's third largest pack weighs within this many bits of the top.
constexpr float kFlatRowBits = 5;

// The rank of a token among this many likeliest needs no pass of its own.
constexpr int kListedForRanks = 64;

// The most penalised tokens whose losses a thread block keeps in shared memory. With the bitmap of a whole
// vocabulary, two blocks still share a multiprocessor on Hopper.
constexpr int kMostSharedLosses = 8192;

// The seeded sampler computes more for each load than top-k does. So it splits a row as if it were this many
// times as long.
constexpr int kSamplerWorkPerLoad = 2;

// The most tokens whose marks one thread block keeps. At 4 bytes each, two blocks share a multiprocessor on
// Hopper, and one fits every supported GPU.
constexpr int kPenaltySliceTokens = 20'000;
// A thread block lists up to this many marked tokens. With more, it scans its whole slice for them.
constexpr int kMostListedMarks = 4096;
// The same for the sparse kernel, whose bitmap takes 2 bits a token and whose marks take 8 bytes each.
constexpr int kSparseSliceTokens = 200'000;
constexpr int kSparseMarksPerTurn = 5120;
// Every thread block reads the whole history unless a cluster shares that work, which pays past this width.
constexpr int64_t kWidestUnsharedHistory = 32'000;

// The CPU's rejection sampler keeps a sum for each tile of this size, and rereads only the tile that it
// draws.
constexpr int64_t kRejectionTileSize = 512;
// Bins for each halving of the weight in the CPU's top-p histogram. Finer bins leave fewer tokens to sort.
constexpr int kTopPBinsPerBit = 32;

}  // namespace fd
