// Gathers of wide rows, at the speed of a plain copy.
#pragma once

#include "primitives/tuning.h"
#include "runtime/for_each.h"

namespace fd {

// One row to copy. A null `to` skips it, and a null `from` sets each of its 16-bit words to `fill`.
struct RowMove {
  void* to;
  const void* from;
  uint16_t fill = 0;
};

template <typename T>
FD_HD T* RowOrNull(const Rows<T>& rows, int64_t row) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  if (!InRange(row, rows.count)) return nullptr;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(rows.data) + row * rows.stride * SizeOf(rows.dtype));
}

FD_HD RowMove MoveIfBothExist(void* to, const void* from) { return {from ? to : nullptr, from}; }

namespace detail {

FD_HD void CopyChunk(const SoloTeam&, char* to, const char* from, int64_t bytes) {
#ifndef __CUDA_ARCH__
  std::memmove(to, from, bytes);
#endif
}

#ifdef __CUDACC__

// Issues a thread's loads before its stores, which keeps enough bytes in flight.
template <int kCopyThreads, typename Word, int kBatch>
FD_DEVICE void CopyWords(char* to, const char* from, int bytes) {
  const int count = bytes / sizeof(Word);
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * kCopyThreads) {
    Word words[kBatch];
    FD_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + j * kCopyThreads;
      if (i < count) words[j] = reinterpret_cast<const Word*>(from)[i];
    }
    FD_UNROLL
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + j * kCopyThreads;
      if (i < count) reinterpret_cast<Word*>(to)[i] = words[j];
    }
  }
}

template <int kCopyThreads>
FD_DEVICE void CopyChunk(const BlockTeam<kCopyThreads>&, char* to, const char* from, int bytes) {
  const auto misfit = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from) | bytes;
  if (misfit % 16 == 0) return CopyWords<kCopyThreads, uint4, 4>(to, from, bytes);
  if (misfit % 4 == 0) return CopyWords<kCopyThreads, uint32_t, 8>(to, from, bytes);
  if (misfit % 2 == 0) return CopyWords<kCopyThreads, uint16_t, 8>(to, from, bytes);
  CopyWords<kCopyThreads, uint8_t, 1>(to, from, bytes);
}

#endif

template <typename Team>
FD_HD void FillChunk(const Team& team, char* to, uint16_t fill, int bytes) {
  struct alignas(16) Wide {
    uint64_t low, high;
  } words;
  words.low = words.high = fill * uint64_t{0x0001000100010001};
  const int wide = reinterpret_cast<uintptr_t>(to) % 16 == 0 ? bytes / 16 : 0;
  for (int i = team.rank(); i < wide; i += Team::kSize) reinterpret_cast<Wide*>(to)[i] = words;
  for (int i = 8 * wide + team.rank(); i < bytes / 2; i += Team::kSize)
    reinterpret_cast<uint16_t*>(to)[i] = fill;
}

template <typename Plan>
struct CopyPiece {
  static constexpr int kResidentThreads = kResidentCopyThreads;
  Plan plan;
  int64_t row_bytes, chunk_bytes;
  uint32_t chunks, lanes;

  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t piece) const {
    // A grid has fewer than 2^31 blocks, and 32-bit division is far cheaper there.
    using Index = std::conditional_t<Team::kSize == 1, uint64_t, uint32_t>;
    const Index chunk = static_cast<Index>(piece) % chunks, slot_lane = static_cast<Index>(piece) / chunks;
    const Index lane = slot_lane % lanes, slot = slot_lane / lanes;
    const auto run = plan.Locate(team, slot, /*first_piece=*/chunk == 0 && lane == 0);
    const int64_t offset = chunk * chunk_bytes, bytes = Min(chunk_bytes, row_bytes - offset);
    for (int64_t row = lane; row < run.rows; row += lanes) {
      const RowMove move = plan.Move(run, row);
      if (!move.to) continue;
      char* const to = static_cast<char*>(move.to) + offset;
      if (move.from) {
        CopyChunk(team, to, static_cast<const char*>(move.from) + offset, bytes);
      } else {
        FillChunk(team, to, move.fill, bytes);
      }
    }
  }
};

}  // namespace detail

// Copies each slot's rows, which are `row_bytes` wide; `expected_rows` over all slots sizes the grid.
// A Plan has:
//   Locate(team, slot, first_piece)   a run with a member `rows`, which the tensors' sizes must bound
//   RowMove Move(run, row)
template <typename Plan>
void CopyRows(const Device& device, int64_t slots, int64_t expected_rows, int64_t row_bytes,
              const Plan& plan) {
  if (slots == 0) return;
  const int64_t chunk_limit = device.is_gpu() ? kGpuCopyChunkBytes : kCpuCopyChunkBytes;
  const int64_t chunks = Max(CeilDiv(row_bytes, chunk_limit), 1);
  // On the CPU, equal chunks give the threads equal work.
  const int64_t chunk_bytes = device.is_gpu() ? chunk_limit : CeilDiv(row_bytes, chunks);
  const int64_t lanes =
      Clamp(CeilDiv(expected_rows, slots), 1, Max(kParallelRowsPerSlot, kCopyGridBlocks / (slots * chunks)));
  const detail::CopyPiece<Plan> piece{plan, row_bytes, chunk_bytes, static_cast<uint32_t>(chunks),
                                      static_cast<uint32_t>(lanes)};
  const int64_t pieces = slots * lanes * chunks, piece_bytes = 2 * Min(chunk_bytes, row_bytes);
  // Narrow rows get smaller thread blocks, so that every thread still has several loads in flight.
  constexpr int kThreads = kGpuCopyChunkBytes / kBytesPerCopyThread;
  if (2 * row_bytes <= chunk_limit) return ForEachInTeams<kThreads / 2>(device, pieces, piece_bytes, piece);
  ForEachInTeams<kThreads>(device, pieces, piece_bytes, piece);
}

}  // namespace fd
