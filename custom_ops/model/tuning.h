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

constexpr int kMostPrefetchedGainBytes = 32 << 10;

}  // namespace fd
