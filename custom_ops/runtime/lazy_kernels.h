// Kernels that are compiled and loaded when a call first needs them.
//
// A file `family/format_kernels.cu` is a part of the library by itself, named "family/format". It has one
// entry point, which takes a job.
#pragma once

#include <string_view>

#include "runtime/device.h"

namespace fd {

using AnyEntryPoint = void (*)();

// Has the package compile and load a part. The binding defines it.
void LoadPart(std::string_view part);

void AddEntryPoint(std::string_view part, AnyEntryPoint entry);
AnyEntryPoint EntryPointOf(std::string_view part);

// A part makes one of these as it loads.
struct LazyKernels {
  template <typename Job>
  LazyKernels(std::string_view part, void (*entry)(const Device&, const Job&)) {
    AddEntryPoint(part, reinterpret_cast<AnyEntryPoint>(entry));
  }
};

template <typename Job>
void RunLazyKernels(std::string_view part, const Device& device, const Job& job) {
  reinterpret_cast<void (*)(const Device&, const Job&)>(EntryPointOf(part))(device, job);
}

}  // namespace fd
