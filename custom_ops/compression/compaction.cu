// Closes the gaps that evicted tokens leave in a paged KV cache, in place and in token order.
#include <algorithm>

#include "compression/tuning.h"
#include "kv_cache/head_tables.h"
#include "primitives/pieces.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

#ifdef __CUDACC__
#include <cuda_pipeline.h>

#include <cuda/atomic>
#endif

namespace fd {
namespace {

// One head's tokens in one pool.
struct HeadMove {
  PagedHead from, to;
  Span<const bool> marks;  // Tokens past them are kept.

  FD_HD bool Keeps(int token) const {
    return token >= marks.size || (reinterpret_cast<const uint8_t*>(marks.data)[token] & 1);
  }
};

// A token has a row in each of two tensors.
struct Compaction : HeadTables {
  Cube<const bool> keep;
  TypedCube<const int32_t> targets;
  Rows<int32_t> kept_lens;
  Cube<char> parts[2];

  FD_HD HeadMove MoveOf(int64_t item) const {
    const PagedHead from = HeadIn(parts[0], item);
    PagedHead to = from;
    if (targets.given) to.blocks = targets.data + item * targets.width;
    return {
        from, to,
        Span<const bool>{keep.data + item * keep.width, keep.width}.Part(FirstTokenOf(item), from.length)};
  }

  void CompactOnHost(int64_t item) const {
    const HeadMove move = MoveOf(item);
    int kept = 0;
    for (int token = 0; token < move.from.length; ++token) {
      if (!move.Keeps(token)) continue;
      const int64_t from = move.from.RowOf(token), to = move.to.RowOf(kept++);
      if (to < 0 || to == from) continue;
      for (const Cube<char>& part : parts) {
        char* const row = part.data + to * part.width;
        from < 0 ? std::fill_n(row, part.width, 0)
                 : std::copy_n(part.data + from * part.width, part.width, row);
      }
    }
    kept_lens.data[item] = kept;
  }
};

#ifdef __CUDACC__

// A warp reads a tile's survivors into shared memory and sets the tile's flag. It writes them once the tiles
// that they land in have set theirs. Survivors never move to a later tile and a read waits for nothing, so
// all tiles move at once, as in a decoupled look-back scan.
struct Tiles {
  struct alignas(8) State {
    int kept_before, is_read;
  };
  int shift, count;  // A head has `count` tiles of 2^shift tokens. The last also takes any tokens after them.
  State* states;
};

FD_DEVICE int CountMarks(Span<const bool> marks) {
  const uint8_t *at = reinterpret_cast<const uint8_t*>(marks.data), *const end = at + marks.size;
  int count = 0;
  for (; at < end && reinterpret_cast<uintptr_t>(at) % 8 != 0; ++at) count += *at & 1;
  FD_UNROLL
  for (int word = 0; word < kWarp / 8; ++word) {
    if (8 * word + 8 <= end - at)
      count += __popcll(reinterpret_cast<const uint64_t*>(at)[word] & 0x0101010101010101u);
  }
  for (at += (end - at) / 8 * 8; at < end; ++at) count += *at & 1;
  return count;
}

struct CountSurvivors {
  static constexpr int kThreads = 1024, kBlocksPerSm = 1;
  Compaction job;
  Tiles tiles;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const HeadMove move = job.MoveOf(blockIdx.x);
    const auto evicted_in = [&](int64_t tile) {
      const Span<const bool> marks = move.marks.Part(tile << tiles.shift, 1 << tiles.shift);
      return static_cast<int>(marks.size) - CountMarks(marks);
    };
    const int evicted =
        ScanEach(BlockTeam<kThreads>{}, tiles.count, evicted_in, [&](int tile, int before, int) {
          tiles.states[int64_t{blockIdx.x} * tiles.count + tile] = {(tile << tiles.shift) - before, false};
        });
    if (threadIdx.x == 0) job.kept_lens.data[blockIdx.x] = move.from.length - evicted;
  }
};

// The wait cannot deadlock, because thread blocks start in the order of their indices. CUB's scans rely on
// that too.
template <typename Unit>
struct MoveSurvivors {
  static constexpr int kThreads = kWarp, kBlocksPerSm = kCompactionWarpsPerSm;
  Compaction job;
  Tiles tiles;

