// A function of up to three broadcast arrays, and optionally its reduction along one axis, in float32.
//
// A thread works on a run of neighbouring elements, so that it chooses the function and dtypes once for all.
#include <cmath>

#include "primitives/divisor.h"
#include "primitives/pieces.h"
#include "runtime/array_kernel.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"
#include "runtime/lazy_kernels.h"

namespace fd {
namespace {

// Python has both lists in the same order.
enum class Function {
  kCopy,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kLess,
  kLessOrEqual,
  kWhere,
  kMultiplyAdd,
  kScaledExp,
  kSqrt,
  kLog,
  kErf,
  kTake
};
enum class Reduction { kSum, kSumOfSquares, kSumOfMagnitudes, kMaximum, kMinimum };

constexpr int kGpuRun = 8, kCpuRun = 256, kReducingLanes = 16, kShortLanes = 4, kMostShortTerms = 256;
constexpr int kOperands = 4;  // The result, and three inputs.

#ifdef __CUDA_ARCH__
// A GPU's thread computes whole runs, whose places past the end repeat the last element.
#define FD_EACH_OF_RUN(j) FD_UNROLL for (int j = 0; j < kGpuRun; ++j)
#define FD_RUN kGpuRun
#else
#define FD_EACH_OF_RUN(j) for (int j = 0; j < count; ++j)
#define FD_RUN kCpuRun
#endif

// Both pass NaN on.
FD_HD float Maximum(float a, float b) { return a > b || a != a ? a : b; }
FD_HD float Minimum(float a, float b) { return a < b || a != a ? a : b; }

template <typename Visit>
FD_HD void WithElementType(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Half{});
  if (dtype == DType::kInt32) return visit(int32_t{});
  if (dtype == DType::kInt64) return visit(int64_t{});
  visit(uint8_t{});
}

template <typename T>
FD_HD float Widened(T element) {
  if constexpr (std::is_integral_v<T>) {
    return element;
  } else {
    return ToFloat(element);
  }
}

template <typename T>
FD_HD T Narrowed(float number) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    return number != 0;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(fminf(fmaxf(number, -0x1p30f), 0x1p30f));
  } else {
    return FromFloat<T>(number);
  }
}

struct Operand {
  char* data;
  DType dtype;
  float constant;

  FD_HD void Load(int64_t offset, int64_t stride, int count, float* to) const {
    if (!data) {
      FD_EACH_OF_RUN(j) to[j] = constant + static_cast<int>(offset + j * stride);
      return;
    }
    WithElementType(dtype, [&](auto zero) {
      const auto* const from = reinterpret_cast<const decltype(zero)*>(data) + offset;
      if (stride == 0) {
        const float number = Widened(*from);
        FD_EACH_OF_RUN(j) to[j] = number;
      } else if (IsWhole(from, stride, count)) {
#ifdef __CUDA_ARCH__
        const auto piece = LoadPiece<kGpuRun>(from);
        FD_EACH_OF_RUN(j) to[j] = Widened(piece.at[j]);
#else
        FD_EACH_OF_RUN(j) to[j] = Widened(from[j]);
#endif
      } else {
        FD_EACH_OF_RUN(j) to[j] = Widened(from[Min(j, count - 1) * stride]);
      }
    });
  }

  FD_HD void Store(int64_t offset, int64_t stride, int count, const float* from) const {
    WithElementType(dtype, [&](auto zero) {
      using T = decltype(zero);
      T* const to = reinterpret_cast<T*>(data) + offset;
#ifdef __CUDA_ARCH__
      if (IsWhole(to, stride, count)) {
        Piece<T, kGpuRun> piece;
        FD_EACH_OF_RUN(j) piece.at[j] = Narrowed<T>(from[j]);
        return StorePiece(to, piece);
      }
#endif
      FD_EACH_OF_RUN(j) {
        if (j < count) to[j * stride] = Narrowed<T>(from[j]);
      }
    });
  }

  static FD_HD bool IsWhole([[maybe_unused]] const void* at, int64_t stride, [[maybe_unused]] int count) {
#ifdef __CUDA_ARCH__
    if (count < kGpuRun || reinterpret_cast<uintptr_t>(at) % 16 != 0) return false;
#endif
    return stride == 1;
  }
};

struct Offsets {
  int64_t of[kOperands] = {};

  FD_HD Offsets Plus(const Offsets& strides, int64_t steps) const {
    Offsets moved;
    FD_UNROLL
    for (int i = 0; i < kOperands; ++i) moved.of[i] = of[i] + strides.of[i] * steps;
    return moved;
  }
};

struct Dimension {
  int64_t size = 1;
  Offsets strides;
};

