// What the plain and the speculative ops of the output queue share.
#pragma once

#include "runtime/errors.h"
#include "runtime/types.h"
#include "step/message_queue.h"

namespace fd {

inline void CheckAtMost(const char* argument, int64_t size, int64_t limit, const char* unit) {
  if (size <= limit) return;
  throw ArgumentError(argument, "at most " + std::to_string(limit) + " " + unit + ", the wire format's limit",
                      std::to_string(size));
}

inline void CheckFitsWord(const char* argument, int64_t token) {
  if (token == SaturateToInt32(token)) return;
  throw ArgumentError(argument, "tokens that fit 32 bits, the wire format's limit", std::to_string(token));
}

struct Channel {
  int64_t rank_id;
  int64_t queue_id = 1;
  bool each_rank;
};

constexpr char kQueueMeaning[] = "INFERENCE_MSG_QUEUE_ID overrides it.";

}  // namespace fd
