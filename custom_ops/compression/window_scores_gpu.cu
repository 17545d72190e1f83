// Window attention on the GPU, in two passes over the keys: one for each row's softmax denominator, and one
// that sums the weights of each token. With very few rows, the first pass stores their logits, and the second
// reads those in place of the keys.
//
// A block takes a share of one head's keys. Each warp holds 32 rows, and with fewer than 256 rows the warps
// split each step's chunks instead.
#ifdef __CUDACC__

#include "attention/kv_pipeline.cuh"
#include "compression/denominator.cuh"
#include "compression/window_scores.h"

namespace fd {
namespace {

constexpr int kWarps = 8, kWarpRows = 32, kBlockRows = kWarps * kWarpRows;
constexpr int kStepChunks = 8, kStepTokens = kStepChunks * kChunkTokens;

struct WindowPlan {
  WindowJob job;
  Divisor splits, row_warps;
  Denominator* partials;  // [item][split][row]
  bool stores_logits;

  // A logit must round as its row's maximum did. With a fused multiply-add, a huge one would overflow.
  FD_DEVICE float Scaled(float logit) const { return __fmul_rn(logit, job.scale); }

  // Row 0 is in `received`.
  FD_DEVICE float* LogitsOf(int item, int row) const {
    return job.received + (row * job.items() + item) * job.length;
  }
};

template <typename T, int kSize>
struct WindowPass : WindowPlan {
  static constexpr int kThreads = kWarps * kWarp, kBlocksPerSm = 2, kGroups = kSize / kGroupChannels;
  using Queries = uint32_t[2][kSize / 16][4];

  FD_DEVICE int item() const { return splits.Quotient(blockIdx.x); }
  FD_DEVICE int row_warp() const { return row_warps.Remainder(threadIdx.x / kWarp); }
  FD_DEVICE int chunk_warp() const { return row_warps.Quotient(threadIdx.x / kWarp); }
  FD_DEVICE int chunk_warps() const { return row_warps.Quotient(kWarps); }
  // Which row is number `index` of the lane's four in the queries' fragments. Rows past the last repeat it.
  FD_DEVICE int RowOf(int first_row, int index) const {
    return Min(first_row + row_warp() * kWarpRows + threadIdx.x % kWarp / 4 + 8 * index, job.rows() - 1u);
  }

  FD_DEVICE void LoadQueries(int first_row, Queries& queries) const {
    const auto query = [&](int index) { return job.QueryOf<T>(item(), RowOf(first_row, index)); };
    LoadQueryFragments<kSize>(query(0), query(1), job.has_aligned_queries, queries[0]);
    LoadQueryFragments<kSize>(query(2), query(3), job.has_aligned_queries, queries[1]);
  }

  // Streams the block's share of the head's first `tokens`. `use(kind of chunk, chunks, first, end)` gets a
  // step, its first token, and the end of its pool's tokens.
  template <int kStageBytes, typename OnStart, typename Use>
  FD_DEVICE void Stream(const StoredHead& head, int tokens, const OnStart& on_start, const Use& use) const {
    const int int4_part = Min(head.int4_part.length, tokens), plain = tokens - int4_part;
    const int int4_steps = StepsFor(int4_part, kStepChunks),
              steps = int4_steps + StepsFor(plain, kStepChunks);
    const int share = splits.Quotient(steps + splits - 1), first = splits.Remainder(blockIdx.x) * share;
    const int end = Min(first + share, steps);
    StreamChunks<Int4Chunk<T, kSize>, kStepChunks, kThreads, kStageBytes>(
        job, head.int4_part, {0, int4_part}, {first, Min(end, int4_steps), 1}, DynamicShared(), on_start,
        [&](const char* chunks, int token) { use(Int4Chunk<T, kSize>{}, chunks, token, int4_part); });
    using Keys = PlainChunk<T, kSize, false>;
    StreamChunks<Keys, kStepChunks, kThreads, kStageBytes>(
        job, head.plain, {0, plain}, {Max(first - int4_steps, 0), end - int4_steps, 1}, DynamicShared(),
        on_start, [&](const char* chunks, int token) { use(Keys{}, chunks, int4_part + token, tokens); });
  }
};

template <typename T, int kSize>
struct FindDenominators : WindowPass<T, kSize> {
  static constexpr int kStageBytes = kDenominatorSharedBytes;
  using Pass = WindowPass<T, kSize>;
  using Pass::job;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const StoredHead head = job.HeadAt(this->item());
    if (head.length() <= job.window()) return;
    for (int first_row = 0; first_row < job.rows(); first_row += kBlockRows) Find(head, first_row);
  }

