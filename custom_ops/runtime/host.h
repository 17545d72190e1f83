// Threads and vector code on the CPU.
#pragma once

#include <cstdint>
#include <functional>

// Compiles a function for AVX2 as well; the loader picks the version. For .cc files only.
#if defined(__x86_64__) && !defined(__clang__)
#define FD_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define FD_VECTORIZED
#endif

namespace fd {

// Lets other Python threads run while it lives. The binding defines it.
class ReleasedInterpreter {
 public:
  ReleasedInterpreter();
  ReleasedInterpreter(const ReleasedInterpreter&) = delete;
  // Python ends a daemon thread from here, by unwinding, when the process exits.
  ~ReleasedInterpreter() noexcept(false);

 private:
  void* thread_state_;
};

// Runs Python's handlers for pending signals, and throws what they raise. The binding defines it.
void HandleSignals();

// The most threads that a call uses.
int ThreadLimit();

// Runs our loops on the OpenMP threads of Paddle's matrix products. Those threads spin for 200 ms when idle,
// which halves the speed of a separate pool. Callers without matrix products are better off without them.
void ShareThreadsWithPaddle();

// Covers [0, count) with calls of `range(begin, end)`, on several threads if they would be kept busy.
void ParallelRanges(int64_t count, int64_t bytes_per_item,
                    const std::function<void(int64_t, int64_t)>& range);

template <typename Item>
void ParallelFor(int64_t count, int64_t bytes_per_item, const Item& item) {
  ParallelRanges(count, bytes_per_item, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) item(i);
  });
}

}  // namespace fd
