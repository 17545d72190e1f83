// One kernel for the norm, the router's product and the choice of experts.
//
// A cluster has eight tokens, and its warps share out the router in tiles. Each token's sums then go to one
// thread block, where a warp chooses. The products are TF32, in which 16-bit numbers are exact. A float32
// weight is multiplied in two parts.
#pragma once

#include "primitives/cluster.cuh"
#include "primitives/l2.cuh"
#include "primitives/mma.cuh"
#include "primitives/pieces.h"
#include "routing/softmax_top_k.h"
#include "routing/stored_router.h"

namespace fd {

template <typename T, typename Weight>
struct RoutingCluster : StartsEarly {
  static constexpr int kThreads = kRouterWarps * kWarp, kBlocksPerSm = 1;
  // A lane has a piece of a tile's K for one token, and for a piece of its experts.
  static constexpr int kTokens = 8, kTileK = 4 * kWidePiece, kTileExperts = 8 * kWidePiece, kExperts = 256;
  static constexpr int kWarpsOfToken = kRouterWarps / kTokens;
  using Tile = Piece<Piece<Weight, kWidePiece>, kWidePiece>;
  // By the pair of experts, and then as `mma.sync` has them.
  using Sums = float[kWidePiece / 2][4];

  StoredRouter job;
  Rows<T> normed;
  SoftmaxTopK<int32_t> choice;
  Cluster cluster;
  int across;  // The warps side by side along the experts. It is a power of two.

  static bool Suits(const StoredRouter& job) {
    return HaveWidePieces(job.x, job.router) && StartsAligned(job.norm_weight.data) &&
           job.x.width % kTileK == 0 && job.router.width <= kExperts && job.router.stride == job.router.width;
  }

  static void Start(const Device& device, const StoredRouter& job, const Rows<AnyFloat>& normed,
                    const SoftmaxChoice& choice, const Rows<int32_t>& ids) {
    const GpuTraits traits = device.traits();
    const int64_t clusters = CeilDiv(job.x.count, kTokens);
    int size = traits.has_clusters ? kTokens : 1, across = 1;
    while (size > 1 && clusters * size > traits.multiprocessors) size /= 2;
    while (across * kTileExperts < job.router.width) across *= 2;
    Launch(device, {clusters * size, size},
           RoutingCluster{{}, job, normed.As<T>(), {choice, {}, false, false, ids}, {size}, across});
  }

  static FD_DEVICE int warp() { return threadIdx.x / kWarp; }
  static FD_DEVICE int lane() { return threadIdx.x % kWarp; }
  FD_DEVICE int64_t first_token() const { return cluster.index() * kTokens; }
  FD_DEVICE int tokens() const { return Min(job.x.count - first_token(), kTokens); }
  FD_DEVICE int experts() const { return job.router.width; }
  // The tokens past the last repeat it.
  FD_DEVICE const T* TokenAt(int token) const {
    return job.x.As<const T>()[first_token() + Min(token, tokens() - 1)].data;
  }

  FD_DEVICE void Run() const {
    __shared__ float squares[kRouterWarps];
    __shared__ alignas(16) float of_warps[kRouterWarps][kTokens][kTileExperts];
    __shared__ float inbox[kTokens][kExperts];
    const int64_t first = (warp() / across * cluster.size + cluster.rank()) * kTileK;
    const int64_t step = kRouterWarps / across * cluster.size * kTileK;
    if (cluster.index() == 0) Prefetch(first, step);
    // A thread block must have started before another writes to it.
    cluster.Sync();
    AwaitPreviousKernel();
    TriggerDependentLaunch();

    Tile tile = TileAt(Min(first, job.x.width - kTileK));
    const float factor = job.norm_weight.given ? NormFactor(squares) : 1;
    Sums sums = {};
    for (int64_t k = first; k < job.x.width; k += step) {
      if (k > first) tile = TileAt(k);
      Multiply(tile, TokenPieceAt(k, factor), sums);
    }
    FD_UNROLL
    for (int token = 0; token < 2; ++token) {
      Piece<float, kWidePiece> piece;
      FD_UNROLL
      for (int i = 0; i < kWidePiece; ++i) piece.at[i] = sums[i / 2][i % 2 * 2 + token];
      float4* const to =
          reinterpret_cast<float4*>(&of_warps[warp()][lane() % 4 * 2 + token][lane() / 4 * kWidePiece]);
      to[0] = {piece.at[0], piece.at[1], piece.at[2], piece.at[3]};
      to[1] = {piece.at[4], piece.at[5], piece.at[6], piece.at[7]};
    }
    __syncthreads();

    // The tokens go to the thread blocks in turn. In an inbox, each has a row for every sender.
    for (int i = threadIdx.x; i < tokens() * experts(); i += kThreads) {
      const int token = i / experts(), expert = i % experts(), taker = token & (cluster.size - 1);
      float sum = 0;
#pragma unroll 4
      for (int other = expert / kTileExperts; other < kRouterWarps; other += across)
        sum += of_warps[other][token][expert % kTileExperts];
      cluster.In(taker, inbox[token - taker + cluster.rank()][expert]) = sum;
    }
    cluster.SyncRemoteWrites();
    const int first_row = warp() * cluster.size, token = first_row + cluster.rank();
    if (token < tokens()) Choose(first_token() + token, inbox + first_row);
  }

