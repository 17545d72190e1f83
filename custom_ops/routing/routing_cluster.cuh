// One kernel for the norm, the router's product and the choice of experts.
//
// A cluster has eight tokens, and its warps share out the router in tiles. Each token's sums then go to one
// thread block, where a warp chooses. The products are TF32, in which 16-bit numbers are exact. A float32
// weight is multiplied in two parts. The first tiles are read while the previous kernel runs.
#pragma once

#include "primitives/cluster.cuh"
#include "primitives/l2.cuh"
#include "primitives/mma.cuh"
#include "primitives/multicast.cuh"
#include "primitives/pieces.h"
#include "routing/softmax_top_k.h"
#include "routing/stored_router.h"

namespace fd {

template <typename T, typename Weight>
struct RoutingCluster : StartsEarly {
  static constexpr int kThreads = kRouterWarps * kWarp, kBlocksPerSm = 1;
  // A lane has a piece of a tile's K for one token, and for a piece of its experts.
  static constexpr int kTokens = 8, kTileK = 4 * kWidePiece, kTileExperts = 8 * kWidePiece, kExperts = 256;
  static constexpr int kWarpsOfToken = kRouterWarps / kTokens, kMostWidth = 1 << 20;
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
           job.x.width % kTileK == 0 && job.x.width <= kMostWidth && job.router.width <= kExperts &&
           job.router.stride == job.router.width;
  }

  static void Start(const Device& device, const StoredRouter& job, const Rows<AnyFloat>& normed,
                    const SoftmaxChoice& choice, const Rows<int32_t>& ids) {
    const GpuTraits traits = device.traits();
    const int64_t clusters = CeilDiv(job.x.count, kTokens);
    int size = traits.has_clusters ? kTokens : 1, across = 1;
    // Clusters leave some multiprocessors idle, and a second wave would double the time.
    while (size > 1 && clusters * size > traits.multiprocessors * 3 / 4) size /= 2;
    while (across * kTileExperts < job.router.width) across *= 2;
    Launch(device, {clusters * size, size},
           RoutingCluster{{}, job, normed.As<T>(), {choice, {}, false, false, ids}, {size}, across});
  }

  static FD_DEVICE int warp() { return threadIdx.x / kWarp; }
  static FD_DEVICE int lane() { return threadIdx.x % kWarp; }
  FD_DEVICE int64_t first_token() const { return cluster.index() * kTokens; }
  FD_DEVICE int tokens() const { return Min(job.x.count - first_token(), kTokens); }
  FD_DEVICE int width() const { return job.x.width; }
  FD_DEVICE int experts() const { return job.router.width; }
  // The tokens past the last repeat it.
  FD_DEVICE const T* TokenAt(int token) const {
    return job.x.As<const T>()[first_token() + Min(token, tokens() - 1)].data;
  }

  struct Shared {
    alignas(16) float of_warps[kRouterWarps][kTokens][kTileExperts];
    // The tokens go to the thread blocks in turn. Each has a row here for every sender.
    float inbox[kTokens][kExperts];
    float squares[kRouterWarps];
    Barrier delivered;
  };
  // A lane's part of a tile: the router, the token, and the gains of its norm.
  struct Operands {
    Tile tile;
    Piece<T, kWidePiece> numbers, gains;
  };

