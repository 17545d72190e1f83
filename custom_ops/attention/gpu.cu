// Paged attention on the GPU: a kernel for short slots, one for long slots, and the merge of split rows.
#ifdef __CUDACC__

#include "attention/long_runs.cuh"
#include "attention/short_runs.cuh"
#include "runtime/for_each.h"

namespace fd {
namespace {

// An item is four channels of the result. Padding tokens get their zeros here.
template <typename T, int kSize>
struct Merge {
  AttentionJob job;
  ShortRunPlan short_runs;
  LongRunPlan long_runs;

  static constexpr int kThreads = 128, kBlocksPerSm = 1, kChannels = 4, kLanes = kSize / kChannels;
  // A large batch is mostly a prefill that needs no merge, so there a thread takes a group of heads.
  int heads_per_thread;

  template <typename PartialAt>
  FD_DEVICE void Combine(int64_t output, const Partials& partials, int count,
                         const PartialAt& partial_at) const {
    const int channel = threadIdx.x % kLanes * kChannels;
    float largest = kNoScore, sum = 0;
    float4 total = {};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
      const int64_t partial = partial_at(i);
      const float4 average = *reinterpret_cast<const float4*>(partials.averages + partial * kSize + channel);
      const float log_sum = partials.log_sums[partial], next = fmaxf(largest, log_sum);
      const float decay = PowerOfTwo(largest - next), weight = PowerOfTwo(log_sum - next);
      const auto mix = [&](float earlier, float own) { return fmaf(earlier, decay, own * weight); };
      total = {mix(total.x, average.x), mix(total.y, average.y), mix(total.z, average.z),
               mix(total.w, average.w)};
      sum = mix(sum, 1);
      largest = next;
    }
    const float inverse = InverseOfSum(sum);
    *reinterpret_cast<uint2*>(job.out.template As<T>().data + output * kSize + channel) = {
        PackPair<T>(total.x * inverse, total.y * inverse), PackPair<T>(total.z * inverse, total.w * inverse)};
  }

  FD_DEVICE void MergeShort(int64_t output, const TokenRun& run, int64_t token, int query_head) const {
    const int head = query_head / job.group, row = (token - run.first) * job.group + query_head % job.group;
    const int64_t steps = short_runs.StepsOfTile(job.WorkOf(run, head));
    const int64_t share = short_runs.first_steps[job.slots() * job.heads()];
    const int64_t start = short_runs.first_steps[run.slot * job.heads() + head] + row / kTileRows * steps;
    const int64_t first = start / share, count = (start + steps - 1) / share - first + 1;
    if (count == 1) return;
    Combine(output, short_runs.partials, count,
            [&](int i) { return short_runs.PartialOf(first + i, i == 0, row); });
  }

  FD_DEVICE void Run() const {
    const int64_t query_heads = job.heads() * job.group;
    const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanes * heads_per_thread;
    const int64_t token = first / query_heads;
    if (token >= job.q.count) return;
    const TokenRun run = job.RunWith(token);
    const bool is_long = run.count * job.group > short_runs.most_rows;
    if (is_long && long_runs.splits == 1) return;
    for (int64_t output = first; output < first + heads_per_thread; ++output) {
      if (run.count > 0 && !is_long) {
        MergeShort(output, run, token, output - token * query_heads);
      } else {
        Combine(output, long_runs.partials, is_long ? long_runs.splits : 0,
                [&](int split) { return long_runs.PartialOf(output, split); });
      }
    }
  }
};

Partials PartialsFor(const Device& device, int64_t rows, int64_t head_size) {
  float* const averages = device.Scratch<float>(rows * (head_size + 1)).data;
  return {averages, averages + rows * head_size};
}

template <typename T, int kSize>
void Attend(const Device& device, const AttentionJob& job) {
  constexpr int kLeastSplitTokens = 512, kMostSplits = 32, kManyTokens = 1024;
  const int multiprocessors = device.traits().multiprocessors;
  const int64_t rows = job.q.count * job.group, outputs = rows * job.heads();
  const int64_t longest = job.max_query_len > 0 ? Min(job.max_query_len, job.q.count) : job.q.count;
  const bool has_long_runs = longest * job.group > kMostShortRows;

  LongRunPlan long_runs{static_cast<int>(CeilDiv(rows, kWindowRows)), 1};
  if (has_long_runs) {
    using Body = AttendLongRuns<T, kSize>;
    const int64_t capacity = (job.tables.width + job.packed_tables.width) * job.keys.rows;
    const int64_t blocks = long_runs.windows * job.heads();
    long_runs.splits = Clamp(2 * multiprocessors / blocks, 1, Min(capacity / kLeastSplitTokens, kMostSplits));
    if (long_runs.splits > 1) long_runs.partials = PartialsFor(device, outputs * long_runs.splits, kSize);
    Launch(device, {blocks * long_runs.splits, 1, Body::kSharedBytes}, Body{job, long_runs});
  }

  using Body = AttendShortRuns<T, kSize>;
  const int64_t shares = Body::kBlocksPerSm * multiprocessors;
  const ShortRunPlan short_runs{has_long_runs ? kMostShortRows : INT32_MAX,
                                device.Scratch<int64_t>(job.slots() * job.heads() + 1).data,
                                PartialsFor(device, ShortRunPlan::PartialOf(shares, false, 0), kSize)};
  Launch(device, {shares, 1, Body::kSharedBytes}, Body{job, short_runs});

  using Merger = Merge<T, kSize>;
  const int heads_per_thread = has_long_runs && job.q.count > kManyTokens ? job.group : 1;
  Launch(device, {CeilDiv(outputs / heads_per_thread * Merger::kLanes, Merger::kThreads)},
         Merger{job, short_runs, long_runs, heads_per_thread});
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
