// Counter-based random numbers: a draw is a function of its seed, its row and its number in that row.
#pragma once

#include "runtime/device.h"

namespace fd {

// A product's low and high words. Left to itself, nvcc spends an instruction on a high word that is always 0.
FD_HD void MultiplyWide(uint32_t a, uint32_t b, uint32_t& low, uint32_t& high) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .u64 both; mul.wide.u32 both, %2, %3; mov.b64 {%0, %1}, both; }"
      : "=r"(low), "=r"(high)
      : "r"(a), "r"(b));
#else
  low = a * b;
  high = uint64_t{a} * b >> 32;
#endif
}

// Words 0 and 1 of Philox4x32-10.
FD_HD uint64_t Philox(uint64_t key, uint64_t counter, uint32_t c2, uint32_t c3) {
  uint32_t k0 = key, k1 = key >> 32, c0 = counter, c1 = counter >> 32;
  FD_UNROLL
  for (int round = 0; round < 10; ++round) {
    const uint64_t low = uint64_t{0xd2511f53u} * c0, high = uint64_t{0xcd9e8d57u} * c2;
    c0 = static_cast<uint32_t>(high >> 32) ^ c1 ^ k0;
    c1 = high;
    c2 = static_cast<uint32_t>(low >> 32) ^ c3 ^ k1;
    c3 = low;
    k0 += 0x9e3779b9u;
    k1 += 0xbb67ae85u;
  }
  return uint64_t{c1} << 32 | c0;
}

// Philox2x32-10 with key 0. At 20 instructions, it is cheap enough to run for every token.
FD_HD uint64_t ShortPhilox(uint64_t counter) {
  uint32_t c0 = counter, c1 = counter >> 32;
  FD_UNROLL
  for (uint32_t round = 0; round < 10; ++round) {
    uint32_t low, high;
    MultiplyWide(c0, 0xd256d193u, low, high);
    c0 = high ^ c1 ^ round * 0x9e3779b9u;
    c1 = low;
  }
  return uint64_t{c1} << 32 | c0;
}

struct RandomSource {
  Seed seed;
  // Set while a graph is captured: the GPU writes a new number there in each replay.
  const uint64_t* replay = nullptr;

  // A float in [0, 1).
  FD_HD float Uniform(int64_t row, uint32_t draw) const {
    const uint64_t key = seed.key + (replay ? *replay * 0x9e3779b97f4a7c15u : 0);
    return (static_cast<uint32_t>(Philox(key, seed.offset, row, draw)) >> 8) * 0x1p-24f;
  }
};

// Draws from `seed` that also differ between the replays of a captured graph.
RandomSource FreshInEachReplay(const Device& device, Seed seed);

}  // namespace fd
