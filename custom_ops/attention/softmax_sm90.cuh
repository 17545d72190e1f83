// The online softmax of scores that `wgmma` has made.
//
// Lane 4g + t of a warp has a share of the warp's rows g and g + 8, which are its rows 0 and 1. Entry i of
// its scores or outputs is in its row i / 2 % 2, and column 8 * (i / 4) + 2t + i % 2.
#pragma once

#include "attention/query_tile.cuh"
#include "primitives/wgmma.cuh"

namespace fd {

constexpr int kPanelChannels = kSwizzleRowBytes / 2;

// It is read anew each time, so that what follows from it takes no registers during the products.
FD_DEVICE uint32_t Lane() {
  uint32_t own;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(own));
  return own;
}

// Queries, keys or values, as panels of 64 channels.
template <int kSize, int kRows>
struct alignas(kSwizzleGroupBytes) Panels {
  static constexpr int kCount = CeilDiv(kSize, kPanelChannels), kBytesOfOne = kRows * kSwizzleRowBytes;
  char bytes[kCount * kBytesOfOne];

  FD_DEVICE char* RowOf(int panel, int row) { return bytes + panel * kBytesOfOne + row * kSwizzleRowBytes; }
  // A piece has eight channels.
  FD_DEVICE char* PieceOf(uint32_t row, uint32_t piece) {
    return RowOf(piece / 8, row) + 16 * ((piece ^ row) % 8);
  }
  // A slice has sixteen.
  static FD_DEVICE int OffsetOfSlice(int slice) { return slice / 4 * kBytesOfOne + slice % 4 * 32; }

  // A weight of 0 would not cancel a stale NaN. `members` threads share the work.
  template <int kChannels = kSize>
  FD_DEVICE void ZeroOutside(KeyRange used, uint32_t rank, int members) {
    constexpr int kPieces = kChannels / 8;
#pragma unroll 4
    for (uint32_t i = rank; i < kRows * kPieces; i += members) {
      if (!used.Holds(i / kPieces, 1)) *reinterpret_cast<uint4*>(PieceOf(i / kPieces, i % kPieces)) = {};
    }
  }
};

template <int kStepTokens>
class WarpgroupSoftmax {
 public:
  static constexpr int kScores = kStepTokens / 2;

  FD_DEVICE void Start() {
    largest_[0] = largest_[1] = kNoScore;
    sums_[0] = sums_[1] = 0;
  }

  // `row` is the lane's row 0. A lane has at most 32 of a row's scores, so one word has a bit for each.
  static FD_DEVICE void Mask(const AttentionJob& job, const HeadWork& work, int row, int step,
                             float (&scores)[kScores]) {
    constexpr int kRuns = kStepTokens / 64;
    uint32_t seen[2] = {};
#pragma unroll 1
    for (int i = 0; i < 2 * kRuns; ++i) {
      const int key = step * kStepTokens + i % kRuns * 64;
      const uint64_t bits = job.visibility.BitsOf(work, row + i / kRuns * 8, key) >> Lane() % 4 * 2;
      const uint32_t own = (bits & 0x03030303 | (bits >> 32 & 0x03030303) << 2) << i % kRuns * 4;
      seen[0] |= i < kRuns ? own : 0;
      seen[1] |= i < kRuns ? 0 : own;
    }
    FD_UNROLL
    for (int i = 0; i < kScores; ++i) {
      if (!(seen[i / 2 % 2] >> (i / 4 % 4 * 8 + i / 16 * 2 + i % 2) & 1)) scores[i] = -INFINITY;
    }
  }

  // Turns the scores into weights. `largest_` is unscaled, and may lag behind the true maximum. Returns
  // whether it rose in any row of the warp, in which case the outputs are due the `decays`.
  FD_DEVICE bool Update(float scale, float (&scores)[kScores], float (&decays)[2]) {
    float best[2];
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      float left = largest_[own], right = largest_[own];
      FD_UNROLL
      for (int i = 2 * own; i < kScores; i += 4) {
        left = fmaxf(left, scores[i]);
        right = fmaxf(right, scores[i + 1]);
      }
      best[own] = LargestOfQuad(fmaxf(left, right));
    }
    const float rise = fmaxf(best[0] - largest_[0], best[1] - largest_[1]);
    const bool has_risen = __any_sync(kAllLanes, rise * scale > kMostWeightExponent);
    float offsets[2];
    FD_UNROLL
    for (int own = 0; own < 2; ++own) {
      if (has_risen) {
        decays[own] = PowerOfTwo((largest_[own] - best[own]) * scale);
        largest_[own] = best[own];
        sums_[own] *= decays[own];
      }
      offsets[own] = largest_[own] * scale;
    }
    // The rounding of a huge offset would overflow the weights.
    if (__any_sync(kAllLanes, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > 1024)) {
      FD_UNROLL
      for (int i = 0; i < kScores; ++i) scores[i] -= largest_[i / 2 % 2];
      offsets[0] = offsets[1] = 0;
    }
    FD_UNROLL
    for (int i = 0; i < kScores; ++i) {
      scores[i] = PowerOfTwo(fmaf(scores[i], scale, -offsets[i / 2 % 2]));
      sums_[i / 2 % 2] += scores[i];
    }
    return has_risen;
  }

  FD_DEVICE Normalization End(float scale, int own, float sink) const {
    return {__fmul_rn(largest_[own], scale), SumOfQuad(sums_[own]), sink};
  }

 private:
  float largest_[2], sums_[2];
};

}  // namespace fd
