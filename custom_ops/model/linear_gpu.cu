// `fused_linear` on the GPU.
//
// A thread block takes a few rows of the weight, and its warps take turns along them. Each lane loads 16
// bytes straight into tensor-core operands: the order of a sum's terms is free, so long as the tokens follow
// it. The block starts while the previous kernel runs, and has L2 fetch its first weights then. That is safe
// even if the previous kernel writes them. With few rows to share out, a cluster of blocks splits the sums.
#ifdef __CUDACC__

#include "model/linear.h"
#include "model/tuning.h"
#include "primitives/cluster.cuh"
#include "primitives/divisor.h"
#include "primitives/mma.cuh"
#include "primitives/pieces.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

constexpr int kChunkColumns = 4 * kWidePiece, kTileTokens = 16;

FD_DEVICE void PrefetchToL2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Weights are read once, so they leave L1 to the tokens.
FD_DEVICE uint64_t EvictionPolicy(bool first) {
  uint64_t policy;
  if (first) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

FD_DEVICE uint4 LoadOnce(const void* from, uint64_t policy) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from), "l"(policy));
  return words;
}

struct ProductPlan {
  Divisor column_tiles;
  int splits, split_columns;  // Of the weight.
  int prefetched_columns;
  int rolls, evicts, trigger;
};

// A block has kOctets runs of eight weight rows, and kTiles of 16 tokens. A warp's turn is kChunks of 32
// columns.
template <typename T, int kOctets, int kTiles, int kChunks, int kRowWarps = 1>
struct SkinnyProduct : StartsEarly {
  static constexpr int kWarps = 8, kThreads = kWarps * kWarp, kBlocksPerSm = 2;
  static constexpr int kColumnWarps = kWarps / kRowWarps, kRows = 8 * kOctets * kRowWarps, kTokens = kTiles * kTileTokens;
  static constexpr int kTurnColumns = kChunks * kChunkColumns, kRoundColumns = kColumnWarps * kTurnColumns;
  // Entry kRows is the sum of the token's squares. The rest keeps the stores free of bank conflicts.
  using Sums = float[kTokens][kRows + 8];
  static constexpr int kSharedBytes = kColumnWarps * sizeof(Sums);
  LinearJob job;
  ProductPlan plan;

  FD_DEVICE int columns() const { return job.is_gated ? kRows / 2 : kRows; }

  FD_DEVICE void Run() const {
    if (plan.trigger == 0) TriggerDependentLaunch();
    const Cluster cluster{plan.splits};
    const int first_token = plan.column_tiles.Quotient(cluster.index()) * kTokens;
    const int tokens = Min<int64_t, int>(job.x.count - first_token, kTokens);
    // The last tile overlaps the one before it, so that all its rows exist.
    const int first_column =
        Min(plan.column_tiles.Remainder(cluster.index()) * columns(), job.out.width - columns());
    Sums* const sums = reinterpret_cast<Sums*>(DynamicShared());
    Multiply(first_token, tokens, first_column, cluster.rank() * plan.split_columns,
             sums[threadIdx.x / kWarp % kColumnWarps]);
    __syncthreads();

    for (int i = threadIdx.x; i < tokens * (kRows + 1); i += kThreads) {
      const int token = i / (kRows + 1), row = i % (kRows + 1);
      float sum = 0;
      FD_UNROLL
      for (int warp = 0; warp < kColumnWarps; ++warp) sum += sums[warp][token][row];
      sums[0][token][row] = sum;
    }
    cluster.Sync();
    for (int i = cluster.rank() * kThreads + threadIdx.x; i < tokens * kRows; i += plan.splits * kThreads) {
      const int token = i / kRows, row = i % kRows;
      if (row >= columns()) continue;
      float sum = 0, up = 0, squares = 0;
#pragma unroll 2
      for (int rank = 0; rank < plan.splits; ++rank) {
        const float* const theirs = cluster.In(rank, sums[0][token]);
        sum += theirs[row];
        up += theirs[row | kRows / 2];
        squares += theirs[kRows];
      }
      const float gain = job.norm_weight.given ? rsqrtf(squares / job.x.width + job.epsilon) : 1;
      job.Finish<T>(first_token + token, first_column + row, sum * gain, up * gain);
    }
    cluster.DoneReading();
    cluster.AwaitReaders();
  }

