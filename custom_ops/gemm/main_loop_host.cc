// The GEMM's main loop on the CPU.
//
// A vector holds neighbouring words of a line, and gives one code of each at a time. The rows are put in that
// order once, so the weight is read as it lies. A sum's order never depends on the batch.
#pragma GCC optimize("no-trapping-math")

#include <vector>

#include "gemm/job.h"
#include "gemm/tuning.h"
#include "primitives/exponential.h"
#include "runtime/host.h"

namespace fd {
namespace {

// The numbers of a row that meet the codes at one place of 16 words.
struct alignas(64) Factors {
  static constexpr int kWords = 16;
  float at[kWords];
};

// A task has kOutputMultiple outputs of a few rows. It leaves their sums, with the groups' scales applied.
struct Task {
  const PackedWeight& weight;
  const Factors* x;
  int rows;
  int64_t first_output;
  const Piece<float, kOutputMultiple>* scales;  // For each group.
  Piece<float, kOutputMultiple>* sums;          // For each row.
};

template <typename Format, bool kHasGroups, int kLanes, int kTileRows>
struct MainLoop {
  using Floats = typename Lanes<kLanes>::Floats;
  using Bits = typename Lanes<kLanes>::Bits;
  static constexpr int kLineVectors = kLineWords / kLanes, kLines = CeilDiv(4, kLineVectors);
  static constexpr int kVectors = kLines * kLineVectors;

  static constexpr int OutputOf(int vector, int lane) { return Format::RowOf(vector * kLanes + lane); }

  // The code becomes the units of a power of two, which is then subtracted.
  static FD_HD void Widen(const Bits& words, int place, Floats& values) {
    const int shift = place % Format::kWordPairs * Format::kBits;
    const uint32_t power = (127 + 23 - shift) << 23, mask = ((1 << Format::kBits) - 1) << shift;
    const Bits half = place < Format::kWordPairs ? words : words >> 16;
    values = reinterpret_cast<Floats>((half & mask) | power) - (BitCast<float>(power) + Format::kZeroCode);
  }

  template <int kRows>
  static FD_HD void Multiply(const Task& task, int first_row, int first_output) {
    const PackedWeight& weight = task.weight;
    const int64_t blocks = weight.blocks(), line_stride = weight.OffsetOf(1, 0);
    const char* line = weight.LineAt((task.first_output + first_output) / Format::kLineRows, 0);
    const Factors* x = task.x + first_row * blocks * Format::kWordCodes;
    Bits is_upper_half;
    for (int lane = 0; lane < kLanes; ++lane) is_upper_half[lane] = lane >= kLanes / 2;
    Floats accumulators[kRows][kVectors] = {};
    for (int block = 0; block < blocks; ++block, line += kLineBytes, x += Format::kWordCodes) {
      Bits words[kVectors];
      Floats scales[kVectors];
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        const char* const from =
            line + vector / kLineVectors * line_stride + vector % kLineVectors * sizeof(Bits);
        memcpy(&words[vector], from, sizeof(Bits));
        __builtin_prefetch(from + kCpuGemmPrefetchLineRows * line_stride);
        if constexpr (kHasGroups) {
          const float* const of_group = task.scales[block >> weight.group_shift].at + first_output;
          scales[vector] = is_upper_half ? Floats{} + of_group[OutputOf(vector, kLanes - 1)]
                                         : Floats{} + of_group[OutputOf(vector, 0)];
        }
      }
#pragma GCC unroll 64
      for (int i = 0; i < Format::kWordCodes * kVectors; ++i) {
        const int place = i / kVectors, vector = i % kVectors;
        Floats values;
        Widen(words[vector], place, values);
        if constexpr (kHasGroups) values *= scales[vector];
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const float* const factors = x[row * blocks * Format::kWordCodes + place].at;
          accumulators[row][vector] +=
              values * *reinterpret_cast<const Floats*>(factors + vector * kLanes % Format::kRowWords);
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      const Floats lanes = accumulators[i / kVectors][i % kVectors];
      float* const sums = task.sums[first_row + i / kVectors].at + first_output;
      for (int lane = 0; lane < kLanes; ++lane) sums[OutputOf(i % kVectors, lane)] += lanes[lane];
    }
  }

  static FD_HD void Run(const Task& task) {
    for (int output = 0; output < kOutputMultiple; output += kLines * Format::kLineRows) {
      int row = 0;
      for (; row + kTileRows <= task.rows; row += kTileRows) Multiply<kTileRows>(task, row, output);
      for (; row < task.rows; ++row) Multiply<1>(task, row, output);
    }
  }
};

template <int kLanes, int kTileRows>
FD_HD void RunWithLanes(const Task& task) {
  if (task.weight.bits == Int4::kBits) {
    if (task.weight.has_groups) return MainLoop<Int4, true, kLanes, kTileRows>::Run(task);
    return MainLoop<Int4, false, kLanes, kTileRows>::Run(task);
  }
  if (task.weight.has_groups) return MainLoop<Int8, true, kLanes, kTileRows>::Run(task);
  MainLoop<Int8, false, kLanes, kTileRows>::Run(task);
}

// The tile fills the registers that each instruction set has. The loader picks the version.
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target("avx512f"))) void RunTask(const Task& task) { RunWithLanes<16, 4>(task); }
__attribute__((target("avx2,fma"))) void RunTask(const Task& task) { RunWithLanes<8, 2>(task); }
__attribute__((target("default")))
#endif
void RunTask(const Task& task) {
  RunWithLanes<4, 1>(task);
}

template <typename T, typename Format>
void MultiplyRows(const GemmJob& job, int64_t first_row, int rows) {
  const PackedWeight& weight = job.weight;
  const int64_t blocks = weight.blocks();
  std::vector<Factors> x(rows * blocks * Format::kWordCodes);
  for (int64_t i = 0; i < rows * blocks; ++i) {
    const T* const block = &job.x.As<const T>()[first_row + i / blocks][i % blocks * kBlockK];
    for (int place = 0; place < Format::kWordCodes; ++place) {
      for (int word = 0; word < Factors::kWords; ++word)
        x[i * Format::kWordCodes + place].at[word] = ToFloat(block[Format::KOf(word, place)]);
    }
  }
  const int64_t bytes = rows * weight.OffsetOf(kOutputMultiple / Format::kLineRows, 0);
  ParallelRanges(weight.n / kOutputMultiple, bytes, [&](int64_t begin, int64_t end) {
    std::vector<Piece<float, kOutputMultiple>> scales(weight.has_groups ? weight.groups() : 0);
    for (int64_t first = begin * kOutputMultiple; first < end * kOutputMultiple; first += kOutputMultiple) {
      for (size_t group = 0; group < scales.size(); ++group)
        scales[group] = LoadFloats<kOutputMultiple>(&weight.scales.As<const T>()[group][first]);
      Piece<float, kOutputMultiple> sums[kCpuGemmRows] = {};
      RunTask({weight, x.data(), rows, first, scales.data(), sums});
      const Epilogue<T, kOutputMultiple> epilogue(job, first);
      for (int row = 0; row < rows; ++row) epilogue.Store(first_row + row, sums[row]);
    }
  });
}

}  // namespace

void GemmOnHost(const GemmJob& job) {
  DispatchFormat(job.weight.bits, [&](auto format) {
    DispatchHalf(job.x.dtype, [&](auto zero) {
      for (int64_t row = 0; row < job.x.count; row += kCpuGemmRows)
        MultiplyRows<decltype(zero), decltype(format)>(job, row, Min(job.x.count - row, kCpuGemmRows));
    });
  });
}

}  // namespace fd
