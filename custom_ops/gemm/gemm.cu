// Brings a job into the form that a main loop needs, and runs that loop.
#include "gemm/gemm.h"

#include "gemm/chain.h"
#include "gemm/epilogue.h"
#include "gemm/heuristics.h"
#include "model/norm.h"
#include "quantization/quantize_rows.h"
#include "runtime/collectives.h"
#include "runtime/contiguous.h"
#include "runtime/for_each.h"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

void CopyRows(const Device& device, GemmJob& job) {
  Rows<const AnyFloat>& x = job.x;
  x.data = static_cast<const AnyFloat*>(
      ContiguousCopy(device, x.data, {2, {x.count, x.width}, {x.stride, 1}}, x.dtype));
  x.stride = x.width;
  job.overlaps_previous = false;
}

void Normalize(const Device& device, GemmJob& job) {
  const Rows<AnyFloat> normed = ScratchRows(device, job.x.count, job.x.width, job.x.dtype);
  NormalizeRows(device, job.x, job.norm_weight, job.epsilon, normed, {}, {}, NormLetsGemmStart(job));
  job.x = normed.As<const AnyFloat>();
  job.norm_weight = {};
  job.overlaps_previous = false;
}

// The rows get a scale for each block of K if the weight has, and otherwise one each.
void QuantizeRows(const Device& device, GemmJob& job) {
  Rows<const AnyFloat>& x = job.x;
  if (x.stride != x.width) CopyRows(device, job);
  const int64_t groups = job.weight.groups(), size = x.count * x.width;
  Float8* const codes = device.Scratch<Float8>(size + x.count * groups * sizeof(float)).data;
  float* const scales = reinterpret_cast<float*>(codes + size);
  if (job.weight.has_groups) {
    QuantizeRunsOfTokens(device, x, Fp8::kBlockK, codes, scales);
  } else {
    QuantizeTokens(device, x, codes, scales, job.norm_weight, job.epsilon);
    job.norm_weight = {};
  }
  x.data = reinterpret_cast<const AnyFloat*>(codes);
  x.dtype = DType::kFloat8;
  job.x_scales = {scales, 0, groups, 1};
  job.overlaps_previous = false;
}

#ifdef __CUDACC__

// For an unquantised weight of any dtype and size. An item is a pair of outputs in one row.
template <typename T, typename Weight>
struct UntiledGemm {
  GemmJob job;
  int tile_rows;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int64_t pair = item % job.pairs(), line = item / job.pairs(), k = job.weight.k, n = job.weight.n;
    const RowTile tile = job.RowTileAt(line / tile_rows, tile_rows);
    if (line % tile_rows >= tile.rows) return;
    const int row = tile.first_row + line % tile_rows;
    const Span<const T> x = job.x.As<const T>()[job.sources[row]];
    const Weight* const matrix = reinterpret_cast<const Weight*>(job.weight.data) + tile.expert * k * n;
    const bool is_columns = job.weight.format == WeightFormat::kColumns;
    const int64_t k_step = is_columns ? n : 1, output_step = is_columns ? 1 : k;
    Piece<float, 2> sums;
    for (int half = 0; half < 2; ++half) {
      const Weight* const weights = matrix + Min(job.OutputOf(pair, half), n - 1) * output_step;
      sums.at[half] =
          SumEach(team, k, [&](int64_t i) { return ToFloat(x[i]) * ToFloat(weights[i * k_step]); });
    }
    if (team.rank() == 0) Epilogue<T, Columns16>(job, tile.expert, pair).Finish(job, row, sums);
  }
  FD_HD void operator()(int64_t item) const { (*this)(SoloTeam{}, item); }
};

// Neighbouring threads take neighbouring numbers of the weight.
void RunUntiled(const Device& device, const GemmJob& job) {
  const int tile_rows = Max(job.tiles.tile_rows, 1);
  const int64_t items = int64_t{job.RowTileCount(tile_rows)} * tile_rows * job.pairs();
  DispatchFloat(job.x.dtype, [&](auto zero) {
    DispatchFloat(job.weight.dtype, [&](auto weight_zero) {
      const UntiledGemm<decltype(zero), decltype(weight_zero)> body{job, tile_rows};
      if (job.weight.format == WeightFormat::kColumns) return ForEach(device, items, body);
      ForEachInTeams<kWarp>(device, items, 0, body);
    });
  });
}

bool SuitsTensorCores(const GemmJob& job) {
  const GemmWeight& weight = job.weight;
  if (weight.is_quantized()) return true;
  const int outputs = job.gate == Gate::kSwiglu ? job.pairs() : weight.n;
  return weight.dtype != DType::kFloat32 && weight.dtype == job.x.dtype && weight.k > 0 &&
         weight.k % kWidePiece == 0 && (weight.format == WeightFormat::kRows || outputs % kWidePiece == 0);
}

// In float16, a weight times the norm's could leave the range.
bool FusesNorm(const GemmJob& job) {
  return job.x.dtype == DType::kBFloat16 && !job.weight.is_quantized() && SuitsTensorCores(job) &&
         job.out.count <= kMostNormRows && StartsAligned(job.norm_weight.data);
}

