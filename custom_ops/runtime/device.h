// Where one call runs: the CPU, or a GPU and Paddle's current stream on it.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/views.h"

namespace fd {

struct GpuTraits {
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block can have.
  // Thread-block clusters and dependent launches need code compiled for sm_90 or later.
  bool has_clusters = false;
};

// A position in one of Paddle's random generators.
struct Seed {
  uint64_t key;
  uint64_t offset;
};

class Device {
 public:
  bool is_gpu() const { return gpu_ >= 0; }
  void* stream() const { return stream_; }
  const GpuTraits& traits() const;
  bool IsCapturing() const;

  // Uninitialised memory from Paddle's allocator, valid for the work that this call queues.
  template <typename T>
  Span<T> Scratch(int64_t size) const {
    return {static_cast<T*>(Allocate(size * sizeof(T))), size};
  }

  // Waits for the stream if the cell is on a GPU, so that cannot be captured in a graph.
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
