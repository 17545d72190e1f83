// Gathers of the logits and tokens whose log-probabilities a speculative step reports.
#include "primitives/batch_flag.h"
#include "primitives/copy_rows.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "speculative/tuning.h"

namespace fd {
namespace {

// Limits a slot's run to the room before the next slot's, so that a bad count harms no neighbour.
FD_HD int64_t FitRun(int64_t count, Span<const int32_t> offsets, int64_t slot, int64_t capacity) {
  const int64_t start = offsets[slot], next = offsets[slot + 1];
  if (start < 0) return 0;
  return Min(count, (next >= start ? Min(next, capacity) : capacity) - start);
}

// Rows that slots read from the draft model's logits, and rows that they write.
struct GatheredRows {
  int64_t read, written;
  FD_HD GatheredRows operator+(const GatheredRows& other) const {
    return {read + other.read, written + other.written};
  }
};

struct GatherDraftLogits {
  Rows<float> draft_logits;
  Span<int32_t> next_token_num;
  Span<int32_t> batch_token_num;
  Span<int32_t> cu_next;
  Span<int32_t> cu_batch;
  Rows<const float> logits;
  Rows<const float> first_token_logits;
  Span<const int32_t> this_time;
  Span<const int32_t> encoder;
  bool planned;

  struct SlotRun {
    int64_t rows, slot;
    GatheredRows start;
    bool prefill;
  };

  FD_HD GatheredRows Counts(int64_t slot) const {
    const int64_t tokens = Max(this_time[slot], 0);
    return encoder[slot] > 0 ? GatheredRows{1, 2} : GatheredRows{tokens, tokens};
  }

  FD_HD void Record(int64_t slot, GatheredRows before, GatheredRows own) const {
    next_token_num[slot] = own.read;
    batch_token_num[slot] = own.written;
    cu_next[slot + 1] = SaturateToInt32(before.read + own.read);
    cu_batch[slot + 1] = SaturateToInt32(before.written + own.written);
  }

  // Plans all slots at once.
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    ScanEach(
        team, this_time.size, [&](int64_t slot) { return Counts(slot); },
        [&](int64_t slot, GatheredRows before, GatheredRows own) { Record(slot, before, own); });
  }

  template <typename Team>
  FD_HD SlotRun Locate(const Team& team, int64_t slot, bool first_piece) const {
    const GatheredRows own = Counts(slot);
    const bool prefill = encoder[slot] > 0, recorded = planned || slot == 0;
    const GatheredRows start = recorded
                                   ? GatheredRows{cu_next[slot], cu_batch[slot]}
                                   : SumEach(team, slot, [&](int64_t earlier) { return Counts(earlier); });
    if (!planned && first_piece && team.rank() == 0) Record(slot, slot == 0 ? GatheredRows{} : start, own);
    const int64_t room = start.written < 0 ? 0 : draft_logits.count - start.written;
    return {Min(own.written, room), slot, start, prefill};
  }

  FD_HD RowMove Move(const SlotRun& run, int64_t row) const {
    const float* from = run.prefill && row == 0 ? RowOrNull(first_token_logits, run.slot)
                                                : RowOrNull(logits, run.start.read + row - run.prefill);
    return MoveIfBothExist(RowOrNull(draft_logits, run.start.written + row), from);
  }

