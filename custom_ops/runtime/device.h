// Where one call runs: the CPU, or a GPU and Paddle's current stream on it.
#pragma once

#include <cstddef>

#include "runtime/views.h"

namespace fd {

struct GpuTraits {
  int multiprocessors = 0;
  // Thread-block clusters and dependent launches need code compiled for sm_90 or later.
  bool has_clusters = false;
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

  // Copies after all queued work and waits. `argument` is blamed if a graph is being captured.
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