struct Formula {
  Operand operands[kOperands];
  Function function;
  Reduction reduction;
  // For kTake, the second input indexes this axis of the first.
  int64_t taken_size, taken_stride;

  FD_HD void Evaluate(const Offsets& at, const Offsets& strides, int count, float* a) const {
    float b[FD_RUN], c[FD_RUN];
    const auto load = [&](int i, float* to) { operands[i].Load(at.of[i], strides.of[i], count, to); };
    const bool is_unary =
        function == Function::kCopy || (function >= Function::kSqrt && function <= Function::kErf);
    if (!is_unary) load(2, b);
    if (function == Function::kTake) return Take(at.of[1], strides, count, b, a);
    load(1, a);
    if (function >= Function::kWhere && function <= Function::kScaledExp) load(3, c);
#define FD_CASE(name, value)        \
  case Function::name:              \
    FD_EACH_OF_RUN(j) a[j] = value; \
    return
    switch (function) {
      FD_CASE(kAdd, a[j] + b[j]);
      FD_CASE(kSubtract, a[j] - b[j]);
      FD_CASE(kMultiply, a[j] * b[j]);
      FD_CASE(kDivide, a[j] / b[j]);
      FD_CASE(kMaximum, Maximum(a[j], b[j]));
      FD_CASE(kMinimum, Minimum(a[j], b[j]));
      FD_CASE(kLess, a[j] < b[j]);
      FD_CASE(kLessOrEqual, a[j] <= b[j]);
      FD_CASE(kWhere, a[j] != 0 ? b[j] : c[j]);
      FD_CASE(kMultiplyAdd, a[j] * b[j] + c[j]);
      FD_CASE(kScaledExp, expf(a[j] - b[j]) * c[j]);
      FD_CASE(kSqrt, sqrtf(a[j]));
      FD_CASE(kLog, logf(a[j]));
      FD_CASE(kErf, erff(a[j]));
      default:
        return;
    }
#undef FD_CASE
  }

  FD_HD void Take(int64_t first, const Offsets& strides, int count, const float* indices, float* to) const {
    const auto offset = [&](int j) {
      return first + Clamp(Narrowed<int64_t>(indices[j]), 0, taken_size - 1) * taken_stride;
    };
    if (strides.of[2] == 0) return operands[1].Load(offset(0), strides.of[1], count, to);
    WithElementType(operands[1].dtype, [&](auto zero) {
      const auto* const from = reinterpret_cast<const decltype(zero)*>(operands[1].data);
      FD_EACH_OF_RUN(j) to[j] = Widened(from[offset(j) + Min(j, count - 1) * strides.of[1]]);
    });
  }

  FD_HD float Identity() const {
    return reduction == Reduction::kMaximum ? -INFINITY : reduction == Reduction::kMinimum ? INFINITY : 0;
  }
  FD_HD float operator()(float a, float b) const {
    return reduction == Reduction::kMaximum   ? Maximum(a, b)
           : reduction == Reduction::kMinimum ? Minimum(a, b)
                                              : a + b;
  }

  // Evaluates a run, and adds it to the totals.
  FD_HD void Fold(const Offsets& at, const Offsets& strides, int count, float* totals) const {
    float terms[FD_RUN];
    Evaluate(at, strides, count, terms);
#ifdef __CUDA_ARCH__
    FD_EACH_OF_RUN(j) terms[j] = j < count ? terms[j] : Identity();
#endif
    Accumulate(terms, count, totals);
  }
  FD_HD void Accumulate(const float* terms, [[maybe_unused]] int count, float* totals) const {
    switch (reduction) {
      case Reduction::kSum:
        FD_EACH_OF_RUN(j) totals[j] += terms[j];
        return;
      case Reduction::kSumOfSquares:
        FD_EACH_OF_RUN(j) totals[j] += terms[j] * terms[j];
        return;
      case Reduction::kSumOfMagnitudes:
        FD_EACH_OF_RUN(j) totals[j] += fabsf(terms[j]);
        return;
      case Reduction::kMaximum:
        FD_EACH_OF_RUN(j) totals[j] = Maximum(totals[j], terms[j]);
        return;
      case Reduction::kMinimum:
        FD_EACH_OF_RUN(j) totals[j] = Minimum(totals[j], terms[j]);
    }
  }
};

// An item has one place on each of these axes, the innermost first, and one part of the reduced axis.
struct Items {
  static constexpr int kResidentThreads = 768;
  Formula formula;
  int rank = 0;
  Divisor sizes[kMaxRank];
  Offsets strides[kMaxRank];
  Dimension reduced;
  int64_t part_size, part_stride;  // The stride is the result's.

