// FastDeploy's switches. Its server sets some of them while it runs, so they are read on every call.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace fd {

inline bool StartsWithOne(const char* variable) {
  const char* text = std::getenv(variable);
  return text && text[0] == '1';
}

[[noreturn]] inline void RefuseVariable(const char* variable, const std::string& expected) {
  throw std::invalid_argument(std::string(variable) + ": expected " + expected + ", got '" +
                              std::getenv(variable) + "'");
}

inline int64_t IntegerVariable(const char* variable, int64_t otherwise, int64_t lowest = INT32_MIN,
                               int64_t highest = INT32_MAX) {
  const char* text = std::getenv(variable);
  if (!text || !*text) return otherwise;
  char* end;
  const int64_t value = std::strtoll(text, &end, 10);
  const bool is_number = end != text && std::string(end).find_first_not_of(" \t\r\n") == std::string::npos;
  if (is_number && lowest <= value && value <= highest) return value;
  RefuseVariable(variable, "an integer from " + std::to_string(lowest) + " to " + std::to_string(highest));
}

}  // namespace fd