  FD_DEVICE void Run() const {
    __shared__ Shared shared;
    const int first = (warp() / across * cluster.size + cluster.rank()) * kTileK;
    const int step = kRouterWarps / across * cluster.size * kTileK;
    const int first_row = warp() * cluster.size, own_token = first_row + cluster.rank();
    const T* const token = TokenAt(lane() / 4) + lane() % 4 * kWidePiece;
    ExpectDeliveries(shared.delivered);
    Operands operands;
    if (first < width()) ReadWeights(first, operands);
    if (cluster.index() == 0) Prefetch(first + step, step);
    AwaitPreviousKernel();
    TriggerDependentLaunch();

    if (first < width()) operands.numbers = LoadPiece<kWidePiece>(token + first);
    if (own_token < tokens()) job.bias.Prefetch(lane() * kWidePiece);
    const float factor = job.norm_weight.given ? NormFactor(shared.squares) : 1;
    Sums sums = {};
#pragma unroll 1
    for (int k = first; k < width(); k += step) {
      if (k > first) {
        ReadWeights(k, operands);
        operands.numbers = LoadPiece<kWidePiece>(token + k);
      }
      Multiply(operands.tile, Normed(operands, k, factor), sums);
    }
    FD_UNROLL
    for (int second = 0; second < 2; ++second) {
      auto* const to = reinterpret_cast<float4*>(
          &shared.of_warps[warp()][lane() % 4 * 2 + second][lane() / 4 * kWidePiece]);
      FD_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float *const low = sums[2 * i] + second, *const high = sums[2 * i + 1] + second;
        to[i] = {low[0], low[2], high[0], high[2]};
      }
    }
    __syncthreads();
    Deliver(shared);
    if (own_token < tokens()) Choose(first_token() + own_token, shared.inbox + first_row);
  }

  // A thread block must have started before another sends to it.
  FD_DEVICE void ExpectDeliveries([[maybe_unused]] Barrier& delivered) const {
#if __CUDA_ARCH__ >= 900
    if (cluster.size == 1) return;
    if (threadIdx.x == 0) {
      const int own_tokens = (tokens() - cluster.rank() + cluster.size - 1) / cluster.size;
      delivered.Init(1);
      delivered.ArriveExpecting(own_tokens * cluster.size * experts() * sizeof(float));
      FenceForAsyncUnits();
    }
    cluster.SyncRemoteWrites();
#endif
  }

  // Adds up the warps' sums, and returns once those of this thread block's tokens have all come.
  FD_DEVICE void Deliver(Shared& shared) const {
    const int expert = threadIdx.x % kExperts;
#pragma unroll 1
    for (int token = threadIdx.x / kExperts; token < tokens() && expert < experts();
         token += kThreads / kExperts) {
      float sum = 0;
      FD_UNROLL
      for (int i = 0; i < kRouterWarps; ++i) {
        const int other = expert / kTileExperts + i * across;
        if (other < kRouterWarps) sum += shared.of_warps[other][token][expert % kTileExperts];
      }
      const int taker = token & (cluster.size - 1);
      float& to = shared.inbox[token - taker + cluster.rank()][expert];
      if (cluster.size == 1) to = sum;
#if __CUDA_ARCH__ >= 900
      if (cluster.size > 1) SendTo(taker, to, sum, shared.delivered);
#endif
    }
    if (cluster.size == 1) __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (cluster.size > 1) shared.delivered.Await(0);
#endif
  }

  // A layer's router is cold.
  FD_DEVICE void Prefetch(int first, int step) const {
    if (lane() > 0 || warp() % across > 0) return;
    if (warp() == 0 && job.bias.given) {
      const float* const line = job.bias.data + Min(cluster.rank() * kWarp, experts() - 1);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
    }
    for (int k = first; k < width(); k += step)
      PrefetchToL2(job.router.As<const Weight>()[k].data, kTileK * experts() * sizeof(Weight));
  }

  // The experts past the last repeat its piece.
  FD_DEVICE void ReadWeights(int k, Operands& operands) const {
    const int expert = Min(warp() % across * kTileExperts + lane() / 4 * kWidePiece, experts() - kWidePiece);
    const int column = k + lane() % 4 * kWidePiece;
    const Weight* const from = job.router.As<const Weight>().data + column * experts() + expert;
    FD_UNROLL
    for (int i = 0; i < kWidePiece; ++i) operands.tile.at[i] = LoadPiece<kWidePiece>(from + i * experts());
    if (job.norm_weight.given) operands.gains = LoadPiece<kWidePiece>(&job.norm_weight.As<const T>()[column]);
  }

  // Returns that of the lane's token.
  FD_DEVICE float NormFactor(float (&squares)[kRouterWarps]) const {
    constexpr int kStride = kWarpsOfToken * kWarp * kWidePiece;
    const T* const from = TokenAt(warp() / kWarpsOfToken);
    const int end = warp() / kWarpsOfToken < tokens() ? width() : 0;
    float sum = 0;
#pragma unroll 1
    for (int k = threadIdx.x * kWidePiece % kStride; k < end; k += kRouterPiecesInFlight * kStride) {
      Piece<T, kWidePiece> pieces[kRouterPiecesInFlight];
      FD_UNROLL
      for (int i = 0; i < kRouterPiecesInFlight; ++i)
        pieces[i] = LoadPiece<kWidePiece>(from + Min(k + i * kStride, end - kWidePiece));
      FD_UNROLL
      for (int i = 0; i < kRouterPiecesInFlight; ++i) {
        const float squares = Dot(ToFloats(pieces[i]), ToFloats(pieces[i]));
        sum += k + i * kStride < end ? squares : 0;
      }
    }
    sum = WarpTeam{}.Reduce(sum);
    if (lane() == 0) squares[warp()] = sum;
    __syncthreads();
    float total = 0;
    FD_UNROLL
    for (int i = 0; i < kWarpsOfToken; ++i) total += squares[lane() / 4 * kWarpsOfToken + i];
    return InverseRoot(total / width() + job.epsilon);
  }

  FD_DEVICE Piece<float, kWidePiece> Normed(const Operands& operands, int k, float factor) const {
    const int token = lane() / 4, column = k + lane() % 4 * kWidePiece;
    auto numbers = ToFloats(operands.numbers);
    if (!job.norm_weight.given) return numbers;
    const auto gains = ToFloats(operands.gains);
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