  void Run(const Device& device) const {
    GatherDraftLogits gather = *this;
    gather.planned = !device.is_gpu() || this_time.size > kMostSelfPlannedSlots;
    if (gather.planned) ForEachInTeams<512>(device, 1, 0, gather);
    const int64_t expected_rows = Min(draft_logits.count, Max(logits.count, 2 * this_time.size));
    CopyRows(device, this_time.size, expected_rows, logits.width * sizeof(float), gather);
  }
};

PD_BUILD_STATIC_OP(speculate_get_logits, GatherDraftLogits)
    .Doc(R"(Gather the draft model's logits, slot after slot, and record where each slot's rows are.

A prefilling slot (`seq_lens_encoder > 0`) contributes its row of `first_token_logits` and then its one row
of `logits`. Any other slot contributes its `seq_lens_this_time` rows of `logits`. Rows that fall outside
`logits` or `draft_logits` are skipped.)")
    .Arg("draft_logits", &GatherDraftLogits::draft_logits, "[N, V]")
    .Arg("next_token_num", &GatherDraftLogits::next_token_num, "[>=B]", "The rows that each slot reads.")
    .Arg("batch_token_num", &GatherDraftLogits::batch_token_num, "[>=B]", "The rows that each slot writes.")
    .Arg("cu_next_token_offset", &GatherDraftLogits::cu_next, "[>=B+1]",
         "The running sum of `next_token_num`. Entry 0 is not written; keep it 0.")
    .Arg("cu_batch_token_offset", &GatherDraftLogits::cu_batch, "[>=B+1]", "The same for `batch_token_num`.")
    .Arg("logits", &GatherDraftLogits::logits, "[R, V]")
    .Arg("first_token_logits", &GatherDraftLogits::first_token_logits, "[>=B, V]", "By slot.")
    .Arg("seq_lens_this_time", &GatherDraftLogits::this_time, "[B]")
    .Arg("seq_lens_encoder", &GatherDraftLogits::encoder, "[>=B]");

struct GatherDraftTokens {
  Span<int64_t> token_ids;
  Rows<const int64_t> accept_tokens;
  Span<const int64_t> next_tokens;
  Span<const int32_t> cu_next;
  Span<const int32_t> cu_batch;
  Span<const int32_t> this_time;
  Span<const int32_t> encoder;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const bool prefill = encoder[slot] != 0;
    const int64_t tokens = this_time[slot], from = int64_t{cu_next[slot]} - prefill, to = cu_batch[slot];
    const int64_t count = FitRun(prefill ? 2 : tokens, cu_batch, slot, token_ids.size);
    for (int64_t i = team.rank(); i < count; i += Team::kSize) {
      const bool first_token = prefill && i == 0;
      const Span<const int64_t> source = first_token ? accept_tokens[slot] : next_tokens;
      const int64_t index = first_token ? 0 : from + i;
      if (InRange(index, source.size)) token_ids[to + i] = source[index];
    }
  }

  void Run(const Device& device) const {
    const int64_t mean_run = next_tokens.size / Max(this_time.size, 1);
    ForEachRow(device, this_time.size, mean_run * sizeof(int64_t), *this);
  }
};

