// The dense GEMM on the CPU, for unquantised weights [N, K].
//
// A few rows of the weight are widened to float32 in the L1 cache, and multiplied with many tokens from
// there, unless the CPU multiplies bfloat16 as it is. A sum's order never depends on the batch, and for
// float32 tokens not on the weight's dtype.
#pragma GCC optimize("no-trapping-math")

#include "runtime/host.h"

#include <vector>

#include "gemm/epilogue.h"
#include "gemm/lane_sums.h"
#include "gemm/tuning.h"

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

FD_HD void WidenRow(const Rows<const AnyFloat>& rows, int64_t row, Line* to) {
  float* const numbers = reinterpret_cast<float*>(to);
  if (rows.dtype == DType::kBFloat16)
    return WidenAs(rows.As<const BFloat16>()[row].data, rows.width, numbers);
  if (rows.dtype == DType::kFloat16) return WidenAs(rows.As<const Half>()[row].data, rows.width, numbers);
  WidenAs(rows.As<const float>()[row].data, rows.width, numbers);
}

struct Task {
  const GemmJob& job;
  const Line* tokens;
  int64_t lines;  // In a row.
  int64_t first_token, end_token, first_pair, end_pair;

  FD_HD Rows<const AnyFloat> weight() const {
    const GemmWeight& weight = job.weight;
    return {reinterpret_cast<const AnyFloat*>(weight.data), weight.n, weight.k, weight.k, weight.dtype};
  }
  FD_HD const Line* StoredRow(int64_t row) const {
    return reinterpret_cast<const Line*>(weight().As<const BFloat16>()[row].data);
  }
};

template <typename Vector>
FD_HD void LoadVector(const Line* row, int64_t i, Vector& vector) {
  memcpy(&vector, reinterpret_cast<const char*>(row) + i * sizeof(vector), sizeof(vector));
}

// The operands of the main loop, as float32. A tile's rows of the weight are widened side by side.
template <int kLanes, int kRows>
class Widened {
 public:
  using Floats = typename Lanes<kLanes>::Floats;

  explicit Widened(const Task& task) : task_(task), weights_(kRows * task.lines) {}

  FD_HD const Line* WeightRow(int64_t row, int row_in_tile) {
    Line* const to = weights_.data() + row_in_tile * task_.lines;
    WidenRow(task_.weight(), row, to);
    return to;
  }
  static FD_HD void Load(const Line* row, int64_t i, int64_t, Floats& weights) {
    LoadVector(row, i, weights);
  }
  static FD_HD void Accumulate(Floats& sums, const Floats& weights, const Floats& x) { sums += weights * x; }

 private:
  const Task& task_;
  std::vector<Line> weights_;
};

// The same numbers from a bfloat16 weight, which is read where it lies. Few tokens would not repay a copy.
template <int kLanes, int kRows>
struct WidenedInPlace {
  using Floats = typename Lanes<kLanes>::Floats;
  typedef uint16_t Stored __attribute__((vector_size(2 * kLanes), aligned(2)));
  const Task& task;

  explicit WidenedInPlace(const Task& task) : task(task) {}

  FD_HD const Line* WeightRow(int64_t row, int) const { return task.StoredRow(row); }
  // Rows are too short for the hardware to follow, so this asks for the next tile.
  static FD_HD void Load(const Line* row, int64_t i, int64_t lines, Floats& weights) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + i * sizeof(Stored) +
                       kRows * lines * sizeof(Line) / 2);
    Stored stored;
    memcpy(&stored, reinterpret_cast<const Stored*>(row) + i, sizeof(stored));
    weights = reinterpret_cast<Floats>(__builtin_convertvector(stored, typename Lanes<kLanes>::Bits) << 16);
  }
  static FD_HD void Accumulate(Floats& sums, const Floats& weights, const Floats& x) { sums += weights * x; }
};

template <int kLanes, int kRows, typename Operands = Widened<kLanes, kRows>>
struct Products {
  using Floats = typename Lanes<kLanes>::Floats;

  template <int kTokens>
  static FD_HD void Multiply(const Line* const* rows, const Line* tokens, int64_t lines,
                             float (*sums)[kRows]) {
    const int64_t count = lines * (sizeof(Line) / sizeof(Floats));
    const Floats* const x = reinterpret_cast<const Floats*>(tokens);
    Floats partial[kTokens][kRows] = {};
    for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        Floats weights;
        Operands::Load(rows[row], i, lines, weights);
#pragma GCC unroll 8
        for (int token = 0; token < kTokens; ++token)
          Operands::Accumulate(partial[token][row], weights, x[token * count + i]);
      }
    }
