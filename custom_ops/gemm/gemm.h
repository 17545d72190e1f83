// The GEMM, as the ops call it: on either device, and for any alignment.
#pragma once

#include "gemm/job.h"

namespace fd {

void Gemm(const Device& device, GemmJob job);

// The height of a grouped GEMM's tiles, if all experts together have about this many rows.
int TileRowsFor(const Device& device, const GemmWeight& weight, int64_t expected_rows);
// Whether tiles of this height can take their rows from anywhere in x.
bool GemmGathers(const Device& device, int tile_rows);

inline Rows<AnyFloat> ScratchRows(const Device& device, int64_t count, int64_t width, DType dtype) {
  return {reinterpret_cast<AnyFloat*>(device.Scratch<char>(count * width * SizeOf(dtype)).data), count, width,
          width, dtype};
}

}  // namespace fd
