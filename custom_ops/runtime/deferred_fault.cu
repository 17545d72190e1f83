#include "runtime/deferred_fault.h"

#include <atomic>
#include <mutex>
#include <stdexcept>

#include "runtime/launch.cuh"

namespace fd {
namespace {

std::atomic<volatile uint64_t*> fault_word;
DescribeFault describe_fault;
std::atomic<int> pauses;

}  // namespace

#ifdef __CUDACC__

volatile uint64_t* DeferredFaultWord(DescribeFault describe) {
  static std::once_flag allocated;
  std::call_once(allocated, [&] {
    // The first call may be in a graph's capture, whose usual mode forbids allocations.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    CheckCuda(cudaThreadExchangeStreamCaptureMode(&mode));
    uint64_t* word;
    const cudaError_t status =
        cudaHostAlloc(&word, sizeof(*word), cudaHostAllocPortable | cudaHostAllocMapped);
    CheckCuda(cudaThreadExchangeStreamCaptureMode(&mode));
    CheckCuda(status);
    *word = 0;
    describe_fault = describe;
    fault_word = word;
  });
  return fault_word;
}

#endif

void RaiseDeferredFault() {
  volatile uint64_t* const word = fault_word;
  if (!word || *word == 0 || AreFaultsPaused()) return;
  if (const uint64_t fault = __atomic_exchange_n(word, 0, __ATOMIC_RELAXED))
    throw std::runtime_error(describe_fault(fault));
}

void PauseFaults() { ++pauses; }

void ResumeFaults() {
  if (--pauses > 0 || !fault_word) return;
#ifdef __CUDACC__
  CheckCuda(cudaDeviceSynchronize());
#endif
  *fault_word.load() = 0;
}

bool AreFaultsPaused() { return pauses > 0; }

}  // namespace fd