#pragma GCC unroll 32
    for (int n = 0; n < kTokens * kRows; ++n)
      sums[n / kRows][n % kRows] = SumOf<kLanes>(partial[n / kRows][n % kRows]);
  }

  // The rows of a pair's outputs follow each other.
  template <int kTokens>
  static FD_HD void Run(const Task& task) {
    const GemmJob& job = task.job;
    Operands operands(task);
    const Line* rows[kRows];
    float sums[kCpuRowsRows][kRows];
    for (int64_t first = task.first_pair; first < task.end_pair; first += kRows / 2) {
      const int pairs = Min(task.end_pair - first, kRows / 2), tokens = task.end_token - task.first_token;
      // Rows past the last output repeat it, and their sums are dropped.
      for (int row = 0; row < kRows; ++row)
        rows[row] = operands.WeightRow(Min(job.OutputOf(first + row / 2, row % 2), job.weight.n - 1), row);
      const Line* const x = task.tokens + task.first_token * task.lines;
      int token = 0;
      for (; token + kTokens <= tokens; token += kTokens)
        Multiply<kTokens>(rows, x + token * task.lines, task.lines, sums + token);
      for (; token < tokens; ++token) Multiply<1>(rows, x + token * task.lines, task.lines, sums + token);
      if (job.x.dtype == DType::kFloat32) {
        Finish<float>(task, first, pairs, sums);
      } else {
        job.x.dtype == DType::kFloat16 ? Finish<Half>(task, first, pairs, sums)
                                       : Finish<BFloat16>(task, first, pairs, sums);
      }
    }
  }

  template <typename T>
  static FD_HD void Finish(const Task& task, int64_t first_pair, int pairs, const float (*sums)[kRows]) {
    for (int pair = 0; pair < pairs; ++pair) {
      const Epilogue<T, Rows16> epilogue(task.job, 0, first_pair + pair);
      for (int64_t i = 0; i < task.end_token - task.first_token; ++i)
        epilogue.Finish(task.job, task.first_token + i, {sums[i][2 * pair], sums[i][2 * pair + 1]});
    }
  }
};

template <int kLanes, int kRows, int kTokens>
FD_HD void RunWithTile(const Task& task) {
  const GemmWeight& weight = task.job.weight;
  if (weight.dtype == DType::kBFloat16 && weight.k * sizeof(float) == task.lines * sizeof(Line) &&
      task.job.x.count <= kCpuRowsInPlace)
    return Products<kLanes, kRows, WidenedInPlace<kLanes, kRows>>::template Run<kTokens>(task);
  Products<kLanes, kRows>::template Run<kTokens>(task);
}

// The tile fills the registers that each instruction set has. The loader picks the version.
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target("avx512f"))) void RunTask(const Task& task) { RunWithTile<16, 6, 4>(task); }
__attribute__((target("avx2,fma"))) void RunTask(const Task& task) { RunWithTile<8, 4, 3>(task); }
__attribute__((target("default")))
#endif
void RunTask(const Task& task) {
  RunWithTile<4, 4, 3>(task);
}

#if defined(__x86_64__) && !defined(__clang__) && __GNUC__ >= 11

// The operands as pairs of bfloat16, which AVX512-BF16 multiplies exactly and adds in float32. The weight is
// read where it lies.
template <int kRows>
struct Pairs {
  using Floats = Lanes<16>::Floats;
  const Task& task;

  explicit Pairs(const Task& task) : task(task) {}

  FD_HD const Line* WeightRow(int64_t row, int) const { return task.StoredRow(row); }
  // Rows are too short for the hardware to follow, so this asks for the tile after the next.
  static FD_HD void Load(const Line* row, int64_t i, int64_t lines, Floats& weights) {
    __builtin_prefetch(row + i + 2 * kRows * lines);
    LoadVector(row, i, weights);
  }
  // An intrinsic could not be inlined through the shared loop, which is compiled for any CPU.
  static FD_HD void Accumulate(Floats& sums, const Floats& weights, const Floats& x) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  }
};

bool MultipliesPairs(const GemmJob& job) {
  return job.x.dtype == DType::kBFloat16 && job.weight.dtype == DType::kBFloat16 &&
         job.x.width * sizeof(BFloat16) % sizeof(Line) == 0 && __builtin_cpu_supports("avx512bf16");
}

__attribute__((target("avx512f"))) void RunTaskOnPairs(const Task& task) {
  Products<16, 6, Pairs<6>>::Run<4>(task);
}

#else

bool MultipliesPairs(const GemmJob&) { return false; }
void RunTaskOnPairs(const Task&) {}

#endif

}  // namespace

void RowsGemmOnHost(const GemmJob& job) {
  const bool as_pairs = MultipliesPairs(job);
  const int64_t row_bytes = job.x.width * (as_pairs ? sizeof(BFloat16) : sizeof(float));
  const int64_t tokens = job.x.count, lines = CeilDiv(row_bytes, sizeof(Line));
  std::vector<Line> x(tokens * lines);
  for (int64_t token = 0; token < tokens && lines > 0; ++token) {
    if (as_pairs) {
      memcpy(&x[token * lines], job.x.As<const BFloat16>()[token].data, row_bytes);
    } else {
      WidenRow(job.x, token, &x[token * lines]);
    }
  }
  const auto run = as_pairs ? RunTaskOnPairs : [](const Task& task) { RunTask(task); };
  const int64_t pair_tasks = CeilDiv(job.pairs(), kCpuRowsPairs);
  const int64_t bytes = 2 * kCpuRowsPairs * lines * sizeof(Line) * CeilDiv(Min(tokens, kCpuRowsRows), 4);
  ParallelFor(CeilDiv(tokens, kCpuRowsRows) * pair_tasks, bytes, [&](int64_t task) {
    const int64_t token = task / pair_tasks * kCpuRowsRows, pair = task % pair_tasks * kCpuRowsPairs;
    run({job, x.data(), lines, token, Min(token + kCpuRowsRows, tokens), pair,
         Min(pair + kCpuRowsPairs, job.pairs())});
  });
}

}  // namespace fd
