// A registered op's inputs are the tensor arguments and its attributes the others; a PerRow is one of each.
// Its outputs are the results, empty if not requested, and an alias of every argument that is written in
// place.
#include "binding/registered.h"

#include <utility>

#include "binding/call.h"

namespace fd {
namespace {

using Shapes = std::vector<std::vector<int64_t>>;
using DataTypes = std::vector<paddle::DataType>;
using Attributes = std::vector<paddle::any>;

constexpr int64_t kUnknownSize = -1;

bool HasAttribute(const Param& param) { return !param.is_tensor() || param.takes_number; }

Arguments NumbersIn(const Declaration& op, const Attributes& attributes) {
  Arguments arguments;
  auto attribute = attributes.begin();
  for (size_t i = 0; i < op.params.size(); ++i) {
    if (op.params[i].takes_float()) {
      arguments[i].real = paddle::any_cast<float>(*attribute++);
    } else if (op.params[i].kind == Kind::kBool) {
      arguments[i].integer = paddle::any_cast<bool>(*attribute++);
    } else if (HasAttribute(op.params[i])) {
      arguments[i].integer = paddle::any_cast<int64_t>(*attribute++);
    }
  }
  return arguments;
}

void Compute(const Declaration& op, paddle::CustomOpKernelContext* context) try {
  Arguments arguments = NumbersIn(op, context->Attrs());
  for (size_t i = 0, inputs = 0; i < op.params.size(); ++i) {
    if (!op.params[i].is_tensor()) continue;
    const paddle::Tensor& tensor = context->InputAt(context->InputRangeAt(inputs++).first);
    if (!op.params[i].optional || tensor.defined()) arguments[i].tensor = &tensor;
  }
  std::vector<paddle::Tensor> results = Call(op, arguments);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) {
      results[i] = paddle::experimental::empty(std::vector<int64_t>{0}, ToPaddle(op.results[i].dtype),
                                               results[0].place());
    }
    paddle::AssignTensorImpl(results[i], context->AllMutablePlainOutput()->at(i));
  }
} catch (const std::exception& error) {
  RethrowForExecutor(error);
}

// Malformed shapes are left for the checks to report when the op runs.
Shapes InferShapes(const Declaration& op, const Shapes& input_shapes, const Attributes& attributes) {
  std::vector<int64_t> symbols(op.symbols.size(), kUnknownSize);
  const Arguments numbers = NumbersIn(op, attributes);
  size_t inputs = 0, position = 0;
  for (const Param& param : op.params) {
    const int64_t number = numbers[position++].integer;
    const std::vector<int64_t> sizes = param.is_tensor() ? input_shapes[inputs++] : std::vector{number};
    for (size_t i = 0; i < Min(sizes.size(), param.axes.size()); ++i) {
      const Axis& axis = param.axes[i];
      if (axis.symbol < 0 || axis.at_least || sizes[i] < axis.offset) continue;
      if (symbols[axis.symbol] == kUnknownSize) symbols[axis.symbol] = sizes[i] - axis.offset;
    }
  }
  Shapes shapes;
  for (const Param& result : op.results) {
    std::vector<int64_t>& shape = shapes.emplace_back();
    for (const Axis& axis : result.axes) {
      const int64_t base = axis.symbol < 0 ? 0 : symbols[axis.symbol];
      shape.push_back(base == kUnknownSize ? kUnknownSize : base + axis.offset);
    }
    if (!IsRequested(result, numbers)) shape = {0};
  }
  return shapes;
}

DataTypes InferDataTypes(const Declaration& op, const DataTypes& input_types) {
  paddle::DataType float_type = paddle::DataType::UNDEFINED;
  size_t input = 0;
  for (const Param& param : op.params) {
    if (!param.is_tensor()) continue;
    if (IsChosenByCall(param.dtype) && !param.optional) float_type = input_types[input];
    ++input;
  }
  DataTypes types;
  for (const Param& result : op.results) {
    types.push_back(IsChosenByCall(result.dtype) ? float_type : ToPaddle(result.dtype));
  }
  return types;
}

// Paddle takes plain function pointers, so each position in Declarations() gets functions of its own.
struct Callbacks {
  paddle::KernelFunc compute;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_data_types;
};

template <size_t kIndex>
constexpr Callbacks kCallbacksAt = {
    [](paddle::CustomOpKernelContext* context) { Compute(Declarations()[kIndex], context); },
    [](const Shapes& shapes, const std::vector<Shapes>&, const Attributes& attributes) {
      return InferShapes(Declarations()[kIndex], shapes, attributes);
    },
    [](const DataTypes& types, const std::vector<DataTypes>&, const Attributes&) {
      return InferDataTypes(Declarations()[kIndex], types);
    }};

template <size_t... kIndices>
constexpr std::array<Callbacks, sizeof...(kIndices)> MakeCallbacks(std::index_sequence<kIndices...>) {
  return {kCallbacksAt<kIndices>...};
}

constexpr size_t kMaxDeclarations = 192;
constexpr auto kCallbacks = MakeCallbacks(std::make_index_sequence<kMaxDeclarations>());

// Paddle 2.6's to_static needs a backward op for whatever gives a program's outputs, even if it never runs.
void RegisterBackward(const Declaration& op, const std::string& input, const std::string& output) {
  paddle::OpMetaInfoBuilder(RegisteredName(op), 1)
      .Inputs({paddle::Grad(output)})
      .Outputs({paddle::Grad(input)})
      .SetKernelFn([](paddle::CustomOpKernelContext*) {
        RethrowForExecutor(std::runtime_error("fastdeploy-ops' ops have no gradients"));
      });
}

void Register(const Declaration& op, const Callbacks& callbacks) {
  std::vector<std::string> inputs, outputs, attributes;
  std::unordered_map<std::string, std::string> in_place;
  for (const Param& result : op.results) outputs.push_back(result.name);
  for (const Param& param : op.params) {
    if (HasAttribute(param)) {
      const char* type = param.takes_float() ? ": float" : param.kind == Kind::kBool ? ": bool" : ": int64_t";
      attributes.push_back(param.name + (param.takes_number ? "_number" : "") + type);
    }
    if (!param.is_tensor()) continue;
    const auto marked = [&](const std::string& name) {
      return param.optional ? paddle::Optional(name) : name;
    };
    inputs.push_back(marked(param.name));
    if (op.IsAliased(param)) outputs.push_back(in_place[inputs.back()] = marked(param.name + "_out"));
  }
  paddle::OpMetaInfoBuilder builder(RegisteredName(op), 0);
  builder.Inputs(std::vector(inputs))
      .Outputs(std::vector(outputs))
      .Attrs(std::move(attributes))
      .SetInplaceMap(std::move(in_place))
      .SetKernelFn(callbacks.compute);
  // Paddle infers in-place outputs from the inputs that they alias.
  if (!op.results.empty()) {
    builder.SetInferShapeFn(callbacks.infer_shapes).SetInferDtypeFn(callbacks.infer_data_types);
  }
  RegisterBackward(op, inputs.front(), outputs.front());
}

}  // namespace

void RegisterWithPaddle() {
  for (size_t i = 0; i < Declarations().size(); ++i) {
    const Declaration& op = Declarations()[i];
    if (i >= kMaxDeclarations || op.params.size() > kMaxParams || op.symbols.size() > kMaxSymbols) {
      throw std::length_error(op.name + " is past kMaxDeclarations, kMaxParams or kMaxSymbols");
    }
    Register(op, kCallbacks[i]);
  }
}

}  // namespace fd