  // Calls `visit(its place in the pool, or null, its place in the stage)` for each unit of the lanes' rows.
  template <typename Visit>
  FD_DEVICE void ForEachUnit(unsigned lanes, int64_t lane_row, const Visit& visit) const {
    extern __shared__ uint4 stage[];
    const int first_units = job.parts[0].width / sizeof(Unit),
              units = first_units + job.parts[1].width / sizeof(Unit);
    for (int first = 0; first < units; first += kWarp) {
      const int unit = first + threadIdx.x, part = unit >= first_units,
                width = part ? units - first_units : first_units;
      Unit* const column =
          reinterpret_cast<Unit*>(part ? job.parts[1].data : job.parts[0].data) + unit - part * first_units;
      Unit* staged = reinterpret_cast<Unit*>(stage) + unit;
      for (unsigned left = lanes; left != 0; left &= left - 1, staged += units) {
        const int64_t row = __shfl_sync(kAllLanes, lane_row, __ffs(left) - 1);
        if (unit < units) visit(row < 0 ? nullptr : column + row * width, staged);
      }
    }
  }

  FD_DEVICE void Run() const {
    const uint32_t items = job.all_heads(), item = blockIdx.x % items, lane = threadIdx.x;
    const int tile = blockIdx.x / items, size = 1 << tiles.shift;
    Tiles::State* const states = tiles.states + int64_t{item} * tiles.count;
    const auto flag_of = [&](int other) {
      return cuda::atomic_ref<int, cuda::thread_scope_device>(states[other].is_read);
    };
    int kept = states[tile].kept_before;
    const HeadMove move = job.MoveOf(item);
    const int end = tile + 1 == tiles.count ? move.from.length : Min((tile + 1) * size, move.from.length);
    for (int first = tile * size; first < end; first += size) {
      const int token = first + lane;
      const bool exists = lane < size && token < end;
      const int64_t from = exists ? move.from.RowOf(token) : -1;
      const bool survives = exists && move.Keeps(token);
      const unsigned survivors = __ballot_sync(kAllLanes, survives);
      const int place = kept + __popc(survivors & ((1u << lane) - 1));
      const int64_t to = survives ? move.to.RowOf(place) : -1;
      const bool moves = to >= 0 && to != from;
      const unsigned moving = __ballot_sync(kAllLanes, moves);
      kept += __popc(survivors);

      ForEachUnit(moving, from, [](const Unit* unit, Unit* staged) {
        if (sizeof(Unit) < 4 || !unit) {
          *staged = unit ? *unit : Unit{};
        } else {
          __pipeline_memcpy_async(staged, unit, Max(sizeof(Unit), 4u));
        }
      });
      __pipeline_commit();
      __pipeline_wait_prior(0);
      __syncwarp();
      // Release and acquire order this tile's reads before another warp's writes to the same rows.
      if (lane == 0) flag_of(tile).store(true, cuda::memory_order_release);
      if (moves && place >> tiles.shift < tile) {
        while (!flag_of(place >> tiles.shift).load(cuda::memory_order_acquire)) {
        }
      }
      __syncwarp();
      ForEachUnit(moving, to, [](Unit* unit, const Unit* staged) { *unit = *staged; });
    }
  }
};

void CompactOnGpu(const Device& device, const Compaction& job, const char* pool) {
  constexpr int kMostTokenBytes = 32 << 10;
  const int64_t bytes = job.parts[0].width + job.parts[1].width;
  if (bytes > kMostTokenBytes)
    throw ArgumentError(pool, "at most 32 KiB for a token on a GPU", std::to_string(bytes));
  Tiles tiles{5};
  while (tiles.shift > 0 && bytes << tiles.shift > kCompactionStageBytes) --tiles.shift;
  tiles.count = Max(CeilDiv(Min(job.keep.width, job.tables.width * job.parts[0].rows), 1 << tiles.shift), 1);
  const Grid grid{job.all_heads() * tiles.count, 1, static_cast<int>(bytes << tiles.shift)};
  tiles.states = device.Scratch<Tiles::State>(grid.blocks).data;
  Launch(device, {job.all_heads()}, CountSurvivors{job, tiles});
  uintptr_t offsets = 0;
  for (const Cube<char>& part : job.parts) offsets |= reinterpret_cast<uintptr_t>(part.data) | part.width;
  if (offsets % 16 == 0) return Launch(device, grid, MoveSurvivors<uint4>{job, tiles});
  if (offsets % 8 == 0) return Launch(device, grid, MoveSurvivors<uint2>{job, tiles});
  Launch(device, grid, MoveSurvivors<uint16_t>{job, tiles});
}

#endif

template <typename First>
struct CompactPool : Compaction {
  TypedCube<First> first;
  TypedCube<AnyFloat> second;

