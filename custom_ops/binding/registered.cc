// A registered op's inputs are the tensor arguments and its attributes the others; a PerRow is one of each.
// Its outputs are the results, empty if not requested, and an alias of every argument that is written in
// place.
#include "binding/registered.h"

#include "binding/call.h"

namespace fd {
namespace {

constexpr int64_t kUnknownSize = -1;

bool HasAttribute(const Param& param) { return !param.is_tensor() || param.takes_number; }

const char* AttributeTypeOf(const Param& param) {
  if (param.takes_float()) return "float";
  if (param.kind == Kind::kString) return "std::string";
  return param.kind == Kind::kBool ? "bool" : "int64_t";
}

Arguments ReadAttributes(const Declaration& op, const registered::Attributes& attributes) {
  Arguments arguments;
  auto attribute = attributes.begin();
  for (size_t i = 0; i < op.params.size(); ++i) {
    if (op.params[i].takes_float()) {
      arguments[i].real = paddle::any_cast<float>(*attribute++);
    } else if (op.params[i].kind == Kind::kString) {
      arguments[i].text = paddle::any_cast<const std::string&>(*attribute++);
    } else if (op.params[i].kind == Kind::kBool) {
      arguments[i].integer = paddle::any_cast<bool>(*attribute++);
    } else if (HasAttribute(op.params[i])) {
      arguments[i].integer = paddle::any_cast<int64_t>(*attribute++);
    }
  }
  return arguments;
}

paddle::Tensor EmptyResult(const Declaration& op, const Arguments& arguments, size_t index,
                           const phi::Place& place) {
  registered::DataTypes input_types;
  for (size_t i = 0; i < op.params.size(); ++i) {
    if (!op.params[i].is_tensor()) continue;
    input_types.push_back(arguments[i].tensor ? arguments[i].tensor->dtype() : paddle::DataType::UNDEFINED);
  }
  return paddle::experimental::empty(std::vector<int64_t>{0},
                                     ResultDataTypes(op, arguments, input_types)[index], place);
}

// Paddle 2.6's to_static needs a backward op for whatever gives a program's outputs, even if it never runs.
void RegisterBackward(const Declaration& op, const std::string& input, const std::string& output) {
  paddle::OpMetaInfoBuilder(RegisteredName(op), 1)
      .Inputs({paddle::Grad(output)})
      .Outputs({paddle::Grad(input)})
      .SetKernelFn([](paddle::CustomOpKernelContext*) {
        RethrowForExecutor(std::runtime_error("fastdeploy-ops' ops have no gradients"));
      });
}

void Register(const Declaration& op) {
  std::vector<std::string> inputs, outputs, attributes;
  std::unordered_map<std::string, std::string> in_place;
  for (const Param& result : op.results) outputs.push_back(result.name);
  for (const Param& param : op.params) {
    if (HasAttribute(param)) {
      attributes.push_back(param.name + (param.takes_number ? "_number" : "") + ": " +
                           AttributeTypeOf(param));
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
      .SetKernelFn(op.callbacks.compute);
  // Paddle infers in-place outputs from the inputs that they alias.
  if (!op.results.empty()) {
    builder.SetInferShapeFn(op.callbacks.infer_shapes).SetInferDtypeFn(op.callbacks.infer_data_types);
  }
  RegisterBackward(op, inputs.front(), outputs.front());
}

}  // namespace

namespace registered {

void Compute(const Declaration& op, paddle::CustomOpKernelContext* context) try {
  Arguments arguments = ReadAttributes(op, context->Attrs());
  for (size_t i = 0, inputs = 0; i < op.params.size(); ++i) {
    if (!op.params[i].is_tensor()) continue;
    const paddle::Tensor& tensor = context->InputAt(context->InputRangeAt(inputs++).first);
    if (!op.params[i].optional || tensor.defined()) arguments[i].tensor = &tensor;
  }
  std::vector<paddle::Tensor> results = Call(op, arguments);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) results[i] = EmptyResult(op, arguments, i, results[0].place());
    paddle::AssignTensorImpl(results[i], context->AllMutablePlainOutput()->at(i));
  }
} catch (const std::exception& error) {
  RethrowForExecutor(error);
}

// Malformed shapes are left for the checks to report when the op runs.
Shapes InferShapes(const Declaration& op, const Shapes& input_shapes, const Attributes& attributes) {
  std::vector<int64_t> symbols(op.symbols.size(), kUnknownSize);
  std::bitset<kMaxSymbols> omitted;
  Arguments arguments = ReadAttributes(op, attributes);
  const paddle::Tensor given;
  size_t inputs = 0, position = 0;
  for (const Param& param : op.params) {
    Argument& argument = arguments[position++];
    std::vector<int64_t> sizes = param.is_tensor() ? input_shapes[inputs++] : std::vector{argument.integer};
    if (param.is_tensor() && !sizes.empty()) argument.tensor = &given;  // None has no shape.
    for (const Axis& axis : param.axes) {
      if (!axis.omissible || sizes.empty() || sizes.size() >= param.axes.size()) break;
      sizes.insert(sizes.begin(), 1);
      if (axis.symbol >= 0) omitted.set(axis.symbol);
    }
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
      if (axis.omissible && omitted[axis.symbol]) continue;
      const int64_t base = axis.symbol < 0 ? 0 : symbols[axis.symbol];
      shape.push_back(base == kUnknownSize ? kUnknownSize : base + axis.offset);
    }
    if (!IsRequested(result, arguments)) shape = {0};
  }
  return shapes;
}

DataTypes InferDataTypes(const Declaration& op, const DataTypes& input_types, const Attributes& attributes) {
  return ResultDataTypes(op, ReadAttributes(op, attributes), input_types);
}

}  // namespace registered

void RegisterWithPaddle(const Declaration& op) {
  op.CheckLimits();
  Register(op);
}

}  // namespace fd
