// Expert parallelism: a rank sorts the tokens that it has received by its own experts. An id of -1 is another
// rank's choice.
#include "experts/tuning.h"
#include "primitives/copy_rows.h"
#include "routing/sort_by_expert.h"
#include "runtime/declaration.h"
#include "runtime/strided_view.h"

#ifdef __CUDACC__
#include "primitives/l2.cuh"
#endif

namespace fd {
namespace {

using AnyToken = DTypeVariable<0, float, Half, BFloat16, Float8>;
using AnyTokenScale = DTypeVariable<1, float, int32_t>;

// What all layouts share. Each expert has a run of rows, which its tokens fill in their order.
struct ReceivedTokens {
  static constexpr int kThreads = 1024;
  Rows<const AnyToken> tokens;
  StridedView<const AnyTokenScale> scales;
  Rows<const int64_t> ids;
  Rows<int32_t> row_of_choice;  // [T, K]
  Rows<AnyToken> sorted;
  // The scales of a row are `scale_step` apart. Those of an expert's rows in the masked layout lie together.
  uint32_t* sorted_scales;
  int64_t scale_step, rows_of_scale_block;

  // Placing the tokens uses no bandwidth, so meanwhile the copy starts up and the first of them come into L2.
  template <typename Team>
  FD_HD void PrepareCopy([[maybe_unused]] const Team& team, [[maybe_unused]] int64_t expert,
                         [[maybe_unused]] int64_t experts) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
    const int64_t row_bytes = tokens.width * SizeOf(tokens.dtype), warps = Team::kSize / kWarp;
    if (team.rank() % kWarp > 0 || row_bytes == 0 || row_bytes % 16 != 0) return;
    const int64_t count = Min(tokens.count, kMostPrefetchedTokenBytes / row_bytes);
    for (int64_t token = expert * warps + team.rank() / kWarp; token < count; token += experts * warps) {
      if (const void* row = RowOrNull(tokens, token); reinterpret_cast<uintptr_t>(row) % 16 == 0)
        PrefetchToL2(row, row_bytes);
    }
#endif
  }

  // Calls `visit(token, its choice of the expert or -1, its row or -1)`. Returns how many rows are filled.
  template <typename Team, typename Visit>
  FD_HD int64_t Place(const Team& team, int64_t expert, int64_t first_row, int64_t room, int64_t experts,
                      const Visit& visit) const {
    // A member's visit follows its own count.
    int choice;
    const auto count_choice = [&](int64_t token) {
      choice = -1;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
      for (int j = ids.width - 1; j >= 0; --j) choice = ids[token][j] == expert ? j : choice;
      return int{choice >= 0};
    };
    const int64_t count =
        ScanEach(team, ids.count, count_choice, [&](int64_t token, int rank, int has_choice) {
          const int row = has_choice && rank < room ? first_row + rank : -1;
          for (int j = 0; j < ids.width && (has_choice || expert == 0); ++j) {
            const int64_t id = ids[token][j];
            if (id == expert || (expert == 0 && !InRange(id, experts)))
              row_of_choice[token][j] = j == choice ? row : -1;
          }
          visit(token, choice, row);
        });
    return Min(count, room);
  }

  struct Token {
    int64_t index, rows;
  };
  template <typename Team>
  FD_HD Token Locate(const Team& team, int64_t token, bool is_first_piece) const {
    for (int j = 0; j < ids.width && is_first_piece && sorted_scales; ++j) {
      const int64_t row = row_of_choice[token][j], width = scales.sizes[1];
      if (row < 0) continue;
      const int64_t within = static_cast<int>(row) % static_cast<int>(rows_of_scale_block);
      for (int64_t i = team.rank(); i < width; i += Team::kSize) {
        sorted_scales[(row - within) * width + (scale_step == 1 ? within * width : within) + i * scale_step] =
            reinterpret_cast<const uint32_t*>(scales.data)[token * scales.strides[0] + i * scales.strides[1]];
      }
    }
    return {token, ids.width};
  }
  FD_HD RowMove Move(const Token& token, int64_t choice) const {
    return {RowOrNull(sorted, row_of_choice[token.index][choice]), RowOrNull(tokens, token.index)};
  }

  void Check(const char* name, int64_t experts, int64_t rows) const {
    if (experts < 1 || experts > kMostExperts)
      throw ArgumentError(name, "1 to " + std::to_string(kMostExperts) + " experts", std::to_string(experts));
    CheckSortedCount("topk_ids", Max(rows, Max(ids.count, ids.count * ids.width)));
  }

  void Copy(const Device& device) const {
    CopyRows(device, ids.count, ids.count, tokens.width * SizeOf(tokens.dtype), *this);
  }
};

// The experts' rows follow each other.
struct ParallelDispatch : ReceivedTokens {
  static constexpr int kAlignment = 128;
  Rows<const float> weights;
  Span<const int32_t> counts, padded_counts;
  bool has_given_rows;
  int64_t given_rows;
  Rows<AnyTokenScale> scale_results;
  Rows<int32_t> row_of_expert, chosen;
  Span<int64_t> ends, padded_ends, expert_of_row;
  Span<int32_t> filled, short_expert_of_row;
  Span<float> row_weights, unit_scale;

