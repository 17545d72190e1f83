// Quantisation to fp8 with one scale for a tensor, or one for each token.
#include "primitives/atomics.h"
#include "primitives/float8.h"
#include "quantization/quantize_rows.h"
#include "quantization/tuning.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// Multiplying by the reciprocal and dividing differ in the last bit, and FastDeploy's kernels do both.
template <int kWidth>
FD_HD void StoreScaled(Float8* to, Piece<float, kWidth> numbers, float scale, bool divides) {
  const float inverse = scale == 0 ? 0 : 1 / scale;
  if (scale != 0 && (divides || fabsf(inverse) == INFINITY)) {
    FD_UNROLL
    for (float& number : numbers.at) number /= scale;
  } else {
    FD_UNROLL
    for (float& number : numbers.at) number *= inverse;
  }
  StoreFloat8(to, numbers);
}

struct ScaledQuant {
  Array<Float8> out;
  Array<const AnyFloat> input;

  template <typename T>
  static FD_HD int64_t RowsOf(const Array<T>& array) {
    return array.sizes[0] * array.sizes[1] * array.sizes[2];
  }
  FD_HD int64_t width() const { return input.sizes[3]; }
  template <typename T>
  FD_HD const T* numbers() const {
    return reinterpret_cast<const T*>(input.data);
  }

  void CheckRows(const char* argument, int64_t rows) const {
    if (rows >= RowsOf(input)) return;
    throw ArgumentError(argument, "a row for each of the " + std::to_string(RowsOf(input)) + " of 'input'",
                        std::to_string(rows) + " rows");
  }

  // `unit` is what the pieces must divide.
  template <typename Visit>
  void Dispatch(int64_t unit, const Visit& visit) const {
    const bool are_wide = StartsAligned(out.data) && StartsAligned(input.data) && unit % kCodePiece == 0;
    DispatchPieces<kCodePiece>(input.dtype, are_wide, visit);
  }
};

// The two passes over a tensor that has one scale. An item is a part of it.
template <typename T, int kWidth, bool kFindsScale>
struct TensorPass {
  static constexpr int kPartNumbers = kTensorPartThreads * kTensorPartPieces * kWidth;
  Span<const T> numbers;
  Float8* codes;
  float* scale;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t part) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const float own_scale = kFindsScale ? 0 : *scale;
    const int64_t end = Min((part + 1) * kPartNumbers, numbers.size);
    constexpr int kStride = Team::kSize * kWidth;
    float largest = 0;
    for (int64_t first = part * kPartNumbers + team.rank() * kWidth; first < end;
         first += kTensorPartPieces * kStride) {
      Piece<float, kWidth> pieces[kTensorPartPieces];
      FD_UNROLL
      for (int i = 0; i < kTensorPartPieces; ++i)
        pieces[i] = LoadFloats<kWidth>(&numbers[Min(first + i * kStride, end - kWidth)]);
      FD_UNROLL
      for (int i = 0; i < kTensorPartPieces; ++i) {
        if constexpr (kFindsScale) {
          // One token's infinity must not erase all the others.
          FD_UNROLL
          for (const float number : pieces[i].at)
            largest = fabsf(number) < INFINITY ? Max(fabsf(number), largest) : largest;
        } else if (first + i * kStride < end) {
          StoreScaled(codes + first + i * kStride, pieces[i], own_scale, false);
        }
      }
    }
    if constexpr (kFindsScale) {
      largest = team.Reduce(largest, Larger{});
      // Numbers that are not negative have the order of their bits.
      if (team.rank() == 0)
        AtomicRaise(*reinterpret_cast<int32_t*>(scale), BitCast<int32_t>(largest / kLargestFp8));
    }
  }
};

template <typename Scale>
struct TensorQuant : ScaledQuant {
  Span<Scale> scale;

  void Run(const Device& device) const {
    CheckRows("out", RowsOf(out));
    const int64_t size = RowsOf(input) * width();
    Dispatch(size, [&](auto zero, auto piece) {
      using T = decltype(zero);
      const auto run = [&](auto finds_scale) {
        using Pass = TensorPass<T, piece(), finds_scale()>;
        ForEachInTeams<kTensorPartThreads>(
            device, CeilDiv(size, Pass::kPartNumbers), 16 * Pass::kPartNumbers,
            Pass{{numbers<T>(), size}, out.data, const_cast<float*>(scale.data)});
      };
      if constexpr (!std::is_const_v<Scale>) run(std::true_type{});
      run(std::false_type{});
    });
  }
};

struct TokenQuant : ScaledQuant {
  Span<float> scales;
  float scale_ub;
  Span<const AnyFloat> norm_weight = {};
  float epsilon = 0;

  template <typename T, int kWidth, typename Team>
  FD_HD void Normalize(const Team& team, Piece<T, kWidth> (&kept)[kRowPiecesPerThread]) const {
    Piece<T, kWidth> gains[kRowPiecesPerThread];
    float squares = 0;
    FD_UNROLL
    for (int i = 0; i < kRowPiecesPerThread; ++i) {
      const int64_t at = Min((team.rank() + i * Team::kSize) * kWidth, width() - kWidth);
      gains[i] = LoadPiece<kWidth>(&norm_weight.As<const T>()[at]);
    }
    FD_UNROLL
    for (const auto& piece : kept) squares += Dot(ToFloats(piece), ToFloats(piece));
    const float inverse = InverseRoot(team.Reduce(squares) / width() + epsilon);
    FD_UNROLL
    for (int i = 0; i < kRowPiecesPerThread * kWidth; ++i) {
      T& number = kept[i / kWidth].at[i % kWidth];
      number = FromFloat<T>(ToFloat(number) * inverse * ToFloat(gains[i / kWidth].at[i % kWidth]));
    }
  }

