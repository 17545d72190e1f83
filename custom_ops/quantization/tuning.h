// Constants that affect only the speed of quantisation.
#pragma once

#include <cstdint>

namespace fd {

// These lanes hold a run of 128 channels, in pieces of 16.
constexpr int kLanesPerRun = 8;

// Experts' capacity is mostly unused. So a call starts about this many teams, and each loops over rows.
constexpr int64_t kMaskedTeams = 1 << 16;

// The team that holds a row for its scale: the first for up to 2,048 channels, and the second for 8,192.
constexpr int kNarrowRowThreads = 128;
constexpr int kWideRowThreads = 512;

// A team's share of a tensor that has one scale.
constexpr int kTensorPartThreads = 256;
constexpr int kTensorPartPieces = 2;

}  // namespace fd