  FD_DEVICE void Multiply(int first_token, int tokens, int first_column, int begin, Sums& to) const {
    const int lane = threadIdx.x % kWarp, end = Min(begin + plan.split_columns, job.x.width);
    const int stride = job.weight.stride;
    const int64_t second_half = (job.is_gated ? job.out.width : kRows / 2) * stride;
    const T* const tile = job.weight.As<const T>()[first_column].data;
    const auto row_of = [&](int row) {
      return tile + row / (kRows / 2) * second_half + row % (kRows / 2) * stride;
    };
    const auto prefetch = [&](int first, int count) {
      if (threadIdx.x < kRows && first < end && count > 0)
        PrefetchToL2(row_of(threadIdx.x) + first, Min(count, end - first) * sizeof(T));
    };
    prefetch(begin, plan.prefetched_columns);
    AwaitPreviousKernel();
    if (plan.trigger == 1) TriggerDependentLaunch();
    const uint64_t policy = EvictionPolicy(plan.evicts);
    const int first_row = kRowWarps > 1 ? threadIdx.x / kWarp / kColumnWarps * 8 * kOctets : 0;
    const T* const own_rows = row_of(first_row) + lane / 4 * stride;

    float sums[kTiles][kOctets][4] = {}, squares[kTiles][2] = {};
    const T* const x = job.x.As<const T>()[first_token + lane / 4].data;
#pragma unroll 1
    for (int round = begin; round < end; round += kRoundColumns) {
      if (plan.rolls) prefetch(round + plan.prefetched_columns, kRoundColumns);
      if (plan.trigger == 2 && round + 2 * kRoundColumns >= end) TriggerDependentLaunch();
      const int own = round + threadIdx.x / kWarp % kColumnWarps * kTurnColumns + lane % 4 * kWidePiece;
      uint4 weights[kChunks][kOctets] = {}, inputs[kChunks][kTiles][2] = {}, gains[kChunks] = {};
      FD_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int column = own + chunk * kChunkColumns;
        if (column >= end) continue;
        FD_UNROLL
        for (int octet = 0; octet < kOctets; ++octet)
          weights[chunk][octet] = LoadOnce(own_rows + (row_of(8 * octet) - tile) + column, policy);
        FD_UNROLL
        for (int i = 0; i < 2 * kTiles; ++i) {
          if (8 * i + lane / 4 < tokens)
            inputs[chunk][i / 2][i % 2] = *reinterpret_cast<const uint4*>(x + 8 * i * job.x.stride + column);
        }
        if (job.norm_weight.given)
          gains[chunk] = *reinterpret_cast<const uint4*>(&job.norm_weight.As<const T>()[column]);
      }
      FD_UNROLL
      for (int i = 0; i < kChunks * kTiles; ++i) {
        const int chunk = i / kTiles, token_tile = i % kTiles;
        auto& [upper, lower] = inputs[chunk][token_tile];
        if (std::is_same_v<T, BFloat16> && job.norm_weight.given) {
          Weigh(upper, gains[chunk], squares[token_tile][0]);
          Weigh(lower, gains[chunk], squares[token_tile][1]);
        }
        FD_UNROLL
        for (int octet = 0; octet < kOctets; ++octet) {
          const uint4& w = weights[chunk][octet];
          MmaAccumulate<T>(sums[token_tile][octet], {upper.x, lower.x, upper.y, lower.y}, w.x, w.y);
          MmaAccumulate<T>(sums[token_tile][octet], {upper.z, lower.z, upper.w, lower.w}, w.z, w.w);
        }
      }
    }

    FD_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      float* const row = to[8 * i + lane / 4];
      const float all_squares = SumOfQuad(squares[i / 2][i % 2]);
      if (lane % 4 == 0 && first_row == 0) row[kRows] = all_squares;
      FD_UNROLL
      for (int octet = 0; octet < kOctets; ++octet) {
        const float* const pair = sums[i / 2][octet] + i % 2 * 2;
        *reinterpret_cast<float2*>(row + first_row + 8 * octet + lane % 4 * 2) = {pair[0], pair[1]};
      }
    }
  }

  // The norm's weight is applied here, and its root mean square to the sums.
  static FD_DEVICE void Weigh(uint4& numbers, const uint4& gains, float& squares) {
    const auto weigh = [&](uint32_t& pair, uint32_t gain) {
      const float low = BitCast<float>(pair << 16), high = BitCast<float>(pair & 0xffff0000);
      squares = fmaf(low, low, fmaf(high, high, squares));
      pair = MultiplyPairs<T>(pair, gain);
    };
    weigh(numbers.x, gains.x);
    weigh(numbers.y, gains.y);
    weigh(numbers.z, gains.z);
    weigh(numbers.w, gains.w);
  }
};

int Knob(const LinearJob& job, const char* name, int otherwise) {
  return IntegerVariable((std::string("L_") + name + "_" + std::to_string(job.weight.count) + "_" + std::to_string(job.x.width)).c_str(), IntegerVariable((std::string("L_") + name).c_str(), otherwise));
}

