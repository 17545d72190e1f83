// Constants that affect only the speed of quantisation.
#pragma once

#include <cstdint>

namespace fd {

// These lanes hold a run of 128 channels, in pieces of 16.
constexpr int kLanesPerRun = 8;
// They take this many runs at once, which shares the cost of finding them.
constexpr int kRunsInFlight = 2;

// Experts' capacity is mostly unused. So a call starts about this many threads, and each loops over rows.
constexpr int64_t kMaskedThreads = 1 << 20;

// The team that holds a row for its scale: the first for up to 2,048 channels, and the second for 8,192.
constexpr int kNarrowRowThreads = 64;
constexpr int kWideRowThreads = 256;
constexpr int kRowPiecesPerThread = 2;

// A team's share of a tensor that has one scale.
constexpr int kTensorPartThreads = 256;
constexpr int kTensorPartPieces = 2;

}  // namespace fd
