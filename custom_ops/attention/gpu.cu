// Paged attention on the GPU: a kernel for short slots, one for long slots, and the merge of split rows.
#ifdef __CUDACC__

#include "attention/long_runs.cuh"
#include "attention/short_runs.cuh"

namespace fd {
namespace {

Partials PartialsFor(const Device& device, int64_t rows, int64_t head_size) {
  float* const averages = device.Scratch<float>(rows * (head_size + 1)).data;
  return {averages, averages + rows * head_size};
}

// With a few blocks fewer, shares of equally long heads can end where the heads do. That saves restarts.
int SharesFor(int blocks, int64_t heads) {
  const int aligned = heads <= blocks ? blocks / heads * heads : CeilDiv(heads, CeilDiv(heads, blocks));
  return aligned >= 0.95 * blocks ? aligned : blocks;
}

template <typename T, int kSize>
void Attend(const Device& device, const AttentionJob& job) {
  constexpr int kLeastSplitTokens = 512;
  const int multiprocessors = device.traits().multiprocessors;
  const int64_t rows = job.q.count * job.group, outputs = rows * job.heads();
  const int64_t longest = job.max_query_len > 0 ? Min(job.max_query_len, job.q.count) : job.q.count;
  const bool has_long_runs = longest * job.group > kMostShortRows;

  if (has_long_runs) {
    LongRunPlan long_runs{static_cast<int>(CeilDiv(rows, kWindowRows))};
    using Body = AttendLongRuns<T, kSize>;
    const int64_t capacity = (job.tables.width + job.packed_tables.width) * job.keys.rows;
    const int64_t blocks = long_runs.windows * job.heads();
    long_runs.splits =
        Clamp(2 * multiprocessors / blocks, 1, Min(capacity / kLeastSplitTokens, int{kMostSplits}));
    if (long_runs.splits > 1) long_runs.partials = PartialsFor(device, outputs * long_runs.splits, kSize);
    Launch(device, {blocks * long_runs.splits, 1, Body::kSharedBytes}, Body{job, long_runs});
    if (long_runs.splits > 1) Launch(device, {outputs}, MergeLongRuns<T, kSize>{job, long_runs});
  }

  using Body = AttendShortRuns<T, kSize>;
  const uint32_t items = job.slots() * job.heads();
  // Unpacking 4-bit tokens needs every multiprocessor.
  const int blocks = Body::kBlocksPerSm * multiprocessors;
  const int shares = job.codes.given || items == 0 ? blocks : SharesFor(blocks, items);
  const ShortRunPlan short_runs{has_long_runs ? kMostShortRows : INT32_MAX,
                                Divisor(job.heads()),
                                items,
                                static_cast<uint32_t>(CeilDiv(items, Body::kThreads)),
                                device.Scratch<SplitTile>(shares).data,
                                PartialsFor(device, ShortRunPlan::PartialOf(shares, false, 0), kSize)};
  Launch(device, {shares, 1, Body::kSharedBytes}, Body{job, short_runs});
  Launch(device, {shares}, MergeShortRuns<T, kSize>{job, short_runs});
}

}  // namespace

void AttendOnGpu(const Device& device, const AttentionJob& job) {
  if (job.q.count == 0) return;
  const bool is_wide = job.head_size() == 128;
  if (job.q.dtype == DType::kFloat16)
    return is_wide ? Attend<Half, 128>(device, job) : Attend<Half, 64>(device, job);
  is_wide ? Attend<BFloat16, 128>(device, job) : Attend<BFloat16, 64>(device, job);
}

}  // namespace fd

#endif
