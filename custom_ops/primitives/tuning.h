// Constants that affect only the speed of the row algorithms, copies and ragged loops.
#pragma once

#include <cstdint>

namespace fd {

// Two thread blocks of this size share a multiprocessor at 64 registers a thread. One can then load while the
// other waits at a barrier.
constexpr int kRowThreads = 512;
constexpr int kRowBlocksPerSm = 2;

// A row is split only while each thread still gets two 16-byte loads.
constexpr int kLeastBytesPerRowThread = 32;
// A cluster stays within one group of multiprocessors (a GPC). So clusters of more than two thread blocks can
// fill only about this share of the GPU.
constexpr int kLargeClusterReachPercent = 80;

// The 16-byte loads that a thread keeps in flight in a pass over a row. More hide more latency, but each
// holds four registers, so a pass that computes more gets fewer.
constexpr int kLightPassLoads = 10;
constexpr int kHeavyPassLoads = 4;

// The rows of one launch can stay in L2 up to this size.
constexpr float kL2RowBytes = 45e6f;

// A sampled selection takes this many entries for each thread of a block. Its floor is so many standard
// deviations below the k-th entry's expected place, which misleads a few rows in a million.
constexpr int kSampledEntries = 16;
constexpr float kSampleDeviations = 5;

// Shared memory that a resident row leaves for the kernel's own variables.
constexpr int kResidentRowReserveBytes = 6 << 10;

// The part of a row that one thread block, or one CPU task, copies. A GPU thread moves four 16-byte words.
constexpr int64_t kGpuCopyChunkBytes = 16 << 10;
constexpr int64_t kCpuCopyChunkBytes = 256 << 10;
constexpr int kBytesPerCopyThread = 64;
// A block first waits for the loads that locate its row, so many must be resident.
constexpr int kResidentCopyThreads = 1536;
// A slot's rows are shared among more thread blocks until the grid has this many, which fills any GPU.
constexpr int64_t kCopyGridBlocks = 4096;
// Even in a large batch, each row of a typical speculative run gets its own thread blocks.
constexpr int64_t kParallelRowsPerSlot = 4;

// Every thread block of a ragged loop scans all lengths, so there are no more than can run at once.
constexpr int kRaggedThreads = 256;
constexpr int kRaggedBlocksPerSm = 8;
// Up to this many positions, one thread marks a slot's run faster than its warp could.
constexpr int kMostSoloPositions = 8;

// One thread block updates a whole batch. The smaller size has cheaper barriers.
constexpr int kSmallBatchThreads = 256;
constexpr int kLargeBatchThreads = 1024;

// Top-k on the CPU rereads k tiles of a row, so a larger k gets smaller tiles.
constexpr int64_t TopKTileSize(int64_t k) { return k <= 16 ? 256 : 64; }

}  // namespace fd
