// Constants that affect only the speed of `fused_linear` on unquantised weights [N, K].
#pragma once

namespace fd {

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
