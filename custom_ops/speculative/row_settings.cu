// Repeating each slot's sampling settings for its rows of logits.
#include "primitives/ragged.h"
#include "primitives/ragged_at_offsets.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

// FastDeploy keeps its seeds below 2^63 - 2.
FD_HD int64_t AdvanceSeed(int64_t seed, int64_t by) {
  constexpr int64_t kModulus = INT64_MAX - 1;
  const auto reduced = [](int64_t value) -> uint64_t {
    return value % kModulus + (value % kModulus < 0 ? kModulus : 0);
  };
  return (reduced(seed) + reduced(by)) % kModulus;
}

struct RepeatSettings {
  static constexpr int64_t kSeedsPerRow = 4;
  Span<const float> top_p;
  Span<const int64_t> top_k;
  Span<int64_t> seeds;
  Span<const int32_t> this_time, first_rows;
  int64_t rows, increment;
  Span<float> row_top_p;
  Span<int64_t> row_top_k, row_seeds;

  FD_HD int64_t Start(int64_t slot) const { return first_rows[slot]; }
  FD_HD int64_t Length(int64_t slot) const { return Max(Start(slot + 1) - Start(slot), 0); }
  FD_HD void OnPosition(int64_t row, int64_t slot, int64_t index) const {
    Write(row, top_p[slot], top_k[slot], AdvanceSeed(seeds[slot], kSeedsPerRow * index));
  }
  FD_HD void OnUnowned(int64_t row) const { Write(row, 1, 0, 0); }
  FD_HD void OnSlot(int64_t, int64_t, int64_t) const {}
  FD_HD void OnTotal(int64_t) const {}
  FD_HD void Write(int64_t row, float p, int64_t k, int64_t seed) const {
    row_top_p[row] = p;
    row_top_k[row] = k;
    row_seeds[row] = seed;
  }

  FD_HD void operator()(int64_t slot) const { seeds[slot] = AdvanceSeed(seeds[slot], increment); }

  void Run(const Device& device) const {
    if (rows > 0) ForEachRaggedAtOffsets(device, this_time.size, rows, *this);
    ForEach(device, this_time.size, *this);
  }
};

PD_BUILD_STATIC_OP(build_sampling_params, RepeatSettings)
    .Doc(R"(Give each row of logits its slot's top-p and top-k and a seed, and advance the slots' seeds.

A slot's row j gets its seed plus 4j. Every slot below B then has the increment added. Both sums are modulo
2^63 - 2. A row that no slot covers gets 1, 0 and 0.)")
    .Arg("top_p", &RepeatSettings::top_p, "[>=B]")
    .Arg("top_k", &RepeatSettings::top_k, "[>=B]")
    .Arg("infer_seed", &RepeatSettings::seeds, "[>=B]")
    .Arg("seq_lens_this_time", &RepeatSettings::this_time, "[B]", "Gives B; not read.")
    .Arg("cu_seqlens_q_output", &RepeatSettings::first_rows, "[>=B+1]", "The running sum of rows, from 0.")
    .Arg("token_num_output_cpu", &RepeatSettings::rows, "R")
    .Range(0, INT32_MAX)
    .Arg("increment_value", &RepeatSettings::increment)
    .Result("top_p_padding", &RepeatSettings::row_top_p, "[R, 1]")
    .Result("top_k_padding", &RepeatSettings::row_top_k, "[R, 1]")
    .Result("topp_seed", &RepeatSettings::row_seeds, "[R, 1]");

template <typename T>
struct RepeatEntries {
  Span<const T> values;
  Span<const int32_t> counts;
  Span<T> repeated;
  T padding;

  FD_HD int64_t Length(int64_t slot) const { return Max(counts[slot], 0); }
  FD_HD void OnPosition(int64_t position, int64_t slot, int64_t) const { repeated[position] = values[slot]; }
  FD_HD void OnUnowned(int64_t position) const { repeated[position] = padding; }
  FD_HD void OnSlot(int64_t, int64_t, int64_t) const {}
  FD_HD void OnTotal(int64_t) const {}
};

struct RepeatSetting {
  using Setting = DTypeVariable<0, bool, int32_t, float>;
  Span<const Setting> values;
  Span<const int32_t> counts;
  int64_t size;
  Span<Setting> repeated;

  template <typename T>
  void Repeat(const Device& device, T padding) const {
    ForEachRagged(device, counts.size, size,
                  RepeatEntries<T>{values.As<const T>(), counts, repeated.As<T>(), padding});
  }

  void Run(const Device& device) const {
    if (values.dtype == DType::kBool) return Repeat(device, false);
    if (values.dtype == DType::kInt32) return Repeat(device, int32_t{1});
    Repeat(device, 1.f);
  }
};

PD_BUILD_STATIC_OP(build_sampling_params_logprob, RepeatSetting)
    .Doc(
        "Repeat each slot's setting for its accepted tokens. The result is cut at R, or padded with false or "
        "1.")
    .Arg("input_params", &RepeatSetting::values, "[>=B]")
    .Arg("token_num_per_batch", &RepeatSetting::counts, "[B]")
    .Arg("token_num_output_cpu", &RepeatSetting::size, "R")
    .Range(0, INT32_MAX)
    .Result("output_params", &RepeatSetting::repeated, "[R]");

}  // namespace
}  // namespace fd