PD_BUILD_STATIC_OP(speculate_insert_first_token, GatherDraftTokens)
    .Doc(R"(Gather the tokens that go with the rows of `speculate_get_logits`, using its offsets.

A prefilling slot (`seq_lens_encoder != 0`) contributes `accept_tokens[b, 0]` and then its one entry of
`next_tokens`. Any other slot contributes its `seq_lens_this_time` entries. Entries that fall outside a
tensor, or into the next slot's run, are skipped.)")
    .Arg("token_ids", &GatherDraftTokens::token_ids, "[N]")
    .Arg("accept_tokens", &GatherDraftTokens::accept_tokens, "[>=B, D]")
    .Arg("next_tokens", &GatherDraftTokens::next_tokens, "[R]")
    .Arg("cu_next_token_offset", &GatherDraftTokens::cu_next, "[>=B+1]", "Where each slot reads.")
    .Arg("cu_batch_token_offset", &GatherDraftTokens::cu_batch, "[>=B+1]", "Where each slot writes.")
    .Arg("seq_lens_this_time", &GatherDraftTokens::this_time, "[B]")
    .Arg("seq_lens_encoder", &GatherDraftTokens::encoder, "[>=B]");

struct GatherTargetLogits {
  Rows<float> target_logits;
  Rows<const float> logits;
  Span<const int32_t> cu_to;
  Span<const int32_t> cu_from;
  Span<const int32_t> this_time;
  Span<const int32_t> encoder;
  Span<const int32_t> accept_num;

  struct SlotRun {
    int64_t rows, to, from;
  };

  template <typename Team>
  FD_HD SlotRun Locate(const Team&, int64_t slot, bool) const {
    const int64_t accepted = accept_num[slot], rows = encoder[slot] > 0 ? Min(accepted, 1) : accepted;
    return {FitRun(rows, cu_to, slot, target_logits.count), cu_to[slot], cu_from[slot]};
  }

  FD_HD RowMove Move(const SlotRun& run, int64_t row) const {
    return MoveIfBothExist(RowOrNull(target_logits, run.to + row), RowOrNull(logits, run.from + row));
  }

  void Run(const Device& device) const {
    CopyRows(device, this_time.size, Min(target_logits.count, logits.count), logits.width * sizeof(float),
             *this);
  }
};

PD_BUILD_STATIC_OP(speculate_get_target_logits, GatherTargetLogits)
    .Doc(R"(Gather the target model's logits for the accepted tokens.

Each slot copies its first `accept_num` rows, and a prefilling slot (`seq_lens_encoder > 0`) at most one.
Rows that fall outside a tensor, or into the next slot's run, are skipped.)")
    .Arg("target_logits", &GatherTargetLogits::target_logits, "[N, V]")
    .Arg("logits", &GatherTargetLogits::logits, "[R, V]")
    .Arg("cu_batch_token_offset", &GatherTargetLogits::cu_to, "[>=B+1]",
         "Where each slot writes: the running sum of `accept_num`, from 0.")
    .Arg("ori_cu_batch_token_offset", &GatherTargetLogits::cu_from, "[>=B+1]", "Where each slot reads.")
    .Arg("seq_lens_this_time", &GatherTargetLogits::this_time, "[B]", "Gives B; not read.")
    .Arg("seq_lens_encoder", &GatherTargetLogits::encoder, "[>=B]")
    .Arg("accept_num", &GatherTargetLogits::accept_num, "[>=B]");

struct GatherAccepted {
  Span<int64_t> token_ids;
  Rows<float> target_logits;
  Rows<const float> logits;
  Span<int32_t> cu_to;
  Span<const int32_t> cu_from, this_time, accept_num;
  Rows<const int64_t> accept_tokens;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const auto count = [&](int64_t slot) -> int64_t {
      return Clamp(accept_num[slot], 0, accept_tokens.width);
    };
    ScanEach(team, this_time.size, count, [&](int64_t slot, int64_t before, int64_t own) {
      cu_to[slot + 1] = SaturateToInt32(before + own);
      CopyAt(token_ids, before, accept_tokens[slot].Part(0, own));
    });
    if (team.rank() == 0) cu_to[0] = 0;
  }

  template <typename Team>
  FD_HD GatherTargetLogits::SlotRun Locate(const Team&, int64_t slot, bool) const {
    return {FitRun(accept_num[slot], cu_to.As<const int32_t>(), slot, target_logits.count), cu_to[slot],
            cu_from[slot]};
  }

  FD_HD RowMove Move(const GatherTargetLogits::SlotRun& run, int64_t row) const {
    return MoveIfBothExist(RowOrNull(target_logits, run.to + row), RowOrNull(logits, run.from + row));
  }

  void Run(const Device& device) const {
    WithWholeBatch(device, this_time.size, *this);
    CopyRows(device, this_time.size, Min(target_logits.count, logits.count), logits.width * sizeof(float),
             *this);
  }
};

PD_BUILD_STATIC_OP(speculate_get_accept_tokens_and_logits, GatherAccepted)
    .Doc(R"(Pack each slot's accepted tokens and their rows of logits, without waiting for the GPU.

A count is limited to D. Tokens and rows that fall outside a tensor are skipped.)")
    .Arg("token_ids", &GatherAccepted::token_ids, "[M]")
    .Arg("target_logits", &GatherAccepted::target_logits, "[N, V]")
    .Arg("logits", &GatherAccepted::logits, "[R, V]")
    .Arg("cu_batch_token_offset", &GatherAccepted::cu_to, "[>=B+1]",
         "Becomes the running sum of `accept_num`, from 0.")
    .Arg("cu_seqlens_q_output", &GatherAccepted::cu_from, "[>=B]", "Each slot's first row.")
    .Arg("seq_lens_this_time", &GatherAccepted::this_time, "[B]", "Gives B; not read.")
    .Ignores("seq_lens_encoder")
    .Arg("accept_num", &GatherAccepted::accept_num, "[>=B]")
    .Arg("accept_tokens", &GatherAccepted::accept_tokens, "[>=B, D]");

}  // namespace
}  // namespace fd
