#include "binding/call.h"

#include <algorithm>
#include <utility>

#include "paddle/phi/core/generator.h"
#include "runtime/strided_view.h"

// With CUDA this header needs those of cuBLAS, for checks that do not affect the tensor's layout.
#pragma push_macro("PADDLE_WITH_CUDA")
#undef PADDLE_WITH_CUDA
#include "paddle/phi/core/dense_tensor.h"
#pragma pop_macro("PADDLE_WITH_CUDA")

namespace fd {
namespace {

class PaddleDevice final : public Device {
 public:
  PaddleDevice(const phi::Place& place, const Arguments& arguments) : place_(place) {
    if (place.GetType() != phi::AllocationType::GPU) return;
    SelectGpu(place.GetDeviceId());
#ifdef PADDLE_WITH_CUDA
    // Any tensor gives the current stream of the current GPU.
    for (const Argument& argument : arguments) {
      if (!argument.tensor) continue;
      stream_ = argument.tensor->stream();
      break;
    }
#endif
  }

  Seed NextSeed(uint64_t count) const override {
    if (!is_gpu()) return {phi::DefaultCPUGenerator()->Random64(), 0};
    const auto [key, offset] = phi::DefaultCUDAGenerator(place_.GetDeviceId())->IncrementOffset(count);
    return {key, offset};
  }

 private:
  void* Allocate(size_t bytes) const override {
    const std::vector<int64_t> shape{static_cast<int64_t>(Max(bytes, size_t{1}))};
    return scratch_.emplace_back(paddle::experimental::empty(shape, paddle::DataType::UINT8, place_)).data();
  }

  phi::Place place_;
  mutable std::vector<paddle::Tensor> scratch_;
};

// An op's struct, whose fields are filled through their declared offsets.
class BoundOp {
 public:
  BoundOp(const Declaration& declaration, const Arguments& arguments) {
    declaration.construct(bytes_);
    for (const size_t flag : declaration.raised_flags) bytes_[flag] = true;
    for (size_t i = 0; i < declaration.params.size(); ++i) BindAttribute(declaration.params[i], arguments[i]);
  }

  const void* get() const { return bytes_; }

  // A view's layout does not depend on its element type, so `char` stands for all of them.
  void BindTensor(const Param& param, const CheckedTensor& tensor) {
    const Strided& layout = tensor.layout;
    char* const data = static_cast<char*>(tensor.data);
    const int64_t rows = layout.SizeFromEnd(1), width = layout.SizeFromEnd(0);
    const Cube<char> cube{data, layout.SizeFromEnd(2), rows, width};
    switch (param.kind) {
      case Kind::kCell:
        return Store(param, Cell<char>{data, tensor.on_gpu});
      case Kind::kSpan:
        return Store(param, Span<char>{data, layout.Elements(), tensor.dtype, true, data && !tensor.on_gpu});
      case Kind::kRows: {
        const int64_t stride = data && layout.rank == 2 ? layout.strides[0] : 0;
        return Store(param, Rows<char>{data, rows, width, stride, tensor.dtype, true});
      }
      case Kind::kCube:
        return Store(param, cube);
      case Kind::kTypedCube:
        return Store(param, TypedCube<char>{cube, tensor.dtype, true});
      case Kind::kStridedView:
        return Store(param, StridedView<const char>{layout, data, tensor.dtype, true, tensor.omitted_axes});
      default:
        Array<char> array{data, {}, tensor.dtype, true, tensor.omitted_axes};
        std::copy_n(layout.sizes, layout.rank, array.sizes);
        Store(param, array);
    }
  }

  DType DTypeOf(const Param& result, const DTypeVariables& variables) const {
    if (result.choose_dtype) return result.choose_dtype(bytes_);
    const DTypeSet allowed = result.dtypes;
    return allowed.variable < 0 ? allowed.First() : variables[allowed.variable].value_or(allowed.First());
  }

