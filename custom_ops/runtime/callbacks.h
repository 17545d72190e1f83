// The functions through which Paddle runs a registered op. Paddle takes plain function pointers, which cannot
// carry a declaration, so each declaration instantiates its own.
#pragma once

#include <cstdint>
#include <vector>

// Declared here because Paddle's headers would add many seconds to every op's compilation.
namespace paddle {
class any;
class CustomOpKernelContext;
}  // namespace paddle
namespace phi {
enum class DataType;
}

namespace fd {

struct Declaration;

namespace registered {

using Shapes = std::vector<std::vector<int64_t>>;
using DataTypes = std::vector<phi::DataType>;
using Attributes = std::vector<paddle::any>;

// The binding defines these three.
void Compute(const Declaration& op, paddle::CustomOpKernelContext* context);
Shapes InferShapes(const Declaration& op, const Shapes& input_shapes, const Attributes& attributes);
DataTypes InferDataTypes(const Declaration& op, const DataTypes& input_types, const Attributes& attributes);

struct Callbacks {
  void (*compute)(paddle::CustomOpKernelContext*);
  Shapes (*infer_shapes)(const Shapes&, const std::vector<Shapes>&, const Attributes&);
  DataTypes (*infer_data_types)(const DataTypes&, const std::vector<DataTypes>&, const Attributes&);
};

// `Site` is a type that no other declaration uses.
template <typename Site>
Callbacks CallbacksFor(const Declaration& declaration) {
  static const Declaration* const op = &declaration;
  return {[](paddle::CustomOpKernelContext* context) { Compute(*op, context); },
          [](const Shapes& shapes, const std::vector<Shapes>&, const Attributes& attributes) {
            return InferShapes(*op, shapes, attributes);
          },
          [](const DataTypes& types, const std::vector<DataTypes>&, const Attributes& attributes) {
            return InferDataTypes(*op, types, attributes);
          }};
}

}  // namespace registered
}  // namespace fd
