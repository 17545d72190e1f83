// Reporting each slot's accepted tokens to the engine process, in FastDeploy's wire format.
#include <algorithm>

#include "runtime/declaration.h"
#include "runtime/for_each.h"
#include "step/output.h"

namespace fd {
namespace {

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
  Span<int64_t> words;  // Run sets it. The message is put together on the device, so that one copy is enough.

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
    op.words = device.Scratch<int64_t>(kWords);
    ForEach(device, kMaxSlots, op);
    const std::vector<int64_t> values = device.Read("accept_tokens", op.words.As<const int64_t>());
    for (int64_t i = 0; i < accept_tokens.count * kMaxRun; ++i) {
      const bool is_reported = i % kMaxRun < values[kFirstCount + i / kMaxRun];
      if (is_reported) CheckFitsWord("accept_tokens", values[kFirstToken + i]);
    }
    Words message(values.begin(), values.end());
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
