// Selecting the hidden states that the draft (MTP) model reads next.
#include "primitives/batch_flag.h"
#include "primitives/copy_rows.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

// Where a slot's rows go in the result and where they come from. Only `available` of them exist.
struct SlotRows {
  int64_t to, from, available;
};

// A slot owns the next `owned` rows of the input, and the result gets `kept` of them.
struct RowCounts {
  int64_t owned, kept;
  FD_HD RowCounts operator+(const RowCounts& other) const { return {owned + other.owned, kept + other.kept}; }
};

struct AcceptedRows {
  Rows<const AnyFloat> input;
  Span<const int32_t> this_time, encoder, accept_num, target_this_time;
  int64_t unused;

  FD_HD RowCounts CountsOf(int64_t slot) const {
    const int64_t prefill = encoder[slot], verified = Max(target_this_time.Get(slot, 0), 0);
    const int64_t accepted = Max(accept_num[slot], 0);
    const bool runs = this_time[slot] != 0;
    return prefill > 0 ? RowCounts{prefill, Min(prefill, input.count)}
                       : RowCounts{verified, runs ? Min(accepted, input.count) : 0};
  }
};

// Fills `plan`, and an entry past the slots whose `to` is the number of rows kept.
struct PlanRows {
  AcceptedRows rule;
  Span<SlotRows> plan;
  Span<int32_t> reported;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const int64_t slots = plan.size - 1;
    const auto counts = [&](int64_t slot) { return rule.CountsOf(slot); };
    const RowCounts total = ScanEach(team, slots, counts, [&](int64_t slot, RowCounts before, RowCounts own) {
      plan[slot] = {before.kept, before.owned, own.owned};
    });
    if (team.rank() != 0) return;
    plan[slots] = {total.kept, 0, 0};
    reported.Set(0, Min(total.kept, rule.input.count));
  }
};

constexpr int64_t kMissingRow = -1, kPadding = -2;

// Finds the input row for each row of the result. Inside the copy, this search's loads would queue behind the
// copy's.
struct FindSources {
  Span<const SlotRows> plan;
  Span<int64_t> sources;

  FD_HD void operator()(int64_t row) const {
    int64_t slot = 0;
    for (int64_t span = plan.size; span > 1; span -= span / 2) {
      if (plan[slot + span / 2].to <= row) slot += span / 2;
    }
    const SlotRows own = plan[slot];
    sources[row] = slot + 1 == plan.size          ? kPadding
                   : row - own.to < own.available ? own.from + row - own.to
                                                  : kMissingRow;
  }
};

// Copies by row of the result, so that a long prefill is spread like any other rows.
struct CopyPlanned {
  Span<const int64_t> sources;
  Rows<const AnyFloat> input;
  Rows<AnyFloat> output;
  // A copy can fill a row only with 16-bit words, so float32 takes its missing rows from here.
  Span<float> minus_ones;

  struct RowRun {
    int64_t rows, to, from;
  };

  FD_HD void operator()(int64_t column) const { minus_ones[column] = -1; }

  template <typename Team>
  FD_HD RowRun Locate(const Team&, int64_t row, bool) const {
    return {sources[row] != kPadding, row, sources[row]};
  }

  FD_HD RowMove Move(const RowRun& run, int64_t) const {
    constexpr uint16_t kMinusOneHalf = 0xbc00, kMinusOneBFloat16 = 0xbf80;
    const void* const from = RowOrNull(input, run.from);
    return {RowOrNull(output, run.to), from ? from : minus_ones.data,
            input.dtype == DType::kFloat16 ? kMinusOneHalf : kMinusOneBFloat16};
  }

  void Copy(const Device& device, int64_t rows) {
    if (rows > 0 && input.dtype == DType::kFloat32) {
      minus_ones = device.Scratch<float>(input.width);
      ForEach(device, input.width, *this);
    }
    CopyRows(device, rows, rows, output.width * SizeOf(output.dtype), *this);
  }
};

struct SelectAccepted : AcceptedRows {
  Rows<AnyFloat> output;
  Span<int32_t> output_rows;
  bool is_padded;
  mutable Span<SlotRows> plan;  // RowCount makes it first if the result's size depends on it.

  void Plan(const Device& device) const {
    plan = device.Scratch<SlotRows>(this_time.size + 1);
    WithWholeBatch(device, this_time.size, PlanRows{*this, plan, output_rows});
  }

