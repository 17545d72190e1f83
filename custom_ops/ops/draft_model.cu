// The state of the draft (MTP) model.
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct CountDrafts {
  Rows<const int64_t> draft_tokens;
  Span<int32_t> this_time;
  Span<const int32_t> encoder;
  Span<const bool> stop;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t slot) const {
    const Span<const int64_t> row = draft_tokens[slot];
    const bool stopped = stop[slot], prefilling = encoder[slot] != 0;
    if (prefilling && !stopped) return;
    const int64_t count =
        SumEach(team, stopped ? 0 : row.size, [&](int64_t i) { return int64_t{row[i] != -1}; });
    if (team.rank() == 0) this_time[slot] = SaturateToInt32(count);
  }

  void Run(const Device& device) const {
    ForEachRow(device, this_time.size, draft_tokens.width * sizeof(int64_t), *this);
  }
};

PD_BUILD_STATIC_OP(draft_model_postprocess, CountDrafts)
    .Doc(R"(Set how many tokens each slot feeds the target model next.

A stopped slot gets 0, a decoding slot the number of entries other than -1 in its whole row, and a
prefilling slot keeps its length.)")
    .Arg("base_model_draft_tokens", &CountDrafts::draft_tokens, "[>=B, D]")
    .Arg("base_model_seq_lens_this_time", &CountDrafts::this_time, "[B]")
    .Arg("base_model_seq_lens_encoder", &CountDrafts::encoder, "[>=B]", "Not 0 for a prefilling slot.")
    .Arg("base_model_stop_flags", &CountDrafts::stop, "[>=B]");

}  // namespace
}  // namespace fd
