// Experts' counts and padded lists of choices, for the grouped products of Triton and DeepGEMM.
#include "routing/sort_by_expert.h"

namespace fd {
namespace {

using AnyId = DTypeVariable<0, int32_t, int64_t>;

struct Choices {
  Span<const AnyId> ids;
  int64_t experts;

  // With a `lowest` of -1, that id is sorted too, as one more expert before the others.
  template <typename Output>
  void Sort(const Device& device, int block_rows, const Output& output, int lowest = 0) const {
    if (ids.dtype == DType::kInt32)
      return SortByExpert(device, ids.As<const int32_t>(), experts - lowest, block_rows, output, lowest);
    SortByExpert(device, ids.As<const int64_t>(), experts - lowest, block_rows, output, lowest);
  }
};

template <typename Op>
void DeclareChoices(Declare<Op>& op) {
  op.Arg("topk_ids", &Op::ids, "[A?, T?, K]", "An id that is no expert's, such as -1, is skipped.")
      .Arg("num_experts", &Op::experts, "E")
      .Range(1, kMostExperts);
}

struct AlignChoices : Choices {
  int64_t block_rows;
  bool lists_unrouted;
  Span<int32_t> sorted, expert_of_block, used;

  FD_HD int lowest_id() const { return lists_unrouted ? -1 : 0; }

  int64_t Length(const Device&) const {
    int64_t length = ids.size + (experts - lowest_id()) * (block_rows - 1);
    if (lists_unrouted && ids.size <= experts) length = ids.size * block_rows;
    CheckSortedCount("topk_ids", length);
    return length;
  }
  int64_t Blocks(const Device& device) const {
    return lists_unrouted ? CeilDiv(Length(device), block_rows) : Length(device) / block_rows;
  }

  FD_HD void Place(int choice, const ExpertRun& run, int rank) const {
    sorted[run.first_block * block_rows + rank] = choice;
  }

  template <typename Team>
  FD_HD void Close(const Team& team, const ExpertRun& run) const {
    const int64_t end_block = run.first_block + run.blocks;
    const int64_t end = run.is_last ? sorted.size : end_block * block_rows;
    for (int64_t i = run.first_block * block_rows + run.rows + team.rank(); i < end; i += Team::kSize)
      sorted[i] = ids.size;
    const int64_t last = run.is_last ? expert_of_block.size : end_block;
    for (int64_t i = run.first_block + team.rank(); i < last; i += Team::kSize)
      expert_of_block[i] = i < end_block ? run.expert + lowest_id() : 0;
    if (run.is_last && team.rank() == 0) used[0] = end_block * block_rows;
  }

  void Run(const Device& device) const { Sort(device, block_rows, *this, lowest_id()); }
};

void DeclareLaterLengths(Declare<AlignChoices>& op) {
  op.Doc(
        "Choices of -1 come first, in blocks of the expert -1. L is n m if n is at most E, and otherwise n + "
        "(E + 1)(m - 1). B is L / m, rounded up.")
      .Sets(&AlignChoices::lists_unrouted);
}

PD_BUILD_STATIC_OP(tritonmoe_preprocess, AlignChoices)
    .Doc("List each expert's choices in ascending order, in blocks of m that do not mix experts.")
    .With(DeclareChoices<AlignChoices>)
    .Arg("GEMM_BLOCK_SIZE_M", &AlignChoices::block_rows, "", "m.")
    .Range(1, 1 << 16)
    .Size("L", &AlignChoices::Length)
    .Size("B", &AlignChoices::Blocks)
    .Result("sorted_ids", &AlignChoices::sorted, "[L]",
            "Flat positions in `topk_ids`, padded with their number n. L is n + E (m - 1).")
    .Result("expert_ids", &AlignChoices::expert_of_block, "[B]",
            "Each used block's expert, and then 0. B is L // m.")
    .Result("num_tokens_post_pad", &AlignChoices::used, "[1]", "The length of the used blocks.");
FD_BUILD_FORM(tritonmoe_preprocess, later_lengths).With(DeclareLaterLengths);

FD_BUILD_OP_LIKE(tritonmoe_preprocess_func, tritonmoe_preprocess)
    .Doc("The name of `tritonmoe_preprocess` in FastDeploy's eager code.");
FD_BUILD_FORM(tritonmoe_preprocess_func, later_lengths).With(DeclareLaterLengths);

struct CountChoices : Choices {
  static constexpr int kBlockRows = 128;
  bool wants_sums;
  Rows<int32_t> counts;

  FD_HD void Place(int, const ExpertRun&, int) const {}

  template <typename Team>
  FD_HD void Close(const Team& team, const ExpertRun& run) const {
    if (team.rank() != 0) return;
    counts[0][run.expert] = run.rows;
    counts[1][run.expert] = run.blocks * kBlockRows;
    if (wants_sums) counts[2][run.expert] = (run.first_block + run.blocks) * kBlockRows;
  }

  int64_t ResultRows(const Device&) const { return wants_sums ? 3 : 2; }

  void Run(const Device& device) const {
    CheckSortedCount("topk_ids", ids.size + experts * kBlockRows);
    Sort(device, kBlockRows, *this);
  }
};

PD_BUILD_STATIC_OP(count_tokens_per_expert_func, CountChoices)
    .Doc("Count each expert's choices.")
    .With(DeclareChoices<CountChoices>)
    .Result("counts", &CountChoices::counts, "[2, E]", "The counts, and then the same rounded up to 128.");
FD_BUILD_FORM(count_tokens_per_expert_func, with_flag)
    .Doc("It has one more option.")
    .Arg("compute_padded_cumsum", &CountChoices::wants_sums, "", "Adds a third row.")
    .Size("N", &CountChoices::ResultRows)
    .Result("counts", &CountChoices::counts, "[N, E]", "The third row has the running sums of the second.");

}  // namespace
}  // namespace fd
