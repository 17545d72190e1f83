// Constants that affect only the speed of the generic loops.
#pragma once

#include <cstdint>

namespace fd {

// Small thread blocks spread a small batch over many multiprocessors.
constexpr int kItemBlockThreads = 128;

// A warp reads a row of this size in a few loads. A longer row gets a whole thread block.
constexpr int64_t kMostWarpRowBytes = 1024;
constexpr int kLongRowThreads = 512;

// Waking a CPU thread costs about as much as a pass over this many bytes.
constexpr int64_t kLeastBytesPerCpuThread = 256 << 10;
// The CPU ops are bound by memory, which this many threads saturate.
constexpr int kDefaultCpuThreads = 16;
// Threads take several pieces each, so that idle slots at one end of a batch do not idle a thread.
constexpr int kPiecesPerCpuThread = 8;

}  // namespace fd
