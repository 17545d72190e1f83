#include "kv_cache/append.h"

#include "kv_cache/rotation.h"
#include "kv_cache/tuning.h"
#include "primitives/divisor.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// One head of one token, as it is stored or attended with: rotated, normalised and rounded once.
template <typename T, int kWidth, typename Team>
struct FinishedHead {
  const Team& team;
  const T* from;
  int size;
  Angles angles;
  const float* weights;
  float gain = 1;
  // Of a norm before the rotation.
  const T* early_gains = nullptr;
  float early_factor = 1;

  // Calls `visit` with each of the member's pairs of pieces.
  template <typename Visit>
  FD_HD void ForEachRotated(const Visit& visit) const {
    for (int index = team.rank(); index * 2 * kWidth < size; index += Team::kSize) {
      auto pair = LoadRotated<float, kWidth>(from, size, index, angles, early_gains, early_factor);
      visit(pair);
    }
  }

  FD_HD void Normalize(float epsilon) {
    float squares = 0;
    ForEachRotated([&](auto& pair) {
      FD_UNROLL
      for (int i = 0; i < pair.kSize; ++i) squares += pair[i] * pair[i];
    });
    gain = 1 / sqrtf(team.Reduce(squares) / size + epsilon);
  }

  template <typename Visit>
  FD_HD void ForEachPair(const Visit& visit) const {
    ForEachRotated([&](auto& pair) {
      if (weights) {
        FD_UNROLL
        for (int i = 0; i < pair.kSize; ++i) pair[i] = pair[i] * gain * weights[pair.ChannelOf(i)];
      }
      PiecePair<T, kWidth> rounded{{pair.starts[0], pair.starts[1]}};
      FD_UNROLL
      for (int i = 0; i < pair.kSize; ++i) rounded[i] = FromFloat<T>(pair[i]);
      visit(rounded);
    });
  }
};

struct Append : AppendJob {
  Divisor all_heads;
  int query_heads;
  // On a GPU, some more teams check each slot's tables while the others work.
  int64_t head_items;
  Divisor teams_per_check;
  volatile uint64_t* fault_word;

  template <typename Team>
  FD_HD void CheckTables(const Team& team, int64_t item) const {
    const int rank = teams_per_check.Remainder(item) * Team::kSize + team.rank();
    const int slot = teams_per_check.Quotient(item), members = teams_per_check * Team::kSize;
    if (const uint64_t fault = check.FaultOf(batch, token_slots, slot, rank, members)) *fault_word = fault;
  }

  // An item is one head of one token.
  template <typename T, int kWidth, bool kSplits, typename Team>
  FD_HD void Apply(const Team& team, int64_t item) const {
#ifdef __CUDA_ARCH__
    if (item >= head_items) return CheckTables(team, item - head_items);
#endif
    const int token = all_heads.Quotient(item), head = all_heads.Remainder(item), slot = token_slots[token];
    // While all slots decode, a token's slot is its own index.
    batch.Prefetch(token);
    const bool is_query = head < query_heads, is_value = head >= query_heads + batch.kv_heads;
    const int64_t column = int64_t{head} * head_size;
    const TokenRun run = batch.RunWith(slot, token);
    if (run.count == 0) {
      AwaitQkv();
      for (int i = team.rank() * kWidth; i < head_size; i += Team::kSize * kWidth) {
        if (is_query && zeroes_idle_queries)
          StorePiece(&queries.As<T>()[token][column + i], Piece<T, kWidth>{});
        if (kSplits) StorePiece(&split.all.As<T>()[token][column + i], Piece<T, kWidth>{});
      }
      return;
    }

    const int kv_head = head - query_heads - is_value * batch.kv_heads;
    const PagedHead paged = batch.HeadOf(slot, kv_head);
    const int64_t position = paged.length + token - run.first, row = is_query ? 0 : paged.RowOf(position);
    FinishedHead<T, kWidth, Team> finished{
        team, &qkv.As<const T>()[token][column], head_size,
        is_value ? Angles{} : AnglesAt(slot, position + batch.EvictedOf(slot)),
        is_value   ? nullptr
        : is_query ? query_norm
                   : key_norm};
    const auto gains = (is_query ? head_norms.query_gains : head_norms.key_gains).template As<const T>();
    gains.Prefetch(team.rank() * kWidth);
    finished.angles.Prefetch(team.rank() * kWidth);
    AwaitQkv();
    if (gains.data && !is_value) {
      finished.early_gains = gains.data;
      finished.early_factor = HeadNormFactor<kWidth>(team, finished.from, head_size, head_norms.head_epsilon);
    }
    if (finished.weights) finished.Normalize(epsilon);
    T* to = row < 0    ? nullptr
            : is_query ? &queries.As<T>()[token][column]
                       : static_cast<T*>(pools[is_value].data) + row * head_size;
    if constexpr (kWidth == kQuantizedPiece) {
      if (!is_query && to) Quantize(finished, is_value, kv_head, row);
      if (!is_query) to = nullptr;
    }
    if (!kSplits && !to) return;
    T* const apart = kSplits && !is_query ? SplitRowOf<T>(is_value, slot, position, kv_head) : nullptr;
    finished.ForEachPair([&](auto& pair) {
      if (to) pair.StoreIn(to);
      if (kSplits) pair.StoreIn(&split.all.As<T>()[token][column]);
      if (apart) pair.StoreIn(apart);
    });
  }

