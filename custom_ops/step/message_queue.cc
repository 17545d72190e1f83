#include "step/message_queue.h"

#include <sys/ipc.h>
#include <sys/msg.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <system_error>

#include "runtime/host.h"
#include "step/fragments.h"

namespace fd {
namespace {

constexpr int kOwnerOnly = 0600, kEveryone = 0666;

[[noreturn]] void Fail(int error, const char* action) {
  throw std::system_error(error, std::generic_category(), action);
}

struct stat StatusOf(const char* folder) {
  struct stat status;
  if (stat(folder, &status) < 0) Fail(errno, "cannot find the folder of the message queue's key");
  return status;
}

// The two ends would part if one of them followed a later change of directory.
struct stat FirstWorkingFolder() {
  static const struct stat status = StatusOf(".");
  return status;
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

int32_t QueueKey(KeyFolder folder, int64_t id, bool is_wide) {
  const struct stat status = folder == KeyFolder::kWorking ? FirstWorkingFolder() : StatusOf("/dev/shm");
  const uint32_t device = status.st_dev, inode = status.st_ino, number = id;
  const int32_t key = is_wide ? (device & 0xf) << 28 | (inode & 0xff) << 20 | (number & 0xfffff)
                              : (number & 0xff) << 24 | (device & 0xff) << 16 | (inode & 0xffff);
  if (key != IPC_PRIVATE) return key;
  throw std::runtime_error("the queue id " + std::to_string(id) + " gives the key 0, which names no queue");
}

MessageQueue::MessageQueue(int32_t key) : handle_(msgget(key, IPC_CREAT | kOwnerOnly)) {
  if (handle_ < 0) Fail(errno, "cannot open the message queue");
  // FastDeploy's ops create queues that every user can read, and a queue outlives its server.
  msqid_ds state;
  if (msgctl(handle_, IPC_STAT, &state) < 0) return;
  if (state.msg_perm.uid != geteuid() || (state.msg_perm.mode & 0777) != kEveryone) return;
  state.msg_perm.mode = kOwnerOnly;
  msgctl(handle_, IPC_SET, &state);
}

// Returns the most words that a send can ever deliver. One past the queue's capacity would wait forever.
size_t MessageQueue::LongestMessage(size_t wanted) const {
  msginfo limits;
  msqid_ds state;
  if (msgctl(handle_, IPC_INFO, reinterpret_cast<msqid_ds*>(&limits)) < 0 ||
      msgctl(handle_, IPC_STAT, &state) < 0) {
    Fail(errno, "cannot send to the message queue");
  }
  size_t capacity = state.msg_qbytes;
  if (capacity < wanted * sizeof(int32_t) && capacity < static_cast<size_t>(limits.msgmnb)) {
    // The queue is older than the raised limit.
    state.msg_qbytes = limits.msgmnb;
    if (msgctl(handle_, IPC_SET, &state) == 0) capacity = limits.msgmnb;
  }
  const size_t longest = std::min<size_t>(limits.msgmax, capacity) / sizeof(int32_t);
  if (longest >= kShortestFragment) return longest;
  throw std::runtime_error("no message fits kernel.msgmax = " + std::to_string(limits.msgmax) +
                           " and kernel.msgmnb = " + std::to_string(limits.msgmnb) +
                           ". Raise them with sysctl");
}

void MessageQueue::SendWhole(const Words& words) const {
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

void MessageQueue::Send(const Words& words) const {
  const size_t longest = LongestMessage(words.size());
  if (words.size() <= longest) return SendWhole(words);
  for (const Words& fragment : SplitIntoFragments(words, std::min(longest, kLongestFragment))) {
    SendWhole(fragment);
  }
}

Words MessageQueue::Receive(std::initializer_list<size_t> sizes, bool waits) const {
  // Room for one byte more shows an oversized message. Truncating it keeps it from blocking the queue.
  const size_t most = std::max(sizes) * sizeof(int32_t);
  std::vector<long> message = EmptyMessage(most + 1);
  const int flags = MSG_NOERROR | (waits ? 0 : IPC_NOWAIT);
  while (true) {
    const ssize_t result =
        WithoutInterpreter([&] { return msgrcv(handle_, message.data(), most + 1, 0, flags); });
    if (result == -EINTR) HandleSignals();
    if (result == -EINTR || result == -ENOMSG || result == -EIDRM) return {};
    if (result < 0) Fail(-result, "cannot receive from the message queue");
    size_t bytes = result;
    Words words(bytes / sizeof(int32_t));
    if (!words.empty()) std::memcpy(words.data(), &message[1], words.size() * sizeof(int32_t));
    if (IsFragment(words)) {
      words = AddFragment(words);
      if (words.empty()) continue;
      bytes = words.size() * sizeof(int32_t);
    }
    const auto is_its_size = [&](size_t size) { return size * sizeof(int32_t) == bytes; };
    if (std::any_of(sizes.begin(), sizes.end(), is_its_size)) return words;
    const std::string got = bytes > most ? "a longer one" : std::to_string(bytes);
    throw std::runtime_error("expected a message of " + std::to_string(most) + " bytes, got " + got);
  }
}

}  // namespace fd
