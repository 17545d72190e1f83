// Routing, and the copy of each token to its experts' rows.
#include <cfloat>

#include "experts/placement.h"
#include "primitives/copy_rows.h"
#include "primitives/float8.h"
#include "runtime/collectives.h"

namespace fd {
namespace {

struct GatherPlan {
  struct Run {
    int64_t row, rows = 1;
  };
  const char* from;
  const int32_t* token_of_row;
  char* to;
  int64_t from_stride, row_bytes;

  template <typename Team>
  FD_HD Run Locate(const Team&, int64_t row, bool) const {
    return {row};
  }
  FD_HD RowMove Move(const Run& run, int64_t) const {
    return {to + run.row * row_bytes, from + token_of_row[run.row] * from_stride};
  }
};

// An item is a sorted row.
struct QuantizeRows {
  static constexpr float kLargestInt8 = 127, kDynamicFp8Range = 440;
  Rows<const AnyFloat> tokens;
  const int32_t *token_of_row, *expert_of_row;
  Span<const float> expert_scales;
  Rows<int8_t> codes;
  float* largest_of_row;  // Without the experts' scales.
  float least_range;
  bool is_int8;

  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t row) const {
    const T* const from = tokens.As<const T>()[token_of_row[row]].data;
    const int64_t first = team.rank() * kWidth, stride = Team::kSize * kWidth;
    float factor = is_int8 ? kLargestInt8 : kLargestFp8;
    if (expert_scales.given) {
      factor *= expert_scales[expert_of_row[row]];
    } else {
      float largest = least_range;
      for (int64_t at = first; at < codes.width; at += stride)
        largest = LargestMagnitude(LoadFloats<kWidth>(from + at), largest);
      largest = team.Reduce(largest, Larger{});
      if (team.rank() == 0) largest_of_row[row] = largest;
      // FastDeploy's factor is infinite for a row of zeros or tiny numbers.
      factor = Min(kDynamicFp8Range / largest, FLT_MAX);
    }
    for (int64_t at = first; at < codes.width; at += stride) {
      auto numbers = LoadFloats<kWidth>(from + at);
      FD_UNROLL
      for (float& number : numbers.at) number *= factor;
      if (!is_int8) {
        StoreFloat8(reinterpret_cast<Float8*>(&codes[row][at]), numbers);
        continue;
      }
      Piece<int8_t, kWidth> wholes;
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const float number = numbers.at[j];
        wholes.at[j] = number == number ? roundf(Max(Min(number, float{kLargestInt8}), -kLargestInt8)) : 0;
      }
      StorePiece(&codes[row][at], wholes);
    }
  }
};

// The results of one number each, which later releases have added.
struct Summarize {
  Span<const int64_t> ends;
  Span<int64_t> most_rows;
  Span<float> unused_scale;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    int64_t most = 0;
    for (int64_t expert = team.rank(); expert < ends.size; expert += Team::kSize)
      most = Max(most, ends[expert] - ends.Get(expert - 1, 0));
    most = team.Reduce(most, Larger{});
    if (team.rank() != 0) return;
    most_rows.Set(0, most);
    unused_scale.Set(0, 1);
  }
};

struct Dispatch : SoftmaxChoice {
  Rows<const AnyFloat> input;
  Span<const float> expert_scales;
  bool groups_experts, has_least_range;
  std::string_view quant_type;
  Rows<DTypeVariable<1, int8_t, float, Half, BFloat16, Float8>> sorted;
  Span<int64_t> ends, most_rows;
  Rows<int32_t> row_of_choice, ids;
  Span<int32_t> expert_of_row;
  Span<float> largest_of_row;

  DType SortedDType() const {
    return quant_type == "w4a8" ? DType::kInt8 : quant_type == "w4afp8" ? DType::kFloat8 : input.dtype;
  }
  bool finds_scales() const { return quant_type == "w4afp8" && !expert_scales.given; }

  int64_t SortedRows(const Device&) const {
    CheckChoices("gating_output", experts(), "moe_topk", top_k);
    CheckSortedCount("input", Min(input.count, INT32_MAX + int64_t{1}) * top_k);
    if (groups_experts) throw ArgumentError("group_moe", "False", "True");
    return input.count * top_k;
  }
  int64_t Scales(const Device& device) const { return finds_scales() ? SortedRows(device) : 1; }

