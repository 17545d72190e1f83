// Received attention on the GPU, in two passes: one for each row's softmax denominator, and one for each
// key's sum or maximum. In both, a warp holds 32 vectors of one side while those of the other side stream
// past.
#include "compression/received_attention.h"

#include "primitives/exponential.h"
#include "runtime/for_each.h"

#ifdef __CUDACC__
#include "compression/denominator.cuh"
#include "compression/dense_tiles.cuh"
#endif

namespace fd {

#ifdef __CUDACC__
namespace {

constexpr int kWarpVectors = 32, kBlockVectors = 4 * kWarpVectors, kStepVectors = 32;
// The streamed side is split until there are this many blocks, or a block has only this many vectors.
constexpr int kEnoughBlocks = 2048, kLeastStreamed = 512;

struct Sweep {
  ReceivedJob job;
  int tiles, splits;  // Of the held side, and of the streamed one.

  static Sweep For(const ReceivedJob& job, int held, int streamed) {
    const int tiles = CeilDiv(held, kBlockVectors), reach = job.chunk ? Min(job.chunk, streamed) : streamed;
    return {job, tiles,
            static_cast<int>(Clamp(kEnoughBlocks / (tiles * job.query_heads()), 1, reach / kLeastStreamed))};
  }
  int64_t blocks() const { return int64_t{tiles} * splits * job.query_heads(); }
  FD_HD int padded_rows() const { return CeilDiv(job.rows(), kDenseTileRows) * kDenseTileRows; }
};

template <typename T, int kSize>
struct Pass : Sweep {
  static constexpr int kThreads = kBlockVectors, kBlocksPerSm = 3;
  using Tiles = DenseTiles<kSize, kThreads, 3>;
  using Held = uint32_t[2][kSize / 16][4];
  // [which of the lane's four held vectors][which of its eight streamed ones]
  using Logits = float[4][8];

  FD_DEVICE int query_head() const { return blockIdx.x % job.query_heads(); }
  FD_DEVICE int head() const { return query_head() / job.group(); }
  FD_DEVICE int split() const { return blockIdx.x / job.query_heads() % splits; }
  FD_DEVICE int tile() const { return blockIdx.x / job.query_heads() / splits; }
  static FD_DEVICE int lane() { return threadIdx.x % kWarp; }
  static FD_DEVICE int HeldOf(int first, int own) {
    return first + threadIdx.x / kWarp * kWarpVectors + 8 * own + lane() / 4;
  }
  static FD_DEVICE int StreamedOf(int first, int own) {
    return first + own / 2 * 8 + lane() % 4 * 2 + own % 2;
  }

  FD_DEVICE Vectors queries() const {
    const View& all = job.queries;
    const int64_t first = head() * all.strides[0] + query_head() % job.group() * all.strides[1];
    return {all.As<const uint16_t>() + first, all.strides[2]};
  }
  FD_DEVICE Vectors KeysIn(const View& all) const {
    return {all.As<const uint16_t>() + head() * all.strides[0], all.strides[1]};
  }

  static FD_DEVICE void Hold(Vectors vectors, int first, int end, Held& held) {
    FD_UNROLL
    for (int own = 0; own < 4; ++own) {
      const auto* const pairs = reinterpret_cast<const uint32_t*>(vectors[Min(HeldOf(first, own), end - 1)]);
      FD_UNROLL
      for (int i = 0; i < kSize / 8; ++i)
        held[own / 2][i / 2][own % 2 + i % 2 * 2] = pairs[4 * i + lane() % 4];
    }
  }