  // A layer's router is cold.
  FD_DEVICE void Prefetch(int64_t first, int64_t step) const {
    if (lane() > 0 || warp() % across > 0) return;
    if (warp() == 0 && job.bias.given)
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(job.bias.data + Min(cluster.rank() * kWarp, experts() - 1)));
    for (int64_t k = first; k < job.x.width; k += step) {
      PrefetchToL2(job.router.As<const Weight>()[k].data, kTileK * experts() * sizeof(Weight));
      if (job.norm_weight.given) PrefetchToL2(&job.norm_weight.As<const T>()[k], kTileK * sizeof(T));
    }
  }

  // The experts past the last repeat its piece.
  FD_DEVICE Tile TileAt(int64_t k) const {
    const int expert = Min(warp() % across * kTileExperts + lane() / 4 * kWidePiece, experts() - kWidePiece);
    const Weight* const from = &job.router.As<const Weight>()[k + lane() % 4 * kWidePiece][expert];
    Tile tile;
    FD_UNROLL
    for (int i = 0; i < kWidePiece; ++i) tile.at[i] = LoadPiece<kWidePiece>(from + i * experts());
    return tile;
  }

  // Returns that of the lane's token.
  FD_DEVICE float NormFactor(float (&squares)[kRouterWarps]) const {
    constexpr int kStride = kWarpsOfToken * kWarp * kWidePiece;
    const T* const from = TokenAt(warp() / kWarpsOfToken);
    const int64_t width = warp() / kWarpsOfToken < tokens() ? job.x.width : 0;
    float sum = 0;
    for (int64_t k = threadIdx.x * kWidePiece % kStride; k < width; k += kRouterPiecesInFlight * kStride) {
      Piece<T, kWidePiece> pieces[kRouterPiecesInFlight];
      FD_UNROLL
      for (int i = 0; i < kRouterPiecesInFlight; ++i)
        pieces[i] = LoadPiece<kWidePiece>(from + Min(k + i * kStride, width - kWidePiece));
      FD_UNROLL
      for (int i = 0; i < kRouterPiecesInFlight; ++i)
        sum += k + i * kStride < width ? Dot(ToFloats(pieces[i]), ToFloats(pieces[i])) : 0;
    }
    sum = WarpTeam{}.Reduce(sum);
    if (lane() == 0) squares[warp()] = sum;
    __syncthreads();
    float total = 0;
    FD_UNROLL
    for (int i = 0; i < kWarpsOfToken; ++i) total += squares[lane() / 4 * kWarpsOfToken + i];
    return InverseRoot(total / job.x.width + job.epsilon);
  }

  FD_DEVICE Piece<float, kWidePiece> TokenPieceAt(int64_t k, float factor) const {
    const int token = lane() / 4;
    const int64_t column = k + lane() % 4 * kWidePiece;
    auto numbers = LoadFloats<kWidePiece>(TokenAt(token) + column);
    if (!job.norm_weight.given) return numbers;
    const auto gains = LoadFloats<kWidePiece>(&job.norm_weight.As<const T>()[column]);
    FD_UNROLL
    for (int i = 0; i < kWidePiece; ++i) numbers.at[i] = numbers.at[i] * factor * gains.at[i];
    const auto rounded = FromFloats<T>(numbers);
    if (warp() % across == 0 && token < tokens()) StorePiece(&normed[first_token() + token][column], rounded);
    return ToFloats(rounded);
  }

  static FD_DEVICE void Multiply(const Tile& tile, const Piece<float, kWidePiece>& x, Sums& sums) {
    constexpr uint32_t kTf32Bits = 0xffffe000;
    FD_UNROLL
    for (int k = 0; k < kWidePiece; k += 2) {
      FD_UNROLL
      for (int pair = 0; pair < kWidePiece / 2; ++pair) {
        float high[4], low[4];
        FD_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float weight = ToFloat(tile.at[k + i / 2].at[2 * pair + i % 2]);
          high[i] = sizeof(Weight) == 2 ? weight : BitCast<float>(BitCast<uint32_t>(weight) & kTf32Bits);
          low[i] = weight - high[i];
        }
        MmaAccumulateTf32(sums[pair], high, x.at[k], x.at[k + 1]);
        if constexpr (sizeof(Weight) == 4) MmaAccumulateTf32(sums[pair], low, x.at[k], x.at[k + 1]);
      }
    }
  }

  FD_DEVICE void Choose(int64_t token, float (*of_senders)[kExperts]) const {
    for (int expert = lane(); expert < experts(); expert += kWarp) {
      float sum = 0;
      FD_UNROLL
      for (int sender = 0; sender < kTokens; ++sender)
        sum += sender < cluster.size ? of_senders[sender][expert] : 0;
      of_senders[0][expert] = RoundedTo<Weight>(sum);
    }
    __syncwarp();
    const Span<const float> logits{of_senders[0], experts()};
    if (across == 1) return choice.RouteRow<kTileExperts / kWarp>(WarpTeam{}, token, logits, nullptr);
    if (across == 2) return choice.RouteRow<2 * kTileExperts / kWarp>(WarpTeam{}, token, logits, nullptr);
    choice.RouteRow<kExperts / kWarp>(WarpTeam{}, token, logits, nullptr);
  }
};

}  // namespace fd
