// The largest entries of a row, on the CPU.
#pragma once

#include <vector>

#include "primitives/order.h"
#include "runtime/views.h"

namespace fd {

// The `k` largest keys, or all if there are fewer, largest first. Positions are token ids.
template <typename T>
std::vector<Key> LargestKeys(Span<const T> row, int64_t k);

}  // namespace fd
