// How Hopper's main loop adds up the parts of a tile's K, and stores a tall tile's results.
#pragma once

#include "gemm/tile.cuh"
#include "primitives/cluster.cuh"
#include "primitives/multicast.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

// The named barriers. Each warpgroup has one of its own.
enum NamedBarrier { kOfPartitions = 1, kOfFirstPartition, kOfFirstWarpgroup };

// A partition's accumulators of some runs of eight rows.
template <typename Tile, int kEights>
using SharedSums = float4[kEights][Tile::kThreads];

FD_DEVICE void AddFour(float* sums, const float4& four) {
  sums[0] += four.x;
  sums[1] += four.y;
  sums[2] += four.z;
  sums[3] += four.w;
}

// Adds the other partitions' sums to those of the first. Every consumer must call it.
template <typename Tile>
FD_DEVICE void AddPartitions(SharedSums<Tile, Tile::kM / 8>* others, float* sums) {
  constexpr int kThreads = Tile::kPartitions * Tile::kThreads, kEights = Tile::kM / 8;
  const int partition = __shfl_sync(kAllLanes, threadIdx.x / Tile::kThreads, 0);
  // The first partition may still read the previous item's.
  SyncAt<kThreads>(kOfPartitions);
  FD_UNROLL
  for (int eight = 0; partition > 0 && eight < kEights; ++eight) {
    const float* const four = sums + 4 * eight;
    others[partition - 1][eight][threadIdx.x % Tile::kThreads] = {four[0], four[1], four[2], four[3]};
  }
  SyncAt<kThreads>(kOfPartitions);
  if (partition > 0) return;
  FD_UNROLL
  for (int i = 0; i < (Tile::kPartitions - 1) * kEights; ++i)
    AddFour(sums + i % kEights * 4, others[i / kEights][i % kEights][threadIdx.x]);
}

// What a thread block gets from those that share its tile's K, itself included. It takes the stages' place.
template <typename Tile>
struct Inbox {
  SharedSums<Tile, Tile::kM / 8 + kMostGemmSplits - 1> sums;
  float squares[kMostGemmSplits][Tile::kHasNorm ? Tile::kM : 2];
};

struct RowRange {
  int first, count;
};

// Adds up a tile whose K a cluster has split. Each thread block takes a share of each warp's rows, and the
// others send it their sums. Returns that share, whose sums are then the first. `delivered` expects an
// arrival from each warp. With kVariesByWarp the warps' first shares go to different thread blocks, which
// spreads the work if there is only one share.
template <bool kVariesByWarp, typename Tile>
FD_DEVICE RowRange AddSplits(const Schedule<typename Tile::Shape>& schedule, int rows, float* sums,
                             float* row_numbers, Inbox<Tile>& inbox, Barrier& delivered) {
  const Cluster cluster{schedule.splits()};
  const int rank = cluster.rank(), warp = __shfl_sync(kAllLanes, Tile::warp(), 0);
  const int eights = CeilDiv(rows, 8), share = schedule.ShareOf(eights);
  const int first_taker = kVariesByWarp ? schedule.RankOf(warp) : 0;
  const int first_own = (rank - first_taker + (rank < first_taker ? cluster.size : 0)) * share;
  const int own_eights = Clamp(eights - first_own, 0, share);
  if (Tile::lane() == 0) {
    const int of_squares = Tile::kHasNorm && warp == 0 ? sizeof(inbox.squares[0]) : 0;
    delivered.ArriveExpecting(cluster.size * (own_eights * kWarp * sizeof(float4) + of_squares));
  }
  __syncwarp();
  // No warp reads a stage after this. The others have exited or soon will, so the barrier does without them.
  cluster.Sync();

  int taker = first_taker, place = 0;
  FD_UNROLL
  for (int eight = 0; eight < Tile::kM / 8; ++eight) {
    if (eight >= eights) break;
    SendTo(taker, inbox.sums[rank * share + place][threadIdx.x], sums + 4 * eight, delivered);
    if (++place < share) continue;
    place = 0;
    taker = taker + 1 < cluster.size ? taker + 1 : 0;
  }
  if (Tile::kHasNorm && threadIdx.x < Tile::kM) {
    for (int to = 0; to < cluster.size; ++to)
      SendTo(to, inbox.squares[rank][threadIdx.x], row_numbers[threadIdx.x], delivered);
  }
  delivered.Await(0);

  if (Tile::kHasNorm && threadIdx.x < Tile::kM) {
    float squares = 0;
    for (int sender = 0; sender < cluster.size; ++sender) squares += inbox.squares[sender][threadIdx.x];
    row_numbers[threadIdx.x] = squares;
  }
  constexpr int kLargestShare = CeilDiv(Tile::kM / 8, 2);
  FD_UNROLL
  for (int i = 0; i < 4 * kLargestShare; ++i) sums[i] = 0;
#pragma unroll 2
  for (int sender = 0; sender < cluster.size; ++sender) {
    FD_UNROLL
    for (int i = 0; i < kLargestShare; ++i) {
      if (i < own_eights) AddFour(sums + 4 * i, inbox.sums[sender * share + i][threadIdx.x]);
    }
  }
  return {8 * first_own, Min(rows - 8 * first_own, 8 * own_eights)};
}

