#include "binding/call.h"

#include "paddle/phi/core/generator.h"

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

// A view's layout does not depend on its element type.
template <typename View>
void Store(char* op, const Param& param, const View& view) {
  std::memcpy(op + param.field, &view, sizeof(view));
}

DType DTypeIn(const CheckedCall& call, const Param& param) {
  return IsChosenByCall(param.dtype) ? call.float_dtype : param.dtype;
}

void BindTensor(char* op, const Param& param, const CheckedTensor& tensor, DType dtype,
                const Device& device) {
  const Strided& layout = tensor.layout;
  const int64_t rows = layout.sizes[1], width = layout.sizes[2];
  void* data = tensor.data;
  if (param.kind == Kind::kCell) return Store(op, param, Cell<char>{static_cast<char*>(data), tensor.on_gpu});

  int64_t stride = data ? layout.strides[1] : 0;
  if (data && !IsDense(layout, /*first_axis=*/param.kind == Kind::kRows ? 2 : 0)) {
    data = Compact(device, data, layout, dtype);
    stride = width;
  }
  char* bytes = static_cast<char*>(data);
  if (param.kind == Kind::kSpan)
    return Store(op, param, Span<char>{bytes, layout.sizes[0] * rows * width, dtype, true});
  const Cube<char> cube{bytes, layout.sizes[0], rows, width};
  if (param.kind == Kind::kCube) return Store(op, param, cube);
  if (param.kind == Kind::kTypedCube) return Store(op, param, TypedCube<char>{cube, dtype, true});
  Store(op, param, Rows<char>{bytes, rows, width, stride, dtype, true});
}

paddle::Tensor AllocateResult(char* op, const Param& result, const CheckedCall& call, const Device& device) {
  std::vector<int64_t> shape(result.axes.size());
  Strided layout = {{1, 1, 1}, {0, 0, 1}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    layout.sizes[kMaxRank - shape.size() + axis] = shape[axis] = call.SizeOf(result.axes[axis]);
  }
  layout.strides[1] = layout.sizes[2];
  layout.strides[0] = layout.sizes[1] * layout.sizes[2];
  const DType dtype = DTypeIn(call, result);
  paddle::Tensor tensor = paddle::experimental::empty(shape, ToPaddle(dtype), call.place);
  void* data = layout.sizes[0] * layout.strides[0] > 0 ? tensor.data() : nullptr;
  BindTensor(op, result, {data, device.is_gpu(), layout}, dtype, device);
  return tensor;
}

std::vector<paddle::Tensor> Run(const Declaration& declaration, const Arguments& arguments) {
  CheckedCall call = Check(declaration, arguments);
  const PaddleDevice device(call.place, arguments);
  alignas(std::max_align_t) char op[kMaxOpBytes];
  declaration.construct(op);
  for (const size_t flag : declaration.raised_flags) op[flag] = true;

  for (size_t i = 0; i < declaration.params.size(); ++i) {
    const Param& param = declaration.params[i];
    if (param.kind == Kind::kInt) {
      Store(op, param, arguments[i].integer);
    } else if (param.kind == Kind::kBool) {
      Store(op, param, arguments[i].integer != 0);
    } else if (arguments[i].tensor && param.kind != Kind::kIgnored) {
      BindTensor(op, param, call.tensors[i], DTypeIn(call, param), device);
    } else if (param.takes_float()) {
      Store(op, param, PerRow<float>(arguments[i].real));
    } else if (param.takes_number) {
      Store(op, param, PerRow<int64_t>(arguments[i].integer));
    }
  }
  for (const Extent& extent : declaration.extents) call.symbols[extent.symbol] = extent.compute(op, device);

  std::vector<paddle::Tensor> results;
  results.reserve(declaration.results.size());
  for (const Param& result : declaration.results) {
    results.push_back(IsRequested(result, arguments) ? AllocateResult(op, result, call, device)
                                                     : paddle::Tensor());
  }
  declaration.run(op, device);
  return results;
}

}  // namespace

bool IsCapturing(const paddle::Tensor& tensor) {
  Arguments arguments{};
  arguments[0].tensor = &tensor;
  return PaddleDevice(tensor.place(), arguments).IsCapturing();
}

std::vector<paddle::Tensor> Call(const Declaration& op, const Arguments& arguments) {
  try {
    return Run(op, arguments);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(op.name + ": " + error.what());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(op.name + ": " + error.what());
  }
}

}  // namespace fd
