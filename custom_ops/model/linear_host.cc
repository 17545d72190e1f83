// `fused_linear` on the CPU. A few rows of the weight are widened to float32 in the L1 cache, and multiplied
// with many tokens from there. A sum's order depends on neither the weight's dtype nor the batch.
#pragma GCC optimize("no-trapping-math")

#include "runtime/host.h"

#include <vector>

#include "model/linear.h"
#include "model/tuning.h"

namespace fd {
namespace {

// Rows are padded with zeros to whole cache lines.
struct alignas(64) Line {
  float numbers[16];
};

template <typename T>
FD_HD void WidenAs(const T* from, int64_t count, float* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] = ToFloat(from[i]);
}

template <typename Element>
FD_HD void WidenRow(const Rows<const Element>& rows, int64_t row, Line* to) {
  float* const numbers = reinterpret_cast<float*>(to);
  if (rows.dtype == DType::kBFloat16)
    return WidenAs(rows.template As<const BFloat16>()[row].data, rows.width, numbers);
  if (rows.dtype == DType::kFloat16)
    return WidenAs(rows.template As<const Half>()[row].data, rows.width, numbers);
  WidenAs(rows.template As<const float>()[row].data, rows.width, numbers);
}

struct Task {
  const LinearJob& job;
  const Line* tokens;
  int64_t lines;  // In a row.
  int64_t first_token, end_token, first_column, end_column;
};

template <int kLanes, int kRows>
struct Products {
  using Floats = typename Lanes<kLanes>::Floats;

  template <int kWidth>
  static FD_HD float SumOf(const typename Lanes<kWidth>::Floats& vector) {
    if constexpr (kWidth == 4) {
      return (vector[0] + vector[2]) + (vector[1] + vector[3]);
    } else {
      typename Lanes<kWidth / 2>::Floats halves[2];
      memcpy(halves, &vector, sizeof(vector));
      return SumOf<kWidth / 2>(halves[0] + halves[1]);
    }
  }

  template <int kTokens>
  static FD_HD void Multiply(const Line* weights, const Line* tokens, int64_t lines, float (*sums)[kRows]) {
    const int64_t count = lines * (sizeof(Line) / sizeof(Floats));
    const Floats *rows = reinterpret_cast<const Floats*>(weights),
                 *x = reinterpret_cast<const Floats*>(tokens);
    Floats partial[kTokens][kRows] = {};
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 32
      for (int n = 0; n < kTokens * kRows; ++n)
        partial[n % kTokens][n / kTokens] += rows[n / kTokens * count + i] * x[n % kTokens * count + i];
    }
#pragma GCC unroll 32
    for (int n = 0; n < kTokens * kRows; ++n)
      sums[n / kRows][n % kRows] = SumOf<kLanes>(partial[n / kRows][n % kRows]);
  }

  // A gate's row is followed by that of its partner.
  template <int kTokens>
  static FD_HD void Run(const Task& task) {
    const LinearJob& job = task.job;
    const int rows_of_column = 1 + job.is_gated, columns = kRows / rows_of_column;
    std::vector<Line> weights(kRows * task.lines);
    float sums[kCpuLinearTokens][kRows];
    for (int64_t first = task.first_column; first < task.end_column; first += columns) {
      const int count = Min(task.end_column - first, columns), tokens = task.end_token - task.first_token;
      for (int row = 0; row < count * rows_of_column; ++row)
        WidenRow(job.weight, first + row / rows_of_column + row % rows_of_column * job.out.width,
                 weights.data() + row * task.lines);
      const Line* const x = task.tokens + task.first_token * task.lines;
      int token = 0;
      for (; token + kTokens <= tokens; token += kTokens)
        Multiply<kTokens>(weights.data(), x + token * task.lines, task.lines, sums + token);
      for (; token < tokens; ++token)
        Multiply<1>(weights.data(), x + token * task.lines, task.lines, sums + token);
      if (job.x.dtype == DType::kFloat32) {
        Finish<float>(task, first, count, sums);
      } else {
        job.x.dtype == DType::kFloat16 ? Finish<Half>(task, first, count, sums)
                                       : Finish<BFloat16>(task, first, count, sums);
      }
    }
  }

  template <typename T>
  static FD_HD void Finish(const Task& task, int64_t first_column, int columns, const float (*sums)[kRows]) {
    const LinearJob job = task.job;
    for (int64_t token = task.first_token; token < task.end_token; ++token, ++sums) {
      for (int i = 0; i < columns; ++i) {
        const float* const own = *sums + i * (1 + job.is_gated);
        job.Finish<T>(token, first_column + i, own[0], own[job.is_gated]);
      }
    }
  }
};

// The tile fills the registers that each instruction set has. The loader picks the version.
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target("avx512f"))) void RunTask(const Task& task) { Products<16, 6>::Run<4>(task); }
__attribute__((target("avx2,fma"))) void RunTask(const Task& task) { Products<8, 4>::Run<3>(task); }
__attribute__((target("default")))
#endif
void RunTask(const Task& task) {
  Products<4, 4>::Run<3>(task);
}

}  // namespace

void MultiplyOnHost(const LinearJob& job) {
  const int64_t tokens = job.x.count, lines = CeilDiv(job.x.width * sizeof(float), sizeof(Line));
  std::vector<Line> widened(tokens * lines);
  for (int64_t token = 0; token < tokens; ++token) WidenRow(job.x, token, widened.data() + token * lines);
  const int64_t column_tasks = CeilDiv(job.out.width, kCpuLinearColumns);
  const int64_t bytes = kCpuLinearColumns * lines * sizeof(Line) * CeilDiv(Min(tokens, kCpuLinearTokens), 4);
  ParallelFor(CeilDiv(tokens, kCpuLinearTokens) * column_tasks, bytes, [&](int64_t task) {
    const int64_t token = task / column_tasks * kCpuLinearTokens,
                  column = task % column_tasks * kCpuLinearColumns;
    RunTask({job, widened.data(), lines, token, Min(token + kCpuLinearTokens, tokens), column,
             Min(column + kCpuLinearColumns, job.out.width)});
  });
}

}  // namespace fd
