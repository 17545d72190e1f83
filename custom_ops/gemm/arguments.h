// The arguments that describe a weight, and their checks.
#pragma once

#include <initializer_list>

#include "gemm/gemm.h"
#include "runtime/declaration.h"
#include "runtime/strided_view.h"

namespace fd {

using AnyWeight = DTypeVariable<1, float, Half, BFloat16, int8_t, Float8>;
using AnyWeightScale = DTypeVariable<2, float, Half, BFloat16>;

// An argument, with the axes that it was given. A weight of experts has one more axis, in front.
struct TensorArgument {
  const char* name = "";
  const void* data = nullptr;
  DType dtype = {};
  bool given = false;
  Strided layout = {};

  TensorArgument() = default;
  TensorArgument(const char* name, const void* data, DType dtype, std::initializer_list<int64_t> sizes);
  template <typename T>
  TensorArgument(const char* name, const Array<T>& array, int declared_rank)
      : name(name), data(array.data), dtype(array.dtype), given(array.given) {
    TakeAxes(array.sizes, nullptr, array.omitted_axes, declared_rank);
  }
  template <typename T>
  TensorArgument(const char* name, const StridedView<T>& view)
      : name(name), data(view.data), dtype(view.dtype), given(view.given) {
    TakeAxes(view.sizes, view.strides, view.omitted_axes, view.rank);
  }

  // An axis that the argument lacks has size 1.
  int64_t SizeAt(int axis) const { return axis < layout.rank ? layout.sizes[axis] : 1; }
  // It is 0 for an axis of size 1, whose number all share.
  int64_t StepAt(int axis) const { return SizeAt(axis) > 1 ? layout.strides[axis] : 0; }
  std::string ShapeText() const;

 private:
  void TakeAxes(const int64_t* sizes, const int64_t* strides, int first, int end);
};

struct WeightArguments {
  static constexpr int64_t kInferredGroupSize = INT64_MIN;

  WeightFormat format;
  TensorArgument weight, scales, zero_points;
  int64_t group_size = kInferredGroupSize;

  // `dtype` is that of the results.
  GemmWeight Checked(DType dtype) const;
};

// Any other name, such as "none", is that of unquantised weights.
WeightFormat FormatNamed(std::string_view name);

// The same for a dense layer's weight, where no name stands for [N, K].
inline WeightFormat DenseFormatNamed(std::string_view name) {
  return name.empty() ? WeightFormat::kRows : FormatNamed(name);
}

// A packed weight's sizes, without any data.
GemmWeight CheckedPackedSizes(const char* argument, WeightFormat format, int64_t n, int64_t k,
                              int64_t group_size);

// Both must fit the tiles' counters.
void CheckRowsOfGemm(const char* argument, int64_t rows, const GemmWeight& weight);
void CheckK(const char* argument, int64_t k, const char* weight_argument, const GemmWeight& weight);
// Only the CPU multiplies float32 rows by a quantised weight.
void CheckDTypeOfRows(const Device& device, const char* argument, DType dtype, const GemmWeight& weight);

// Gives the job rows of fp8 codes their scales: [1], [M] or, in blocks, [>=M, K / 128].
void SetRowScales(GemmJob& job, const TensorArgument& scales);

}  // namespace fd