  FD_HD int64_t RoomOf(int64_t expert) const {
    return Max((padded_counts.given ? padded_counts : counts)[expert], 0);
  }

  // An item is an expert. The last also has the rows that follow its own.
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t expert) const {
    if (team.rank() < ids.count) {
      ids[team.rank()].Prefetch(0);
      weights[team.rank()].Prefetch(0);
    }
    counts.Prefetch(team.rank());
    PrepareCopy(team, expert, counts.size);
    const int64_t before = SumEach(team, expert, [&](int64_t i) { return RoomOf(i); });
    team.Sync();
    const int64_t end = SumEach(team, expert + 1, [&](int64_t i) { return int64_t{Max(counts[i], 0)}; });
    const int64_t first = Min(before, sorted.count), room = Min(RoomOf(expert), sorted.count - first);
    const auto describe = [&](int64_t row, int64_t owner, float weight) {
      row_weights[row] = weight;
      expert_of_row.Set(row, owner);
      short_expert_of_row.Set(row, owner);
    };
    const int64_t count =
        Place(team, expert, first, room, counts.size, [&](int64_t token, int choice, int row) {
          row_of_expert[expert][token] = row;
          chosen[token][expert] = row >= 0 ? expert : -1;
          if (row >= 0) describe(row, expert, weights[token][choice]);
        });
    const int64_t last = expert + 1 == counts.size ? sorted.count : first + room;
    for (int64_t row = first + count + team.rank(); row < last; row += Team::kSize) describe(row, -1, 0);
    if (team.rank() > 0) return;
    ends[expert] = end;
    padded_ends.Set(expert, before + RoomOf(expert));
    filled[expert] = count;
    if (expert == 0) unit_scale.Set(0, 1);
  }

  int64_t rows() const {
    return has_given_rows ? given_rows : ids.count * ids.width + counts.size * (kAlignment - 1);
  }
  int64_t SortedRows(const Device&) const {
    Check("token_nums_per_expert", counts.size, 0);
    if (rows() < 0) throw ArgumentError("token_nums_this_rank_padded", "0 or more, with 'use_in_ep'", "-1");
    CheckSortedCount("topk_ids", rows());
    return rows();
  }
  // DeepGEMM reads packed scales by the column, in pieces of 16 bytes.
  int64_t ScaleStride() const { return scales.dtype == DType::kInt32 ? CeilDiv(Max(rows(), 1), 4) * 4 : 0; }

  void Run(const Device& device) const {
    ParallelDispatch op = *this;
    op.row_of_choice = {device.Scratch<int32_t>(ids.count * ids.width).data, ids.count, ids.width, ids.width};
    op.sorted_scales = reinterpret_cast<uint32_t*>(scale_results.data);
    op.scale_step = scales.given ? Max(ScaleStride(), 1) : 1;
    op.rows_of_scale_block = INT32_MAX;
    ForEachInTeams<kThreads>(device, counts.size, 8 * ids.count * ids.width, op);
    op.Copy(device);
  }
};

PD_BUILD_STATIC_OP(ep_moe_expert_dispatch_fp8, ParallelDispatch)
    .Doc(
        R"(Copy each token and its scales to a row for each of its experts, in runs that are padded for DeepGEMM.

An id that is no expert's is skipped, and so is a repeated one, and a token for which its expert has no room. Rows without a
token are not written.)")
    .Arg("input", &ParallelDispatch::tokens, "[T, H]")
    .Arg("scale", &ParallelDispatch::scales, "[>=T, S]", "int32 stands for packed exponents.")
    .WithAnyStrides()
    .Arg("topk_ids", &ParallelDispatch::ids, "[T, K]")
    .Arg("topk_weights", &ParallelDispatch::weights, "[T, K]")
    .Arg("token_nums_per_expert", &ParallelDispatch::counts, "[E]")
    .Arg("token_nums_per_expert_padded", &ParallelDispatch::padded_counts, "[E]",
         "The rows of each expert's run.")
    .Arg("use_in_ep", &ParallelDispatch::has_given_rows, "", "R is the next argument, and not T K + 127 E.")
    .Arg("token_nums_this_rank_padded", &ParallelDispatch::given_rows)
    .Range(-1, INT32_MAX)
    .Size("R", &ParallelDispatch::SortedRows)
    .Result("permute_input", &ParallelDispatch::sorted, "[R, H]")
    .Result("permute_scale", &ParallelDispatch::scale_results, "[R, S]",
            "Packed ones have contiguous columns.")
    .ColumnStrideFrom(&ParallelDispatch::ScaleStride)
    .Result("permute_indices_per_token", &ParallelDispatch::row_of_expert, "[E, T]",
            "The token's row, or -1.")
    .Result("token_nums_per_expert_cumsum", &ParallelDispatch::ends, "[E]")
    .Result("token_nums_per_expert_padded_cumsum", &ParallelDispatch::padded_ends, "[E]")
    .Result("dst_weights", &ParallelDispatch::row_weights, "[R]", "Each row's weight, or 0.")
    .Result("dst_indices", &ParallelDispatch::chosen, "[T, E]",
            "The expert if the token has a row there, or -1.")
    .Result("cumsum_idx_gpu", &ParallelDispatch::filled, "[E]", "Each expert's filled rows.")
    .Result("m_indices", &ParallelDispatch::short_expert_of_row, "[R]", "Each row's expert, or -1.");

