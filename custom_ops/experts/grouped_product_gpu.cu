// The grouped product on small tiles, with `mma.sync`.
//
// A thread block streams one pair of panels past a tile's rows, which it gathers as it goes. Each warp has 16
// columns of both panels.
#ifdef __CUDACC__

#include "experts/grouped_product.h"
#include "primitives/mma.cuh"
#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename T>
struct GroupedProductSm80 : StartsEarly {
  static constexpr int kThreads = 4 * kWarp, kBlocksPerSm = 2;
  // A line is 64 numbers, whose 16-byte pieces are swizzled so that `ldmatrix` has no bank conflicts.
  static constexpr int kDepth = 64, kLinePieces = 8, kPassLines = kThreads / kLinePieces;
  static constexpr int kSlices = kDepth / 16, kRowSlices = kSmallTileRows / 16,
                       kRowPasses = kSmallTileRows / kPassLines;
  using Line = char[16 * kLinePieces];
  struct Stage {
    Line panels[2][kDepth], x[kSmallTileRows];
  };
  static constexpr int kSharedBytes = kProductStages * sizeof(Stage);
  using Sums = float[kRowSlices][2][2][4];  // [16 rows][panel][8 columns]
  GroupedProduct job;

  static FD_DEVICE Stage& StageOf(int turn) {
    return reinterpret_cast<Stage*>(DynamicShared())[turn % kProductStages];
  }
  static FD_DEVICE char* PieceOf(Line* lines, uint32_t line, uint32_t piece) {
    return lines[line] + 16 * (piece ^ line % 8);
  }
  static FD_DEVICE int own_piece() { return threadIdx.x % kLinePieces; }
  static FD_DEVICE int OwnLine(int pass) { return pass * kPassLines + threadIdx.x / kLinePieces; }

  static FD_DEVICE void Start() {
    AwaitPreviousKernel();
    TriggerDependentLaunch();
  }

  FD_DEVICE void Run() const {
    if (!job.starts_early) Start();
    const uint32_t pairs = job.panel_pairs(), items = job.tiles.list.size * pairs;
#pragma unroll 1
    for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
      const RowTile tile = job.tiles[item / pairs];
      if (tile.rows == 0) break;
      Sums sums = {};
      Multiply(tile, item % pairs, sums);
      job.WithGate([&](auto gate) { Store<gate()>(tile, item % pairs, sums); });
      __syncthreads();
    }
    Start();
  }

  FD_DEVICE void Multiply(const RowTile& tile, int pair, Sums& sums) const {
    const int depth = job.weights.rows, width = job.weights.width, turns = CeilDiv(depth, kDepth);
    const T* const weights = job.weights.Flat<const T>()[int64_t{tile.expert} * depth].data;
    const auto fetch_weights = [&](int turn) {
      if (turn >= turns) return;
      FD_UNROLL
      for (int i = 0; i < 2 * kDepth / kPassLines; ++i) {
        const int panel = i % 2, line = OwnLine(i / 2), row = turn * kDepth + line;
        const int column = job.FirstColumnOf(pair, panel) + kWidePiece * own_piece();
        const bool exists = row < depth && column < width;
        CopyAsync(PieceOf(StageOf(turn).panels[panel], line, own_piece()),
                  reinterpret_cast<const char*>(weights + (exists ? row * width + column : 0)),
                  exists ? 16 : 0);
      }
    };
    const T* rows[kRowPasses];
    FD_UNROLL
    for (int pass = 0; pass < kRowPasses; ++pass)
      rows[pass] = job.x.As<const T>()[job.sources[tile.first_row + Min(OwnLine(pass), tile.rows - 1)]].data;
    // Lines past the tile's rows keep old contents, and their sums are dropped.
    const auto fetch_rows = [&](int turn) {
      const int column = turn * kDepth + kWidePiece * own_piece();
      FD_UNROLL
      for (int pass = 0; pass < kRowPasses; ++pass) {
        if (turn < turns && OwnLine(pass) < tile.rows) {
          CopyAsync(PieceOf(StageOf(turn).x, OwnLine(pass), own_piece()),
                    reinterpret_cast<const char*>(rows[pass] + (column < depth ? column : 0)),
                    column < depth ? 16 : 0);
        }
      }
      CommitCopies();
    };

    FD_UNROLL
    for (int turn = 0; turn < kProductStages - 1; ++turn) fetch_weights(turn);
    Start();
    FD_UNROLL
    for (int turn = 0; turn < kProductStages - 1; ++turn) fetch_rows(turn);
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      AwaitCopies<kProductStages - 2>();
      __syncthreads();
      fetch_weights(turn + kProductStages - 1);
      fetch_rows(turn + kProductStages - 1);
      Accumulate(StageOf(turn), tile.rows, sums);
    }
  }

  static FD_DEVICE void Accumulate(Stage& stage, int rows, Sums& sums) {
    const uint32_t lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    uint32_t weights[kSlices][2][4];
    FD_UNROLL
    for (int i = 0; i < 2 * kSlices; ++i)
      LoadMatrices<true>(PieceOf(stage.panels[i % 2], i / 2 * 16 + lane % 16, 2 * warp + lane / 16),
                         weights[i / 2][i % 2]);
    FD_UNROLL
    for (int row_slice = 0; row_slice < kRowSlices; ++row_slice) {
      if (16 * row_slice >= rows) break;
      uint32_t x[kSlices][4];
      FD_UNROLL
      for (int slice = 0; slice < kSlices; ++slice)
        LoadMatrices<false>(PieceOf(stage.x, 16 * row_slice + lane % 16, 2 * slice + lane / 16), x[slice]);
      FD_UNROLL
      for (int i = 0; i < 4 * kSlices; ++i) {
        const int slice = i / 4, panel = i / 2 % 2, half = i % 2;
        const uint32_t* const own = weights[slice][panel] + 2 * half;
        MmaAccumulate<T>(sums[row_slice][panel][half], x[slice], own[0], own[1]);
      }
    }
  }

  template <Gate kGate>
  FD_DEVICE void Store(const RowTile& tile, int pair, const Sums& sums) const {
    const int lane = threadIdx.x % kWarp, first = pair * job.results_of_pair();
    FD_UNROLL
    for (int i = 0; i < 2 * kRowSlices; ++i) {
      const int row = 8 * i + lane / 4;
      if (row >= tile.rows) break;
      T* const results = job.out.As<T>()[tile.first_row + row].data;
      const auto put = [&](int column, auto... values) {
        if (first + column < job.out.width) StoreResults(results + first + column, values...);
      };
      FD_UNROLL
      for (int half = 0; half < 2; ++half) {
        job.Finish<T, kGate>(tile.expert, pair, threadIdx.x / kWarp * 16 + 8 * half + lane % 4 * 2,
                             sums[i / 2][0][half] + i % 2 * 2, sums[i / 2][1][half] + i % 2 * 2, put);
      }
    }
  }
};

