// Paged attention on the GPU: a prefill kernel and a decode kernel, each followed by the merge of its splits.
#ifdef __CUDACC__

#include "attention/decode_stream_k.cuh"
#include "attention/prefill_sm80.cuh"

namespace fd {
namespace {

Partials PartialsFor(const Device& device, int64_t rows, int64_t head_size) {
  float* const averages = device.Scratch<float>(rows * (head_size + 1)).data;
  return {averages, averages + rows * head_size};
}

// If the heads are equally long and shares end where heads do, no thread block has to start a second tile.
int SharesFor(int blocks, int64_t heads) {
  const int aligned = heads <= blocks ? blocks / heads * heads : CeilDiv(heads, CeilDiv(heads, blocks));
  return aligned >= kLeastAlignedGridShare * blocks ? aligned : blocks;
}

template <typename T, int kSize>
void Attend(const Device& device, const AttentionJob& job) {
  const GpuTraits traits = device.traits();
  const int64_t rows = job.q.count * job.group, outputs = rows * job.heads();
  const int64_t longest = job.max_query_len > 0 ? Min(job.max_query_len, job.q.count) : job.q.count;
  const bool has_prefill = longest * job.group > kMostDecodeRows;

  if (has_prefill) {
    PrefillPlan prefill{static_cast<int>(CeilDiv(rows, kPrefillTileRows))};
    using Body = PrefillSm80<T, kSize>;
    const int64_t capacity = (job.tables.width + job.int4_tables.width) * job.keys.rows;
    const int64_t blocks = prefill.windows * job.heads();
    prefill.splits = Clamp(kPrefillWaves * traits.multiprocessors / blocks, 1,
                           Min(capacity / kLeastSplitTokens, int{kMostSplits}));
    if (prefill.splits > 1) prefill.partials = PartialsFor(device, outputs * prefill.splits, kSize);
    Launch(device, {blocks * prefill.splits, 1, Body::kSharedBytes}, Body{job, prefill});
    if (prefill.splits > 1) Launch(device, {outputs}, MergeSplitK<T, kSize>{job, prefill});
  }

  using Body = DecodeStreamK<T, kSize>;
  const uint32_t items = job.slots() * job.heads();
  const int blocks = traits.ResidentBlocks(Body::kSharedBytes, Body::kBlocksPerSm);
  // Dequantising is bound by arithmetic, so a 4-bit cache gives up no thread block for alignment.
  const int shares = job.codes.given || items == 0 ? blocks : SharesFor(blocks, items);
  const StreamKPlan decode{has_prefill ? kMostDecodeRows : INT32_MAX,
                           Divisor(job.heads()),
                           items,
                           static_cast<uint32_t>(CeilDiv(items, Body::kThreads)),
                           device.Scratch<SplitTile>(shares).data,
                           PartialsFor(device, StreamKPlan::PartialOf(shares, false, 0), kSize)};
  Launch(device, {shares, 1, Body::kSharedBytes}, Body{job, decode});
  Launch(device, {shares}, MergeStreamK<T, kSize>{job, decode});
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