  int64_t RowCount(const Device& device) const {
    if (is_padded) return input.count;
    device.CheckCanWait("seq_lens_this_time");
    Plan(device);
    return device.Read("seq_lens_this_time", Cell<int64_t>{&plan[plan.size - 1].to, device.is_gpu()});
  }

  void Run(const Device& device) const {
    if (is_padded) Plan(device);
    const int64_t rows = Min(output.count, this_time.size * input.count);
    const Span<int64_t> sources = device.Scratch<int64_t>(rows);
    ForEach(device, rows, FindSources{plan.As<const SlotRows>(), sources});
    CopyPlanned{sources.As<const int64_t>(), input, output, {}}.Copy(device, rows);
  }
};

// A slot keeps at most one row, so the scan finds the sources itself.
struct SelectLast {
  Rows<const AnyFloat> input;
  Span<const int32_t> last_this_time, this_time, encoder;
  Span<const int64_t> step_idx;
  Rows<AnyFloat> output;
  Span<int32_t> output_rows;
  bool is_padded;
  mutable Span<int64_t> sources;  // An entry past the slots has the number of rows kept.

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int64_t slots = this_time.size;
    for (int64_t slot = team.rank() + Team::kSize; slot < slots; slot += Team::kSize) {
      last_this_time.Prefetch(slot);
      this_time.Prefetch(slot);
      step_idx.Prefetch(slot);
      encoder.Prefetch(slot);
    }
    const auto counts = [&](int64_t slot) {
      const int64_t fed = Max(last_this_time[slot], 0);
      const bool runs = this_time[slot] > 0;
      const bool prefilled = encoder.given ? encoder[slot] > 0 : step_idx[slot] == 1;
      return RowCounts{prefilled ? runs || fed > 0 : fed, runs};
    };
    const RowCounts total = ScanEach(team, slots, counts, [&](int64_t, RowCounts before, RowCounts own) {
      if (own.kept) sources[before.kept] = own.owned > 0 ? before.owned + own.owned - 1 : kMissingRow;
    });
    for (int64_t row = total.kept + team.rank(); row < slots; row += Team::kSize) sources[row] = kPadding;
    if (team.rank() != 0) return;
    sources[slots] = total.kept;
    output_rows.Set(0, Min(total.kept, input.count));
  }

  void Plan(const Device& device) const {
    sources = device.Scratch<int64_t>(this_time.size + 1);
    WithWholeBatch(device, this_time.size, *this);
  }

  int64_t RowCount(const Device& device) const {
    if (is_padded) return input.count;
    device.CheckCanWait("seq_lens_this_time");
    Plan(device);
    return device.Read("seq_lens_this_time", Cell<int64_t>{&sources[this_time.size], device.is_gpu()});
  }

  void Run(const Device& device) const {
    if (is_padded) Plan(device);
    const int64_t rows = Min(output.count, this_time.size);
    CopyPlanned{sources.As<const int64_t>(), input, output, {}}.Copy(device, rows);
  }
};

constexpr char kPaddedDoc[] = "It never waits for the GPU, and also returns how many rows it wrote.";
constexpr char kPaddedMeaning[] = "Rows from `output_token_num` on are uninitialised.";

PD_BUILD_STATIC_OP(eagle_get_hidden_states, SelectAccepted)
    .Doc(R"(Select the target model's hidden states that the draft model reads.

Slots own consecutive rows of `input`: a prefilling slot `seq_lens_encoder`, and any other
`base_model_seq_lens_this_time`. A prefilling slot keeps all, an empty one none, and any other its first
`accept_nums`. A row that the slot or `input` lacks is filled with -1, and no slot keeps more than T.
Counting the M rows waits for the stream.)")
    .Arg("input", &SelectAccepted::input, "[T, H]")
    .Arg("seq_lens_this_time", &SelectAccepted::this_time, "[B]", "The draft model's.")
    .Arg("seq_lens_encoder", &SelectAccepted::encoder, "[>=B]", "The draft model's.")
    .Ignores("seq_lens_decoder")
    .Ignores("stop_flags")
    .Arg("accept_nums", &SelectAccepted::accept_num, "[>=B]")
    .Arg("base_model_seq_lens_this_time", &SelectAccepted::target_this_time, "[N]",
         "Slots past its end count as 0.")
    .Ignores("base_model_seq_lens_encoder")
    .Arg("actual_draft_token_num", &SelectAccepted::unused, "", "Not read.")
    .Size("M", &SelectAccepted::RowCount)
    .Result("out", &SelectAccepted::output, "[M, H]");

