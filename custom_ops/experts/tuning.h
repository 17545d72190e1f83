// Constants that affect only the speed of the experts' products.
#pragma once

namespace fd {

// A tile's rows. Below the threshold, in rows an expert, reading the weights is the whole cost.
constexpr int kSmallTileRows = 64;
constexpr int kLargeTileRows = 128;
constexpr int kLeastRowsForLargeTiles = 48;

// With this many experts for each choice, few share one, and sorting them would cost more than it saves.
constexpr int kLeastExpertsForUnsorted = 8;

constexpr int kProductStages = 4;
// A launch has at most this many thread blocks for each that fits the GPU. Further tiles take turns.
constexpr int kMostWaves = 8;

// The rows that a thread has in flight while it sums a token's.
constexpr int kReducedRowsInFlight = 8;

// The CPU widens this many rows of a weight at once.
constexpr int kCpuDepth = 8;

}  // namespace fd