  // Returns the length of the item's part.
  FD_HD int64_t Locate(int item, Offsets& at) const {
    for (int axis = 0; axis < rank; ++axis) {
      at = at.Plus(strides[axis], sizes[axis].Remainder(item));
      item = sizes[axis].Quotient(item);
    }
    at = at.Plus(reduced.strides, item * part_size);
    at.of[0] += item * part_stride;
    return Min(part_size, reduced.size - item * part_size);
  }
};

// One thread gives a run of results. The innermost axis counts runs.
struct RunsOfResults : Items {
  Dimension along;

  template <typename Team>
  FD_HD void operator()(const Team&, int64_t item) const {
    Offsets at;
    const int64_t length = Locate(item, at);
    const int count = Min(along.size - int64_t{sizes[0].Remainder(item)} * FD_RUN, int64_t{FD_RUN});
    float totals[FD_RUN];
    FD_EACH_OF_RUN(j) totals[j] = formula.Identity();
    for (int64_t i = 0; i < length; ++i)
      formula.Fold(at.Plus(reduced.strides, i), along.strides, count, totals);
    formula.operands[0].Store(at.of[0], along.strides.of[0], count, totals);
  }
};

// A team gives one result, from runs along the reduced axis.
struct RunsOfTerms : Items {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    Offsets at;
    const int64_t length = Locate(item, at);
    [[maybe_unused]] const int count = Min(length, int64_t{FD_RUN});
    float totals[FD_RUN], total = formula.Identity();
    FD_EACH_OF_RUN(j) totals[j] = total;
    for (int64_t i = team.rank() * FD_RUN; i < length; i += Team::kSize * FD_RUN)
      formula.Fold(at.Plus(reduced.strides, i), reduced.strides, Min(length - i, int64_t{FD_RUN}), totals);
    FD_EACH_OF_RUN(j) total = formula(total, totals[j]);
    totals[0] = team.Reduce(total, formula);
    if (team.rank() == 0) formula.operands[0].Store(at.of[0], 0, 1, totals);
  }
};

// The same for the commonest case, in which the terms are an array's aligned pieces as they are.
template <typename T>
struct PiecesOfTerms : Items {
  static constexpr int kLoadsInFlight = 4;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    Offsets at;
    const int length = Locate(item, at), stride = Team::kSize * kGpuRun;
    const T* const terms = reinterpret_cast<const T*>(formula.operands[1].data) + at.of[1];
    float totals[FD_RUN], total = formula.Identity();
    [[maybe_unused]] constexpr int count = kGpuRun;
    FD_EACH_OF_RUN(j) totals[j] = total;
    for (int first = team.rank() * kGpuRun; first < length; first += kLoadsInFlight * stride) {
      Piece<T, kGpuRun> pieces[kLoadsInFlight];
      FD_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        pieces[i] = LoadPiece<kGpuRun>(terms + Min(first + i * stride, length - kGpuRun));
      FD_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        float numbers[kGpuRun];
        FD_EACH_OF_RUN(j) numbers[j] = ToFloat(pieces[i].at[j]);
        if (first + i * stride < length) formula.Accumulate(numbers, count, totals);
      }
    }
    FD_EACH_OF_RUN(j) total = formula(total, totals[j]);
    totals[0] = team.Reduce(total, formula);
    if (team.rank() == 0) formula.operands[0].Store(at.of[0], 0, 1, totals);
  }
};

bool HasPiecesOfTerms(const Items& items) {
  const Operand& terms = items.formula.operands[1];
  int64_t offsets = items.reduced.size;
  for (int axis = 0; axis < items.rank; ++axis) offsets |= items.strides[axis].of[1];
  const bool is_float = terms.dtype == DType::kFloat32 || SizeOf(terms.dtype) == 2;
  return items.formula.function == Function::kCopy && terms.data && is_float && StartsAligned(terms.data) &&
         items.reduced.strides.of[1] == 1 && offsets % kGpuRun == 0 && items.part_size < 1 << 30;
}

