// The reduction of split-K and stream-K: merges the results of thread blocks that each saw part of a row's
// keys.
#pragma once

#include "attention/results.cuh"

namespace fd {

// Log2 of how many neighbouring lanes share the parts of four channels, so that one round of loads is enough.
FD_DEVICE int MergeShift(int parts) { return Min(32 - __clz((parts - 1) / kPartsInFlight), 5); }

template <typename T, int kSize>
FD_DEVICE void MergeParts(const AttentionJob& job, const Partials& partials, int64_t output, int channel,
                          const SplitTile& tile, int row) {
  const int parts = tile.parts, lanes = 1 << MergeShift(parts), rank = threadIdx.x & (lanes - 1);
  float largest = kNoScore, sum = 0;
  float4 total = {};
  const auto raise_to = [&](float next) {
    const float decay = PowerOfTwo(largest - next);
    total = Scaled(total, decay);
    sum *= decay;
    largest = next;
  };
#pragma unroll 1
  for (int first = rank; first < parts; first += kPartsInFlight * lanes) {
    float4 averages[kPartsInFlight];
    float log_sums[kPartsInFlight], next = largest;
    FD_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) {
      const int64_t partial = tile.PartialOf(Min(first + i * lanes, parts - 1)) + row;
      averages[i] = *reinterpret_cast<const float4*>(partials.averages + partial * kSize + channel);
      log_sums[i] = partials.log_sums[partial];
      next = fmaxf(next, log_sums[i]);
    }
    raise_to(next);
    FD_UNROLL
    for (int i = 0; i < kPartsInFlight; ++i) {
      const float weight = first + i * lanes < parts ? PowerOfTwo(log_sums[i] - largest) : 0;
      total = AddScaled(total, averages[i], weight);
      sum += weight;
    }
  }
#pragma unroll 1
  for (int gap = 1; gap < lanes; gap *= 2) {
    const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, gap); };
    const float4 their_total = {other(total.x), other(total.y), other(total.z), other(total.w)};
    const float their_largest = other(largest), their_sum = other(sum);
    raise_to(fmaxf(largest, their_largest));
    const float weight = PowerOfTwo(their_largest - largest);
    total = AddScaled(total, their_total, weight);
    sum = fmaf(their_sum, weight, sum);
  }
  if (rank == 0) StoreResult<T>(job, output, channel, Scaled(total, InverseOfSum(sum)));
}

// The blocks of a tile's later parts merge it together. Padding tokens get their zeros here too.
template <typename T, int kSize>
struct MergeSplits : StartsEarly {
  static constexpr int kThreads = 256, kBlocksPerSm = 4;
  AttentionJob job;
  const SplitTile* tiles;
  Partials partials;
  int blocks_per_part;

  FD_DEVICE int BlocksPerPart() const { return kSize == kLatentValueSize ? blocks_per_part : 1; }

  static void Start(const Device& device, const AttentionJob& job, Span<const SplitTile> tiles,
                    const Partials& partials, int blocks_per_part = 1) {
    Launch(device, {tiles.size * blocks_per_part},
           MergeSplits{{}, job, tiles.data, partials, blocks_per_part});
  }

  FD_DEVICE void ZeroTokens(int64_t first, int64_t end) const {
    const int64_t heads = job.heads() * job.group;
#pragma unroll 1
    for (int64_t i = first * heads * kSize + 4 * (blockIdx.x * kThreads + threadIdx.x);
         i < end * heads * kSize; i += 4 * gridDim.x * kThreads) {
      StoreResult<T>(job, i / kSize, i % kSize, {});
    }
  }

  FD_DEVICE void ZeroIdleTokens() const {
#pragma unroll 1
    for (int64_t token = gridDim.x - 1 - blockIdx.x; token < job.q.count; token += gridDim.x) {
      if (job.served.RunWith(job.token_slots[token], token).count > 0) continue;
      for (int i = threadIdx.x; i < job.out.width; i += kThreads) job.out.As<T>()[token][i] = {};
    }
  }

  FD_DEVICE void Run() const {
    // The next kernel can then fetch its weights during attention.
    TriggerDependentLaunch();
    // The previous kernel has waited for what this reads, and writes other rows.
    if constexpr (kSize == kLatentValueSize) ZeroIdleTokens();
    AwaitPreviousKernel();
    const SplitTile tile = tiles[blockIdx.x / BlocksPerPart()];
    const int first_token = job.is_served() ? 0 : job.starts[0];
    const int end_token = job.is_served() ? job.q.count : job.starts[job.slots()];
    const HeadWork work{{}, {}, tile.first_token, tile.head, 0, 0, -1, job.group};
    const int part_threads = BlocksPerPart() * kThreads;
    const int rank = (tile.part - 1) * part_threads + blockIdx.x % BlocksPerPart() * kThreads + threadIdx.x;
#pragma unroll 1
    for (int i = rank; tile.rows > 0; i += (tile.parts - 1) * part_threads) {
      const int element = 4 * (i >> MergeShift(tile.parts)), row = element / kSize;
      if (row >= tile.rows) break;
      MergeParts<T, kSize>(job, partials, job.OutputOf(work, tile.first_row + row), element % kSize, tile,
                           row);
    }
    ZeroTokens(0, Min(first_token, job.q.count));
    ZeroTokens(Max(end_token, 0), job.q.count);
  }
};

}  // namespace fd