  void Run(const Device& device) const {
    const bool quantizes = sorted.dtype != input.dtype;
    if (quantizes && !expert_scales.given && !(finds_scales() && largest_of_row.given))
      throw ArgumentError("w4a8_in_scale", "a tensor, since 'moe_quant_type' is " + std::string(quant_type),
                          "None");
    ChooseExperts(device, *this, ids.data);
    Placement placement{row_of_choice, device.Scratch<int32_t>(sorted.count).data, expert_of_row, ends};
    placement.Sort(device, ids.data, experts());
    if (largest_of_row.given) {
      const Span<float> unused_scale = finds_scales() ? Span<float>{} : largest_of_row;
      ForEachInTeams<32>(device, 1, 0, Summarize{ends.As<const int64_t>(), most_rows, unused_scale});
    }
    if (!quantizes) return GatherRows(device, input, placement.token_of_row, sorted.data, sorted.count);
    const QuantizeRows job{input,
                           placement.token_of_row,
                           expert_of_row.data,
                           expert_scales,
                           sorted.As<int8_t>(),
                           largest_of_row.data,
                           has_least_range ? 1e-4f : 0,
                           sorted.dtype == DType::kInt8};
    DispatchPieces<kCodePiece>(input.dtype, HaveWidePieces(input) && input.width % kCodePiece == 0,
                               [&](auto zero, auto width) {
                                 ForEachInTeams<128>(device, sorted.count, 32 * input.width,
                                                     Typed<QuantizeRows, decltype(zero), width()>{job});
                               });
  }
};

PD_BUILD_STATIC_OP(moe_expert_dispatch, Dispatch)
    .Doc(
        R"(Choose each token's experts as `moe_topk_select` does, without normalising, and copy it to a row for each.

The rows are sorted by expert, and then by token.)")
    .Arg("input", &Dispatch::input, "[T, H]")
    .Arg("gating_output", &Dispatch::logits, "[T, E]")
    .Arg("gating_correction_bias", &Dispatch::bias, "[1?, E]")
    .OrNone()
    .Arg("w4a8_in_scale", &Dispatch::expert_scales, "[1?, E]", "Each expert's s.")
    .OrNone()
    .Arg("moe_topk", &Dispatch::top_k, "K")
    .Range(1)
    .Arg("group_moe", &Dispatch::groups_experts, "", "It must be False.")
    .Arg("moe_quant_type", &Dispatch::quant_type, "",
         "`w4a8` gives int8 rows of `127 s x`, with ties away from zero, and `w4afp8` fp8 rows of `448 s x`. "
         "Any other gives copies.")
    .Arg("topk_only_mode", &Dispatch::skips_softmax, "", "`gating_output` has the weights themselves.")
    .Size("R", &Dispatch::SortedRows)
    .Result("permute_input", &Dispatch::sorted, "[R, H]", "R is T K.")
    .DTypeFrom(&Dispatch::SortedDType)
    .Result("tokens_expert_prefix_sum", &Dispatch::ends, "[E]", "Where each expert's rows end.")
    .Result("permute_indices_per_token", &Dispatch::row_of_choice, "[K, T]", "The row of each choice.")
    .Result("topk_weight", &Dispatch::weights, "[T, K]")
    .Result("topk_idx", &Dispatch::ids, "[T, K]")
    .Result("expert_idx_per_token", &Dispatch::expert_of_row, "[R]", "The expert of each row.");

FD_BUILD_FORM(moe_expert_dispatch, dequant_scale)
    .Doc("It has a seventh result, and `w4afp8` needs no scales.")
    .Size("M", &Dispatch::Scales)
    .Result(
        "dequant_scale", &Dispatch::largest_of_row, "[M]",
        "For `w4afp8` without scales, each row's largest magnitude m. The codes are then of `(440 / m) x`. "
        "Otherwise [1.0].");
FD_BUILD_FORM_LIKE(moe_expert_dispatch, max_tokens, dequant_scale)
    .Doc("It has an eighth result, and m is at least 1e-4.")
    .Sets(&Dispatch::has_least_range)
    .Result("max_tokens_per_expert", &Dispatch::most_rows, "[1]", "The most rows that one expert has.");

}  // namespace

void GatherRows(const Device& device, const Rows<const AnyFloat>& tokens, const int32_t* token_of_row,
                void* to, int64_t rows) {
  const int64_t size = SizeOf(tokens.dtype), row_bytes = tokens.width * size;
  if (row_bytes == 0) return;
  CopyRows(device, rows, rows, row_bytes,
           GatherPlan{reinterpret_cast<const char*>(tokens.data), token_of_row, static_cast<char*>(to),
                      tokens.stride * size, row_bytes});
}

}  // namespace fd
