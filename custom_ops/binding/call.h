#pragma once

#include "binding/checks.h"

namespace fd {

enum class Results { kReturned, kDiscarded };

// Checks the arguments, allocates the results and runs the op. Both entry points come here.
std::vector<paddle::Tensor> Call(const Declaration& op, const Arguments& arguments,
                                 Results kept = Results::kReturned);

// The results' dtypes, for a static graph. `input_types` has an entry for each tensor argument, which is
// UNDEFINED for None.
std::vector<paddle::DataType> ResultDataTypes(const Declaration& op, const Arguments& attributes,
                                              const std::vector<paddle::DataType>& input_types);

// Whether the current stream of the tensor's GPU is being captured in a graph.
bool IsCapturing(const paddle::Tensor& tensor);

}  // namespace fd
