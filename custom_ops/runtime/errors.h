#pragma once

#include <stdexcept>
#include <string>

namespace fd {

// A caller's mistake. The binding adds the op's name and raises ValueError.
class ArgumentError : public std::invalid_argument {
 public:
  ArgumentError(const std::string& argument, const std::string& expected, const std::string& got)
      : std::invalid_argument("argument '" + argument + "': expected " + expected + ", got " + got) {}
};

// For a tensor that OwnOrShared reads.
inline void CheckOwnOrShared(const char* argument, int64_t rows, int64_t slots) {
  if (rows == 1 || rows >= slots) return;
  throw ArgumentError(argument, "one row for all slots, or a row for each of " + std::to_string(slots),
                      std::to_string(rows) + " rows");
}

}  // namespace fd
