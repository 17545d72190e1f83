// Constants that affect only the speed of the ops around the experts' GEMMs.
#pragma once

namespace fd {

// With this many experts for each choice, few share one, and sorting them would cost more than it saves.
constexpr int kLeastExpertsForUnsorted = 8;

// The rows that a thread has in flight while it sums a token's.
constexpr int kReducedRowsInFlight = 8;
// With more, other threads hide the wait for a residual.
constexpr int kMostTokensToPrefetchResidual = 128;
// A dispatch fetches this much of its tokens ahead, which is a third of Hopper's L2.
constexpr int kMostPrefetchedTokenBytes = 16 << 20;

}  // namespace fd
