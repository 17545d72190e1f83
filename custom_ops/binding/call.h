#pragma once

#include <functional>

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

// Calls `body` with the tensor's device and its current stream.
void OnDeviceOf(const paddle::Tensor& tensor, const std::function<void(const Device&)>& body);

}  // namespace fd
