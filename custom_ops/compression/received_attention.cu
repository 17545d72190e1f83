// Received attention on the GPU, in two passes: one for each row's softmax denominator, and one for each
// key's sum or maximum. In both, a warp holds 32 vectors of one side while those of the other side stream
// past.
#include "compression/received_attention.h"

#include "primitives/exponential.h"
#include "runtime/declaration.h"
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
  static FD_DEVICE int HeldOf(int first, int vector) {
    return first + threadIdx.x / kWarp * kWarpVectors + 8 * vector + lane() / 4;
  }
  static FD_DEVICE int StreamedOf(int first, int i) { return first + i / 2 * 8 + lane() % 4 * 2 + i % 2; }

  FD_DEVICE Vectors queries() const {
    const HeadVectors& all = job.queries;
    const int64_t first = head() * all.strides[0] + query_head() % job.group() * all.strides[1];
    return {all.As<uint16_t>() + first, all.strides[2]};
  }
  FD_DEVICE Vectors KeysIn(const HeadVectors& all) const {
    return {all.As<uint16_t>() + head() * all.strides[0], all.strides[1]};
  }

  static FD_DEVICE void Hold(Vectors vectors, int first, int end, Held& held) {
    FD_UNROLL
    for (int vector = 0; vector < 4; ++vector) {
      const auto* const pairs =
          reinterpret_cast<const uint32_t*>(vectors[Min(HeldOf(first, vector), end - 1)]);
      FD_UNROLL
      for (int i = 0; i < kSize / 8; ++i)
        held[vector / 2][i / 2][vector % 2 + i % 2 * 2] = pairs[4 * i + lane() % 4];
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
    const int split_start = start + split() * share;
    Tiles::Stream(streamed, split_start, Min(split_start + share, stop),
                  [&](const char* tile, int tile_first) {
#pragma unroll 1
                    for (int row = 0; row < kDenseTileRows; row += kStepVectors) {
                      const int step = tile_first + row;
                      if (warp_first >= end || step >= latest.end || step + kStepVectors <= earliest.first)
                        continue;
                      Logits logits;
                      Multiply(held, tile, row, logits);
                      fold(logits, step, [&](Logits& masked) {
                        if (step >= latest.first && step + kStepVectors <= earliest.end) return;
                        FD_UNROLL
                        for (int vector = 0; vector < 4; ++vector) {
                          const Interval seen = reach(Min(HeldOf(first, vector), end - 1));
                          FD_UNROLL
                          for (int i = 0; i < 8; ++i) {
                            if (StreamedOf(step, i) < seen.first || StreamedOf(step, i) >= seen.end)
                              masked[vector][i] = -INFINITY;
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
struct SumExponentials : Pass<T, kSize> {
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
      for (int vector = 0; vector < 4; ++vector) {
        float largest = logits[vector][0];
        FD_UNROLL
        for (int i = 1; i < 8; ++i) largest = fmaxf(largest, logits[vector][i]);
        Denominator& total = totals[vector];
        largest = fmaxf(largest * job.scale, total.largest);
        total = {largest, total.sum * PowerOfTwo(total.largest - largest)};
        FD_UNROLL
        for (int i = 0; i < 8; ++i) total.sum += PowerOfTwo(fmaf(logits[vector][i], job.scale, -largest));
      }
    };
#pragma unroll 1
    for (int is_new = 0; is_new <= job.new_keys.given; ++is_new) {
      const auto reach = [&](int row) { return is_new ? Interval{0, row + 1} : job.KeysOf(row, length); };
      this->Meet(queries, first, job.rows(), this->KeysIn(is_new ? job.new_keys : job.keys), reach, fold);
    }
    Denominator* const row_totals =
        partials + (int64_t{this->split()} * job.query_heads() + this->query_head()) * job.rows();
    FD_UNROLL
    for (int vector = 0; vector < 4; ++vector) {
      totals[vector].template AddLanes<4>();
      const int row = Base::HeldOf(first, vector);
      if (Base::lane() % 4 == 0 && row < job.rows()) row_totals[row] = totals[vector];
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
    float* const key_totals =
        partials + (int64_t{this->split()} * job.query_heads() + this->query_head()) * job.width();
    FD_UNROLL
    for (int vector = 0; vector < 4; ++vector) {
      float total = totals[vector];
      FD_UNROLL
      for (int gap = 1; gap < 4; gap *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, total, gap);
        total = job.takes_maximum ? MaximumOrNan(total, other) : total + other;
      }
      const int key = Base::HeldOf(first, vector);
      if (Base::lane() % 4 == 0 && key < job.width())
        key_totals[key] = key >= length ? 0 : job.takes_maximum ? exp2f(total) : total;
    }
  }

  FD_DEVICE void Collect(int first, int length, float (&totals)[4]) const {
    typename Base::Held keys;
    Base::Hold(this->KeysIn(job.keys), first, length, keys);
    const float* const head_offsets = offsets + int64_t{this->query_head()} * this->padded_rows();
    const auto fold = [&](typename Base::Logits& logits, int step, const auto& mask) {
      FD_UNROLL
      for (int i = 0; i < 8; i += 2) {
        const float2 pair = *reinterpret_cast<const float2*>(head_offsets + Base::StreamedOf(step, i));
        FD_UNROLL
        for (int vector = 0; vector < 4; ++vector) {
          logits[vector][i] = fmaf(logits[vector][i], job.scale, -pair.x);
          logits[vector][i + 1] = fmaf(logits[vector][i + 1], job.scale, -pair.y);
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
      const float partial = partials[split * count + item];
      total = job.takes_maximum ? MaximumOrNan(total, partial) : total + partial;
    }
    job.received.data[item] = total;
  }
};

}  // namespace

void ReceivedAttentionOnGpu(const Device& device, const ReceivedJob& job) {
  const Sweep by_row = Sweep::For(job, job.rows(), job.width()),
              by_key = Sweep::For(job, job.width(), job.rows());
  const int64_t heads = job.query_heads(), all_rows = heads * by_row.padded_rows(),
                all_keys = heads * job.width();
  Denominator* const denominators = device.Scratch<Denominator>(by_row.splits * all_rows).data;
  float* const offsets = device.Scratch<float>(all_rows).data;
  float* const weights =
      by_key.splits > 1 ? device.Scratch<float>(by_key.splits * all_keys).data : job.received.data;
  DispatchVectors(job.queries, [&](auto zero, auto size) {
    using T = decltype(zero);
    constexpr int kBytes = Pass<T, size()>::Tiles::kSharedBytes;
    Launch(device, {by_row.blocks(), 1, kBytes}, SumExponentials<T, size()>{{by_row}, denominators});
    Launch(device, {CeilDiv(all_rows, MergeDenominators::kThreads)},
           MergeDenominators{by_row, denominators, offsets});
    Launch(device, {by_key.blocks(), 1, kBytes}, CollectWeights<T, size()>{{by_key}, offsets, weights});
  });
  if (by_key.splits > 1)
    Launch(device, {CeilDiv(all_keys, MergeWeights::kThreads)}, MergeWeights{by_key, weights});
}

#endif

namespace {

struct ZeroWeights {
  float* weights;
  FD_HD void operator()(int64_t i) const { weights[i] = 0; }
};

struct ReceivedAttention : ReceivedJob {
  float logit_scale;
  int64_t chunk_size;

  void Check(const Device& device) const {
    CheckVectors("queries", queries);
    CheckVectors("keys", keys);
    CheckScoreCount("queries", received.count * received.rows, queries.sizes[2]);
    CheckScoreCount("keys", received.count * received.rows, received.width);
    if (!device.is_gpu() || SuitsTensorCores(queries)) return;
    if (queries.dtype == DType::kFloat32)
      throw ArgumentError("queries", "dtype float16 or bfloat16 on a GPU", "float32");
    throw ArgumentError("queries", "a head size of 64 or 128 on a GPU", std::to_string(queries.sizes[3]));
  }

  void Run(const Device& device) const {
    const int64_t count = received.count * received.rows * received.width;
    if (count == 0) return;
    Check(device);
    if (rows() == 0) return ForEach(device, count, ZeroWeights{received.data});
    ReceivedJob job = *this;
    job.scale = logit_scale * M_LOG2E;
    job.chunk = chunk_size;
#ifdef __CUDACC__
    if (device.is_gpu()) {
      for (HeadVectors* vectors : {&job.queries, &job.keys, &job.new_keys})
        *vectors = Aligned(device, *vectors);
      return ReceivedAttentionOnGpu(device, job);
    }
#endif
    ReceivedAttentionOnHost(job);
  }
};

void DeclareLengthsAndScale(Declare<ReceivedAttention>& op) {
  op.Arg("lengths", &ReceivedAttention::lens, "[H]", "How many keys each head has.")
      .Arg("scale", &ReceivedAttention::logit_scale, "", "The factor of the logits.")
      .Requires("a finite number above 0", [](double scale) { return scale > 0 && std::isfinite(scale); });
}

PD_BUILD_STATIC_OP(received_attention, ReceivedAttention)
    .Internal()
    .Doc(R"(Sum the attention weights that each key gets from R rows of queries, without storing their matrix.

The rows are their head's newest tokens, and see its keys causally. On a GPU, the dtype must be float16 or bfloat16, and
D 64 or 128.)")
    .Arg("queries", &ReceivedAttention::queries, "[H, G, R, D]")
    .Arg("keys", &ReceivedAttention::keys, "[H, N, D]")
    .With(DeclareLengthsAndScale)
    .Arg("new_keys", &ReceivedAttention::new_keys, "[H, R, D]",
         "The rows' keys, if they follow those of `keys`. They count only in the softmax.")
    .StartsKeywords()
    .OrNone()
    .Arg("row_weights", &ReceivedAttention::row_weights, "[R]", "A factor of each row's weights, 0 or more.")
    .OrNone()
    .Arg("takes_maximum", &ReceivedAttention::takes_maximum, "",
         "Take the maximum over the rows, not the sum.")
    .Result("received", &ReceivedAttention::received, "[H, G, N]", "Places past a head's length hold 0.");

PD_BUILD_STATIC_OP(received_within_chunks, ReceivedAttention)
    .Internal()
    .Doc(
        R"(Do the same as `received_attention` for queries that see all the keys of their chunk, and no others.

Keys of zeros pad a chunk that a head's length cuts short.)")
    .Arg("queries", &ReceivedAttention::queries, "[H, G, N, D]")
    .Arg("keys", &ReceivedAttention::keys, "[H, N, D]")
    .With(DeclareLengthsAndScale)
    .Arg("chunk_size", &ReceivedAttention::chunk_size)
    .Range(1, kMaxHeadTokens)
    .Result("received", &ReceivedAttention::received, "[H, G, N]", "Places past a head's length hold 0.");

}  // namespace
}  // namespace fd