  // The held vectors run from `first` up to `end`, and each meets the interval `reach(its index)` of
  // `streamed`. `fold(logits, first streamed vector, mask)` gets a step, and `mask(logits)` sets those out of
  // reach to -inf.
  template <typename Reach, typename Fold>
  FD_DEVICE void Meet(const Held& held, int first, int end, Vectors streamed, const Reach& reach,
                      const Fold& fold) const {
    const int start = reach(first).first / kDenseTileRows * kDenseTileRows;
    const int stop = reach(Min(first + kBlockVectors, end) - 1).end;
    const int share = CeilDiv(Max(stop - start, 0), splits * kDenseTileRows) * kDenseTileRows;
    const int warp_first = first + threadIdx.x / kWarp * kWarpVectors;
    const Interval earliest = reach(warp_first), latest = reach(Min(warp_first + kWarpVectors, end) - 1);
    const int own_start = start + split() * share;
    Tiles::Stream(streamed, own_start, Min(own_start + share, stop), [&](const char* tile, int tile_first) {
#pragma unroll 1
      for (int row = 0; row < kDenseTileRows; row += kStepVectors) {
        const int step = tile_first + row;
        if (warp_first >= end || step >= latest.end || step + kStepVectors <= earliest.first) continue;
        Logits logits;
        Multiply(held, tile, row, logits);
        fold(logits, step, [&](Logits& masked) {
          if (step >= latest.first && step + kStepVectors <= earliest.end) return;
          FD_UNROLL
          for (int own = 0; own < 4; ++own) {
            const Interval seen = reach(Min(HeldOf(first, own), end - 1));
            FD_UNROLL
            for (int i = 0; i < 8; ++i) {
              if (StreamedOf(step, i) < seen.first || StreamedOf(step, i) >= seen.end)
                masked[own][i] = -INFINITY;
            }
          }
        });
      }
    });
  }

  static FD_DEVICE void Multiply(const Held& held, const char* tile, int row, Logits& logits) {
    float sums[2][4][4] = {};
    FD_UNROLL
    for (int i = 0; i < kSize / 8; ++i) {
      const int slice = i / 2, half = i % 2;
      uint32_t other[4];
      Tiles::template Read<false>(tile, row + 16 * half, 16 * slice, other);
      FD_UNROLL
      for (int j = 0; j < 4; ++j)
        MmaAccumulate<T>(sums[j % 2][2 * half + j / 2], held[j % 2][slice], other[j / 2 * 2],
                         other[j / 2 * 2 + 1]);
    }
    FD_UNROLL
    for (int i = 0; i < 32; ++i) logits[i / 8][i % 8] = sums[i / 16][i % 8 / 2][i / 8 % 2 * 2 + i % 2];
  }
};

template <typename T, int kSize>
struct FindDenominators : Pass<T, kSize> {
  using Base = Pass<T, kSize>;
  using Base::job;
  Denominator* partials;  // [split][query head][row]

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    // Later rows see more keys, so they start first.
    const int first = (this->tiles - 1 - this->tile()) * kBlockVectors, length = job.LengthOf(this->head());
    typename Base::Held queries;
    Base::Hold(this->queries(), first, job.rows(), queries);
    Denominator totals[4];
    const auto fold = [&](typename Base::Logits& logits, int, const auto& mask) {
      mask(logits);
      FD_UNROLL
      for (int own = 0; own < 4; ++own) {
        float largest = logits[own][0];
        FD_UNROLL
        for (int i = 1; i < 8; ++i) largest = fmaxf(largest, logits[own][i]);
        Denominator& total = totals[own];
        largest = fmaxf(largest * job.scale, total.largest);
        total = {largest, total.sum * PowerOfTwo(total.largest - largest)};
        FD_UNROLL
        for (int i = 0; i < 8; ++i) total.sum += PowerOfTwo(fmaf(logits[own][i], job.scale, -largest));
      }
    };
#pragma unroll 1
    for (int is_own = 0; is_own <= job.own_keys.given; ++is_own) {
      const auto reach = [&](int row) { return is_own ? Interval{0, row + 1} : job.KeysOf(row, length); };
      this->Meet(queries, first, job.rows(), this->KeysIn(is_own ? job.own_keys : job.keys), reach, fold);
    }
    Denominator* const own_rows =
        partials + (int64_t{this->split()} * job.query_heads() + this->query_head()) * job.rows();
    FD_UNROLL
    for (int own = 0; own < 4; ++own) {
      totals[own].template AddLanes<4>();
      const int row = Base::HeldOf(first, own);
      if (Base::lane() % 4 == 0 && row < job.rows()) own_rows[row] = totals[own];
    }
  }
};

// What to subtract from a row's scaled logits to get the logarithms of its weights.
struct MergeDenominators : Sweep {
  const Denominator* partials;
  float* offsets;  // [query head][padded row]

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x, head = item / padded_rows();
    const int row = Min(item % padded_rows(), job.rows() - 1);
    if (head >= job.query_heads()) return;
    const int padding = job.PaddingOf(row, job.LengthOf(head / job.group()));
    Denominator total = padding ? Denominator{0, static_cast<float>(padding)} : Denominator{};
#pragma unroll 4
    for (int split = 0; split < splits; ++split)
      total.Add(partials[(split * job.query_heads() + head) * job.rows() + row]);
    offsets[item] = total.largest + log2f(total.sum / job.WeightOf(row));
  }
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
};

