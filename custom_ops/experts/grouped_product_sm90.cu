// The grouped product on large tiles, with Hopper's `wgmma`.
//
// A thread block stays for the whole launch. One thread has TMA load rounds of 64 inputs, and runs ahead into
// the next item while two warpgroups finish this one. Each of those multiplies 64 rows by two pairs of
// panels.
#ifdef __CUDACC__

#include "experts/grouped_product.h"
#include "primitives/mma.cuh"
#include "primitives/wgmma.cuh"

namespace fd {
namespace {

template <typename T>
struct GroupedProductSm90 {
  static constexpr int kConsumerWarps = kLargeTileRows / 16, kThreads = kWarpgroup + kConsumerWarps * kWarp;
  static constexpr int kBlocksPerSm = 1, kProducerRegisters = 40, kConsumerRegisters = 232;
  static constexpr int kDepth = kSwizzleRowBytes / sizeof(T), kSlices = kDepth / 16, kPairs = 2;
  static constexpr int kPanelBytes = kDepth * kSwizzleRowBytes;
  using Sums = float[kPairs][kPanelColumns];

  struct alignas(kSwizzleGroupBytes) Round {
    char panels[kPairs][2][kPanelBytes], x[kLargeTileRows][kSwizzleRowBytes];
  };
  // Eight rows of a pair's results, on their way to whole lines. The padding avoids bank conflicts.
  using Staging = T[8][2 * kPanelColumns + kWidePiece];
  struct Buffers {
    Round rounds[kProductStages];
    Staging staging[kConsumerWarps];
    Ring<kProductStages> ring;
  };
  static constexpr int kSharedBytes = sizeof(Buffers) + alignof(Buffers);

  CUtensorMap x_map, weights_map;
  GroupedProduct job;

  FD_HD int items_of_tile() const { return CeilDiv(job.panel_pairs(), kPairs); }
  FD_DEVICE int rounds() const { return CeilDiv(job.weights.rows, kDepth); }

  // Calls `visit(tile, first pair)` for each of the block's items.
  template <typename Visit>
  FD_DEVICE void ForEachItem(const Visit& visit) const {
    const uint32_t across = items_of_tile(), items = job.tiles.list.size * across;
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
      if (!visit(job.tiles.list[item / across], item % across * kPairs)) break;
    }
  }

  FD_DEVICE void Run() const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    TriggerDependentLaunch();
    auto& buffers =
        *reinterpret_cast<Buffers*>(DynamicShared() + -SharedAddress(DynamicShared()) % alignof(Buffers));
    if (threadIdx.x == 0) {
      buffers.ring.Init(kConsumerWarps);
      FenceForAsyncUnits();
    }
    __syncthreads();
    // A shuffle tells the compiler that whole warps take a branch.
    if (__shfl_sync(kAllLanes, threadIdx.x < kWarpgroup, 0)) {
      ShrinkRegisters<kProducerRegisters>();
      if (threadIdx.x == 0) Produce(buffers);
    } else {
      GrowRegisters<kConsumerRegisters>();
      Consume(buffers);
    }
#else
    __trap();
#endif
  }

