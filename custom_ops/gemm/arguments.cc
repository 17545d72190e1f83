#include "gemm/arguments.h"

#include <algorithm>

#include "runtime/dtype_names.h"

namespace fd {
namespace {

using std::to_string;

// A block of fp8 weights has 2^kFp8BlockShift outputs.
constexpr int kFp8BlockShift = 7;
// With this, a GEMM has fewer than 2^31 items even if each tile has one row.
constexpr int64_t kMaxGemmResults = int64_t{1} << 36;

void CheckMultiple(const char* argument, const char* axis, int64_t size, int multiple) {
  if (size > 0 && size % multiple == 0 && size <= kMaxGemmSize) return;
  throw ArgumentError(argument,
                      std::string(axis) + " to be a multiple of " + to_string(multiple) + " from " +
                          to_string(multiple) + " to 2^30",
                      to_string(size));
}

class WeightChecker : WeightArguments {
 public:
  WeightChecker(const WeightArguments& arguments, DType dtype)
      : WeightArguments(arguments),
        dtype_(dtype),
        first_(weight.layout.rank - 2),
        experts_(first_ ? weight.SizeAt(0) : 1) {}

  GemmWeight Run() const {
    GemmWeight checked = IsQuantized(format) ? QuantizedWeight() : UnquantizedWeight();
    if (experts_ * Max(checked.n, 1) > kMaxGemmSize)
      throw ArgumentError(weight.name, "at most 2^30 outputs of all the experts", weight.ShapeText());
    checked.dtype = weight.dtype;
    checked.experts = experts_;
    checked.data = static_cast<const char*>(weight.data);
    return checked;
  }

 private:
  std::string Kind() const {
    constexpr const char* kNames[] = {"int4", "int8", "fp8", "unquantised", "unquantised"};
    return std::string(kNames[static_cast<int>(format)]) + " weights";
  }
  std::string Shape(const std::string& axes) const {
    return "[" + (first_ ? to_string(experts_) + ", " : "") + axes + "]";
  }

  void CheckDType(const TensorArgument& tensor, DType expected) const {
    if (tensor.dtype != expected)
      throw ArgumentError(tensor.name, "dtype " + NameOf(expected) + " for " + Kind(), NameOf(tensor.dtype));
  }
  void CheckAbsent(const TensorArgument& tensor) const {
    if (tensor.given) throw ArgumentError(tensor.name, "None for " + Kind(), "a tensor");
  }

  GemmWeight UnquantizedWeight() const {
    if (SizeOf(weight.dtype) == 1)
      throw ArgumentError(weight.name,
                          "dtype float32, float16 or bfloat16, since no quantised format is named",
                          NameOf(weight.dtype));
    CheckAbsent(scales);
    CheckAbsent(zero_points);
    const bool is_rows = format == WeightFormat::kRows;
    const int64_t k = weight.SizeAt(first_ + is_rows), n = weight.SizeAt(first_ + !is_rows);
    if (Max(k, n) > kMaxGemmSize)
      throw ArgumentError(weight.name, "axes of at most 2^30", weight.ShapeText());
    return {format, {}, 1, static_cast<int>(n), static_cast<int>(k)};
  }

  GemmWeight QuantizedWeight() const {
    const bool is_fp8 = format == WeightFormat::kFp8;
    CheckDType(weight, is_fp8 ? DType::kFloat8 : DType::kInt8);
    if (!scales.given) throw ArgumentError(scales.name, "a tensor for " + Kind(), "None");
    CheckDType(scales, is_fp8 ? DType::kFloat32 : dtype_);
    return is_fp8 ? Fp8Weight() : PackedWeight();
  }

  bool HasExpertsAxis(const TensorArgument& tensor) const {
    return tensor.layout.rank <= first_ + 2 && (!first_ || tensor.SizeAt(0) == experts_);
  }

  GemmWeight PackedWeight() const {
    const int64_t n = weight.SizeAt(first_) * (format == WeightFormat::kInt4 ? 2 : 1),
                  k = weight.SizeAt(first_ + 1);
    const int64_t groups = scales.layout.rank == first_ + 2 ? scales.SizeAt(first_) : 1;
    const bool infers = group_size == kInferredGroupSize;
    const int64_t inferred = groups == 1 ? -1 : groups == k / 64 ? 64 : 128;
    GemmWeight checked = CheckedPackedSizes(weight.name, format, n, k, infers ? inferred : group_size);
    const auto shape_for = [&](int64_t count) { return Shape(to_string(count) + ", " + to_string(n)); };
    if (!HasExpertsAxis(scales) || scales.layout.rank <= first_ || groups != checked.groups() ||
        scales.layout.SizeFromEnd(0) != n) {
      const std::string expected =
          infers ? Shape(to_string(n)) + ", " + shape_for(k / 64) + " or " + shape_for(CeilDiv(k, 128)) +
                       " for these " + Kind()
                 : (checked.has_groups ? shape_for(checked.groups()) : Shape(to_string(n))) + " for these " +
                       Kind() + " and a group_size of " + to_string(group_size);
      throw ArgumentError(scales.name, "shape " + expected, scales.ShapeText());
    }
    checked.scales = {scales.data, groups * n, 1, n};
    if (!zero_points.given) return checked;
    if (zero_points.ShapeText() != scales.ShapeText())
      throw ArgumentError(zero_points.name, "shape " + scales.ShapeText() + ", that of '" + scales.name + "'",
                          zero_points.ShapeText());
    checked.zero_points = {zero_points.data, groups * n, 1, n};
    checked.has_groups = true;
    return checked;
  }

