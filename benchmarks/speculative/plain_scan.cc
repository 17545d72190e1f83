// The rival of the n-gram lookup on the CPU: one thread, and one pass over the history for each size.
#include <algorithm>
#include <cstdint>

// Returns how many slots have a match. Each row's newest token is in column `step`.
extern "C" int64_t plain_scan(const int64_t* rows, int64_t slots, int64_t width, int64_t step,
                              int64_t max_size) {
  int64_t matched = 0;
  for (const int64_t* row = rows; row < rows + slots * width; row += width) {
    for (int64_t size = max_size; size > 0; --size) {
      const int64_t* const last = row + step - 1;
      if (std::search(row, last, row + step + 1 - size, row + step + 1) == last) continue;
      ++matched;
      break;
    }
  }
  return matched;
}