  FD_DEVICE void Find(const StoredHead& head, int first_row) const {
    typename Pass::Queries queries;
    Denominator totals[4];
    const int tokens = head.length(), lane = threadIdx.x % kWarp;
    float* const stored = this->LogitsOf(this->item(), lane / 4);
    const auto use = [&](auto kind, const char* chunks, int first, int end) {
      using Chunk = decltype(kind);
#pragma unroll 1
      for (int chunk = this->chunk_warp(); chunk < kStepChunks; chunk += this->chunk_warps()) {
        float logits[2][2][4] = {};  // [tile of rows][half of the tokens]
        FD_UNROLL
        for (int group = 0; group < Pass::kGroups; ++group) {
          Fragments keys;
          Chunk::template Read<false>(chunks + chunk * Chunk::kBytes, group, keys);
          FD_UNROLL
          for (int i = 0; i < 16; ++i) {
            const int tile = i % 2, half = i / 2 % 2, step = i / 4;
            MmaAccumulate<T>(logits[tile][half], queries[tile][4 * group + step], keys[half][2 * step],
                             keys[half][2 * step + 1]);
          }
        }
        const auto logit = [&](int row, int i) -> float& {
          return logits[row / 2][i / 2][row % 2 * 2 + i % 2];
        };
        const int token = first + chunk * kChunkTokens;
        if (token + kChunkTokens > Min(end, tokens - job.window())) {
          FD_UNROLL
          for (int row = 0; row < 4; ++row) {
            const int seen =
                Min(end, job.LimitOf(tokens, this->RowOf(first_row, row))) - token - lane % 4 * 2;
            FD_UNROLL
            for (int i = 0; i < 4; ++i) {
              if (i / 2 * 8 + i % 2 >= seen) logit(row, i) = -INFINITY;
            }
          }
        }
        if (this->stores_logits && lane / 4 < job.rows()) {
          FD_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int at = token + lane % 4 * 2 + i / 2 * 8 + i % 2;
            if (at < end) stored[at] = logit(0, i);
          }
        }
        FD_UNROLL
        for (int row = 0; row < 4; ++row) {
          const float best = fmaxf(fmaxf(logit(row, 0), logit(row, 1)), fmaxf(logit(row, 2), logit(row, 3)));
          const float next = fmaxf(totals[row].largest, this->Scaled(best));
          totals[row] = {next, totals[row].sum * PowerOfTwo(totals[row].largest - next)};
          FD_UNROLL
          for (int i = 0; i < 4; ++i) totals[row].sum += PowerOfTwo(this->Scaled(logit(row, i)) - next);
        }
      }
    };
    this->template Stream<kStageBytes>(head, tokens, [&] { this->LoadQueries(first_row, queries); }, use);

    Denominator* const of_warps = reinterpret_cast<Denominator*>(DynamicShared());
    FD_UNROLL
    for (int row = 0; row < 4; ++row) {
      totals[row].template AddLanes<4>();
      if (lane % 4 == 0) of_warps[threadIdx.x / kWarp * kWarpRows + lane / 4 + 8 * row] = totals[row];
    }
    __syncthreads();
    if (const int row = first_row + threadIdx.x; row < job.rows()) {
      Denominator total;
      for (int i = threadIdx.x; i < kBlockRows; i += this->row_warps * kWarpRows) total.Add(of_warps[i]);
      this->partials[int64_t{blockIdx.x} * job.rows() + row] = total;
    }
    __syncthreads();
  }
};