FD_DEVICE float MaximumOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <typename T, int kSize>
struct CollectWeights : Pass<T, kSize> {
  using Base = Pass<T, kSize>;
  using Base::job;
  const float* offsets;
  float* partials;  // [split][query head][key]

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const int first = this->tile() * kBlockVectors, length = job.LengthOf(this->head());
    // A maximum is taken of the logarithms, which spares all but one power.
    const float nothing = job.takes_maximum ? -INFINITY : 0;
    float totals[4] = {nothing, nothing, nothing, nothing};
    if (first < length) Collect(first, length, totals);
    float* const own_keys =
        partials + (int64_t{this->split()} * job.query_heads() + this->query_head()) * job.width();
    FD_UNROLL
    for (int own = 0; own < 4; ++own) {
      float total = totals[own];
      FD_UNROLL
      for (int gap = 1; gap < 4; gap *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, total, gap);
        total = job.takes_maximum ? MaximumOrNan(total, other) : total + other;
      }
      const int key = Base::HeldOf(first, own);
      if (Base::lane() % 4 == 0 && key < job.width())
        own_keys[key] = key >= length ? 0 : job.takes_maximum ? exp2f(total) : total;
    }
  }

  FD_DEVICE void Collect(int first, int length, float (&totals)[4]) const {
    typename Base::Held keys;
    Base::Hold(this->KeysIn(job.keys), first, length, keys);
    const float* const own_offsets = offsets + int64_t{this->query_head()} * this->padded_rows();
    const auto fold = [&](typename Base::Logits& logits, int step, const auto& mask) {
      FD_UNROLL
      for (int i = 0; i < 8; i += 2) {
        const float2 pair = *reinterpret_cast<const float2*>(own_offsets + Base::StreamedOf(step, i));
        FD_UNROLL
        for (int own = 0; own < 4; ++own) {
          logits[own][i] = fmaf(logits[own][i], job.scale, -pair.x);
          logits[own][i + 1] = fmaf(logits[own][i + 1], job.scale, -pair.y);
        }
      }
      mask(logits);
      if (job.takes_maximum) {
        FD_UNROLL
        for (int i = 0; i < 32; ++i) totals[i % 4] = MaximumOrNan(totals[i % 4], logits[i % 4][i / 4]);
      } else {
        FD_UNROLL
        for (int i = 0; i < 32; ++i) totals[i % 4] += PowerOfTwo(logits[i % 4][i / 4]);
      }
    };
    this->Meet(keys, first, length, this->queries(), [&](int key) { return job.RowsOf(key, length); }, fold);
  }
};

struct MergeWeights : Sweep {
  static constexpr int kThreads = 256, kBlocksPerSm = 1;
  const float* partials;