  template <typename T>
  FD_HD T* SplitRowOf(bool is_value, int slot, int64_t position, int head) const {
    const int64_t row = split.key_starts[slot] + position;
    if (!InRange(row, split.keys.count) || row >= split.key_starts[slot + 1]) return nullptr;
    return (is_value ? split.values : split.keys).template Flat<T>()[row * batch.kv_heads + head].data;
  }

  static FD_HD void AwaitQkv() {
#ifdef __CUDA_ARCH__
    AwaitPreviousKernel();
#endif
  }

  FD_HD Angles AnglesAt(int slot, int64_t position) const {
    const float* const cos =
        rotary.data + slot * rotary.slot_stride + Min(position, rotary.length - 1) * rotary.width;
    return {cos, cos + rotary.length * rotary.width, rotary.pairs, rotary.is_interleaved};
  }

  // Products and sums are rounded to the model's dtype, as FastDeploy's are.
  template <typename T, int kWidth, typename Team>
  FD_HD void Quantize(const FinishedHead<T, kWidth, Team>& finished, bool is_value, int head,
                      int64_t row) const {
    const AppendedPool& pool = pools[is_value];
    uint8_t* const codes = static_cast<uint8_t*>(pool.data);
    const bool is_blockwise = format == CacheFormat::kBlockwiseFp8;
    const float token_scale = is_blockwise ? ChooseScale(finished, pool, row) : 0;
    finished.ForEachPair([&](auto& pair) {
      FD_UNROLL
      for (int i = 0; i < pair.kSize; ++i) {
        const int channel = pair.ChannelOf(i);
        const float scale = is_blockwise ? token_scale : pool.quant_scales.At<T>(head, channel);
        const float scaled = RoundedTo<T>(ToFloat(pair[i]) * scale);
        uint32_t code;
        if (format == CacheFormat::kInt4) {
          const float shifted = RoundedTo<T>(scaled + pool.dequantization.zero_points.At<T>(head, channel));
          code = RoundInto(shifted, -8, 7) + 8;
        } else if (format == CacheFormat::kInt8) {
          code = RoundInto(scaled, -127, 127) + 128;
        } else {
          code = ToFloat8(RoundInto(scaled, -kLargestFp8, kLargestFp8)).bits;
        }
        StoreCode(format, codes, is_value, row, channel, code);
      }
    });
  }