// A warp has only 32 bytes of each row. So a warpgroup collects its results in shared memory, and stores
// whole lines.
template <typename Tile>
struct CollectedStores {
  using T = typename Tile::T;
  static constexpr int kEpilogueRows = Tile::kEpilogueRows;
  // The padding spreads a warp's rows over the banks.
  struct alignas(16) Lines {
    T of[kEpilogueRows][kWarpgroupRows + kWidePiece];
  };
  Lines* of_warpgroups;
  bool has_wide_pieces;

  template <int kCount>
  FD_DEVICE void operator()(const GemmJob& job, const TileWork& work, const typename Tile::PairEpilogue&,
                            int first_eight, const Piece<float, 2> (&results)[kCount]) const {
    const uint32_t warpgroup = threadIdx.x / kWarpgroup, thread = threadIdx.x % kWarpgroup;
    auto& lines = of_warpgroups[warpgroup].of;
    const int first_pair = work.first_pair + warpgroup * kWarpgroupRows / 2;
    const int pair = Tile::PairOf(job, work, 0) - first_pair, pair_width = job.gate == Gate::kNone ? 2 : 1;
    SyncAt<kWarpgroup>(kOfFirstWarpgroup + warpgroup);
    if (pair_width == 2) {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) {
        reinterpret_cast<uint32_t*>(lines[Tile::RowOf(i / 2, i % 2)])[pair] =
            PackPair<T>(results[i].at[0], results[i].at[1]);
      }
    } else {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i)
        lines[Tile::RowOf(i / 2, i % 2)][pair] = FromFloats<T>(results[i]).at[0];
    }
    SyncAt<kWarpgroup>(kOfFirstWarpgroup + warpgroup);

    constexpr int kPassRows = kWarpgroup / kLinePieces;
    const int column = thread % kLinePieces * kWidePiece, first_column = first_pair * pair_width;
    const int columns =
        Min(static_cast<int>(job.out.width) - first_column, kWarpgroupRows / 2 * pair_width) - column;
    const int row = thread / kLinePieces, rows = Min(work.rows - 8 * first_eight, kEpilogueRows);
    T* const to = &job.out.As<T>()[work.first_row + 8 * first_eight + row][first_column + column];
    if (has_wide_pieces) {
      FD_UNROLL
      for (int done = 0; done < kEpilogueRows; done += kPassRows) {
        const auto piece = LoadPiece<kWidePiece>(&lines[row + done][column]);
        if (columns > 0 && row + done < rows) StorePiece(to + done * job.out.stride, piece);
      }
    } else {
#pragma unroll 1
      for (int done = 0; row + done < rows; done += kPassRows) {
#pragma unroll 1
        for (int i = 0; i < Min(columns, kWidePiece); ++i)
          to[done * job.out.stride + i] = lines[row + done][column + i];
      }
    }
    __syncwarp();
  }
};

}  // namespace fd
