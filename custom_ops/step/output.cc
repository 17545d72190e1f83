// Reporting each step's tokens to the engine process, in FastDeploy's wire format.
#include <algorithm>

#include "runtime/declaration.h"
#include "step/output.h"

namespace fd {
namespace {

// The status word, the number of slots, and a token for each.
struct TokenMessage : Channel {
  static constexpr int64_t kMaxSlots = 512, kWords = 2 + kMaxSlots;
  MessageQueue Queue() const { return {"/dev/shm", queue_id}; }
};

struct SaveOutput : TokenMessage {
  Span<const int64_t> tokens;
  Cell<const bool> not_need_stop;

  void Run(const Device& device) const {
    if (rank_id > 0) return;
    CheckAtMost("x", tokens.size, kMaxSlots, "slots");
    Words words(kWords);
    const std::vector<int64_t> values = device.Read("x", tokens);
    for (const int64_t token : values) CheckFitsWord("x", token);
    words[0] = StatusWord(device.Read("not_need_stop", not_need_stop));
    words[1] = tokens.size;
    std::copy(values.begin(), values.end(), words.begin() + 2);
    Queue().Send(words);
  }
};

struct GetOutput : TokenMessage {
  Span<int64_t> received;
  bool waits;

  void Run(const Device&) const {
    if (rank_id > 0) return;
    Words words = Queue().Receive(kWords, waits);
    if (words.empty()) words = {kNoMessage, 0};
    if (!InRange(words[1], kMaxSlots + 1)) {
      throw std::runtime_error("expected a message with 0 to " + std::to_string(kMaxSlots) + " slots, got " +
                               std::to_string(words[1]));
    }
    std::copy_n(words.begin(), 2 + words[1], received.data);
  }
};

constexpr char kRankMeaning[] = "Ranks above 0 do nothing.";

PD_BUILD_STATIC_OP(save_output, SaveOutput)
    .Doc(R"(Send this step's tokens to the engine process, through the System V queue that `get_output` reads.

It waits while the queue is full. A message holds at most 512 slots.)")
    .Arg("x", &SaveOutput::tokens, "[B]", "A token for each slot, or -1.")
    .Arg("not_need_stop", &SaveOutput::not_need_stop, "[1]")
    .Arg("rank_id", &SaveOutput::rank_id, "", kRankMeaning)
    .Arg("save_each_rank", &SaveOutput::each_rank, "", "Not read.");

FD_BUILD_OP_LIKE(save_output_dynamic, save_output)
    .Doc("`save_output` on a queue of the caller's choice.")
    .Arg("msg_queue_id", &SaveOutput::queue_id, "", kQueueMeaning)
    .Range(INT32_MIN, INT32_MAX)
    .After("rank_id");

PD_BUILD_STATIC_OP(get_output, GetOutput)
    .Doc(R"(Receive the oldest message of `save_output`.

`x` gets the status word, the number of slots and their tokens. The status is positive while the batch has
work. With no message, `x` starts with -2 and 0. Other Python threads run during a wait, and a signal ends it.)")
    .Arg("x", &GetOutput::received, "[>=514]")
    .Arg("rank_id", &GetOutput::rank_id, "", kRankMeaning)
    .Arg("wait_flag", &GetOutput::waits)
    .HostOnly()
    .Returns("x");

FD_BUILD_OP_LIKE(get_output_dynamic, get_output)
    .Doc("`get_output` on a queue of the caller's choice.")
    .Arg("msg_queue_id", &GetOutput::queue_id, "", kQueueMeaning)
    .Range(INT32_MIN, INT32_MAX)
    .Returns("x");

}  // namespace
}  // namespace fd
