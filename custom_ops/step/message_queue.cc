#include "step/message_queue.h"

#include <sys/ipc.h>
#include <sys/msg.h>

#include <cstring>
#include <system_error>

#include "runtime/environment.h"
#include "runtime/host.h"

namespace fd {
namespace {

[[noreturn]] void Fail(int error, const char* action) {
  throw std::system_error(error, std::generic_category(), action);
}

// The system's layout: a `long` with the type, then the payload.
std::vector<long> EmptyMessage(size_t payload_bytes) {
  return std::vector<long>(2 + payload_bytes / sizeof(long));
}

// Returns the call's result, or the negated errno.
template <typename SystemCall>
ssize_t WithoutInterpreter(const SystemCall& call) {
  const ReleasedInterpreter released;
  const ssize_t result = call();
  return result < 0 ? -errno : result;
}

}  // namespace

MessageQueue::MessageQueue(const char* path, int64_t id) {
  const key_t key = ftok(path, IntegerVariable("INFERENCE_MSG_QUEUE_ID", id));
  handle_ = key == -1 ? -1 : msgget(key, IPC_CREAT | 0666);
  if (handle_ < 0) Fail(errno, "cannot open the message queue");
}

void MessageQueue::Send(const Words& words) const {
  const size_t bytes = words.size() * sizeof(int32_t);
  std::vector<long> message = EmptyMessage(bytes);
  message[0] = 1;
  std::memcpy(&message[1], words.data(), bytes);
  while (const ssize_t result =
             WithoutInterpreter([&] { return msgsnd(handle_, message.data(), bytes, 0); })) {
    if (result != -EINTR) Fail(-result, "cannot send to the message queue");
    HandleSignals();
  }
}

Words MessageQueue::Receive(size_t size, bool waits) const {
  // Room for one byte more shows an oversized message. Truncating it keeps it from blocking the queue.
  const size_t bytes = size * sizeof(int32_t);
  std::vector<long> message = EmptyMessage(bytes + 1);
  const int flags = MSG_NOERROR | (waits ? 0 : IPC_NOWAIT);
  const ssize_t result =
      WithoutInterpreter([&] { return msgrcv(handle_, message.data(), bytes + 1, 0, flags); });
  if (result == -EINTR) HandleSignals();
  if (result == -EINTR || result == -ENOMSG || result == -EIDRM) return {};
  if (result < 0) Fail(-result, "cannot receive from the message queue");
  if (static_cast<size_t>(result) != bytes) {
    const std::string got = static_cast<size_t>(result) > bytes ? "a longer one" : std::to_string(result);
    throw std::runtime_error("expected a message of " + std::to_string(bytes) + " bytes, got " + got);
  }
  Words words(size);
  std::memcpy(words.data(), &message[1], bytes);
  return words;
}

int32_t StatusWord(bool not_need_stop) {
  const int32_t id = IntegerVariable("INFERENCE_MSG_ID", 1, 1);
  if (id == -kNoMessage) RefuseVariable("INFERENCE_MSG_ID", "an id other than 2, since -2 means no message");
  return not_need_stop ? id : -id;
}

}  // namespace fd