// `kept` has the result's axes, the innermost first.
void Reduce(const Device& device, const Formula& formula, std::vector<Dimension> kept, Dimension reduced) {
  int64_t results = 1;
  for (const Dimension& axis : kept) results *= axis.size;
  const bool runs_along_terms = reduced.size >= kGpuRun && (reduced.strides.of[1] == 1 || results < kGpuRun);
  // With few results, a long axis is reduced in parts. They follow from the shape, and so does the rounding.
  const int64_t shortest_part = runs_along_terms ? 1024 : 32,
                enough_results = runs_along_terms ? 1 << 14 : 1 << 20;
  const int64_t parts = Clamp(enough_results / results, 1, reduced.size / shortest_part);
  Items items{formula};
  items.reduced = reduced;
  items.part_size = CeilDiv(reduced.size, parts * kGpuRun) * kGpuRun;
  items.part_stride = results;
  const int64_t used_parts = Max(CeilDiv(reduced.size, Max(items.part_size, 1)), 1);

  Formula merge{
      {formula.operands[0]}, Function::kCopy, formula.Identity() == 0 ? Reduction::kSum : formula.reduction};
  std::vector<Dimension> merged = kept;
  if (used_parts > 1) {
    char* const partials = device.Scratch<char>(used_parts * results * sizeof(float)).data;
    merge.operands[1] = items.formula.operands[0] = {partials, DType::kFloat32};
    for (int64_t axis = 0, stride = 1; axis < static_cast<int64_t>(kept.size());
         stride *= kept[axis++].size) {
      merged[axis].strides = {{kept[axis].strides.of[0], stride}};
      kept[axis].strides.of[0] = stride;
    }
  }

  const Dimension along = kept[0];
  const int64_t run = runs_along_terms ? 1 : device.is_gpu() ? kGpuRun : kCpuRun;
  kept[0] = {CeilDiv(along.size, run), Offsets{}.Plus(along.strides, run)};
  const int64_t count = results / along.size * kept[0].size * used_parts;
  FD_EXPECT(count <= INT32_MAX);
  for (const Dimension& axis : kept) {
    items.sizes[items.rank] = Divisor(axis.size);
    items.strides[items.rank++] = axis.strides;
  }
  const int64_t bytes = 16 * Min(run, along.size) * Min(items.part_size, reduced.size);
  if (runs_along_terms && device.is_gpu() && HasPiecesOfTerms(items)) {
    DispatchFloat(formula.operands[1].dtype, [&](auto zero) {
      const PiecesOfTerms<decltype(zero)> body{items};
      if (items.part_size <= kMostShortTerms) return ForEachInTeams<kShortLanes>(device, count, bytes, body);
      ForEachInTeams<kReducingLanes>(device, count, bytes, body);
    });
  } else if (runs_along_terms) {
    ForEachInTeams<kReducingLanes>(device, count, bytes, RunsOfTerms{items});
  } else {
    ForEachInTeams<1>(device, count, bytes, RunsOfResults{items, along});
  }
  if (used_parts > 1) Reduce(device, merge, merged, {used_parts, {{0, results}}});
}

// Numbers: the function, the reduction, the reduced axis from the end or -1, and for kTake its axis from the
// end. The result has size 1 on the reduced axis.
void MapReduce(const Device& device, const ArrayCall& call) {
  Formula formula{{}, static_cast<Function>(call.numbers[0]), static_cast<Reduction>(call.numbers[1])};
  const int reduced_axis = call.numbers[2],
            taken_axis = formula.function == Function::kTake ? call.numbers[3] : -1;
  for (int i = 0; i < kOperands; ++i)
    formula.operands[i] = {call.views[i].data, call.views[i].dtype, call.views[i].constant};

  std::vector<Dimension> kept;
  Dimension reduced;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    Dimension dimension{call.views[0].SizeFromEnd(axis)};
    for (int i = 0; i < kOperands; ++i) {
      const View& view = call.views[i];
      const int64_t size = view.SizeFromEnd(axis),
                    stride = size == 1 ? 0 : view.strides[view.rank - 1 - axis];
      if (i == 1 && axis == taken_axis) {
        FD_EXPECT(view.data && size > 0);
        formula.taken_size = size, formula.taken_stride = stride;
        continue;
      }
      if (axis == reduced_axis && i > 0 && dimension.size == 1) dimension.size = size;
      FD_EXPECT(size == dimension.size || size == 1);
      dimension.strides.of[i] = stride;
    }
    if (axis == reduced_axis) {
      FD_EXPECT(dimension.strides.of[0] == 0);
      reduced = dimension;
    } else if (dimension.size > 1) {
      // An axis that continues the one inside it joins it.
      const Offsets next = kept.empty() ? Offsets{} : Offsets{}.Plus(kept.back().strides, kept.back().size);
      const bool joins = !kept.empty() && std::equal(next.of, next.of + kOperands, dimension.strides.of);
      joins ? void(kept.back().size *= dimension.size) : kept.push_back(dimension);
    }
  }
  if (kept.empty()) kept.emplace_back();
  Reduce(device, formula, kept, reduced);
}

const LazyKernels kernels("arrays", MapReduce);

}  // namespace
}  // namespace fd
