// A barrier for the thread blocks of a persistent kernel, which ends even if some of them cannot start.
//
// Another stream may hold multiprocessors for any length of time. So the first barrier is a roll call: those
// that have arrived wait only briefly, and then share all the work among themselves. The others leave when
// they come.
#pragma once

#include <random>

#include "runtime/launch.cuh"

namespace fd {

// The thread blocks that do the work. One that came too late has a negative rank.
struct Crew {
  int rank, size;

  static FD_DEVICE Crew OfGrid() { return {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)}; }
  FD_DEVICE bool is_whole() const { return size == gridDim.x; }
};

// One thread of each thread block makes the calls, and its block synchronises around them.
class GridBarrier {
 public:
  static constexpr int kMostBlocks = 0xffff;

  GridBarrier(const Device& device, int patience)
      : state_(device.Scratch<State>(1).data), patience_(patience) {
    static const uint64_t key = uint64_t{std::random_device()()} << 32 | std::random_device()() | 1;
    key_ = key;
  }

  // It follows the wait for the previous kernel, which may have used the same memory. Nothing can clear that
  // memory in between, so a key that no tensor will hold shows when the first thread block has.
  FD_DEVICE void Open() const {
    if (blockIdx.x == 0) {
      state_->roll = state_->arrivals = 0;
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(&state_->key), "l"(key_) : "memory");
    }
    for (uint64_t key = 0; key != key_;)
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(key) : "l"(&state_->key) : "memory");
  }

  // If the crew is whole, this has been a barrier. Otherwise some of the work before it is still to be done.
  FD_DEVICE Crew CallRoll() const {
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(&state_->roll)
                 : "memory");
    // All have seen the key, and the next kernel with this memory must not.
    if ((before & kMostBlocks) + 1 == gridDim.x) *static_cast<volatile uint64_t*>(&state_->key) = 0;
    if (before > kMostBlocks) return {-1, 0};
    uint32_t roll = before + 1;
    for (int polls = 0; roll < gridDim.x; ++polls) {
      if (polls >= patience_) atomicCAS(&state_->roll, roll, roll << 16 | roll);
      roll = Acquire(state_->roll);
    }
    return roll == gridDim.x ? Crew::OfGrid() : Crew{static_cast<int>(before), static_cast<int>(roll >> 16)};
  }

  // `count` says which of the barriers after the roll call it is, from 1.
  FD_DEVICE void Sync(const Crew& crew, int count) const {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&state_->arrivals) : "memory");
    while (Acquire(state_->arrivals) < count * crew.size) {
    }
  }

 private:
  struct State {
    uint64_t key;
    // The low half counts the arrivals. The high half gets the crew's size if the roll is closed early.
    uint32_t roll;
    uint32_t arrivals;
  };

  static FD_DEVICE uint32_t Acquire(const uint32_t& word) {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&word) : "memory");
    return value;
  }

  State* state_;
  int patience_;  // In polls of L2.
  uint64_t key_;
};

}  // namespace fd
