// Where one call runs: the CPU, or a GPU and Paddle's current stream on it.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "runtime/views.h"

namespace fd {

// What launch plans may assume of a GPU.
struct GpuTraits {
  // CUDA keeps this much of a multiprocessor's shared memory for each thread block.
  static constexpr int kReservedSharedBytes = 1 << 10;

  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_sm = 0;
  // Thread-block clusters and programmatic dependent launch need code compiled for sm_90 or later.
  bool has_clusters = false;
  // `wgmma` needs a Hopper card, and code compiled for it.
  bool has_wgmma = false;
  float bytes_per_nanosecond = 0;  // The memory's peak.

  // The shared memory that each of `blocks` thread blocks can have on one multiprocessor.
  int SharedBytesForEachOf(int blocks) const {
    return Min(shared_bytes_per_sm / blocks - kReservedSharedBytes, shared_bytes_per_block);
  }
  // How many thread blocks run at once, if each uses `shared_bytes` and registers allow `most_per_sm`.
  int ResidentBlocks(int shared_bytes, int most_per_sm) const {
    return multiprocessors *
           Clamp(shared_bytes_per_sm / (shared_bytes + kReservedSharedBytes), 1, most_per_sm);
  }
};

// Lets tests plan and check every launch as on another card. It grants nothing that the real one lacks.
void ImposeGpuTraits(std::optional<GpuTraits> traits);

// A position in one of Paddle's random generators.
struct Seed {
  uint64_t key;
  uint64_t offset;
};

class Device {
 public:
  bool is_gpu() const { return gpu_ >= 0; }
  void* stream() const { return stream_; }
  GpuTraits traits() const;
  bool IsCapturing() const;

  // Uninitialised memory from Paddle's allocator, valid for the work that this call queues.
  template <typename T>
  Span<T> Scratch(int64_t size) const {
    return {static_cast<T*>(Allocate(size * sizeof(T))), size};
  }

  // Reading a cell on a GPU waits for the stream, which a graph capture does not allow.
  template <typename T>
  std::remove_const_t<T> Read(const char* argument, Cell<T> cell) const {
    if (!cell.on_gpu) return *cell.data;
    std::remove_const_t<T> value;
    CopyToHost(argument, &value, cell.data, sizeof(T));
    return value;
  }

  template <typename T>
  std::vector<T> Read(const char* argument, Span<const T> values) const {
    if (!is_gpu()) return {values.data, values.data + values.size};
    std::vector<T> copy(values.size);
    CopyToHost(argument, copy.data(), values.data, values.size * sizeof(T));
    return copy;
  }

  // Takes `count` numbers from the generator that `paddle.seed` governs for this device.
  virtual Seed NextSeed(uint64_t count) const = 0;

  // Refuses, in the name of `argument`, a call that must wait for the GPU while a graph is captured.
  void CheckCanWait(const char* argument) const;

  // Copies after all queued work, and waits.
  void CopyToHost(const char* argument, void* to, const void* from, size_t bytes) const;

 protected:
  Device() = default;
  Device(const Device&) = delete;
  ~Device();
  // Makes `gpu` current until this object dies.
  void SelectGpu(int gpu);
  virtual void* Allocate(size_t bytes) const = 0;

  void* stream_ = nullptr;

 private:
  int gpu_ = -1;
  int previous_gpu_ = -1;
};

}  // namespace fd