// The keys are the product's left side here, so that a lane holds several rows of the same token.
template <typename T, int kSize>
struct SumWeights : WindowPass<T, kSize> {
  static constexpr int kStageBytes = kWeightSumSharedBytes;
  using Pass = WindowPass<T, kSize>;
  using Pass::job;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const StoredHead head = job.HeadAt(this->item());
    if (head.length() <= job.window()) return;
    for (int first_row = 0; first_row < job.rows(); first_row += kBlockRows) Sum(head, first_row);
  }

  // A row past the last gets weights of 0.
  FD_DEVICE Denominator DenominatorOf(int row) const {
    if (row >= job.rows()) return {INFINITY, 1};
    const Denominator* const parts = this->partials + int64_t{this->item()} * this->splits * job.rows() + row;
    Denominator total;
#pragma unroll 8
    for (int split = 0; split < this->splits; ++split) total.Add(parts[int64_t{split} * job.rows()]);
    return total;
  }

  FD_DEVICE void Sum(const StoredHead& head, int first_row) const {
    __shared__ float2 factors[kBlockRows];
    __shared__ float of_warps[kWarps][kStepTokens];
    typename Pass::Queries queries;
    const int lane = threadIdx.x % kWarp, row_warp = this->row_warp();
    const auto on_start = [&] {
      factors[threadIdx.x] = DenominatorOf(first_row + threadIdx.x).Factors(job.rows());
      this->LoadQueries(first_row, queries);
    };
    const auto use = [&](auto kind, const char* chunks, int first, int end) {
      using Chunk = decltype(kind);
#pragma unroll 1
      for (int chunk = this->chunk_warp(); chunk < kStepChunks; chunk += this->chunk_warps()) {
        float logits[4][4] = {}, sums[2] = {};  // [which 8 rows], and [half of the tokens]
        FD_UNROLL
        for (int group = 0; group < Pass::kGroups; ++group) {
          Fragments keys;
          Chunk::template Read<false>(chunks + chunk * Chunk::kBytes, group, keys);
          FD_UNROLL
          for (int i = 0; i < 16; ++i) {
            const int rows = i % 4, step = i / 4;
            const uint32_t (&right)[4] = queries[rows / 2][4 * group + step];
            MmaAccumulate<T>(
                logits[rows],
                {keys[0][2 * step], keys[1][2 * step], keys[0][2 * step + 1], keys[1][2 * step + 1]},
                right[rows % 2], right[rows % 2 + 2]);
          }
        }
        FD_UNROLL
        for (int i = 0; i < 8; ++i) {
          const float2 factor = factors[row_warp * kWarpRows + i / 2 * 8 + lane % 4 * 2 + i % 2];
          FD_UNROLL
          for (int half = 0; half < 2; ++half) {
            sums[half] = fmaf(PowerOfTwo(this->Scaled(logits[i / 2][2 * half + i % 2]) - factor.x), factor.y,
                              sums[half]);
          }
        }
        FD_UNROLL
        for (int half = 0; half < 2; ++half) {
          float sum = sums[half] + __shfl_xor_sync(kAllLanes, sums[half], 1);
          sum += __shfl_xor_sync(kAllLanes, sum, 2);
          if (lane % 4 == 0) of_warps[row_warp][chunk * kChunkTokens + 8 * half + lane / 4] = sum;
        }
      }
      __syncthreads();
      if (threadIdx.x < Min(end - first, int{kStepTokens})) {
        float& received = job.received[this->item() * job.length + first + threadIdx.x];
        float sum = first_row == 0 ? 0 : received;
        for (int warp = 0; warp < this->row_warps; ++warp) sum += of_warps[warp][threadIdx.x];
        received = sum;
      }
    };
    this->template Stream<kStageBytes>(head, head.length() - job.window(), on_start, use);
  }
};

