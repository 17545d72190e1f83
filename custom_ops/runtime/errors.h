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

}  // namespace fd
