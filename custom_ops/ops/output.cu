// Reporting each step's tokens to the engine process, in FastDeploy's wire format.
#include <algorithm>

#include "runtime/declaration.h"
#include "runtime/for_each.h"
#include "runtime/message_queue.h"

namespace fd {
namespace {

void CheckAtMost(const char* argument, int64_t size, int64_t limit, const char* unit) {
  if (size <= limit) return;
  throw ArgumentError(argument, "at most " + std::to_string(limit) + " " + unit + ", the wire format's limit",
                      std::to_string(size));
}

struct Channel {
  int64_t rank_id;
  int64_t queue_id = 1;
  bool each_rank;
};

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
constexpr char kQueueMeaning[] = "INFERENCE_MSG_QUEUE_ID overrides it.";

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

// The status word, the number of slots, a count for each slot, and then a row of tokens for each.
struct RunsMessage : Channel {
  static constexpr int64_t kMaxSlots = 256, kMaxRun = 6, kFirstCount = 2,
                           kFirstToken = kFirstCount + kMaxSlots;
  static constexpr int64_t kWords = kFirstToken + kMaxSlots * kMaxRun;
  bool IsSilent() const { return rank_id > 0 && !each_rank; }
  MessageQueue Queue() const { return {".", queue_id}; }
};

struct SaveRuns : RunsMessage {
  Rows<const int64_t> accept_tokens;
  Span<const int32_t> accept_num, decoder, preempted;
  Span<const int64_t> prompt_lens;
  Cell<const bool> not_need_stop;
  bool skips_prefill;
  Span<int32_t> words;  // Run sets it. The message is put together on the device, so that one copy is enough.

  FD_HD void operator()(int64_t slot) const {
    const bool exists = slot < accept_tokens.count;
    const bool reports = exists && !(skips_prefill && decoder[slot] < prompt_lens[slot]);
    words[kFirstCount + slot] = reports ? accept_num[slot] : 0;
    for (int64_t i = 0; i < kMaxRun; ++i) {
      words[kFirstToken + slot * kMaxRun + i] = exists ? accept_tokens[slot].Get(i, 0) : 0;
    }
    if (slot > 0) return;
    words[0] = not_need_stop.on_gpu && *not_need_stop.data;
    words[1] = accept_tokens.count;
  }

  void Run(const Device& device) const {
    constexpr int32_t kPreempted = -9;
    if (IsSilent()) return;
    CheckAtMost("accept_tokens", accept_tokens.count, kMaxSlots, "slots");
    CheckAtMost("accept_tokens", accept_tokens.width, kMaxRun, "columns");
    device.CheckCanWait("accept_tokens");
    SaveRuns op = *this;
    op.words = device.Scratch<int32_t>(kWords);
    ForEach(device, kMaxSlots, op);
    Words message = device.Read("accept_tokens", op.words.As<const int32_t>());
    message[0] = StatusWord(not_need_stop.on_gpu ? message[0] : *not_need_stop.data);
    const Words marks = device.Read("preempted_idx", preempted.Part(0, accept_tokens.count));
    for (size_t slot = 0; slot < marks.size(); ++slot) {
      if (marks[slot] == 1) message[kFirstCount + slot] = kPreempted;
    }
    Queue().Send(message);
  }
};

struct GetRuns : RunsMessage {
  Span<int64_t> received;
  bool waits;

  void Run(const Device&) const {
    if (IsSilent()) return;
    Words words = Queue().Receive(kWords, waits);
    if (words.empty()) words = {kNoMessage, 0};
    std::copy(words.begin(), words.end(), received.data);
  }
};

constexpr char kEachRankMeaning[] = "Without it, ranks above 0 do nothing.";

PD_BUILD_STATIC_OP(speculate_save_output, SaveRuns)
    .Doc(
        R"(Send each slot's accepted tokens to the engine process, through the queue that `speculate_get_output` reads.

It waits while the queue is full. A message holds at most 256 slots of 6 columns.)")
    .Arg("accept_tokens", &SaveRuns::accept_tokens, "[B, D]")
    .Arg("accept_num", &SaveRuns::accept_num, "[>=B]")
    .Arg("not_need_stop", &SaveRuns::not_need_stop, "[1]")
    .Arg("seq_lens_decoder", &SaveRuns::decoder, "[>=B]")
    .Arg("prompt_lens", &SaveRuns::prompt_lens, "[>=B]")
    .Arg("rank_id", &SaveRuns::rank_id)
    .Arg("save_each_rank", &SaveRuns::each_rank, "", kEachRankMeaning)
    .Arg("skip_prefill", &SaveRuns::skips_prefill, "",
         "A slot with more of its prompt to come reports no tokens.");

constexpr char kChunkArguments[] = "seq_lens_decoder, prompt_lens, skip_prefill";
constexpr char kNoChunksDoc[] = "Every slot reports its tokens.";
constexpr char kPreemptedDoc[] = "A slot whose `preempted_idx` is 1 reports the count -9.";

FD_BUILD_FORM(speculate_save_output, no_chunks).Doc(kNoChunksDoc).Without(kChunkArguments);

FD_BUILD_FORM(speculate_save_output, preempted)
    .Doc(kPreemptedDoc)
    .Arg("preempted_idx", &SaveRuns::preempted, "[>=B]")
    .OrOnHost()
    .After("prompt_lens");

FD_BUILD_OP_LIKE(speculate_save_output_dynamic, speculate_save_output)
    .Doc("`speculate_save_output` on a queue of the caller's choice.")
    .Arg("msg_queue_id", &SaveRuns::queue_id, "", kQueueMeaning)
    .Range(INT32_MIN, INT32_MAX)
    .After("rank_id");

FD_BUILD_FORM(speculate_save_output_dynamic, no_chunks).Doc(kNoChunksDoc).Without(kChunkArguments);

FD_BUILD_FORM(speculate_save_output_dynamic, preempted)
    .Doc(kPreemptedDoc)
    .Arg("preempted_idx", &SaveRuns::preempted, "[>=B]")
    .OrOnHost()
    .After("prompt_lens");

PD_BUILD_STATIC_OP(speculate_get_output, GetRuns)
    .Doc(R"(Receive the oldest message of `speculate_save_output`.

`x` gets the status word, the number of slots, 256 counts and 256 rows of 6 tokens. With no message, it starts
with -2 and 0. Other Python threads run during a wait, and a signal ends it.)")
    .Arg("x", &GetRuns::received, "[>=1794]")
    .Arg("rank_id", &GetRuns::rank_id)
    .Arg("wait_flag", &GetRuns::waits)
    .Arg("get_each_rank", &GetRuns::each_rank, "", kEachRankMeaning)
    .HostOnly();

FD_BUILD_OP_LIKE(speculate_get_output_dynamic, speculate_get_output)
    .Doc("`speculate_get_output` on a queue of the caller's choice.")
    .Arg("msg_queue_id", &GetRuns::queue_id, "", kQueueMeaning)
    .Range(INT32_MIN, INT32_MAX)
    .After("wait_flag");

}  // namespace
}  // namespace fd
