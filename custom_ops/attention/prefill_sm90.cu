// The launch of Hopper's prefill kernel.
#ifdef __CUDACC__

#include "attention/launch.cuh"
#include "attention/prefill_sm90.cuh"

namespace fd {
namespace {

template <typename T, int kSize>
void LaunchOnHopper(const Device& device, const AttentionJob& job, PrefillSchedule schedule) {
  // One copy loads a tile's queries, so it has whole tokens.
  const int tile_tokens = kPrefillTileRows / job.group, box_tokens = Min(job.keys.rows, kWgmmaStepTokens);
  schedule.tile_rows = tile_tokens * job.group;
  Launch(device, {1}, CountPrefillTiles{job, schedule});

  const auto map_of = [&](const TypedCube<const AnyFloat>& pool) {
    return TensorMapOf<2>(pool.data, {kSize, pool.count * pool.rows}, {2 * kSize},
                          {kPanelChannels, box_tokens});
  };
  const CUtensorMap queries =
      TensorMapOf<3>(job.q.data, {kSize, job.q.width / kSize, job.q.count}, {2 * kSize, 2 * job.q.stride},
                     {kPanelChannels, job.group, tile_tokens});
  using Body = PrefillSm90<T, kSize>;
  Launch(device, {schedule.workers, 1, Body::kSharedBytes},
         Body{{queries, map_of(job.keys), map_of(job.values), __builtin_ctz(box_tokens)}, job, schedule});
}

}  // namespace

bool CanPrefillOnHopper(const GpuTraits& traits, const AttentionJob& job) {
  return traits.has_wgmma && traits.shared_bytes_per_block >= PrefillSm90<Half, 128>::kSharedBytes &&
         job.format == CacheFormat::kPlain && !job.codes.given && job.has_aligned_pools &&
         job.has_aligned_queries && job.has_aligned_results && job.group <= kPrefillTileRows &&
         job.q.stride > 0 && InRange(job.keys.count * job.keys.rows - 1, INT32_MAX - kWgmmaStepTokens);
}

void PrefillOnHopper(const Device& device, const AttentionJob& job, const PrefillSchedule& schedule) {
  DispatchHeads(job,
                [&](auto zero, auto size) { LaunchOnHopper<decltype(zero), size()>(device, job, schedule); });
}

}  // namespace fd

#endif