// For any dtypes and alignment. An item is one result.
template <typename T, typename Weight>
struct PlainProduct {
  GroupedProduct job;

  FD_HD void operator()(int64_t item) const {
    const int64_t column = item % job.out.width, line = item / job.out.width;
    const RowTile tile = job.tiles[line / kSmallTileRows];
    if (line % kSmallTileRows >= tile.rows) return;
    const int64_t row = tile.first_row + line % kSmallTileRows, depth = job.weights.rows;
    const Span<const T> x = job.x.As<const T>()[job.sources[row]];
    const auto sum_of = [&](bool is_up) {
      float sum = 0;
      for (int64_t i = 0; i < depth; ++i)
        sum +=
            ToFloat(x[i]) *
            ToFloat(job.weights.Flat<const Weight>()[tile.expert * depth + i][job.SourceOf(column, is_up)]);
      return sum;
    };
    float result = sum_of(false);
    if (job.gate == Gate::kSwiglu)
      result = job.Gated<T, Gate::kSwiglu>(tile.expert, column, result, sum_of(true));
    if (job.gate == Gate::kClampedSwiglu)
      result = job.Gated<T, Gate::kClampedSwiglu>(tile.expert, column, result, sum_of(true));
    job.out.As<T>()[row][column] = FromFloat<T>(result);
  }
};

template <typename T>
void MultiplyOnTensorCores(const Device& device, const GroupedProduct& job) {
  using Body = GroupedProductSm80<T>;
  const int resident = device.traits().ResidentBlocks(Body::kSharedBytes, Body::kBlocksPerSm);
  const int64_t blocks = Min(job.tiles.list.size * job.panel_pairs(), kMostWaves * resident);
  Launch(device, {blocks, 1, Body::kSharedBytes}, Body{{}, job});
}

}  // namespace

void MultiplyOnGpu(const Device& device, const GroupedProduct& job) {
  if (job.tiles.tile_rows == kLargeTileRows) return MultiplyOnHopper(device, job);
  if (SuitsTensorCores(job.x, job.weights, job.out.width) &&
      job.tiles.list.size * job.panel_pairs() < INT32_MAX) {
    return job.x.dtype == DType::kFloat16 ? MultiplyOnTensorCores<Half>(device, job)
                                          : MultiplyOnTensorCores<BFloat16>(device, job);
  }
  DispatchFloat(job.x.dtype, [&](auto zero) {
    DispatchFloat(job.weights.dtype, [&](auto weight_zero) {
      ForEach(device, job.tiles.list.size * kSmallTileRows * job.out.width,
              PlainProduct<decltype(zero), decltype(weight_zero)>{job});
    });
  });
}

}  // namespace fd

#endif