  // A thread keeps its first pieces of the row, and reads any others twice.
  template <typename T, int kWidth, typename Team>
  FD_HD void Apply(const Team& team, int64_t row) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    constexpr int kStride = Team::kSize * kWidth;
    const int64_t first = team.rank() * kWidth;
    const int64_t rest = first + kRowPiecesPerThread * kStride;
    const T* const from = numbers<T>() + row * width();
    Piece<T, kWidth> kept[kRowPiecesPerThread] = {};
    FD_UNROLL
    for (int i = 0; i < kRowPiecesPerThread; ++i) {
      if (first + i * kStride < width()) kept[i] = LoadPiece<kWidth>(from + first + i * kStride);
    }
    if (norm_weight.given) Normalize(team, kept);
    float largest = 0;
    FD_UNROLL
    for (const auto& piece : kept) largest = LargestMagnitude(ToFloats(piece), largest);
    for (int64_t at = rest; at < width(); at += kStride)
      largest = LargestMagnitude(LoadFloats<kWidth>(from + at), largest);
    largest = team.Reduce(largest, Larger{});
    const float scale = (scale_ub > 0 ? Min(largest, scale_ub) : largest) / kLargestFp8;
    if (team.rank() == 0) scales[row] = scale;
    Float8* const codes = out.data + row * width();
    const bool divides = width() % 8 != 0;
    FD_UNROLL
    for (int i = 0; i < kRowPiecesPerThread; ++i) {
      if (first + i * kStride < width())
        StoreScaled(codes + first + i * kStride, ToFloats(kept[i]), scale, divides);
    }
    for (int64_t at = rest; at < width(); at += kStride)
      StoreScaled(codes + at, LoadFloats<kWidth>(from + at), scale, divides);
  }

  void Run(const Device& device) const {
    CheckRows("out", RowsOf(out));
    CheckRows("scales", scales.size);
    Dispatch(width(), [&](auto zero, auto piece) {
      const Typed<TokenQuant, decltype(zero), piece()> body{*this};
      if (width() <= kNarrowRowThreads * kRowPiecesPerThread * piece())
        return ForEachInTeams<kNarrowRowThreads>(device, RowsOf(input), 32 * width(), body);
      ForEachInTeams<kWideRowThreads>(device, RowsOf(input), 32 * width(), body);
    });
  }
};

template <typename Op>
void DeclareTensors(Declare<Op>& op) {
  op.Arg("out", &Op::out, "[X?, Y?, N?, H]", "The codes. It may have spare rows.")
      .Arg("input", &Op::input, "[A?, B?, T?, H]");
}

using StaticQuant = TensorQuant<const float>;
using DynamicQuant = TensorQuant<float>;

PD_BUILD_STATIC_OP(static_scaled_fp8_quant, StaticQuant)
    .Doc("Quantise to `fp8(x * (1 / scale))`. A scale of 0 gives codes of 0.")
    .With(DeclareTensors<StaticQuant>)
    .Arg("scale", &StaticQuant::scale, "[1]");

PD_BUILD_STATIC_OP(dynamic_scaled_fp8_quant, DynamicQuant)
    .Doc("Raise the scale to the largest finite magnitude over 448, and apply `static_scaled_fp8_quant`.")
    .With(DeclareTensors<DynamicQuant>)
    .Arg("scale", &DynamicQuant::scale, "[1]", "Pass 0 for a scale of this input alone.");

PD_BUILD_STATIC_OP(dynamic_per_token_scaled_fp8_quant, TokenQuant)
    .Doc("Quantise each row to fp8 by its own scale: its largest magnitude over 448.")
    .With(DeclareTensors<TokenQuant>)
    .Arg("scales", &TokenQuant::scales, "[U?, V?, S]", "One for each row, in any shape.")
    .Arg("scale_ub", &TokenQuant::scale_ub, "", "If it is positive, it caps the largest magnitude.");

}  // namespace

bool QuantizesWithNorm(const Device& device, const Rows<const AnyFloat>& x,
                       Span<const AnyFloat> norm_weight) {
  return device.is_gpu() && x.stride == x.width && x.width % kCodePiece == 0 &&
         x.width <= kWideRowThreads * kRowPiecesPerThread * kCodePiece && StartsAligned(x.data) &&
         StartsAligned(norm_weight.data);
}

void QuantizeTokens(const Device& device, const Rows<const AnyFloat>& x, Float8* codes, float* scales,
                    Span<const AnyFloat> norm_weight, float epsilon) {
  const ScaledQuant tensors{{codes, {1, 1, x.count, x.width}}, {x.data, {1, 1, x.count, x.width}, x.dtype}};
  TokenQuant{tensors, {scales, x.count}, 0, norm_weight, epsilon}.Run(device);
}

}  // namespace fd
