#include "runtime/host.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <exception>

#include "runtime/environment.h"
#include "runtime/tuning.h"
#include "runtime/types.h"

namespace fd {
namespace {

constexpr int kThreadCap = 1024;

bool forked_after_threads = false;

// OMP_NUM_THREADS cannot serve here: importing Paddle sets it to 1.
int ReadThreadLimit() {
  // OpenMP's workers do not survive a fork, and a child that asks for them waits forever.
  pthread_atfork(nullptr, nullptr, [] { forked_after_threads = true; });
  cpu_set_t usable;
  const int cores = sched_getaffinity(0, sizeof(usable), &usable) == 0 ? CPU_COUNT(&usable) : kThreadCap;
  return IntegerVariable("FASTDEPLOY_OPS_NUM_THREADS", Min(cores, kDefaultCpuThreads), 1, kThreadCap);
}

// The entry point behind `omp parallel`, in the OpenMP runtime that Paddle's matrix products use.
using StartTeam = void(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
std::atomic<StartTeam*> start_paddles_team = nullptr;

template <typename Work>
void RunOnThreads(int threads, Work work) {
  if (StartTeam* const start = start_paddles_team) {
    return start([](void* argument) { (*static_cast<Work*>(argument))(); }, &work, threads, 0);
  }
#pragma omp parallel num_threads(threads)
  work();
}

}  // namespace

void ShareThreadsWithPaddle() {
  if (void* const runtime = dlopen("libiomp5.so", RTLD_LAZY | RTLD_NOLOAD)) {
    start_paddles_team = reinterpret_cast<StartTeam*>(dlsym(runtime, "GOMP_parallel"));
  }
}

int ThreadLimit() {
  static const int limit = ReadThreadLimit();
  return limit;
}

void ParallelRanges(int64_t count, int64_t bytes_per_item,
                    const std::function<void(int64_t, int64_t)>& range) {
  const int64_t items_per_thread = CeilDiv(kLeastBytesPerCpuThread, Max(bytes_per_item, 1));
  const int64_t shares = count / items_per_thread;
  if (shares < 2) return range(0, count);

  const int limit = ThreadLimit();
  const ReleasedInterpreter released;
  if (limit == 1 || forked_after_threads) return range(0, count);

  const int threads = Min(shares, limit);
  const int64_t pieces = Min(shares, kPiecesPerCpuThread * threads);
  std::atomic<int64_t> next_piece = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;
  RunOnThreads(threads, [&] {
    try {
      for (int64_t piece; (piece = next_piece++) < pieces;) {
        range(count * piece / pieces, count * (piece + 1) / pieces);
      }
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fd
