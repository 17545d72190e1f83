// Which part of a GEMM an item of work is: a tile of the result, and a share of K.
#pragma once

#include "gemm/job.h"
#include "gemm/tuning.h"

namespace fd {

// Items past a grouped GEMM's last tile have no rows.
struct TileWork : RowTile {
  int first_pair;
  int first_block, stages;
};

// Split-K: with too few tiles to fill the GPU, several neighbouring items share each one's stages.
template <typename Shape>
class Schedule {
 public:
  static constexpr int kPairs = Shape::kN / 2;

  Schedule(const GemmJob& job, int splits)
      : m_tiles_(job.RowTileCount(Shape::kM)),
        n_tiles_(CeilDiv(job.pairs(), kPairs)),
        stages_(CeilDiv(job.weight.blocks(), Shape::kStageBlocks)),
        splits_(splits),
        band_tiles_(job.tiles.given() ? 1 : Min(m_tiles_, kBandRows / Shape::kM)),
        band_(band_tiles_ * n_tiles_) {}

  FD_HD int splits() const { return splits_; }
  FD_HD int SplitOf(int item) const { return splits_.Remainder(item); }
  FD_HD uint32_t items() const { return m_tiles_ * n_tiles_ * splits_; }

  FD_HD TileWork WorkOf(const GemmJob& job, uint32_t item) const {
    if (item >= items()) return {};
    const int tile = splits_.Quotient(item), split = SplitOf(item);
    const int first_stage = splits_.Quotient(split * stages_);
    const int end_stage = splits_.Quotient((split + 1) * stages_);
    const int first_of_band = band_.Quotient(tile) * band_tiles_;
    const uint32_t height = Min(m_tiles_ - first_of_band, band_tiles_), place = band_.Remainder(tile);
    return {job.RowTileAt(first_of_band + place % height, Shape::kM),
            static_cast<int>(place / height) * kPairs, first_stage * Shape::kStageBlocks,
            end_stage - first_stage};
  }

 private:
  int m_tiles_, n_tiles_, stages_;
  Divisor splits_;
  int band_tiles_;
  Divisor band_;
};

}  // namespace fd
