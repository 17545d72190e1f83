// The System V message queue that FastDeploy's workers report tokens through.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fd {

// A message's payload.
using Words = std::vector<int32_t>;

class MessageQueue {
 public:
  // Opens or creates the queue of `ftok(path, id)`. INFERENCE_MSG_QUEUE_ID overrides `id`.
  MessageQueue(const char* path, int64_t id);

  // Waits while the queue is full.
  void Send(const Words& words) const;

  // Gives the oldest message, which must have `size` words. Gives none if the queue is empty and `waits` is
  // false, or if a signal or the queue's removal ends the wait.
  Words Receive(size_t size, bool waits) const;

 private:
  int handle_;
};

// A message's first word: INFERENCE_MSG_ID, negated when the batch has no more work.
int32_t StatusWord(bool not_need_stop);

constexpr int32_t kNoMessage = -2;

}  // namespace fd
