// A few dense GEMMs of the same rows, each of which may read the results of those before it.
#pragma once

#include "gemm/job.h"

namespace fd {

// One kernel can run a chain of this many rows, and apply a norm of this width.
constexpr int kMostChainRows = 8, kMostChainNormWidth = 8192;

// Every job's weight is settled, and it has memory of its own for its results.
struct GemmChain {
  static constexpr int kMostJobs = 4;

  GemmJob jobs[kMostJobs];
  int count = 0;

  void Add(const GemmJob& job) { jobs[count++] = job; }
};

// It gives the results of `Gemm` for each job in turn, but for the rounding.
void Gemms(const Device& device, const GemmChain& chain);

}  // namespace fd
