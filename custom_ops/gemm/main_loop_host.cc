// The GEMM's main loop on the CPU, for quantised weights.
//
// A vector holds neighbouring words of a line, and gives one code of each at a time. The rows are put in that
// order once, so the weight is read as it lies. A sum's order never depends on the batch.
#pragma GCC optimize("no-trapping-math")

#include <algorithm>
#include <vector>

#include "gemm/epilogue.h"
#include "gemm/fp8_values.h"
#include "gemm/lane_sums.h"
#include "gemm/tuning.h"
#include "runtime/host.h"

namespace fd {
namespace {

// The numbers of a row that meet the codes at one place of a line's words.
template <typename Format>
struct alignas(64) Factors {
  static constexpr int kWords = Max(Format::kRowWords, 16);
  float at[kWords];
};

// A task has eight pairs of outputs, as two runs of eight neighbours. A slot counts through both runs.
constexpr int kRun = kOutputMultiple / 2;
using Slots = Piece<float, kOutputMultiple>;

// A weight is its value times the scale, plus the offset.
struct GroupTerms {
  Slots scales, offsets;
};

// A task leaves the sums of a few rows, with the groups' scales applied.
struct Task {
  const GemmWeight& weight;
  const void* x;  // Factors for each row, block and place.
  int rows;
  const char* runs[2];
  const GroupTerms* groups;
  Slots* sums;  // For each row.
};

template <typename Format, bool kHasGroups, int kLanes, int kTileRows>
struct MainLoop {
  using Floats = typename Lanes<kLanes>::Floats;
  using Bits = typename Lanes<kLanes>::Bits;
  static constexpr int kLineVectors = kLineWords / kLanes, kLines = CeilDiv(4, kLineVectors);
  static constexpr int kVectors = kLines * kLineVectors;

  static constexpr int OutputOf(int vector, int lane) {
    return vector / kLineVectors * Format::kLineRows + Format::RowOf(vector % kLineVectors * kLanes + lane);
  }

  static FD_HD void Widen(const Bits& words, int place, Floats& values) {
    if constexpr (std::is_same_v<Format, Int4> && kLanes == 16) {
      // A vector has room for the values of all the codes, and a shuffle reads only an index's low bits.
      constexpr Floats kValues = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
      values = __builtin_shuffle(kValues, words >> place * Format::kBits);
    } else if constexpr (kIsPacked<Format>) {
      // The code becomes the units of a power of two, which is then subtracted.
      const int shift = place % Format::kWordPairs * Format::kBits;
      const uint32_t power = (127 + 23 - shift) << 23, mask = ((1 << Format::kBits) - 1) << shift;
      const Bits half = place < Format::kWordPairs ? words : words >> 16;
      values = reinterpret_cast<Floats>((half & mask) | power) - (BitCast<float>(power) + Format::kZeroCode);
    } else {
      ValuesOfFp8<Bits>(words >> 8 * place, values);
    }
  }

  // Gives each lane the number of its output.
  static FD_HD void Spread(const Slots& numbers, int first_slot, int vector, Floats& lanes) {
    if constexpr (kLanes > Format::kRowWords) {
      Bits slots;
      for (int lane = 0; lane < kLanes; ++lane) slots[lane] = OutputOf(vector, lane);
      memcpy(&lanes, &numbers, sizeof(lanes));
      lanes = __builtin_shuffle(lanes, slots + first_slot);
    } else {
      // Unlike adding zeros, subtracting them is no operation at all.
      lanes = numbers.at[first_slot + OutputOf(vector, 0)] - Floats{};
    }
  }

  static FD_HD const Floats& FactorsAt(const Factors<Format>* factors, int vector) {
    return *reinterpret_cast<const Floats*>(factors->at + vector * kLanes % Format::kRowWords);
  }