  // Stores the inverse of the scale. The limit keeps both finite for a head of zeros or tiny numbers.
  template <typename T, int kWidth, typename Team>
  static FD_HD float ChooseScale(const FinishedHead<T, kWidth, Team>& finished, const AppendedPool& pool,
                                 int64_t row) {
    constexpr float kLargestScale = std::is_same_v<T, Half> ? 65504 : 0x1p126f;
    float largest = 0;
    finished.ForEachPair([&](auto& pair) {
      FD_UNROLL
      for (int i = 0; i < pair.kSize; ++i) largest = Max(largest, fabsf(ToFloat(pair[i])));
    });
    const float scale =
        RoundedTo<T>(Min(kLargestFp8 / finished.team.Reduce(largest, Larger{}), kLargestScale));
    if (finished.team.rank() == 0)
      static_cast<T*>(pool.dequantization.token_scales)[row] = FromFloat<T>(1 / scale);
    return scale;
  }
};

#ifdef __CUDACC__
template <typename T, int kWidth, bool kSplits>
struct AppendKernel : StartsEarly {
  using Team = std::conditional_t<kWidth == kQuantizedPiece, WarpTeam, LaneTeam<kLanesPerRotatedHead>>;
  static_assert(kTileChannels == 2 * kQuantizedPiece * kWarp);
  static constexpr int kThreads = kItemBlockThreads, kBlocksPerSm = 1;
  Append append;
  int64_t items;

  FD_DEVICE void Run() const {
    if (!append.starts_early) AwaitPreviousKernel();
    TriggerDependentLaunch();
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / Team::kSize;
    if (item < items) append.Apply<T, kWidth, kSplits>(Team{}, item);
  }

  static void Start(const Device& device, Append append) {
    append.fault_word = TableFault::DeferredWord();
    const int64_t slots = append.batch.step_lens.size;
    const int64_t teams = CeilDiv(append.batch.block_tables.width, kCheckedBlocksInFlight * Team::kSize);
    append.teams_per_check = Divisor(Clamp(teams, 1, INT32_MAX / Max(slots, 1)));
    const int64_t items = append.head_items + slots * append.teams_per_check;
    Launch(device, {CeilDiv(items * Team::kSize, kThreads)}, AppendKernel{{}, append, items});
  }
};
#endif

}  // namespace

void AppendTokens(const Device& device, const AppendJob& job) {
  if (job.qkv.count == 0) return;
  if (!device.is_gpu()) job.check.RunOnHost(job.batch, job.token_slots);
  const int all_heads = job.qkv.width / job.head_size;
  const Append append{job, Divisor(all_heads), all_heads - 2 * job.batch.kv_heads, job.qkv.count * all_heads};
  const auto run = [&](auto zero, auto width) {
    using T = decltype(zero);
#ifdef __CUDACC__
    if (device.is_gpu() && job.split.all.given) return AppendKernel<T, width(), true>::Start(device, append);
    if (device.is_gpu()) return AppendKernel<T, width(), false>::Start(device, append);
#endif
    ParallelFor(append.head_items, 16 * job.head_size, [&](int64_t item) {
      if (job.split.all.given) return append.Apply<T, width(), true>(SoloTeam{}, item);
      append.Apply<T, width(), false>(SoloTeam{}, item);
    });
  };
  if (job.format != CacheFormat::kPlain)
    return DispatchFloat(job.qkv.dtype,
                         [&](auto zero) { run(zero, std::integral_constant<int, kQuantizedPiece>{}); });
  const bool has_wide_pools = StartsAligned(job.pools[0].data) && StartsAligned(job.pools[1].data);
  const bool has_wide_tables = StartsAligned(job.rotary.data) && job.rotary.width % kWidePiece == 0;
  const bool has_wide_heads = job.head_size % (2 * kWidePiece) == 0 && HaveWidePieces(job.qkv, job.queries);
  const bool has_wide_gains =
      StartsAligned(job.head_norms.query_gains.data) && StartsAligned(job.head_norms.key_gains.data);
  DispatchPieces(job.qkv.dtype, has_wide_pools && has_wide_tables && has_wide_heads && has_wide_gains, run);
}

}  // namespace fd
