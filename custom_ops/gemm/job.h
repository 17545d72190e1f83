// One GEMM: M rows of K numbers, times a packed weight of N outputs.
#pragma once

#include "gemm/formats.h"
#include "primitives/pieces.h"
#include "runtime/device.h"

namespace fd {

// N is a multiple of this, so a tensor-core operand's outputs exist all or none.
constexpr int kOutputMultiple = 16;

struct PackedLayout {
  int bits;
  int64_t n, k;
  bool has_groups;
  int group_shift;  // A group has 2^group_shift blocks.

  FD_HD int blocks() const { return k / kBlockK; }
  FD_HD int GroupOf(int block) const { return has_groups ? block >> group_shift : 0; }
  FD_HD int groups() const { return GroupOf(blocks() - 1) + 1; }
  // `line_row` counts the runs of outputs that share their lines.
  FD_HD int64_t OffsetOf(int64_t line_row, int block) const {
    return (line_row * blocks() + block) * kLineBytes;
  }
};

struct PackedWeight : PackedLayout {
  const char* codes;
  // A row of N scales for each group along K, or one row for all.
  Rows<const AnyFloat> scales;

  FD_HD const char* LineAt(int64_t line_row, int block) const { return codes + OffsetOf(line_row, block); }
};

struct GemmJob {
  Rows<const AnyFloat> x;
  PackedWeight weight;
  Span<const AnyFloat> bias;
  Rows<AnyFloat> out;
};

// From the accumulators of kWidth neighbouring outputs to their results, in any number of rows. A group's
// scale is applied in the main loop, and an output's here.
template <typename T, int kWidth>
class Epilogue {
 public:
  FD_HD Epilogue(const GemmJob& job, int64_t first) : out_(job.out.As<T>()), first_(first) {
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      scales_[j] = job.weight.has_groups ? 1 : ToFloat(job.weight.scales.As<const T>()[0][first + j]);
      biases_[j] = job.bias.given ? ToFloat(job.bias.As<const T>()[first + j]) : 0;
    }
  }

  FD_HD void Store(int64_t row, Piece<float, kWidth> sums) const {
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) sums.at[j] = MultiplyAdd(sums.at[j], scales_[j], biases_[j]);
    // The alignment lets a GPU store the piece at once.
    struct alignas(Min(sizeof(Piece<T, kWidth>), 16)) Aligned {
      Piece<T, kWidth> piece;
    };
    *reinterpret_cast<Aligned*>(&out_[row][first_]) = {FromFloats<T>(sums)};
  }

 private:
  Rows<T> out_;
  int64_t first_;
  float scales_[kWidth], biases_[kWidth];
};

void GemmOnHost(const GemmJob& job);
// The rows, the codes and a group's scales must start at multiples of 16 bytes.
template <typename Format>
void GemmOnGpu(const Device& device, const GemmJob& job);

}  // namespace fd
