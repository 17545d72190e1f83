// How `cp.async` fills a stage's rows and scales, with kThreads threads.
//
// On Hopper one warp does this, and its instructions wait for each other. So a copier works out its addresses
// once for each item.
#pragma once

#include "gemm/stage.cuh"

namespace fd {

// Copies the rows of x that a tile has, from anywhere.
template <typename Layout, int kThreads>
class RowCopier {
 public:
  FD_DEVICE RowCopier(const GemmJob& job, const TileWork& work, uint32_t rank)
      : first_row_(rank / kRowPieces), piece_(rank % kRowPieces), rows_(work.rows) {
    FD_UNROLL
    for (int pass = 0; pass < kPasses; ++pass)
      sources_[pass] = job.sources[work.first_row + Min(first_row_ + pass * kPassRows, rows_ - 1)];
  }

  FD_DEVICE void Copy(const GemmJob& job, int first_block, typename Layout::Stage& stage) const {
    using X = typename Layout::X;
    FD_UNROLL
    for (int done = 0; done < Layout::kStageBlocks * kLinePieces; done += kRowPieces) {
      const uint32_t piece = done + piece_, stride = job.x.stride * sizeof(X);
      const uint32_t k = (first_block * kLinePieces + piece) * (16 / sizeof(X));
      const bool exists = k < job.weight.k;
      const char* const from = reinterpret_cast<const char*>(job.x.As<const X>().data + (exists ? k : 0));
      FD_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        // A branch for each pass would keep their instructions from overlapping.
        if (pass % 4 == 0 && pass * kPassRows >= rows_) break;
        const int row = first_row_ + pass * kPassRows;
        if (row >= Layout::kM) continue;
        CopyAsync(stage.x[piece / kLinePieces] + SwizzledOffset(row, piece % kLinePieces),
                  from + uint64_t{sources_[pass]} * stride, exists && row < rows_ ? 16 : 0);
      }
    }
  }

 private:
  static constexpr int kRowPieces = Min(Layout::kStageBlocks * kLinePieces, kThreads);
  static constexpr int kPassRows = kThreads / kRowPieces;
  static constexpr int kPasses = CeilDiv(Layout::kM, kPassRows);
  int first_row_;
  uint32_t piece_;
  int rows_;
  uint32_t sources_[kPasses];
};

struct NoScaleCopier {
  FD_DEVICE NoScaleCopier(const GemmJob&, const TileWork&, uint32_t) {}
  template <typename StageScales>
  FD_DEVICE void Copy(const GemmJob&, int, StageScales&) const {}
};

// A thread has the scales and zero points of eight outputs, in some of the stage's groups.
template <typename Layout, int kThreads>
class PackedScaleCopier {
 public:
  FD_DEVICE PackedScaleCopier(const GemmJob& job, const TileWork& work, uint32_t rank)
      : slot_(rank % kRowThreads * kWidePiece), first_row_(rank / kRowThreads), groups_(job.weight.groups()) {
    const int output = Layout::OutputIn(job, work, slot_);
    rows_ = output < job.weight.n ? Max(Layout::kStageBlocks >> job.weight.group_shift, 1) : 0;
    first_ = work.expert * job.weight.scales.expert_step + output;
  }

  FD_DEVICE void Copy(const GemmJob& job, int first_block, typename Layout::StageScales& to) const {
    const GemmWeight& weight = job.weight;
    FD_UNROLL
    for (int pass = 0; pass < CeilDiv(Layout::kStageBlocks, kPassRows); ++pass) {
      const int row = first_row_ + pass * kPassRows, group = weight.GroupOf(first_block) + row;
      if (row >= rows_) break;
      const int64_t index = first_ + int64_t{Min(group, groups_ - 1)} * weight.n;
      CopyAsync(reinterpret_cast<char*>(&to.outputs[row][slot_]),
                static_cast<const char*>(weight.scales.data) + index * sizeof(typename Layout::T),
                group < groups_ ? 16 : 0);
      if (!weight.zero_points.data) continue;
      const uint8_t* const zero_points = static_cast<const uint8_t*>(weight.zero_points.data) + index;
      CopyWordAsync(&to.zero_points[row][slot_], zero_points);
      CopyWordAsync(&to.zero_points[row][slot_ + 4], zero_points + 4);
    }
  }

 private:
  static constexpr int kRowThreads = Layout::kN / kWidePiece, kPassRows = kThreads / kRowThreads;
  int slot_, first_row_, groups_, rows_;
  int64_t first_;
};

// A thread has the scales of one run of outputs, and of every kThreads-th row. Only its first row can be
// gathered.
template <typename Layout, int kThreads>
class BlockScaleCopier {
 public:
  FD_DEVICE BlockScaleCopier(const GemmJob& job, const TileWork& work, uint32_t rank)
      : rank_(rank), rows_(work.rows), last_group_(job.weight.blocks() - 1) {
    const int output = Min(Layout::OutputIn(job, work, rank % kRuns * Layout::kScaleRun), job.weight.n - 1);
    of_outputs_ = &job.weight.scales.At<float>(work.expert, output, 0);
    of_rows_ = &job.x_scales.At<float>(0, job.sources[work.first_row + Min(rank_, rows_ - 1)], 0);
  }

  FD_DEVICE void Copy(const GemmJob& job, int first_block, typename Layout::StageScales& to) const {
    FD_UNROLL
    for (int block = 0; block < Layout::kStageBlocks; ++block) {
      const int group = Min(first_block + block, last_group_);
      if (rank_ < kRuns)
        CopyWordAsync(&to.runs[block][rank_], of_outputs_ + group * job.weight.scales.group_step);
      const float* from = of_rows_ + group * job.x_scales.group_step;
      FD_UNROLL
      for (int row = 0; row < Layout::kM; row += kThreads, from += kThreads * job.x_scales.row_step) {
        if (row + rank_ < rows_) CopyWordAsync(&to.rows[block][row + rank_], from);
      }
    }
  }

 private:
  static constexpr int kRuns = Layout::kN / Layout::kScaleRun;
  static_assert(kRuns <= kThreads);
  int rank_, rows_, last_group_;
  const float *of_outputs_, *of_rows_;
};

// A thread has one piece of the norm's weight.
template <typename Layout>
class NormCopier {
 public:
  FD_DEVICE NormCopier(const GemmJob&, const TileWork&, uint32_t rank) : piece_(rank) {}

  FD_DEVICE void Copy(const GemmJob& job, int first_block, typename Layout::StageScales& to) const {
    if (piece_ >= Layout::kStageBlocks * kLinePieces) return;
    const int k = (first_block * kLinePieces + piece_) * kWidePiece;
    const bool exists = k < job.weight.k;
    const auto* const gains = job.norm_weight.As<const typename Layout::T>().data;
    CopyAsync(to.gains + 16 * piece_, reinterpret_cast<const char*>(gains + (exists ? k : 0)), 16 * exists);
  }

 private:
  int piece_;
};

template <typename Layout, int kThreads>
using GroupScaleCopier = std::conditional_t<Layout::kIsFp8, BlockScaleCopier<Layout, kThreads>,
                                            PackedScaleCopier<Layout, kThreads>>;
template <typename Layout, int kThreads>
using ScaleCopier =
    std::conditional_t<Layout::kHasGroups, GroupScaleCopier<Layout, kThreads>,
                       std::conditional_t<Layout::kHasNorm, NormCopier<Layout>, NoScaleCopier>>;

}  // namespace fd