  template <typename T>
  static Cube<char> BytesOf(const TypedCube<T>& pool) {
    return {reinterpret_cast<char*>(pool.data), pool.count, pool.rows, pool.width * SizeOf(pool.dtype)};
  }

  void Run([[maybe_unused]] const Device& device) const {
    const char* pool = std::is_same_v<First, int32_t> ? "packed_codes" : "key_cache";
    CheckTables(pool, first.rows);
    Compaction job = *this;
    job.parts[0] = BytesOf(first);
    job.parts[1] = BytesOf(second);
#ifdef __CUDACC__
    if (device.is_gpu()) return CompactOnGpu(device, job, pool);
#endif
    ParallelFor(all_heads(), keep.width * 2 * job.parts[0].width,
                [&](int64_t item) { job.CompactOnHost(item); });
  }
};

template <typename Op>
void DeclareCompaction(Declare<Op>& op) {
  op.Arg("keep", &Op::keep, "[B, H, N]", "A mark for each token, packed ones first. Tokens past N are kept.")
      .Arg("target_tables", &Op::targets, "[B, H, M]",
           "Where the survivors go: the same tables, with a free block in place of each shared one that "
           "would change.")
      .StartsKeywords()
      .OrNone()
      .Result("kept_lens", &Op::kept_lens, "[B, H]");
}

using CompactPlain = CompactPool<AnyFloat>;
PD_BUILD_STATIC_OP(compact_cache, CompactPlain)
    .Doc(R"(Move each head's kept tokens to its front, in order, and return how many they are.

The blocks after a head's last survivor are then free. The lengths and tables are left as they are, and tokens
before a head's first evicted one are not written.)")
    .Arg("key_cache", &CompactPlain::first, "[P, S, D]")
    .Arg("value_cache", &CompactPlain::second, "[P, S, D]")
    .With(DeclarePlainTables)
    .With(DeclareCompaction)
    .With(DeclareTokensBefore);

using CompactInt4 = CompactPool<int32_t>;
PD_BUILD_STATIC_OP(compact_packed_cache, CompactInt4)
    .Doc("Do the same as `compact_cache` for the packed tokens. Their codes move unchanged.")
    .Arg("packed_codes", &CompactInt4::first, "[Q, S, W]")
    .Arg("packed_ranges", &CompactInt4::second, "[Q, S, G]")
    .With(DeclareInt4Tables)
    .With(DeclareCompaction);

struct PlanCompaction {
  Cube<const bool> keep;
  Cube<const int32_t> bounds;
  Cube<int32_t> counts;

  FD_HD int64_t heads() const { return keep.count * keep.rows; }

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t head) const {
    const int64_t start = Max(bounds.data[head], 0), tokens = Max(bounds.data[heads() + head] - start, 0);
    const HeadMove move{
        {}, {}, Span<const bool>{keep.data + head * keep.width, keep.width}.Part(start, tokens)};
    const auto is_evicted = [&](int64_t token) { return int{!move.Keeps(token)}; };
    const int evicted = SumEach(team, move.marks.size, is_evicted);
    const int64_t unmoved = FirstWhere(team, move.marks.size, is_evicted);
    if (team.rank() != 0) return;
    counts.data[head] = evicted ? unmoved : tokens;
    counts.data[heads() + head] = tokens - evicted;
  }

  void Run(const Device& device) const { ForEachInTeams<1024>(device, heads(), keep.width, *this); }
};

PD_BUILD_STATIC_OP(plan_compaction, PlanCompaction)
    .Internal()
    .Doc("Count what a compaction would do to each head's tokens from a start up to an end.")
    .Arg("keep", &PlanCompaction::keep, "[B, H, N]", "A mark for each token. Tokens past N are kept.")
    .Arg("bounds", &PlanCompaction::bounds, "[2, B, H]", "The starts, and then the ends.")
    .Result("counts", &PlanCompaction::counts, "[2, B, H]",
            "How many tokens would stay where they are, and then how many would be kept.");

}  // namespace
}  // namespace fd
