// With CUDA on, Paddle's error header would need cuDNN's and cuBLAS's. The exception is the same without.
#undef PADDLE_WITH_CUDA
#include "binding/registered.h"
#include "paddle/phi/core/enforce.h"

namespace fd {

void RethrowForExecutor(const std::exception& error) {
  if (dynamic_cast<const std::invalid_argument*>(&error)) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  }
  PADDLE_THROW(common::errors::PreconditionNotMet("%s", error.what()));
}

}  // namespace fd