template <typename Body>
void LaunchProduct(const Device& device, const LinearJob& job) {
  const GpuTraits traits = device.traits();
  const int column_tiles = CeilDiv(job.weight.count, Body::kRows);
  const int64_t tiles = column_tiles * CeilDiv(job.x.count, Body::kTokens),
                rounds = CeilDiv(job.x.width, Body::kRoundColumns);
  int splits = 1;
  const int64_t most_blocks = Knob(job, "BLOCKS", 1) * traits.multiprocessors;
  while (traits.has_clusters && splits < kMaxCluster && 2 * splits <= rounds &&
         2 * splits * tiles <= most_blocks)
    splits *= 2;
  const int64_t resident = Min(tiles * splits, Body::kBlocksPerSm * traits.multiprocessors);
  const int prefetched = (Knob(job, "MB", 8) << 20) / (2 * resident * Body::kRows) / 64 * 64;
  const ProductPlan plan{Divisor(column_tiles), splits,
                         static_cast<int>(CeilDiv(rounds, splits) * Body::kRoundColumns), prefetched,
                         Knob(job, "ROLL", 0), Knob(job, "EVICT", 1), Knob(job, "TRIGGER", 0)};
  Launch(device, {tiles * splits, splits, Body::kSharedBytes}, Body{{}, job, plan});
}

// For any dtypes and alignment. An item is one result.
template <typename T, typename Weight>
struct PlainProduct {
  LinearJob job;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int64_t token = item % job.x.count, column = item / job.x.count;
    const auto sum_with = [&](int64_t row) {
      return SumEach(team, job.x.width, [&](int64_t i) {
        return ToFloat(job.x.As<const T>()[token][i]) * ToFloat(job.weight.As<const Weight>()[row][i]);
      });
    };
    const float sum = sum_with(column), up = job.is_gated ? sum_with(job.out.width + column) : 0;
    if (team.rank() == 0) job.Finish<T>(token, column, sum, up);
  }
};

bool SuitsTensorCores(const LinearJob& job) {
  constexpr int64_t kMostSize = 1 << 24;  // It keeps offsets within a tile, and the tiles' count, in 32 bits.
  return job.x.dtype != DType::kFloat32 && job.x.dtype == job.weight.dtype &&
         HaveWidePieces(job.x, job.weight) && job.weight.count >= 64 && job.x.width > 0 &&
         job.weight.stride < kMostSize && job.x.count * job.weight.count < kMostSize * 1024 &&
         Max(job.x.count, job.weight.count) < kMostSize * 64;
}

template <typename T>
void MultiplyOnTensorCores(const Device& device, const LinearJob& job) {
  const int shape = Knob(job, "SHAPE", 0);
  if (job.x.count <= kTileTokens) {
    if (shape == 1) return LaunchProduct<SkinnyProduct<T, 2, 1, 4>>(device, job);
    if (shape == 2) return LaunchProduct<SkinnyProduct<T, 8, 1, 1>>(device, job);
    if (shape == 3) return LaunchProduct<SkinnyProduct<T, 2, 1, 4, 2>>(device, job);
    if (shape == 4) return LaunchProduct<SkinnyProduct<T, 2, 1, 2>>(device, job);
    return LaunchProduct<SkinnyProduct<T, 4, 1, 2>>(device, job);
  }
  if (shape == 0) return LaunchProduct<SkinnyProduct<T, 4, 2, 2>>(device, job);
  if (shape == 2) return LaunchProduct<SkinnyProduct<T, 4, 2, 2, 2>>(device, job);
  if (shape == 3 && job.weight.count >= 128) return LaunchProduct<SkinnyProduct<T, 4, 2, 2, 4>>(device, job);
  if (shape == 4) return LaunchProduct<SkinnyProduct<T, 2, 2, 2, 4>>(device, job);
  LaunchProduct<SkinnyProduct<T, 8, 2, 1>>(device, job);
}

}  // namespace

// A number times the norm's weight can overflow float16, before the root mean square brings it back.
bool FusesNorm(const LinearJob& job) {
  return job.x.dtype == DType::kBFloat16 && SuitsTensorCores(job) && StartsAligned(job.norm_weight.data);
}

void MultiplyOnGpu(const Device& device, const LinearJob& job) {
  if (SuitsTensorCores(job)) {
    return job.x.dtype == DType::kFloat16 ? MultiplyOnTensorCores<Half>(device, job)
                                          : MultiplyOnTensorCores<BFloat16>(device, job);
  }
  DispatchFloat(job.x.dtype, [&](auto zero) {
    DispatchFloat(job.weight.dtype, [&](auto weight_zero) {
      ForEachInTeams<kWarp>(device, job.out.count * job.out.width, 0,
                            PlainProduct<decltype(zero), decltype(weight_zero)>{job});
    });
  });
}

}  // namespace fd

#endif
