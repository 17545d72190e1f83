#include "quantization/block_quant.h"

#include "quantization/quantize_rows.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// A part is a run. A thread keeps its first piece of it, and reads any others twice.
template <typename T, int kWidth>
struct QuantizeRuns {
  static constexpr int kResidentThreads = 768;
  BlockQuant op;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    op.ForRowsOf(item, [&](int64_t expert, int64_t row, int run) {
      constexpr int kStride = Team::kSize * kWidth;
      const int64_t first = run * op.block_size + team.rank() * kWidth;
      const int64_t end = Min((run + 1) * op.block_size, op.codes.width);
      const auto load = [&](int64_t column) { return op.Load<T, kWidth>(expert, row, column); };
      const auto kept = load(Min(first, end - kWidth));
      float largest = LargestMagnitude(kept);
      for (int64_t at = first + kStride; at < end; at += kStride)
        largest = LargestMagnitude(load(at), largest);
      const float range = op.RangeOf(team.Reduce(largest, Larger{}));
      if (first < end) op.StoreCodes(&op.codes[expert][row][first], kept, range);
      for (int64_t at = first + kStride; at < end; at += kStride)
        op.StoreCodes(&op.codes[expert][row][at], load(at), range);
      if (team.rank() == 0) op.StoreScale(op.ScalesOf(expert, row), row == op.input.rows - 1, run, range);
    });
  }
};

#ifdef __CUDACC__

// The same for 16-bit rows in runs of 128. A part is the runs that a warp has in flight.
template <typename T, bool kIsGated>
struct QuantizeUsualRuns {
  static constexpr int kThreads = kItemBlockThreads, kBlocksPerSm = kIsGated ? 6 : 9;
  static constexpr int kWarpColumns = kWarp * kCodePiece, kPartColumns = kRunsInFlight * kWarpColumns;
  BlockQuant op;
  uint32_t items;

  FD_DEVICE void Run() const {
    TriggerDependentLaunch();
    const uint32_t item = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    if (item >= items) return;
    op.ForRowsOf(item, [&](int expert, int64_t row, int part) {
      const int64_t line = expert * op.input.rows + row;
      const uint32_t width = op.codes.width, first = part * kPartColumns + lane * kCodePiece;
      const T* const from = op.input.Flat<const T>()[line].data;
      Piece<T, kCodePiece> pieces[kRunsInFlight], ups[kRunsInFlight];
      FD_UNROLL
      for (int i = 0; i < kRunsInFlight; ++i) {
        const T* const own = from + Min(first + i * kWarpColumns, width - kCodePiece);
        pieces[i] = LoadPiece<kCodePiece>(own);
        if constexpr (kIsGated) ups[i] = LoadPiece<kCodePiece>(own + width);
      }
      Float8* const codes = op.codes.data + line * width + first;
      // Lane i of a run's lanes stores the scale of their i-th.
      float own_range = 0;
      FD_UNROLL
      for (int i = 0; i < kRunsInFlight; ++i) {
        const auto numbers = kIsGated ? op.Gated(pieces[i], ups[i]) : ToFloats(pieces[i]);
        float largest = LargestMagnitude(numbers);
        FD_UNROLL
        for (int gap = 1; gap < kLanesPerRun; gap *= 2)
          largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, gap));
        const float range = op.RangeOf(largest);
        if (first + i * kWarpColumns < width) op.StoreCodes(codes + i * kWarpColumns, numbers, range);
        if (lane % kLanesPerRun == i) own_range = range;
      }
      const uint32_t run = (first + lane % kLanesPerRun * kWarpColumns) / BlockQuant::kUsualRun;
      if (lane % kLanesPerRun < kRunsInFlight && run < op.runs)
        op.StoreScale(op.ScalesOf(expert, row), row == op.input.rows - 1, run, own_range);
    });
  }
};

template <typename T, bool kIsGated>
void LaunchUsualRuns(const Device& device, BlockQuant op) {
  using Body = QuantizeUsualRuns<T, kIsGated>;
  const uint32_t items = op.PlanItems("input", CeilDiv(op.width(), Body::kPartColumns), kWarp);
  Launch(device, {CeilDiv(items, Body::kThreads / kWarp)}, Body{op, items});
}

#endif

}  // namespace

void BlockQuant::Prepare() {
  runs = CeilDiv(width(), block_size);
  const int64_t stride = ColumnStride();
  expert_step = scales.width * stride;
  row_step = stride ? 1 : scales.width;
  column_step = stride ? stride : 1;
  exponent_margin = is_gated ? 0 : 5e-7f;
  range_factor = IntegerVariable("PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE", 0) != 0 ? 7 : 1;
}

