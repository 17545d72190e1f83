// A stable sort of each row, from the largest number down.
#include <cmath>
#include <numeric>

#include "primitives/divisor.h"
#include "runtime/array_kernel.h"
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

// Views: the order and the numbers, both [rows, width]. NaN may land anywhere.
void ArgSort([[maybe_unused]] const Device& device, const ArrayCall& call) {
  const View &order = call.views[0], &numbers = call.views[1];
  const int64_t rows = order.SizeFromEnd(1), width = order.SizeFromEnd(0);
  FD_EXPECT(order.IsDense(DType::kInt32, {rows, width}) && numbers.IsDense(DType::kFloat32, {rows, width}));
  FD_EXPECT(rows * width < INT32_MAX);
#ifdef __CUDACC__
  if (device.is_gpu()) return SortOnGpu(device, numbers.As<float>(), order.As<int32_t>(), rows, width);
#endif
  ParallelFor(rows, 256 * width, [&](int64_t row) {
    const auto number = [&](int32_t column) {
      return fmaxf(numbers.As<float>()[row * width + column], -INFINITY);
    };
    int32_t* const own = order.As<int32_t>() + row * width;
    std::iota(own, own + width, 0);
    std::stable_sort(own, own + width, [&](int32_t a, int32_t b) { return number(a) > number(b); });
  });
}

FD_ARRAY_KERNEL(argsort, ArgSort);

}  // namespace
}  // namespace fd
