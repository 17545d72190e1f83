// The rows of x in a chain's registers, with their norm and their rounding to fp8.
#pragma once

#include "gemm/chain_layout.cuh"
#include "gemm/fused_norm.cuh"
#include "primitives/float8.h"

namespace fd {

template <typename T>
FD_DEVICE float2 UnpackPair(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) return __half22float2(BitCast<__half2>(pair));
  return {BitCast<float>(pair << 16), BitCast<float>(pair & 0xffff0000)};
}

// The larger magnitude in each half of the words, with any sign. A NaN is passed over.
template <typename T>
FD_DEVICE uint32_t LargerMagnitudes(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

struct alignas(16) ChainRowBuffers {
  // Each warp has those of its own units.
  char gains[2 * kMostChainNormWidth];
  // What each warp has found of each row: its squares, and its largest magnitude.
  float found[2][kMostChainRows][kChainWarps];
};

// A run past the end of K reads these.
static __device__ uint4 zero_run[4];

// Lane 4g + t holds its runs of row g for kHeld steps. If K has more, each run is replaced once it is used.
// The rows past the last repeat it.
template <typename Layout, int kBarrier>
class ChainRows {
 public:
  using T = typename Layout::T;
  using Run = typename Layout::Run;
  static constexpr int kHeld = kChainHeldK / Layout::kStepK;

  // It reads only the norm's weight, so x may still be in the making.
  FD_DEVICE ChainRows(const GemmJob& job, ChainRowBuffers& buffers)
      : job_(job),
        buffers_(buffers),
        row_(job.x.As<const T>()[min(Layout::g(), static_cast<uint32_t>(job.x.count) - 1)].data),
        steps_(Layout::StepsOf(job)) {
    if (!job.norm_weight.given) return;
    constexpr uint32_t kUnitPieces = Layout::kUnitK / kWidePiece;
#pragma unroll 1
    for (uint32_t piece = threadIdx.x % kWarp; piece < steps_ * kUnitPieces; piece += kWarp) {
      const int k = piece / kUnitPieces * Layout::kStepK + Layout::warp() * Layout::kUnitK +
                    piece % kUnitPieces * kWidePiece;
      const bool exists = k < job.weight.k;
      const T* const from = job.norm_weight.As<const T>().data + (exists ? k : 0);
      CopyAsync(buffers.gains + k * sizeof(T), reinterpret_cast<const char*>(from), 16 * exists);
    }
    CommitCopies();
  }

  FD_DEVICE int steps() const { return steps_; }
  FD_DEVICE bool holds_all() const { return steps_ <= kHeld; }

  // All the multiplying warps must call it. Returns the factor that the sums of row g will lack.
  // `largest` has the rows' largest magnitudes, if they are known.
  FD_DEVICE float Start(const float* largest) {
    LoadFrom(0);
    float factor = 1, power = kIsRaised ? 0x1p64f : 1;
    if (job_.norm_weight.given) {
      factor = NormFactor(job_, Squares());
      // A power of two of the factor keeps float16 rows in range, whatever their gains.
      if constexpr (kIsHalf) {
        power = fminf(fmaxf(BitCast<float>(BitCast<uint32_t>(factor) & 0x7f800000), 0x1p-14f), 0x1p15f);
        factor = __fdividef(factor, power);
      }
      AwaitCopies<0>();
      __syncwarp();
    }
    powers_ = PackPair<T>(power, power);
    if constexpr (Layout::kIsFp8) {
      const float scale =
          fmaxf((largest ? largest[Layout::g()] : LargestMagnitude()) / kLargestFp8, 0x1p-100f);
      inverse_scale_ = 1 / scale;
      factor *= scale;
    }
    // A raw code of 1 is 2^-24 in float16, and 2^-133 in bfloat16.
    if constexpr (kIsPacked<typename Layout::Format>) factor *= kIsHalf ? 0x1p24f : 0x1p69f;
    return factor;
  }

  // Turns a run that has just been loaded into the tensor cores' operand.
  FD_DEVICE void Prepare(int held, int step) {
    Run& run = runs_[held];
    Scale(step, run);
    if constexpr (Layout::kIsFp8) {
      FD_UNROLL
      for (uint32_t& pair : run.pairs) {
        const float2 numbers = UnpackPair<T>(pair);
        pair = WidenFp8Pair(ToFloat8Pair(numbers.x * inverse_scale_, numbers.y * inverse_scale_));
      }
    } else if constexpr (kIsPacked<typename Layout::Format>) {
      float sums[2][4] = {};
      FD_UNROLL
      for (int i = 0; i < Layout::kRunPairs; i += 2) {
        MmaAccumulate<T>(sums[i / 2 % 2], {kBothHalves, kBothHalves, kBothHalves, kBothHalves}, run.pairs[i],
                         run.pairs[i + 1]);
      }
      FD_UNROLL
      for (int row = 0; row < 2; ++row) run.of_ones[row] = sums[0][row] + sums[1][row];
    }
  }

  FD_DEVICE const Run& operator[](int held) const { return runs_[held]; }

  FD_DEVICE void Load(int held, int step) {
    const int k = Layout::FirstKOfRun(step);
    const uint4* const from = k < job_.weight.k ? reinterpret_cast<const uint4*>(row_ + k) : zero_run;
    __builtin_assume(__isGlobal(from));
    FD_UNROLL
    for (int i = 0; i < Layout::kRunPairs / 4; ++i) Unpack(from[i], runs_[held].pairs + 4 * i);
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  // The products of raw codes would be too small for float32.
  static constexpr bool kIsRaised = !kIsHalf && kIsPacked<typename Layout::Format>;

  static FD_DEVICE void Unpack(const uint4 words, uint32_t* to) {
    to[0] = words.x;
    to[1] = words.y;
    to[2] = words.z;
    to[3] = words.w;
  }

  FD_DEVICE void LoadFrom(int first_step) {
    FD_UNROLL
    for (int held = 0; held < kHeld; ++held) Load(held, first_step + held);
  }

  // The first runs are held before it, and after it.
  template <typename Visit>
  FD_DEVICE void ForEachRun(const Visit& visit) {
#pragma unroll 1
    for (int first = 0; first < steps_; first += kHeld) {
      FD_UNROLL
      for (int held = 0; held < kHeld; ++held) {
        if (first + held < steps_) visit(first + held, runs_[held]);
      }
      if (!holds_all()) LoadFrom(first + kHeld < steps_ ? first + kHeld : 0);
    }
  }

  FD_DEVICE void Scale(int step, Run& run) const {
    if (kIsRaised || (kIsHalf && job_.norm_weight.given)) {
      FD_UNROLL
      for (uint32_t& pair : run.pairs) pair = MultiplyPairs<T>(pair, powers_);
    }
    if (!job_.norm_weight.given) return;
    const char* const from = buffers_.gains + Layout::FirstKOfRun(step) * sizeof(T);
    FD_UNROLL
    for (int i = 0; i < Layout::kRunPairs; i += 4) {
      uint32_t gains[4];
      Unpack(reinterpret_cast<const uint4*>(from)[i / 4], gains);
      FD_UNROLL
      for (int j = 0; j < 4; ++j) run.pairs[i + j] = MultiplyPairs<T>(run.pairs[i + j], gains[j]);
    }
  }

  // Lane g / 2 of each quad has its warp's number for the row. Each lane gets those of four warps.
  FD_DEVICE float4 Exchange(int which, float own) const {
    static_assert(kChainWarps == 16);
    float* const of_row = buffers_.found[which][Layout::g()];
    if (Layout::t() == Layout::g() / 2) of_row[Layout::warp()] = own;
    SyncAt<kChainWarps * kWarp>(kBarrier);
    return reinterpret_cast<const float4*>(of_row)[Layout::t()];
  }

  // They are the diagonal of x times its transpose.
  FD_DEVICE float Squares() {
    float products[2][4] = {};
    ForEachRun([&](int, const Run& run) {
      FD_UNROLL
      for (int i = 0; i < Layout::kRunPairs; i += 2) {
        const uint32_t first = run.pairs[i], second = run.pairs[i + 1];
        MmaAccumulate<T>(products[i / 2 % 2], {first, 0, second, 0}, first, second);
      }
    });
    const float4 parts =
        Exchange(0, Layout::g() % 2 ? products[0][1] + products[1][1] : products[0][0] + products[1][0]);
    return SumOfQuad(parts.x + parts.y + (parts.z + parts.w));
  }

  FD_DEVICE float LargestMagnitude() {
    uint32_t largest = 0;
    ForEachRun([&](int step, Run run) {
      Scale(step, run);
      FD_UNROLL
      for (const uint32_t pair : run.pairs) largest = LargerMagnitudes<T>(largest, pair);
    });
    const float2 own = UnpackPair<T>(largest);
    const float4 parts = Exchange(1, LargestOfQuad(fmaxf(fabsf(own.x), fabsf(own.y))));
    return LargestOfQuad(fmaxf(fmaxf(parts.x, parts.y), fmaxf(parts.z, parts.w)));
  }

  const GemmJob& job_;
  ChainRowBuffers& buffers_;
  const T* const row_;
  const int steps_;
  Run runs_[kHeld];
  uint32_t powers_;
  float inverse_scale_;
};

}  // namespace fd