void BlockQuant::Run(const Device& device) const {
  if (!codes.data) return;
  BlockQuant op = *this;
  op.Prepare();
  const bool are_wide =
      StartsAligned(input.data) && width() % kCodePiece == 0 && block_size % kCodePiece == 0;
#ifdef __CUDACC__
  if (device.is_gpu() && are_wide && input.dtype != DType::kFloat32 && block_size == kUsualRun &&
      width() < 1 << 30) {
    const auto launch = [&](auto zero) {
      is_gated ? LaunchUsualRuns<decltype(zero), true>(device, op)
               : LaunchUsualRuns<decltype(zero), false>(device, op);
    };
    return input.dtype == DType::kFloat16 ? launch(Half{}) : launch(BFloat16{});
  }
#endif
  const int64_t items = op.PlanItems("input", CeilDiv(width(), block_size), kLanesPerRun);
  DispatchPieces<kCodePiece>(input.dtype, are_wide, [&](auto zero, auto piece) {
    ForEachInTeams<kLanesPerRun>(device, items, 32 * Min(block_size, width()),
                                 QuantizeRuns<decltype(zero), piece()>{op});
  });
}

void QuantizeRunsOfTokens(const Device& device, const Rows<const AnyFloat>& x, int run, Float8* codes,
                          float* scales) {
  BlockQuant op{};
  op.input = {{x.data, 1, x.count, x.width}, x.dtype};
  op.block_size = run;
  op.codes = {{codes, 1, x.count, x.width}};
  op.scales = {{reinterpret_cast<AnyScale*>(scales), 1, x.count, CeilDiv(x.width, run)}};
  op.Run(device);
}

namespace {

void DeclareBlocks(Declare<BlockQuant>& op) {
  op.Arg("block_size", &BlockQuant::block_size, "", "The channels of a run. The last may have fewer.")
      .Range(1, INT32_MAX)
      .Size("R", &BlockQuant::ScaleColumns);
}

void DeclareScales(Declare<BlockQuant>& op) {
  op.DTypeFrom(&BlockQuant::ScaleDType).ColumnStrideFrom(&BlockQuant::ColumnStride);
}

void DeclareUe8m0(Declare<BlockQuant>& op) {
  op.Doc("It has one more option.").Arg("use_ue8m0", &BlockQuant::use_ue8m0, "", kUe8m0Meaning);
}

PD_BUILD_STATIC_OP(per_token_quant, BlockQuant)
    .Doc(R"(Quantise to fp8, with a scale for each token and run of channels.

With a the run's largest magnitude, and at least 1e-10, a code is `fp8(x * 448 / a)` and the scale `a / 448`. If
`PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE` is not 0, a is first multiplied by 7. NaN stays NaN, and does not affect a.)")
    .Arg("input", &BlockQuant::input, "[T, H]")
    .With(DeclareBlocks)
    .Result("codes", &BlockQuant::codes, "[T, H]")
    .Result("scales", &BlockQuant::scales, "[T, R]", "R is the number of runs.")
    .DTypeFrom(&BlockQuant::ScaleDType);
FD_BUILD_FORM(per_token_quant, ue8m0).With(DeclareUe8m0);

FD_BUILD_OP_LIKE(per_token_quant_padding, per_token_quant)
    .Doc("Like `per_token_quant`, with the scales laid out for DeepGEMM.")
    .Sets(&BlockQuant::is_padded)
    .Size("P", &BlockQuant::ScaleRows)
    .Result("scales", &BlockQuant::scales, "[P, R]",
            "P is T rounded up to 4, and the strides are (1, P). The added rows are zeros.")
    .With(DeclareScales);
FD_BUILD_FORM(per_token_quant_padding, ue8m0).With(DeclareUe8m0);

constexpr char kMaskedScalesMeaning[] = "The strides are (R C, 1, C).";

PD_BUILD_STATIC_OP(masked_per_token_quant, BlockQuant)
    .Doc("Apply `per_token_quant` to the rows that each expert has.")
    .Arg("input", &BlockQuant::input, "[E, C, H]")
    .Arg("recv_expert_count", &BlockQuant::counts, "[E]", kCountsMeaning)
    .With(DeclareBlocks)
    .Result("codes", &BlockQuant::codes, "[E, C, H]")
    .Result("scales", &BlockQuant::scales, "[E, C, R]", kMaskedScalesMeaning)
    .With(DeclareScales);

PD_BUILD_STATIC_OP(fused_mask_swiglu_fp8_quant, BlockQuant)
    .Doc(
        "Apply `group_swiglu_with_masked` and then `masked_per_token_quant`, in one pass and with the same "
        "bits.")
    .Arg("input", &BlockQuant::input, "[E, C, G]")
    .Arg("token_nums_per_expert", &BlockQuant::counts, "[E]", kCountsMeaning)
    .With(DeclareBlocks)
    .Sets(&BlockQuant::is_gated)
    .Size("I", &BlockQuant::CodeColumns)
    .Result("codes", &BlockQuant::codes, "[E, C, I]", "I is G / 2.")
    .Result("scales", &BlockQuant::scales, "[E, C, R]", kMaskedScalesMeaning)
    .With(DeclareScales);
FD_BUILD_FORM(fused_mask_swiglu_fp8_quant, ue8m0)
    .Doc("It has one more option. With that, C is rounded up to 4 in the scales' strides.")
    .Arg("use_ue8m0", &BlockQuant::use_ue8m0, "", "As in `per_token_quant`, but without adding 5e-7.");

}  // namespace
}  // namespace fd