 private:
  void BindAttribute(const Param& param, const Argument& argument) {
    if (param.kind == Kind::kInt) return Store(param, argument.integer);
    if (param.kind == Kind::kBool) return Store(param, argument.integer != 0);
    if (param.kind == Kind::kFloat) return Store(param, argument.real);
    if (param.kind == Kind::kString) return Store(param, argument.text);
    if (!param.takes_number || argument.tensor) return;
    if (param.takes_float()) return Store(param, PerRow<float>(argument.real));
    Store(param, PerRow<int64_t>(argument.integer));
  }

  template <typename Field>
  void Store(const Param& param, const Field& value) {
    std::memcpy(bytes_ + param.field, &value, sizeof(value));
  }

  alignas(std::max_align_t) char bytes_[kMaxOpBytes];
};

// A matrix or a strided view may have gaps between its rows. Any other gap costs a copy.
void CloseGaps(const Param& param, CheckedTensor& tensor, const Device& device) {
  const bool has_strides = param.kind == Kind::kRows || param.kind == Kind::kStridedView;
  const int first_axis = has_strides ? tensor.layout.rank - 1 : 0;
  if (!tensor.data || param.takes_any_strides || tensor.layout.IsContiguous(first_axis)) return;
  tensor.data = ContiguousCopy(device, tensor.data, tensor.layout, tensor.dtype);
  tensor.layout.SetContiguousStrides();
}

CheckedTensor LayOutResult(const BoundOp& op, const Param& result, const CheckedCall& call, bool on_gpu) {
  CheckedTensor bound{
      nullptr, on_gpu, op.DTypeOf(result, call.dtypes), {static_cast<int>(result.axes.size())}};
  Strided& layout = bound.layout;
  for (int axis = 0; axis < layout.rank; ++axis) layout.sizes[axis] = call.SizeOf(result.axes[axis]);
  layout.SetContiguousStrides();
  if (const int64_t stride = result.column_stride ? result.column_stride(op.get()) : 0) {
    const int64_t rows = std::exchange(layout.sizes[layout.rank - 2], stride);
    layout.SetContiguousStrides();
    layout.sizes[layout.rank - 2] = rows;
    layout.strides[layout.rank - 2] = 1;
    layout.strides[layout.rank - 1] = stride;
  }
  return bound;
}

// It counts the gaps between a result's columns.
int64_t StoredElements(const Strided& layout) {
  int64_t elements = layout.Elements();
  for (int axis = 0; axis < layout.rank && elements > 0; ++axis)
    elements = Max(elements, layout.sizes[axis] * layout.strides[axis]);
  return elements;
}

// Results that nobody reads share one allocation.
void BindResultsToScratch(BoundOp& op, const Declaration& declaration, const Arguments& arguments,
                          const CheckedCall& call, const Device& device) {
  const auto place_each = [&](char* scratch) {
    int64_t bytes = 0;
    for (const Param& result : declaration.results) {
      if (!IsRequested(result, arguments) || !result.alias_of.empty()) continue;
      CheckedTensor bound = LayOutResult(op, result, call, device.is_gpu());
      bound.data = scratch ? scratch + bytes : nullptr;
      op.BindTensor(result, bound);
      bytes += CeilDiv(StoredElements(bound.layout) * SizeOf(bound.dtype), 16) * 16;
    }
    return bytes;
  };
  place_each(device.Scratch<char>(place_each(nullptr)).data);
}

paddle::Tensor AllocateResult(BoundOp& op, const Param& result, const CheckedCall& call, bool on_gpu) {
  CheckedTensor bound = LayOutResult(op, result, call, on_gpu);
  const Strided& layout = bound.layout;
  int first = 0;
  while (result.axes[first].omissible && call.omitted[result.axes[first].symbol]) ++first;
  const std::vector<int64_t> shape(layout.sizes + first, layout.sizes + layout.rank);
  const bool has_own_strides = result.column_stride && layout.Elements() > 0;
  paddle::Tensor tensor = paddle::experimental::empty(
      has_own_strides ? std::vector{StoredElements(layout)} : shape, ToPaddle(bound.dtype), call.place);
  if (layout.Elements() > 0) bound.data = tensor.data();
  if (has_own_strides) {
    auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
    dense.Resize(common::DDim(shape.data(), shape.size()));
    dense.set_strides(common::DDim(layout.strides + first, shape.size()));
  }
  op.BindTensor(result, bound);
  return tensor;
}

bool HasOnlyEmptyOutputs(const Declaration& op, const Arguments& arguments, const CheckedCall& call) {
  bool has_outputs = !op.results.empty();
  for (size_t i = 0; i < op.params.size(); ++i) {
    if (op.params[i].written && call.tensors[i].data) return false;
    has_outputs |= op.params[i].written;
  }
  const auto is_zero = [&](const Axis& axis) { return call.SizeOf(axis) == 0; };
  return has_outputs && std::all_of(op.results.begin(), op.results.end(), [&](const Param& result) {
           return !IsRequested(result, arguments) ||
                  std::any_of(result.axes.begin(), result.axes.end(), is_zero);
         });
}

std::vector<paddle::Tensor> Run(const Declaration& declaration, const Arguments& arguments, Results kept) {
  CheckedCall call = Check(declaration, arguments);
  const PaddleDevice device(call.place, arguments);
  BoundOp op(declaration, arguments);
  for (size_t i = 0; i < declaration.params.size(); ++i) {
    const Param& param = declaration.params[i];
    if (!arguments[i].tensor || param.kind == Kind::kIgnored) continue;
    CloseGaps(param, call.tensors[i], device);
    op.BindTensor(param, call.tensors[i]);
  }
  for (const Extent& extent : declaration.extents)
    call.symbols[extent.symbol] = extent.compute(op.get(), device);
  if (call.oversized && !HasOnlyEmptyOutputs(declaration, arguments, call))
    RefuseOversized(declaration, arguments, *call.oversized);

  std::vector<paddle::Tensor> results;
  if (kept == Results::kDiscarded) {
    BindResultsToScratch(op, declaration, arguments, call, device);
  } else {
    results.reserve(declaration.results.size());
    for (const Param& result : declaration.results) {
      if (!result.alias_of.empty()) {
        results.push_back(*arguments[declaration.PositionOf(result.alias_of)].tensor);
      } else {
        results.push_back(IsRequested(result, arguments) ? AllocateResult(op, result, call, device.is_gpu())
                                                         : paddle::Tensor());
      }
    }
  }
  if (!call.oversized) declaration.run(op.get(), device);
  return results;
}

}  // namespace

std::vector<paddle::DataType> ResultDataTypes(const Declaration& declaration, const Arguments& attributes,
                                              const std::vector<paddle::DataType>& input_types) {
  BoundOp op(declaration, attributes);
  DTypeVariables variables;
  auto input_type = input_types.begin();
  for (const Param& param : declaration.params) {
    if (!param.is_tensor()) continue;
    // A wrong dtype is left for the checks to report when the op runs.
    const std::optional<DType> dtype = FromPaddle(*input_type++, param.dtypes);
    if (!dtype) continue;
    op.BindTensor(param, {nullptr, false, *dtype, {}});
    if (const int index = param.dtypes.variable; index >= 0 && !variables[index]) variables[index] = dtype;
  }
  std::vector<paddle::DataType> types;
  for (const Param& result : declaration.results) types.push_back(ToPaddle(op.DTypeOf(result, variables)));
  return types;
}

void OnDeviceOf(const paddle::Tensor& tensor, const std::function<void(const Device&)>& body) {
  Arguments arguments{};
  arguments[0].tensor = &tensor;
  body(PaddleDevice(tensor.place(), arguments));
}

std::vector<paddle::Tensor> Call(const Declaration& op, const Arguments& arguments, Results kept) {
  try {
    return Run(op, arguments, kept);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(op.name + ": " + error.what());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(op.name + ": " + error.what());
  }
}

}  // namespace fd
