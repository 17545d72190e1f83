#pragma once

#include <string>

#include "runtime/declaration.h"

namespace fd {

// The prefix differs from FastDeploy's, so both libraries can be loaded in one process.
inline std::string RegisteredName(const Declaration& op) { return "fdops_" + op.EntryName(); }

// Adds the op to Paddle's table of custom ops, for static graphs.
void RegisterWithPaddle(const Declaration& op);

// Paddle's executor aborts the process on any exception but its own.
[[noreturn]] void RethrowForExecutor(const std::exception& error);

}  // namespace fd
