// Memory that another process can see, and pinned memory. Each mapping lasts as long as its pointer.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.h"

namespace fd {

// `offset` is a multiple of the page size. The mapping does not need the descriptor to stay open.
std::shared_ptr<void> MapFile(int descriptor, size_t offset, size_t bytes);

// Waits for the device's stream, and returns the bytes from which another process can import `data`.
std::string ExportGpuMemory(const Device& device, const void* data);
std::shared_ptr<void> ImportGpuMemory(const std::string& exported);

// Returns null where there is no GPU to pin memory for.
void* AllocatePinned(size_t bytes, unsigned flags);
void FreePinned(void* data);

}  // namespace fd
