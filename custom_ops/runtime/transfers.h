// Small transfers between the host and a device that do not wait for its queued work.
#pragma once

#include "runtime/device.h"

namespace fd {

// The host may reuse `from` at once. CUDA queues up to 64 KiB without a wait.
void Upload(const Device& device, void* to, const void* from, size_t bytes);

// The device's memory that no process has taken.
size_t FreeGpuBytes(const Device& device);

// Host memory that receives 32-bit words in the stream's order.
class Download {
 public:
  Download() = default;
  Download(const Download&) = delete;
  ~Download();

  // Replaces the last words, which must have arrived.
  void Start(const Device& device, const uint32_t* from, int64_t count);
  Span<const uint32_t> Wait() const;

 private:
  void Reserve(int64_t count);

  std::vector<uint32_t> unpinned_;
  Span<uint32_t> pinned_, words_;
  void* arrival_ = nullptr;  // A CUDA event.
};

}  // namespace fd
