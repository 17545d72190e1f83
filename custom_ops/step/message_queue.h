// The System V message queue that FastDeploy's workers report tokens through.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace fd {

// A message's payload.
using Words = std::vector<int32_t>;

// No whole message starts with this word.
constexpr int32_t kNoMessage = -2;

// The folder whose device and inode are part of a queue's key.
enum class KeyFolder { kSharedMemory, kWorking };

// A key holds 8 bits of the id, as that of `ftok` does, or 20 if it is wide.
int32_t QueueKey(KeyFolder folder, int64_t id, bool is_wide);

class MessageQueue {
 public:
  // Opens the queue, or creates it for this user alone.
  explicit MessageQueue(int32_t key);

  // Waits while the queue is full. A message that the kernel's limits can never admit goes in fragments.
  void Send(const Words& words) const;

  // Gives the oldest message, which must have one of these numbers of words. Gives none if the queue is empty
  // and `waits` is false, or if a signal or the queue's removal ends the wait.
  Words Receive(std::initializer_list<size_t> sizes, bool waits) const;

 private:
  size_t LongestMessage(size_t wanted) const;
  void SendWhole(const Words& words) const;

  int handle_;
};

}  // namespace fd
