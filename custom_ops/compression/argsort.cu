// A stable sort of each row, from the largest number down.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "compression/limits.h"
#include "primitives/divisor.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

#ifdef __CUDACC__
#include <cub/device/device_segmented_radix_sort.cuh>
#endif

namespace fd {
namespace {

#ifdef __CUDACC__

struct NumberEntries {
  int32_t *columns, *row_starts;
  Divisor width;

  FD_HD void operator()(int64_t i) const {
    columns[i] = width.Remainder(i);
    if (width.Remainder(i) == 0) row_starts[width.Quotient(i)] = i;
  }
};

void SortOnGpu(const Device& device, const float* numbers, int32_t* order, int rows, int width) {
  const int count = rows * width;
  const NumberEntries entries{device.Scratch<int32_t>(count + 1).data, device.Scratch<int32_t>(rows + 1).data,
                              Divisor(width)};
  ForEach(device, count + 1, entries);
  float* const sorted = device.Scratch<float>(count).data;
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    CheckCuda(cub::DeviceSegmentedRadixSort::SortPairsDescending(
        scratch, bytes, numbers, sorted, entries.columns, order, count, rows, entries.row_starts,
        entries.row_starts + 1, 0, 32, static_cast<cudaStream_t>(device.stream())));
  };
  cudaGetLastError();  // CUB would report an earlier caller's.
  sort(nullptr);
  sort(device.Scratch<char>(bytes).data);
}

#endif

struct ArgSort {
  Array<const float> numbers;
  Rows<int32_t> order;

  void Run([[maybe_unused]] const Device& device) const {
    const int64_t rows = order.count, width = order.width;
    CheckScoreCount("numbers", rows, width);
    if (rows * width == 0) return;
#ifdef __CUDACC__
    if (device.is_gpu()) return SortOnGpu(device, numbers.data, order.data, rows, width);
#endif
    ParallelFor(rows, 256 * width, [&](int64_t row) {
      const auto number = [&](int32_t column) {
        return fmaxf(numbers.data[row * width + column], -INFINITY);
      };
      int32_t* const columns = order[row].data;
      std::iota(columns, columns + width, 0);
      std::stable_sort(columns, columns + width, [&](int32_t a, int32_t b) { return number(a) > number(b); });
    });
  }
};

PD_BUILD_STATIC_OP(argsort_descending, ArgSort)
    .Internal()
    .Doc(
        "Sort each row's indices from its largest number down. Ties keep their order, and NaN may land "
        "anywhere.")
    .Arg("numbers", &ArgSort::numbers, "[R, N]")
    .Result("order", &ArgSort::order, "[R, N]");

}  // namespace
}  // namespace fd