  template <int kRows>
  static FD_HD void Multiply(const Task& task, int first_row, int first_slot) {
    const GemmWeight& weight = task.weight;
    const int64_t blocks = weight.blocks(), row_step = blocks * Format::kWordCodes;
    int64_t line_stride = weight.LineRowBytes<Format>();
    const int64_t whole_blocks = line_stride / kLineBytes;
    const char* line = task.runs[first_slot / kRun] + first_slot % kRun / Format::kLineRows * line_stride;
    const auto* x = static_cast<const Factors<Format>*>(task.x) + first_row * row_step;
    // The next call's lines follow these. Asked for in the order of memory, they arrive sooner.
    const char* ahead = line + kLines * line_stride + kCpuGemmPrefetchBytes;
    Floats accumulators[kRows][kVectors] = {};
    char padded[kLines][kLineBytes];
    for (int block = 0; block < blocks; ++block, line += kLineBytes, x += Format::kWordCodes) {
      if (!kIsPacked<Format> && block == whole_blocks) {
        memset(padded, 0, sizeof(padded));
        for (int i = 0; i < kLines; ++i) memcpy(padded[i], line + i * line_stride, line_stride % kLineBytes);
        line = reinterpret_cast<const char*>(padded);
        line_stride = kLineBytes;
      }
      const GroupTerms* const group = kHasGroups ? &task.groups[weight.GroupOf(block)] : nullptr;
#pragma GCC unroll 8
      for (int vector = 0; vector < kVectors; ++vector) {
        const char* const from =
            line + vector / kLineVectors * line_stride + vector % kLineVectors * sizeof(Bits);
        Bits words;
        memcpy(&words, from, sizeof(Bits));
        __builtin_prefetch(ahead);
        ahead += sizeof(Bits);
        // A group's scale applies once, to the sum of a word's products.
        Floats of_word[kRows];
#pragma GCC unroll 8
        for (int place = 0; place < Format::kWordCodes; ++place) {
          Floats values;
          Widen(words, place, values);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) {
            const Floats products = values * FactorsAt(x + row * row_step + place, vector);
            if constexpr (kHasGroups) {
              of_word[row] = place == 0 ? products : of_word[row] + products;
            } else {
              accumulators[row][vector] += products;
            }
          }
        }
        if constexpr (kHasGroups) {
          Floats scales;
          Spread(group->scales, first_slot, vector, scales);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) accumulators[row][vector] += of_word[row] * scales;
        }
      }
      if (!kHasGroups || !kIsPacked<Format> || !weight.zero_points.data) continue;
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors, vector = i % kVectors;
        Floats offsets, sum = FactorsAt(x + row * row_step, vector);
#pragma GCC unroll 8
        for (int place = 1; place < Format::kWordCodes; ++place)
          sum += FactorsAt(x + row * row_step + place, vector);
        Spread(group->offsets, first_slot, vector, offsets);
        accumulators[row][vector] += sum * offsets;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i) {
      // Each part of a vector belongs to one output.
      constexpr int kPartLanes = Min(kLanes, Format::kRowWords);
      typename Lanes<kPartLanes>::Floats parts[kLanes / kPartLanes];
      const Floats lanes = accumulators[i / kVectors][i % kVectors];
      memcpy(parts, &lanes, sizeof(lanes));
      float* const sums = task.sums[first_row + i / kVectors].at + first_slot;
      for (int part = 0; part < kLanes / kPartLanes; ++part)
        sums[OutputOf(i % kVectors, part * kPartLanes)] += SumOf<kPartLanes>(parts[part]);
    }
  }

  // Takes the rows from `row` on, in the tallest tiles that they fill.
  template <int kRows>
  static FD_HD void MultiplyRest(const Task& task, int row, int slot) {
    for (; row + kRows <= task.rows; row += kRows) Multiply<kRows>(task, row, slot);
    if constexpr (kRows > 1) MultiplyRest<kRows - 1>(task, row, slot);
  }

  static FD_HD void Run(const Task& task) {
    for (int slot = 0; slot < kOutputMultiple; slot += kLines * Format::kLineRows)
      MultiplyRest<kTileRows>(task, 0, slot);
  }
};

template <typename Format, int kLanes, int kTileRows>
FD_HD void RunInFormat(const Task& task) {
  if (task.weight.has_groups) return MainLoop<Format, true, kLanes, kTileRows>::Run(task);
  MainLoop<Format, false, kLanes, kTileRows>::Run(task);
}

