// Constants that affect only the speed of routing.
#pragma once

namespace fd {

// A warp routes a token. Its lanes keep up to this many experts each in registers, and more go to memory.
constexpr int kFewExpertsPerLane = 2;
constexpr int kMostExpertsPerLane = 16;

// More tokens' requests for the same lines would queue at L2.
constexpr int kMostTokensToPrefetchBias = 128;

// A thread block sorts one expert's choices.
constexpr int kSortThreads = 512;

// With many tokens, a warp of the router multiplies this many of them by this many experts.
constexpr int kRouterTile = 4;
constexpr int kMostUntiledLogits = 8192;
// Of each expert's row of the router.
constexpr int kPrefetchedRouterBytes = 32 << 10;

// A thread block of a router that is stored as [H, E].
constexpr int kRouterWarps = 16;
// The pieces of a token that each of its lanes loads at once, for the norm.
constexpr int kRouterPiecesInFlight = 6;

}  // namespace fd
