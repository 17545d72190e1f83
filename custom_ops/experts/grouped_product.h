// A product in which each run of rows has its own expert's weights.
//
// The rows are cut into tiles that do not mix experts. The list of tiles is made on the device, so nothing
// waits for the host, and an expert without rows is never read.
#pragma once

#include "experts/tuning.h"
#include "model/linear.h"
#include "primitives/divisor.h"
#include "primitives/pieces.h"

namespace fd {

// Entries past the last tile have no rows.
struct alignas(16) RowTile {
  int expert, first_row, rows;
};

struct RowTiles {
  Span<RowTile> list;
  int tile_rows;
  // With this, each row is a tile of its own, and the list has only its size.
  const int32_t* expert_of_row = nullptr;

  FD_HD RowTile operator[](int index) const {
    return expert_of_row ? RowTile{expert_of_row[index], index, 1} : list[index];
  }

  // `count` bounds the tiles.
  static RowTiles InScratch(const Device& device, int64_t count, int tile_rows) {
    return {device.Scratch<RowTile>(count), tile_rows};
  }
  static int64_t MostFor(int64_t rows, int64_t experts, int tile_rows) {
    return Min(rows, experts + rows / tile_rows);
  }

  // Lists one expert's tiles from `first_tile` on.
  template <typename Team>
  FD_HD void Add(const Team& team, int64_t first_tile, int expert, int first_row, int rows) const {
    for (int64_t i = team.rank(); i * tile_rows < rows; i += Team::kSize) {
      const int done = i * tile_rows;
      list.Set(first_tile + i, RowTile{expert, first_row + done, Min(rows - done, tile_rows)});
    }
  }
  template <typename Team>
  FD_HD void EndAt(const Team& team, int64_t count) const {
    for (int64_t i = count + team.rank(); i < list.size; i += Team::kSize) list[i] = {};
  }
};

// Which row of the input each row of the result has. By default, its own.
struct RowSources {
  const int32_t* list = nullptr;
  Divisor repeats;

  FD_HD int operator[](int row) const { return list ? list[row] : repeats.Quotient(row); }
};

enum class Gate : uint8_t {
  kNone,
  kSwiglu,         // The gates are the first half of the weight's columns.
  kClampedSwiglu,  // gpt-oss's. Each gate is followed by its partner.
};

// Kernels take a weight's columns in pairs of panels, so that a gate and its partner meet in one thread.
constexpr int kPanelColumns = 64;

struct GroupedProduct {
  Rows<const AnyFloat> x;
  TypedCube<const AnyWeight> weights;  // [expert, input, output]
  Gate gate;
  Span<const AnyFloat> bias;  // [expert, output]. Only a gated product has one.
  Rows<AnyFloat> out;
  RowTiles tiles;
  RowSources sources;  // Only small tiles can gather.
  // The previous kernel is a product on these tiles, so they and the weights can be read while it runs.
  bool starts_early = false;

  FD_HD int panel_pairs() const { return CeilDiv(weights.width, 2 * kPanelColumns); }
  FD_HD int FirstColumnOf(int pair, int panel) const {
    return gate == Gate::kSwiglu ? pair * kPanelColumns + panel * out.width
                                 : (2 * pair + panel) * kPanelColumns;
  }
  FD_HD int results_of_pair() const { return gate == Gate::kNone ? 2 * kPanelColumns : kPanelColumns; }

  // Of the weight, for a result's column. Without a gate, `is_up` must be false.
  FD_HD int64_t SourceOf(int64_t column, bool is_up) const {
    return gate == Gate::kClampedSwiglu ? 2 * column + is_up : column + is_up * out.width;
  }

  // The sums are rounded first, as if they had been stored.
  template <typename T, Gate kGate>
  FD_HD float Gated(int expert, int column, float sum, float up) const {
    if (bias.given && column < out.width) {
      const T* const own = &bias.As<const T>()[expert * weights.width];
      sum += ToFloat(own[SourceOf(column, false)]);
      up += ToFloat(own[SourceOf(column, true)]);
    }
    sum = RoundedTo<T>(sum);
    up = RoundedTo<T>(up);
    if constexpr (kGate == Gate::kSwiglu) return TimesSigmoid(sum, sum) * up;
    constexpr float kLimit = 7, kSlope = 1.702f;
    sum = Min(sum, kLimit);
    return TimesSigmoid(sum, kSlope * sum) * (Max(Min(up, kLimit), -kLimit) + 1);
  }

  // Takes the sums of columns `at` and `at + 1` in both panels of a pair. It calls `put(column, values...)`
  // with one or two results, and counts the column from the pair's first result.
  template <typename T, Gate kGate, typename Put>
  FD_HD void Finish(int expert, int pair, int at, const float* left, const float* right,
                    const Put& put) const {
    const auto gated = [&](int column, float sum, float up) {
      return Gated<T, kGate>(expert, pair * kPanelColumns + column, sum, up);
    };
    if constexpr (kGate == Gate::kNone) {
      put(at, left[0], left[1]);
      put(kPanelColumns + at, right[0], right[1]);
    } else if constexpr (kGate == Gate::kSwiglu) {
      put(at, gated(at, left[0], right[0]), gated(at + 1, left[1], right[1]));
    } else {
      put(at / 2, gated(at / 2, left[0], left[1]));
      put((kPanelColumns + at) / 2, gated((kPanelColumns + at) / 2, right[0], right[1]));
    }
  }

  // Calls `visit` with the gate as a constant.
  template <typename Visit>
  FD_HD void WithGate(const Visit& visit) const {
    if (gate == Gate::kNone) return visit(std::integral_constant<Gate, Gate::kNone>{});
    if (gate == Gate::kSwiglu) return visit(std::integral_constant<Gate, Gate::kSwiglu>{});
    visit(std::integral_constant<Gate, Gate::kClampedSwiglu>{});
  }
};

// The limit keeps offsets within an expert in 32 bits.
inline bool SuitsTensorCores(const Rows<const AnyFloat>& x, const TypedCube<const AnyWeight>& weights,
                             int64_t results) {
  return x.dtype != DType::kFloat32 && x.dtype == weights.dtype && HaveWidePieces(x, weights.Flat()) &&
         results % kWidePiece == 0 && InRange(weights.rows * weights.width - 1, 1 << 30);
}

// Stores one 16-bit result, or two at an even column.
template <typename T>
FD_HD void StoreResults(T* to, float result) {
  *to = FromFloat<T>(result);
}
template <typename T>
FD_HD void StoreResults(T* to, float first, float second) {
  *reinterpret_cast<uint32_t*>(to) = FromFloat<T>(first).bits | uint32_t{FromFloat<T>(second).bits} << 16;
}

void MultiplyOnHost(const GroupedProduct& job);
void MultiplyOnGpu(const Device& device, const GroupedProduct& job);
// For large tiles.
bool CanMultiplyOnHopper(const GpuTraits& traits);
void MultiplyOnHopper(const Device& device, const GroupedProduct& job);

}  // namespace fd