  FD_DEVICE void Run() const {
    const int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x,
                  count = int64_t{job.query_heads()} * job.width();
    if (item >= count) return;
    float total = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const float own = partials[split * count + item];
      total = job.takes_maximum ? MaximumOrNan(total, own) : total + own;
    }
    job.received.As<float>()[item] = total;
  }
};

}  // namespace

void ReceivedAttentionOnGpu(const Device& device, const ReceivedJob& job) {
  FD_EXPECT(SuitsTensorCores(job.queries) && SuitsTensorCores(job.keys));
  FD_EXPECT(!job.own_keys.given || SuitsTensorCores(job.own_keys));
  const Sweep by_row = Sweep::For(job, job.rows(), job.width()),
              by_key = Sweep::For(job, job.width(), job.rows());
  const int64_t heads = job.query_heads(), all_rows = heads * by_row.padded_rows(),
                all_keys = heads * job.width();
  Denominator* const denominators = device.Scratch<Denominator>(by_row.splits * all_rows).data;
  float* const offsets = device.Scratch<float>(all_rows).data;
  float* const weights =
      by_key.splits > 1 ? device.Scratch<float>(by_key.splits * all_keys).data : job.received.As<float>();
  DispatchVectors(job.queries, [&](auto zero, auto size) {
    using T = decltype(zero);
    constexpr int kBytes = Pass<T, size()>::Tiles::kSharedBytes;
    Launch(device, {by_row.blocks(), 1, kBytes}, FindDenominators<T, size()>{{by_row}, denominators});
    Launch(device, {CeilDiv(all_rows, MergeDenominators::kThreads)},
           MergeDenominators{by_row, denominators, offsets});
    Launch(device, {by_key.blocks(), 1, kBytes}, CollectWeights<T, size()>{{by_key}, offsets, weights});
  });
  if (by_key.splits > 1)
    Launch(device, {CeilDiv(all_keys, MergeWeights::kThreads)}, MergeWeights{by_key, weights});
}

#endif

namespace {

// The views are those of the job. Numbers: the logits' scale, the chunk or 0, and whether to take maxima.
void ReceivedAttention([[maybe_unused]] const Device& device, const ArrayCall& call) {
  const auto& [received, queries, keys, lens, own_keys, row_weights] = call.views;
  const int64_t heads = received.SizeFromEnd(2), group = received.SizeFromEnd(1),
                width = received.SizeFromEnd(0);
  const int64_t rows = queries.SizeFromEnd(1), size = queries.SizeFromEnd(0);
  FD_EXPECT(received.IsDense(DType::kFloat32, {heads, group, width}) && lens.IsDense(DType::kInt32, {heads}));
  FD_EXPECT(queries.HasShape({heads, group, rows, size}) && keys.HasShape({heads, width, size}));
  FD_EXPECT(keys.dtype == queries.dtype && (keys.dtype == DType::kFloat32 || SizeOf(keys.dtype) == 2));
  FD_EXPECT(!own_keys.given || (own_keys.HasShape({heads, rows, size}) && own_keys.dtype == keys.dtype));
  FD_EXPECT(!row_weights.given || row_weights.IsDense(DType::kFloat32, {rows}));
  const ReceivedJob job{received,
                        queries,
                        keys,
                        lens,
                        own_keys,
                        row_weights,
                        static_cast<float>(call.numbers[0] * M_LOG2E),
                        static_cast<int>(call.numbers[1]),
                        call.numbers[2] != 0};
  FD_EXPECT(job.chunk == 0 || (job.chunk > 0 && rows == width && !own_keys.given));
#ifdef __CUDACC__
  if (device.is_gpu()) return ReceivedAttentionOnGpu(device, job);
#endif
  ReceivedAttentionOnHost(job);
}

FD_ARRAY_KERNEL(received_attention, ReceivedAttention);

}  // namespace
}  // namespace fd
