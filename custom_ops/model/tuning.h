// Constants that affect only the speed of the model's own ops.
#pragma once

#include <cstdint>

namespace fd {

// A GPU thread keeps this many 16-byte pieces of a row in registers between a norm's two passes. It reads any
// further ones again.
constexpr int kNormPiecesPerThread = 2;

// The teams that normalise a row. Each row gets the smallest that holds it: a head of 128, a small model's
// hidden state, or a large model's.
constexpr int kNormHeadThreads = 8;
constexpr int kNormSmallThreads = 128;
constexpr int kNormLargeThreads = 512;

// Hopper's product has as many stages as fit in this, which leaves room for a second thread block.
constexpr int kLinearStagesBytes = 106 << 10;

// Clusters of eight fit a GPU's groups of multiprocessors badly.
constexpr int kMostLinearSplits = 6;
// What a product has L2 fetch while the previous kernel runs. More delays that kernel.
constexpr int kPrefetchedWeightBytes = 4 << 20;
// A product lets the next kernel start this many rounds before its last.
constexpr int kLinearLeadRounds = 5;

// A CPU task of a product has this many tokens, which stay in the L2 cache, and this many results of each.
constexpr int kCpuLinearTokens = 96;
constexpr int kCpuLinearColumns = 48;

}  // namespace fd