// Only a view of another tensor can need a copy.
void Align(const Device& device, GemmJob& job) {
  Rows<const AnyFloat>& x = job.x;
  if (x.count == 1) x.stride = x.width;
  if (!StartsAligned(x.data) || x.stride < x.width || x.stride > kMaxGemmSize ||
      x.stride * SizeOf(x.dtype) % 16 != 0)
    CopyRows(device, job);
  const auto align = [&](auto*& data, int64_t size, DType dtype) {
    if (StartsAligned(data)) return;
    data = static_cast<const char*>(ContiguousCopy(device, data, {1, {size}, {1}}, dtype));
    job.overlaps_previous = job.has_settled_weight = false;
  };
  GemmWeight& weight = job.weight;
  const int64_t outputs = int64_t{weight.experts} * weight.n;
  align(weight.data, outputs * weight.k / (weight.format == WeightFormat::kInt4 ? 2 : 1), weight.dtype);
  if (weight.format == WeightFormat::kFp8 || !weight.has_groups) return;
  align(weight.scales.data, outputs * weight.groups(), x.dtype);
  align(weight.zero_points.data, outputs * weight.groups(), DType::kUInt8);
}

void RunOnGpu(const Device& device, GemmJob& job) {
  if (!SuitsTensorCores(job)) return RunUntiled(device, job);
  Align(device, job);
  constexpr std::string_view kParts[] = {"gemm/int4", "gemm/int8", "gemm/fp8", "gemm/rows", "gemm/columns"};
  RunLazyKernels(kParts[static_cast<int>(job.weight.format)], device, job);
}

bool SuitsChain(const GemmJob& job, const GemmWeight& first) {
  const GemmWeight& weight = job.weight;
  const bool is_fp8 = weight.format == WeightFormat::kFp8;
  if (weight.format != first.format || weight.has_groups != first.has_groups) return false;
  if (weight.format == WeightFormat::kColumns || !SuitsTensorCores(job) || SizeOf(job.x.dtype) != 2)
    return false;
  if (job.tiles.given() || job.out.count == 0 || job.out.count > kMostChainRows) return false;
  if (weight.n == 0 || weight.n % kOutputMultiple != 0 ||
      weight.k % (is_fp8 ? Fp8::kBlockK : Int8::kBlockK) != 0)
    return false;
  if (job.norm_weight.given && (weight.k > kMostChainNormWidth || !StartsAligned(job.norm_weight.data)))
    return false;
  // A warp applies one scale to two blocks of int4, and knows none for blocks of fp8.
  if (weight.has_groups && weight.format != WeightFormat::kInt8 && weight.group_shift == 0) return false;
  if (weight.has_groups && !(StartsAligned(weight.scales.data) && StartsAligned(weight.zero_points.data)))
    return false;
  return HaveWidePieces(job.x) && StartsAligned(weight.data);
}

// Returns whether one kernel could run them all.
bool RunAsChain(const Device& device, const GemmChain& chain) {
  if (!device.is_gpu() || !RunsHopperLoop(device.traits())) return false;
  for (int i = 0; i < chain.count; ++i) {
    if (!SuitsChain(chain.jobs[i], chain.jobs[0].weight)) return false;
  }
  RunLazyKernels("gemm/chain", device, chain);
  return true;
}

#else

bool RunAsChain(const Device&, const GemmChain&) { return false; }
bool FusesNorm(const GemmJob&) { return false; }

#endif

}  // namespace

void Gemm(const Device& device, GemmJob job) {
  if (job.out.count == 0 || job.out.width == 0) return;
  if (job.has_settled_weight && RunAsChain(device, {{job}, 1})) return;
  const bool quantizes = job.weight.format == WeightFormat::kFp8 && SizeOf(job.x.dtype) == 2;
  const bool fuses_norm = quantizes
                              ? !job.weight.has_groups && QuantizesWithNorm(device, job.x, job.norm_weight)
                              : device.is_gpu() && FusesNorm(job);
  if (job.norm_weight.given && !fuses_norm) Normalize(device, job);
  if (quantizes) QuantizeRows(device, job);
#ifdef __CUDACC__
  if (device.is_gpu()) return RunOnGpu(device, job);
#endif
  if (job.weight.is_quantized()) return GemmOnHost(job);
  job.weight.format == WeightFormat::kColumns ? ColumnsGemmOnHost(job) : RowsGemmOnHost(job);
}

void Gemms(const Device& device, const GemmChain& chain) {
  if (RunAsChain(device, chain)) return;
  for (int i = 0; i < chain.count; ++i) {
    GemmJob job = chain.jobs[i];
    job.has_settled_weight = true;
    if (i == 0 && chain.count > 1)
      job.next_weight = {chain.jobs[1].weight.data, chain.jobs[1].weight.bytes()};
    Gemm(device, job);
  }
}

int TileRowsFor(const Device& device, const GemmWeight& weight, int64_t expected_rows) {
  if (!device.is_gpu()) return weight.format == WeightFormat::kColumns ? kCpuColumnsRows : kCpuGemmRows;
  if (IsBatchInvariant()) return kBatchInvariantTileRows;
  const bool is_hopper = RunsHopperLoop(device.traits());
  const int tallest = is_hopper ? 256 : weight.format == WeightFormat::kFp8 ? 64 : 128;
  int tile_rows = 8;
  while (tile_rows < tallest && expected_rows > int64_t{MostAverageRowsOfTile(tile_rows)} * weight.experts)
    tile_rows *= 2;
  return tile_rows;
}

bool GemmGathers(const Device& device, int tile_rows) {
  return !device.is_gpu() || !RunsHopperLoop(device.traits()) || tile_rows <= kMostGatheredRowsSm90;
}

}  // namespace fd
