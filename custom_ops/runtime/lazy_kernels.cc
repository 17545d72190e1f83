#include "runtime/lazy_kernels.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace fd {
namespace {

std::mutex mutex;

// A library that has all the parts may add them before this file's variables are made.
auto& EntryPoints() {
  static std::map<std::string_view, AnyEntryPoint> entry_points;
  return entry_points;
}

AnyEntryPoint Find(std::string_view part) {
  const std::lock_guard lock(mutex);
  const auto found = EntryPoints().find(part);
  return found == EntryPoints().end() ? nullptr : found->second;
}

}  // namespace

void AddEntryPoint(std::string_view part, AnyEntryPoint entry) {
  const std::lock_guard lock(mutex);
  EntryPoints()[part] = entry;
}

AnyEntryPoint EntryPointOf(std::string_view part) {
  if (const AnyEntryPoint entry = Find(part)) return entry;
  LoadPart(part);
  if (const AnyEntryPoint entry = Find(part)) return entry;
  throw std::runtime_error("the library has no kernels for " + std::string(part));
}

}  // namespace fd