  FD_DEVICE void Produce(Buffers& buffers) const {
    uint32_t turn = 0;
    ForEachItem([&](const RowTile tile, int first_pair) {
      if (tile.rows == 0) return false;
#pragma unroll 1
      for (int first = 0; first < job.weights.rows; first += kDepth, ++turn) {
        Round& round = buffers.rounds[buffers.ring.StageOf(turn)];
        Barrier& filled = buffers.ring.AwaitEmpty(turn);
        filled.ArriveExpecting(sizeof(Round));
        CopyBox(round.x[0], x_map, first, tile.first_row, filled);
        FD_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) {
          CopyBox(round.panels[i / 2][i % 2], weights_map, job.FirstColumnOf(first_pair + i / 2, i % 2),
                  first, tile.expert, filled);
        }
      }
      return true;
    });
  }

  // Lane 4g + t has rows g and g + 8 of its warp's 16.
  static FD_DEVICE uint32_t lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE int warp() { return (threadIdx.x - kWarpgroup) / kWarp; }

  FD_DEVICE void Consume(Buffers& buffers) const {
    uint32_t turn = 0;
    ForEachItem([&](const RowTile tile, int first_pair) {
      if (__shfl_sync(kAllLanes, tile.rows == 0, 0)) return false;
      const auto each_round = [&](const auto& use) {
#pragma unroll 1
        for (int left = rounds(); left > 0; --left, ++turn) {
          buffers.ring.AwaitFilled(turn);
          __syncwarp();
          use(buffers.rounds[buffers.ring.StageOf(turn)]);
          buffers.ring.ReleaseForWarp(turn);
        }
      };
      // A warpgroup without rows leaves the tensor cores to the other.
      if (__shfl_sync(kAllLanes, warp() / 4 * kWarpgroupRows >= tile.rows, 0)) {
        each_round([](const Round&) {});
        return true;
      }
      Sums sums = {};
      each_round([&](const Round& round) { Multiply(round, sums); });
      job.WithGate([&](auto gate) { Store<gate()>(tile, first_pair, sums, buffers.staging[warp()]); });
      return true;
    });
  }

  static FD_DEVICE void Multiply(const Round& round, Sums& sums) {
    const char* const row = round.x[16 * warp() + lane() % 16];
    uint32_t x[kSlices][4];
    FD_UNROLL
    for (int slice = 0; slice < kSlices; ++slice)
      LoadMatrices<false>(row + 16 * (((2 * slice + lane() / 16) ^ lane()) % 8), x[slice]);
    const uint64_t weights = MatrixDescriptor(SharedAddress(round.panels), kPanelBytes);
    Pin(x);
    Pin(sums[1]);
    BeginProducts(sums[0]);
    FD_UNROLL
    for (int i = 0; i < kSlices * kPairs; ++i) {
      const int slice = i / kPairs, pair = i % kPairs;
      StartProduct<T, true>(sums[pair], x[slice],
                            Advanced(weights, 2 * pair * kPanelBytes + slice * 16 * kSwizzleRowBytes), true);
    }
    CommitProducts();
    AwaitProducts<0>(sums[0]);
    Pin(sums[1]);
  }

  template <Gate kGate>
  FD_DEVICE void Store(const RowTile& tile, int first_pair, const Sums& sums, Staging& staging) const {
    constexpr int kRowPieces = (kGate == Gate::kNone ? 2 : 1) * kPanelColumns / kWidePiece;
    const auto put = [&](int column, auto... values) {
      StoreResults(&staging[lane() / 4][column], values...);
    };
    FD_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const int pair = first_pair + i / 2, first_row = 16 * warp() + i % 2 * 8;
      FD_UNROLL
      for (int at = 0; at < kPanelColumns; at += 8) {
        const float* const left = sums[i / 2] + at / 2 + i % 2 * 2;
        job.Finish<T, kGate>(tile.expert, pair, at + lane() % 4 * 2, left, left + kPanelColumns / 2, put);
      }
      __syncwarp();
      FD_UNROLL
      for (int pass = 0; pass < 8 * kRowPieces; pass += kWarp) {
        const int row = (pass + lane()) / kRowPieces, at = lane() % kRowPieces * kWidePiece;
        const int column = pair * kRowPieces * kWidePiece + at;
        if (first_row + row < tile.rows && column < job.out.width)
          StorePiece(&job.out.As<T>()[tile.first_row + first_row + row][column],
                     LoadPiece<kWidePiece>(&staging[row][at]));
      }
      __syncwarp();
    }
  }
};

template <typename T>
void LaunchProduct(const Device& device, const GroupedProduct& job) {
  using Body = GroupedProductSm90<T>;
  const TypedCube<const AnyWeight>& weights = job.weights;
  const Body body{
      TensorMapOf<2>(job.x.data, {job.x.width, job.x.count}, {2 * job.x.stride},
                     {Body::kDepth, kLargeTileRows}),
      TensorMapOf<3>(weights.data, {weights.width, weights.rows, weights.count},
                     {2 * weights.width, 2 * weights.width * weights.rows}, {kPanelColumns, Body::kDepth, 1}),
      job};
  const int64_t blocks = Min(job.tiles.list.size * body.items_of_tile(), device.traits().multiprocessors);
  Launch(device, {blocks, 1, Body::kSharedBytes}, body);
}

}  // namespace

bool CanMultiplyOnHopper(const GpuTraits& traits) {
  return traits.has_wgmma && traits.shared_bytes_per_block >= GroupedProductSm90<Half>::kSharedBytes;
}

void MultiplyOnHopper(const Device& device, const GroupedProduct& job) {
  job.x.dtype == DType::kFloat16 ? LaunchProduct<Half>(device, job) : LaunchProduct<BFloat16>(device, job);
}

}  // namespace fd

#endif
