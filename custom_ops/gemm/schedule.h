// Which part of a GEMM a thread block computes: a tile of the result, and a share of K.
#pragma once

#include "gemm/job.h"
#include "gemm/tuning.h"
#include "primitives/divisor.h"

namespace fd {

struct TileWork {
  int first_m, first_n;
  int first_block, stages;
};

// Split-K: with too few tiles to fill the GPU, several thread blocks share each one's stages.
class DenseSchedule {
 public:
  DenseSchedule(const GemmJob& job, int tile_m, int tile_n, int stage_blocks, int splits)
      : tile_m_(tile_m),
        tile_n_(tile_n),
        stage_blocks_(stage_blocks),
        m_tiles_(CeilDiv(job.x.count, tile_m)),
        n_tiles_(CeilDiv(job.weight.n, tile_n)),
        stages_(CeilDiv(job.weight.blocks(), stage_blocks)),
        splits_(splits),
        band_tiles_(Min(m_tiles_, kBandRows / tile_m)),
        band_(band_tiles_ * n_tiles_) {}

  FD_HD int splits() const { return splits_; }
  FD_HD int SplitOf(int thread_block) const { return splits_.Remainder(thread_block); }
  FD_HD bool reads_weights_once() const { return m_tiles_ == 1; }
  int64_t thread_blocks() const { return int64_t{m_tiles_} * n_tiles_ * splits_; }

  FD_HD TileWork WorkOf(int thread_block) const {
    const int tile = splits_.Quotient(thread_block), split = SplitOf(thread_block);
    const int first_stage = splits_.Quotient(split * stages_);
    const int end_stage = splits_.Quotient((split + 1) * stages_);
    const int first_of_band = band_.Quotient(tile) * band_tiles_;
    const uint32_t height = Min(m_tiles_ - first_of_band, band_tiles_), place = band_.Remainder(tile);
    return {static_cast<int>(first_of_band + place % height) * tile_m_,
            static_cast<int>(place / height) * tile_n_, first_stage * stage_blocks_, end_stage - first_stage};
  }

 private:
  int tile_m_, tile_n_, stage_blocks_, m_tiles_, n_tiles_, stages_;
  Divisor splits_;
  int band_tiles_;
  Divisor band_;
};

}  // namespace fd