  GemmWeight Fp8Weight() const {
    const int64_t n = weight.SizeAt(first_), k = weight.SizeAt(first_ + 1);
    CheckMultiple(weight.name, "K", k, 16);
    CheckMultiple(weight.name, "N", n, kOutputMultiple);
    CheckAbsent(zero_points);
    GemmWeight checked{format, {}, 1, static_cast<int>(n), static_cast<int>(k)};
    const int64_t rows = scales.SizeAt(first_), groups = scales.SizeAt(first_ + 1),
                  block_rows = CeilDiv(n, 1 << kFp8BlockShift);
    const bool is_in_blocks =
        scales.layout.rank == first_ + 2 && rows == block_rows && groups == checked.blocks();
    if (!HasExpertsAxis(scales) || !(is_in_blocks || (groups == 1 && (rows == 1 || rows == n)))) {
      throw ArgumentError(scales.name,
                          "shape " + Shape("1") + ", " + Shape(to_string(n)) + " or " +
                              Shape(to_string(block_rows) + ", " + to_string(checked.blocks())) +
                              " for these " + Kind(),
                          scales.ShapeText());
    }
    checked.scales = {scales.data, first_ ? scales.StepAt(0) : 0, scales.StepAt(first_),
                      scales.StepAt(first_ + 1), is_in_blocks ? kFp8BlockShift : 0};
    if (groups > 1) {
      checked.has_groups = true;
      checked.group_shift = 0;
    }
    return checked;
  }

  DType dtype_;
  int first_;  // The first axis after the experts'.
  int64_t experts_;
};

}  // namespace

TensorArgument::TensorArgument(const char* name, const void* data, DType dtype,
                               std::initializer_list<int64_t> sizes)
    : name(name), data(data), dtype(dtype), given(true) {
  TakeAxes(sizes.begin(), nullptr, 0, sizes.size());
}

void TensorArgument::TakeAxes(const int64_t* sizes, const int64_t* strides, int first, int end) {
  layout.rank = end - first;
  std::copy(sizes + first, sizes + end, layout.sizes);
  if (!strides) return layout.SetContiguousStrides();
  std::copy(strides + first, strides + end, layout.strides);
}

std::string TensorArgument::ShapeText() const {
  std::string text = "[";
  for (int axis = 0; axis < layout.rank; ++axis) text += (axis ? ", " : "") + to_string(layout.sizes[axis]);
  return text + "]";
}

GemmWeight WeightArguments::Checked(DType dtype) const { return WeightChecker(*this, dtype).Run(); }

WeightFormat FormatNamed(std::string_view name) {
  if (name == "int4" || name == "weight_only_int4") return WeightFormat::kInt4;
  if (name == "int8" || name == "weight_only_int8") return WeightFormat::kInt8;
  return name == "fp8" ? WeightFormat::kFp8 : WeightFormat::kColumns;
}

GemmWeight CheckedPackedSizes(const char* argument, WeightFormat format, int64_t n, int64_t k,
                              int64_t group_size) {
  if (group_size != -1 && group_size != 64 && group_size != 128)
    throw ArgumentError("group_size", "-1, 64 or 128", to_string(group_size));
  CheckMultiple(argument, "K", k, Int8::kBlockK);
  CheckMultiple(argument, "N", n, kOutputMultiple);
  GemmWeight weight{format, DType::kInt8, 1, static_cast<int>(n), static_cast<int>(k)};
  if (group_size != -1) {
    weight.has_groups = true;
    weight.group_shift = group_size == 128 ? 1 : 0;
  }
  return weight;
}

void CheckRowsOfGemm(const char* argument, int64_t rows, const GemmWeight& weight) {
  if (rows <= kMaxGemmSize && rows * weight.n <= kMaxGemmResults) return;
  throw ArgumentError(argument, "at most 2^30 rows, and 2^36 outputs of them all",
                      to_string(rows) + " rows of " + to_string(weight.n) + " outputs");
}

void CheckDTypeOfRows(const Device& device, const char* argument, DType dtype, const GemmWeight& weight) {
  if (!device.is_gpu() || !weight.is_quantized() || dtype != DType::kFloat32) return;
  throw ArgumentError(argument, "dtype float16 or bfloat16 for a quantised weight on a GPU", NameOf(dtype));
}

void CheckK(const char* argument, int64_t k, const char* weight_argument, const GemmWeight& weight) {
  if (k == weight.k) return;
  throw ArgumentError(weight_argument, "K = " + to_string(k) + " inputs, the width of '" + argument + "'",
                      to_string(weight.k));
}

void SetRowScales(GemmJob& job, const TensorArgument& scales) {
  const int64_t rows = scales.SizeAt(0), groups = job.weight.groups();
  const bool has_rows = rows >= job.x.count || (rows == 1 && groups == 1);
  if (!has_rows || scales.SizeAt(1) != groups) {
    const std::string m = to_string(job.x.count);
    throw ArgumentError(
        scales.name,
        groups > 1 ? "shape [" + m + ", " + to_string(groups) + "], since the weight's scales are in blocks"
                   : "shape [1] or [" + m + ", 1], since the weight's scales are not in blocks",
        scales.ShapeText());
  }
  job.x_scales = {scales.data, 0, scales.StepAt(0), scales.StepAt(1)};
}

}  // namespace fd