FD_BUILD_FORM(eagle_get_hidden_states, padded)
    .Doc(kPaddedDoc)
    .Sets(&SelectAccepted::is_padded)
    .Result("out", &SelectAccepted::output, "[T, H]", kPaddedMeaning)
    .Result("output_token_num", &SelectAccepted::output_rows, "[1]");

PD_BUILD_STATIC_OP(eagle_get_self_hidden_states, SelectLast)
    .Doc(R"(Select each running slot's last hidden state of the draft model, for its next substep.

Slots own consecutive rows of `input`: `last_seq_lens_this_time` each, but one at `step_idx` 1, which stands for
a prefill. A row that the slot or `input` lacks is filled with -1. Counting the M rows waits for the stream.)")
    .Arg("input", &SelectLast::input, "[T, H]", "From `rebuild_padding`.")
    .Arg("last_seq_lens_this_time", &SelectLast::last_this_time, "[>=B]", "From before `draft_model_update`.")
    .Arg("seq_lens_this_time", &SelectLast::this_time, "[B]", "From after it.")
    .Arg("step_idx", &SelectLast::step_idx, "[>=B]", "From after it.")
    .Size("M", &SelectLast::RowCount)
    .Result("out", &SelectLast::output, "[M, H]");

FD_BUILD_FORM(eagle_get_self_hidden_states, padded)
    .Doc(kPaddedDoc)
    .Arg("seq_lens_encoder", &SelectLast::encoder, "[>=B]", "Above 0 for a slot that prefilled.")
    .InPlaceOf("step_idx")
    .Sets(&SelectLast::is_padded)
    .Result("out", &SelectLast::output, "[T, H]", kPaddedMeaning)
    .Result("output_token_num", &SelectLast::output_rows, "[1]");

// Row i of the result is the last of the i-th run that is not empty.
struct GatherLastRows {
  Rows<const AnyFloat> input;
  Span<const int32_t> this_time;
  Rows<AnyFloat> output;
  Span<int32_t> output_rows;
  Span<int64_t> sources;

  struct RowRun {
    int64_t rows, to, from;
  };

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const auto counts = [&](int64_t slot) { return RowCounts{Max(this_time[slot], 0), this_time[slot] > 0}; };
    const RowCounts total =
        ScanEach(team, this_time.size, counts, [&](int64_t, RowCounts before, RowCounts own) {
          if (own.kept) sources[before.kept] = before.owned + own.owned - 1;
        });
    for (int64_t row = total.kept + team.rank(); row < sources.size; row += Team::kSize)
      sources[row] = kMissingRow;
    if (team.rank() == 0) output_rows[0] = total.kept;
  }

  template <typename Team>
  FD_HD RowRun Locate(const Team&, int64_t row, bool) const {
    return {1, row, sources[row]};
  }

  FD_HD RowMove Move(const RowRun& run, int64_t) const {
    return {RowOrNull(output, run.to), RowOrNull(input, run.from)};
  }

  void Run(const Device& device) const {
    GatherLastRows op = *this;
    op.sources = device.Scratch<int64_t>(output.count);
    WithWholeBatch(device, this_time.size, op);
    CopyRows(device, output.count, output.count, output.width * SizeOf(output.dtype), op);
  }
};

PD_BUILD_STATIC_OP(eagle_gather_hidden_states, GatherLastRows)
    .Doc(R"(Pack the last hidden state of each slot that feeds tokens, without waiting for the GPU.

Slots own consecutive rows of `input`, `seq_lens_this_time` each. The rows past the count are zeros, and so is a
row that `input` lacks.)")
    .Arg("input", &GatherLastRows::input, "[T, H]")
    .Ignores("cu_seqlens_q")
    .Arg("seq_lens_this_time", &GatherLastRows::this_time, "[B]")
    .Ignores("seq_lens_decoder")
    .Ignores("seq_lens_encoder")
    .Ignores("batch_id_per_token_output")
    .Ignores("cu_seqlens_q_output")
    .Ignores("real_output_token_num")
    .Result("out", &GatherLastRows::output, "[B, H]")
    .Result("output_token_num", &GatherLastRows::output_rows, "[1]", "The slots that feed tokens.");

}  // namespace
}  // namespace fd
