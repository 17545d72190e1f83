// The cached keys and values of the slots that prefill, end to end, as FastDeploy's flash backends want them.
#include "kv_cache/append.h"
#include "kv_cache/restore.h"
#include "kv_cache/tuning.h"
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// An item is a row of the split keys, and of the values.
struct GatherCached : AppendJob {
  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
    const int64_t slots = batch.step_lens.size;
    const int64_t slot = FirstWhere(team, slots, [&](int64_t i) { return item < split.key_starts[i + 1]; });
    const TokenRun run = slot < slots ? batch.RunOf(slot) : TokenRun{};
    const PagedHead paged = run.count > 0 ? batch.HeadOf(slot, 0) : PagedHead{};
    const int64_t position = run.count > 0 ? item - split.key_starts[slot] : -1;
    if (InRange(position - paged.length, run.count) &&
        token_slots[run.first + position - paged.length] == slot)
      return;

    const int64_t first_row = position < paged.length ? paged.RowOf(position) : -1;
    const uint32_t pieces = head_size / kWidth;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (uint32_t i = team.rank(); i < batch.kv_heads * pieces; i += Team::kSize) {
      const int head = i / pieces, channel = i % pieces * kWidth;
      const int64_t row = first_row + (int64_t{head} << paged.shift);
      Piece<T, kWidth> key = {}, value = {};
      if (first_row >= 0) {
        key = Stored<T, kWidth>(false, head, row, channel);
        value = Stored<T, kWidth>(true, head, row, channel);
      }
      StorePiece(&split.keys.Flat<T>()[item * batch.kv_heads + head][channel], key);
      StorePiece(&split.values.Flat<T>()[item * batch.kv_heads + head][channel], value);
    }
  }

  template <typename T, int kWidth>
  FD_HD Piece<T, kWidth> Stored(bool is_value, int head, int64_t row, int channel) const {
    const AppendedPool& pool = pools[is_value];
    if constexpr (kWidth == 1) {
      if (format != CacheFormat::kPlain) {
        const uint8_t code = LoadCode(format, static_cast<const uint8_t*>(pool.data), is_value, row, channel);
        return {FromFloat<T>(NumberOfCode<T>(format, code, pool.dequantization, head, row, channel))};
      }
    }
    return LoadPiece<kWidth>(static_cast<const T*>(pool.data) + row * head_size + channel);
  }
};

}  // namespace

void GatherCachedTokens(const Device& device, const AppendJob& job) {
  const bool are_wide = job.format == CacheFormat::kPlain && job.head_size % kWidePiece == 0 &&
                        StartsAligned(job.pools[0].data) && StartsAligned(job.pools[1].data);
  DispatchPieces(job.qkv.dtype, are_wide, [&](auto zero, auto width) {
    ForEachInTeams<32>(device, job.split.keys.count, int64_t{8} * job.batch.kv_heads * job.head_size,
                       Typed<GatherCached, decltype(zero), width()>{{job}});
  });
}

}  // namespace fd
