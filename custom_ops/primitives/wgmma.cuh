// Hopper's asynchronous matrix products (`wgmma`, sm_90a only). A warpgroup of four warps multiplies 64 rows.
// Each warp has 16 of them, in the registers that `mma.sync` would use.
#pragma once

#include "primitives/tma.cuh"

namespace fd {

constexpr int kWarpgroup = 4 * kWarp, kWarpgroupRows = 64;

// A tile as TMA leaves it. If the matrix is transposed and wider than one tile, the next is `tile_bytes`
// further.
FD_DEVICE uint64_t MatrixDescriptor(uint32_t address, int tile_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{kSwizzleGroupBytes >> 4} << 32 |
         uint32_t(address >> 4 | tile_bytes >> 4 << 16);
}
// The same tile from `bytes` further on.
FD_DEVICE uint64_t Advanced(uint64_t descriptor, int bytes) {
  return descriptor & ~uint64_t{UINT32_MAX} | static_cast<uint32_t>(descriptor + (bytes >> 4));
}

#define FD_SUMS_8(i)                                                                          \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define FD_SUMS_32(i) FD_SUMS_8(i), FD_SUMS_8(i + 8), FD_SUMS_8(i + 16), FD_SUMS_8(i + 24)
#define FD_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define FD_OPERANDS FD_A, "l"(b), "r"(int{adds}), "n"(int{kIsTransposed})
#define FD_FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FD_FIRST_16 FD_FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FD_FIRST_32 \
  FD_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FD_FIRST_64                                                                                        \
  FD_FIRST_32                                                                                              \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
  "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
// An instruction on fp8 has no operand for transposing.
#define FD_WGMMA(n, sums, operands, adds, transposes, ...)                                  \
  if constexpr (std::is_same_v<T, Half>) {                                                  \
    FD_WGMMA_AS(n "k16.f32.f16.f16", sums, operands, adds, ", " transposes, __VA_ARGS__);   \
  } else if constexpr (std::is_same_v<T, BFloat16>) {                                       \
    FD_WGMMA_AS(n "k16.f32.bf16.bf16", sums, operands, adds, ", " transposes, __VA_ARGS__); \
  } else {                                                                                  \
    FD_WGMMA_AS(n "k32.f32.e4m3.e4m3", sums, operands, adds, "", __VA_ARGS__);              \
  }
#define FD_WGMMA_AS(kind, sums, operands, adds, last, ...)                                                \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" kind \
               " {" sums "}, " operands ", adds, 1, 1" last "; }"                                         \
               : __VA_ARGS__                                                                              \
               : FD_OPERANDS)

// Starts d = a b, or d += a b, for 32 bytes of each row of a. The rows of b's tile are its columns, unless it
// is transposed.
template <typename T, bool kIsTransposed, int kSums>
FD_DEVICE void StartProduct(float (&d)[kSums], const uint32_t (&a)[4], uint64_t b, bool adds) {
  static_assert(sizeof(T) == 2 || !kIsTransposed);
  if constexpr (kSums == 8) {
    FD_WGMMA("16", FD_FIRST_8, "{%8, %9, %10, %11}, %12", "%13", "%14", FD_SUMS_8(0))
  } else if constexpr (kSums == 16) {
    FD_WGMMA("32", FD_FIRST_16, "{%16, %17, %18, %19}, %20", "%21", "%22", FD_SUMS_8(0), FD_SUMS_8(8))
  } else if constexpr (kSums == 32) {
    FD_WGMMA("64", FD_FIRST_32, "{%32, %33, %34, %35}, %36", "%37", "%38", FD_SUMS_32(0))
  } else if constexpr (kSums == 40) {
    FD_WGMMA("80", FD_FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39", "{%40, %41, %42, %43}, %44", "%45",
             "%46", FD_SUMS_32(0), FD_SUMS_8(32))
  } else {
    static_assert(kSums == 64);
    FD_WGMMA("128", FD_FIRST_64, "{%64, %65, %66, %67}, %68", "%69", "%70", FD_SUMS_32(0), FD_SUMS_32(32))
  }
}

#undef FD_A
#define FD_A "l"(a)

// The same for 16-bit numbers, with `a` in shared memory.
template <typename T, bool kIsTransposed, int kSums>
FD_DEVICE void StartProduct(float (&d)[kSums], uint64_t a, uint64_t b, bool adds) {
  static_assert(sizeof(T) == 2);
  if constexpr (kSums == 32) {
    FD_WGMMA("64", FD_FIRST_32, "%32, %33", "%34", "0, %35", FD_SUMS_32(0))
  } else {
    static_assert(kSums == 64);
    FD_WGMMA("128", FD_FIRST_64, "%64, %65", "%66", "0, %67", FD_SUMS_32(0), FD_SUMS_32(32))
  }
}

#undef FD_SUMS_8
#undef FD_SUMS_32
#undef FD_A
#undef FD_OPERANDS
#undef FD_FIRST_8
#undef FD_FIRST_16
#undef FD_FIRST_32
#undef FD_FIRST_64
#undef FD_WGMMA
#undef FD_WGMMA_AS

// Keeps the compiler from moving any use of these registers across this point.
template <int kCount>
FD_DEVICE void Pin(float (&sums)[kCount]) {
  FD_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kCount>
FD_DEVICE void Pin(uint32_t (&operands)[kCount][4]) {
  FD_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// A group of products lies between these two calls.
template <int kCount>
FD_DEVICE void BeginProducts(float (&sums)[kCount]) {
  Pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
FD_DEVICE void CommitProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the latest kPending groups still run. `sums` are those of an earlier one.
template <int kPending, int kCount>
FD_DEVICE void AwaitProducts(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  Pin(sums);
}

// Moves registers from a warpgroup that needs few to those that need many.
template <int kRegisters>
FD_DEVICE void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
FD_DEVICE void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The inverse of LoadMatrices.
FD_DEVICE void StoreMatrices(char* row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(SharedAddress(row)),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

}  // namespace fd
