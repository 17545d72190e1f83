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

// A few neighbouring items form a team, which has a cluster on Hopper. With too few tiles to fill the GPU, a
// team splits one tile's K. With many, it can instead have neighbouring tiles along N, which share their rows
// of x.
template <typename Shape>
class Schedule {
 public:
  static constexpr int kPairs = Shape::kN / 2;

  Schedule(const GemmJob& job, int splits, bool shares_rows)
      : team_(shares_rows ? kRowSharers : splits),
        splits_(splits),
        m_tiles_(job.RowTileCount(Shape::kM)),
        n_teams_(CeilDiv(job.pairs(), kPairs * sharers())),
        stages_(CeilDiv(job.weight.blocks(), Shape::kStageBlocks)),
        band_tiles_(job.tiles.given() ? 1 : Min(m_tiles_, kBandRows / Shape::kM)),
        band_(band_tiles_ * n_teams_) {}

  FD_HD int team() const { return team_; }
  FD_HD int splits() const { return splits_; }
  FD_HD int sharers() const { return splits_ == 1 ? team() : 1; }
  FD_HD int RankOf(int item) const { return team_.Remainder(item); }
  // The most that a thread block of the team gets of `count` things.
  FD_HD int ShareOf(int count) const { return team_.Quotient(count + team_ - 1); }
  FD_HD uint32_t items() const { return m_tiles_ * n_teams_ * team_; }

  FD_HD TileWork WorkOf(const GemmJob& job, uint32_t item) const {
    const int team = team_.Quotient(item), rank = RankOf(item);
    const int first_of_band = band_.Quotient(team) * band_tiles_;
    const uint32_t height = Min(m_tiles_ - first_of_band, band_tiles_), place = band_.Remainder(team);
    const int n_team = height == 1 ? place : place / height;
    const RowTile rows = job.RowTileAt(first_of_band + place - n_team * height, Shape::kM);
    if (splits_ == 1) return {rows, (n_team * team_ + rank) * kPairs, 0, stages_};
    const int first_stage = team_.Quotient(rank * stages_), end_stage = team_.Quotient((rank + 1) * stages_);
    return {rows, n_team * kPairs, first_stage * Shape::kStageBlocks, end_stage - first_stage};
  }

 private:
  Divisor team_;
  int splits_, m_tiles_, n_teams_, stages_, band_tiles_;
  Divisor band_;
};

}  // namespace fd
