// What the plain and the speculative ops of the output queues share. docs/queues.md has the wire formats.
#pragma once

#include <algorithm>
#include <cstring>

#include "runtime/declaration.h"
#include "runtime/environment.h"
#include "step/message_queue.h"

namespace fd {

constexpr int32_t kPreempted = -9;
// The logprob of a token, and those of the 20 likeliest.
constexpr int64_t kLogprobColumns = 21;

inline void CheckAtMost(const char* argument, int64_t size, int64_t limit, const char* unit) {
  if (size <= limit) return;
  throw ArgumentError(argument, "at most " + std::to_string(limit) + " " + unit + ", the wire format's limit",
                      std::to_string(size));
}

inline int32_t AsWord(const char* argument, int64_t token) {
  if (token == SaturateToInt32(token)) return token;
  throw ArgumentError(argument, "tokens that fit 32 bits, the wire format's limit", std::to_string(token));
}

// Returns a count that a received message states.
inline int64_t CheckedCount(int64_t count, int64_t limit, const char* unit) {
  if (InRange(count, limit + 1)) return count;
  throw std::runtime_error("expected a message with 0 to " + std::to_string(limit) + " " + unit + ", got " +
                           std::to_string(count));
}

// A sender's matrix on the host. FastDeploy's callers mix places within a call.
template <typename T>
class HostRows {
 public:
  HostRows(const Device& device, const char* argument, const Array<const T>& matrix)
      : count(matrix.sizes[0]),
        width(matrix.sizes[1]),
        values_(device.Read(argument, Span<const T>{matrix.data, count * width})) {}

  // A row that does not exist is empty.
  Span<const T> operator[](int64_t row) const {
    if (!InRange(row, count)) return {};
    return {values_.data() + row * width, width};
  }

  const int64_t count, width;

 private:
  std::vector<T> values_;
};

struct QueueEnd {
  int64_t rank_id;
  int64_t queue_id = 1;
  bool each_rank;
  bool has_wide_key;
  bool states_columns;  // A message says how many columns of logprobs it has.

  bool IsSilent() const { return rank_id > 0 && !each_rank; }
  MessageQueue Queue(KeyFolder folder) const {
    return MessageQueue(QueueKey(folder, IntegerVariable("INFERENCE_MSG_QUEUE_ID", queue_id), has_wide_key));
  }
};

struct Sender : QueueEnd {
  Cell<const bool> not_need_stop;
  Span<const int32_t> preempted;
  bool unread_flag;

  // A message of zeros, but for its first word: INFERENCE_MSG_ID, negated when the batch has no more work.
  Words NewMessage(const Device& device, int64_t size) const {
    const int32_t id = IntegerVariable("INFERENCE_MSG_ID", 1, 1);
    if (id == -kNoMessage) {
      RefuseVariable("INFERENCE_MSG_ID", "an id other than 2, since -2 means no message");
    }
    Words words(size);
    words[0] = device.Read("not_need_stop", not_need_stop) ? id : -id;
    return words;
  }

  // Overwrites the `stride` words that each preempted slot has.
  void MarkPreempted(const Device& device, int64_t slots, int32_t* words, int64_t stride = 1) const {
    if (!preempted.given) return;
    const Words marks = device.Read("preempted_idx", preempted.Part(0, slots));
    for (int64_t slot = 0; slot < slots; ++slot) {
      if (marks[slot] == 1) std::fill_n(words + slot * stride, stride, kPreempted);
    }
  }
};

struct Receiver : QueueEnd {
  Span<int64_t> received;
  bool waits;

  // Without a message, it reports so in the first `header_words` entries of `received`.
  Words Receive(KeyFolder folder, std::initializer_list<size_t> sizes, int header_words = 2) const {
    Words words = Queue(folder).Receive(sizes, waits);
    if (words.empty()) {
      Fill(received.Part(0, header_words), 0);
      received[0] = kNoMessage;
    }
    return words;
  }
};

// Where one token's logprobs lie in a message.
struct LogprobWords {
  int32_t *ids, *scores, *rank;
};

struct LogprobArguments {
  Array<const int64_t> ids;
  Array<const float> scores;
  Span<const int64_t> ranks;
};

class LogprobWriter {
 public:
  LogprobWriter(const Device& device, const char* ids_name, const char* ranks_name,
                const LogprobArguments& given)
      : ids_name_(ids_name),
        ids_(device, ids_name, given.ids),
        scores_(device, "logprob_scores", given.scores),
        ranks_(device.Read(ranks_name, given.ranks)) {
    if (columns() == 0) throw ArgumentError(ids_name, "at least 1 column", "0");
    CheckAtMost(ids_name, columns(), kLogprobColumns, "columns");
  }

  int64_t columns() const { return ids_.width; }

  // Writes `token` and then the rest of the row, padded to `width`. A step of 2.6 that only reports
  // preemptions has fewer rows than slots, so a row may be missing.
  void Write(int32_t token, int64_t row, int64_t width, LogprobWords to) const {
    for (int64_t i = 0; i < width; ++i) {
      to.ids[i] = i == 0 ? token : AsWord(ids_name_, ids_[row].Get(i, -1));
      to.scores[i] = BitCast<int32_t>(scores_[row].Get(i, 0));
    }
    *to.rank = InRange(row, ids_.count) ? SaturateToInt32(ranks_[row]) : 0;
  }

 private:
  const char* ids_name_;
  HostRows<int64_t> ids_;
  HostRows<float> scores_;
  std::vector<int64_t> ranks_;
};

struct LogprobReceiver : Receiver {
  Span<float> scores;
  Span<int64_t> ranks;
  int64_t k;

  // Copies one token's logprobs. `ids` is the part of `received` that holds all tokens' ids.
  void Unpack(LogprobWords from, int64_t columns, Span<int64_t> ids, int64_t row, int64_t stride) const {
    std::copy_n(from.ids, columns, &ids[row * stride]);
    std::memcpy(&scores[row * stride], from.scores, columns * sizeof(float));
    ranks[row] = *from.rank;
  }
};

// What the declarations share.
constexpr char kRankIdMeaning[] = "Ranks above 0 do nothing.";
constexpr char kWideKeyDoc[] = "The queue has the wide key.";

template <typename Op>
void WithQueueId(Declare<Op>& op) {
  op.Arg("msg_queue_id", &Op::queue_id, "", "INFERENCE_MSG_QUEUE_ID overrides it.")
      .Range(INT32_MIN, INT32_MAX);
}

template <typename Op>
void WithWideKey(Declare<Op>& op) {
  op.Doc(kWideKeyDoc).Sets(&Op::has_wide_key);
}

template <typename Op>
void WithPreempted(Declare<Op>& op) {
  op.With(WithWideKey)
      .Arg("preempted_idx", &Op::preempted, "[>=B]", "A slot with 1 here reports -9.")
      .OrOnHost();
}

}  // namespace fd