// The second pass over stored logits. A block takes one tile of a head, and a warp finds each row's
// denominator.
struct SumStoredWeights : WindowPlan {
  static constexpr int kThreads = 256, kBlocksPerSm = 4, kPerThread = 4, kTileTokens = kThreads * kPerThread;
  Divisor tiles;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    __shared__ float2 factors[kMostStoredRows];
    const int item = tiles.Quotient(blockIdx.x), older = job.HeadAt(item).length() - job.window();
    const int first = tiles.Remainder(blockIdx.x) * kTileTokens + threadIdx.x;
    if (older <= 0) return;
    float logits[kMostStoredRows][kPerThread];
    FD_UNROLL
    for (int row = 0; row < kMostStoredRows; ++row) {
      const float* const stored = LogitsOf(item, row) + first;
      FD_UNROLL
      for (int i = 0; i < kPerThread; ++i) {
        logits[row][i] = row < job.rows() && first + i * kThreads < older ? stored[i * kThreads] : 0;
      }
    }
    if (const int row = threadIdx.x / kWarp; row < job.rows()) {
      Denominator total;
#pragma unroll 2
      for (int split = threadIdx.x % kWarp; split < splits; split += kWarp) {
        total.Add(partials[(int64_t{item} * splits + split) * job.rows() + row]);
      }
      total.AddLanes<kWarp>();
      if (threadIdx.x % kWarp == 0) factors[row] = total.Factors(job.rows());
    }
    __syncthreads();
    FD_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      float sum = 0;
      FD_UNROLL
      for (int row = 0; row < kMostStoredRows; ++row) {
        if (row < job.rows()) sum += PowerOfTwo(Scaled(logits[row][i]) - factors[row].x) * factors[row].y;
      }
      if (first + i * kThreads < older) LogitsOf(item, 0)[first + i * kThreads] = sum;
    }
  }
};

template <typename T, int kSize>
void WindowAttention(const Device& device, const WindowJob& job) {
  using Pass = WindowPass<T, kSize>;
  const int64_t steps = CeilDiv(job.length, kStepTokens);
  const int64_t filling =
      device.traits().ResidentBlocks(kDenominatorSharedBytes, Pass::kBlocksPerSm) / job.items();
  const int64_t splits = Clamp(filling > 1 ? filling : CeilDiv(steps, kMostWindowSteps), 1, steps);
  int row_warps = 1;
  while (row_warps < kWarps && row_warps * kWarpRows < job.rows()) row_warps *= 2;
  const int64_t blocks = job.items() * splits;
  const WindowPlan plan{job, Divisor(splits), Divisor(row_warps),
                        device.Scratch<Denominator>(blocks * job.rows()).data, StoresLogits(job)};
  Launch(device, {blocks, 1, FindDenominators<T, kSize>::kStageBytes}, FindDenominators<T, kSize>{{plan}});
  if (plan.stores_logits) {
    const Divisor tiles(CeilDiv(job.length, SumStoredWeights::kTileTokens));
    return Launch(device, {job.items() * tiles}, SumStoredWeights{plan, tiles});
  }
  Launch(device, {blocks, 1, SumWeights<T, kSize>::kStageBytes}, SumWeights<T, kSize>{{plan}});
}

}  // namespace

void WindowAttentionOnGpu(const Device& device, const WindowJob& job) {
  const bool is_wide = job.head_size() == 128;
  if (job.q.dtype == DType::kFloat16)
    return is_wide ? WindowAttention<Half, 128>(device, job) : WindowAttention<Half, 64>(device, job);
  is_wide ? WindowAttention<BFloat16, 128>(device, job) : WindowAttention<BFloat16, 64>(device, job);
}

}  // namespace fd

#endif