PD_BUILD_STATIC_OP(dispatch_received_tokens, ParallelDispatch)
    .Doc("The work of `ep_moe_expert_dispatch`, with its list of counts on the device.")
    .Internal()
    .Arg("input", &ParallelDispatch::tokens, "[T, H]")
    .Arg("topk_ids", &ParallelDispatch::ids, "[T, K]")
    .Arg("topk_weights", &ParallelDispatch::weights, "[T, K]")
    .Arg("token_nums_per_expert", &ParallelDispatch::counts, "[E]")
    .Arg("token_nums_this_rank", &ParallelDispatch::given_rows)
    .Range(0, INT32_MAX)
    .Sets(&ParallelDispatch::has_given_rows)
    .Size("R", &ParallelDispatch::SortedRows)
    .Result("permute_input", &ParallelDispatch::sorted, "[R, H]")
    .Result("permute_indices_per_token", &ParallelDispatch::row_of_expert, "[E, T]")
    .Result("token_nums_per_expert_cumsum", &ParallelDispatch::ends, "[E]")
    .Result("dst_weights", &ParallelDispatch::row_weights, "[R]")
    .Result("dst_indices", &ParallelDispatch::chosen, "[T, E]")
    .Result("cumsum_idx_gpu", &ParallelDispatch::filled, "[E]")
    .Result("expert_idx_per_token", &ParallelDispatch::expert_of_row, "[R]")
    .Result("dequant_scale", &ParallelDispatch::unit_scale, "[1]");

// Each expert has as many rows, and a count says how many are filled.
struct MaskedDispatch : ReceivedTokens {
  int64_t experts, capacity;
  TypedCube<AnyToken> stacks;
  TypedCube<AnyTokenScale> scale_results;
  Rows<int32_t> filled;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t expert) const {
    PrepareCopy(team, expert, experts);
    const int64_t count = Place(team, expert, expert * capacity, capacity, experts, [](int64_t, int, int) {});
    if (team.rank() == 0) filled[expert][0] = count;
  }

  int64_t Capacity(const Device&) const {
    Check("num_local_experts", experts, Min(experts, INT32_MAX) * capacity);
    return capacity;
  }
  int64_t ScaleStride() const { return capacity; }

  void Run(const Device& device) const {
    MaskedDispatch op = *this;
    op.sorted = stacks.Flat();
    op.sorted_scales = reinterpret_cast<uint32_t*>(scale_results.data);
    op.scale_step = op.rows_of_scale_block = capacity;
    ForEachInTeams<kThreads>(device, experts, 8 * ids.count * ids.width, op);
    op.Copy(device);
  }
};

PD_BUILD_STATIC_OP(prefill_permute_to_masked_gemm, MaskedDispatch)
    .Doc(R"(Copy each token and its scales to the next free row of each of its experts, for a masked GEMM.

It skips what `ep_moe_expert_dispatch_fp8` does. Rows without a token are not written.)")
    .Arg("x", &MaskedDispatch::tokens, "[T, H]")
    .Arg("scale", &MaskedDispatch::scales, "[>=T, S]")
    .WithAnyStrides()
    .Arg("topk_ids", &MaskedDispatch::ids, "[T, K]")
    .Arg("num_local_experts", &MaskedDispatch::experts, "E")
    .Range(1)
    .Arg("max_token_num", &MaskedDispatch::capacity, "", "M, the rows of each expert.")
    .Range(1, INT32_MAX)
    .Size("M", &MaskedDispatch::Capacity)
    .Result("permute_x", &MaskedDispatch::stacks, "[E, M, H]")
    .Result("permute_scale", &MaskedDispatch::scale_results, "[E, M, S]",
            "Each expert's have contiguous columns.")
    .ColumnStrideFrom(&MaskedDispatch::ScaleStride)
    .Result("permuted_indice_map", &MaskedDispatch::row_of_choice, "[T, K]",
            "Each choice's row among all E M, or -1.")
    .Result("token_nums_per_expert", &MaskedDispatch::filled, "[E, 1]");

}  // namespace
}  // namespace fd