// A lambda would not be compiled for the caller's instruction set.
template <int kLanes, int kTileRows>
FD_HD void RunWithLanes(const Task& task) {
  if (task.weight.format == WeightFormat::kInt4) return RunInFormat<Int4, kLanes, kTileRows>(task);
  if (task.weight.format == WeightFormat::kInt8) return RunInFormat<Int8, kLanes, kTileRows>(task);
  RunInFormat<Fp8, kLanes, kTileRows>(task);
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
struct TileProduct {
  const GemmJob& job;
  RowTile tile;

  float NumberAt(int row, int k) const {
    if constexpr (kIsPacked<Format>) {
      return ToFloat(job.x.As<const T>()[row][k]);
    } else {
      if (k >= job.weight.k) return 0;
      if constexpr (std::is_same_v<T, float>) return job.x.As<const float>()[row][k];
      const float value = ValueOf(job.x.As<const Float8>()[row][k]);
      return job.weight.has_groups ? value * job.x_scales.At<float>(0, row, k / Fp8::kBlockK) : value;
    }
  }

  std::vector<Factors<Format>> ArrangedRows() const {
    const int64_t blocks = job.weight.blocks();
    std::vector<Factors<Format>> x(tile.rows * blocks * Format::kWordCodes);
    for (int64_t i = 0; i < tile.rows * blocks; ++i) {
      const int row = job.sources[tile.first_row + i / blocks], first_k = i % blocks * Format::kBlockK;
      float numbers[Format::kBlockK];
      for (int k = 0; k < Format::kBlockK; ++k) numbers[k] = NumberAt(row, first_k + k);
#pragma GCC unroll 8
      for (int place = 0; place < Format::kWordCodes; ++place) {
#pragma GCC unroll 32
        for (int word = 0; word < Factors<Format>::kWords; ++word)
          x[i * Format::kWordCodes + place].at[word] = numbers[Format::KOf(word, place)];
      }
    }
    return x;
  }

  // A run's scales are neighbours if the weight is packed, and it lies in one block of an fp8 weight.
  void ReadRun(int output, int group, float* __restrict scales, float* __restrict offsets) const {
    const GemmWeight& weight = job.weight;
    if constexpr (kIsPacked<Format>) {
      const T* const stored = &weight.scales.At<T>(tile.expert, output, group);
      __builtin_prefetch(stored + kCpuGemmPrefetchScales);
      for (int i = 0; i < kRun; ++i) scales[i] = ToFloat(stored[i]);
      if (!weight.zero_points.data) return;
      const uint8_t* const zero_points = &weight.zero_points.At<uint8_t>(tile.expert, output, group);
      for (int i = 0; i < kRun; ++i)
        offsets[i] = (Format::kZeroCode - Min(zero_points[i], Format::kLargestZeroPoint)) * scales[i];
    } else {
      std::fill_n(scales, kRun, weight.scales.At<float>(tile.expert, output, group));
    }
  }

  void Run() const {
    const GemmWeight& weight = job.weight;
    const std::vector<Factors<Format>> x = ArrangedRows();
    const bool is_in_halves = job.gate == Gate::kSwiglu;
    const int64_t bytes = tile.rows * kOutputMultiple / Format::kLineRows * weight.LineRowBytes<Format>();
    ParallelRanges(job.pairs() / kRun, bytes, [&](int64_t begin, int64_t end) {
      std::vector<GroupTerms> groups(weight.has_groups ? weight.groups() : 0);
      for (int first = begin * kRun; first < end * kRun; first += kRun) {
        const int runs[] = {job.OutputOf(first, 0), is_in_halves ? job.OutputOf(first, 1) : 2 * first + kRun};
        for (size_t group = 0; group < groups.size(); ++group) {
          GroupTerms& terms = groups[group];
          ReadRun(runs[0], group, terms.scales.at, terms.offsets.at);
          ReadRun(runs[1], group, terms.scales.at + kRun, terms.offsets.at + kRun);
        }
        Slots sums[kCpuGemmRows] = {};
        RunTask(
            {weight,
             x.data(),
             tile.rows,
             {weight.LineAt<Format>(tile.expert, runs[0], 0), weight.LineAt<Format>(tile.expert, runs[1], 0)},
             groups.data(),
             sums});
        for (int pair = 0; pair < kRun; ++pair) {
          const Epilogue<T, Format> epilogue(job, tile.expert, first + pair);
          const int slot = is_in_halves ? pair : 2 * pair, partner = slot + (is_in_halves ? kRun : 1);
          for (int row = 0; row < tile.rows; ++row)
            epilogue.Finish(job, tile.first_row + row, {sums[row].at[slot], sums[row].at[partner]});
        }
      }
    });
  }
};

}  // namespace

void GemmOnHost(const GemmJob& job) {
  DispatchQuantized(job.weight.format, [&](auto format) {
    DispatchFloat(job.out.dtype, [&](auto zero) {
      for (int index = 0; index < job.RowTileCount(kCpuGemmRows); ++index) {
        const RowTile tile = job.RowTileAt(index, kCpuGemmRows);
        if (tile.rows == 0) break;
        TileProduct<decltype(zero), decltype(format)>{job, tile}.Run();
      }
    });
  });
}

}  // namespace fd
