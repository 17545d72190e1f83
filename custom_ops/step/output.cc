// Reporting each step's tokens to the engine process, in FastDeploy's wire format.
#include "step/output.h"

namespace fd {
namespace {

// Both messages start with the status word and the number of slots.
constexpr int64_t kMaxSlots = 512, kHeader = 2;
// Then comes a token for each slot.
constexpr int64_t kTokenWords = kHeader + kMaxSlots;
// Or else come all slots' ids, all their scores, and a rank for each.
constexpr int64_t kFirstScore = kHeader + kMaxSlots * kLogprobColumns,
                  kFirstRank = kFirstScore + kMaxSlots * kLogprobColumns,
                  kLogprobWords = kFirstRank + kMaxSlots;
// Where the number of columns lies in the word that has the number of slots.
constexpr int kColumnsShift = 16;

LogprobWords LogprobsOf(Words& words, int64_t slot, int64_t stride) {
  return {&words[kHeader + slot * stride], &words[kFirstScore + slot * stride], &words[kFirstRank + slot]};
}

struct SaveTokens : Sender {
  Span<const int64_t> tokens;

  void Run(const Device& device) const {
    if (IsSilent()) return;
    CheckAtMost("x", tokens.size, kMaxSlots, "slots");
    const std::vector<int64_t> values = device.Read("x", tokens);
    Words words = NewMessage(device, kTokenWords);
    words[1] = tokens.size;
    for (int64_t slot = 0; slot < tokens.size; ++slot) words[kHeader + slot] = AsWord("x", values[slot]);
    MarkPreempted(device, tokens.size, &words[kHeader]);
    Queue(KeyFolder::kSharedMemory).Send(words);
  }
};

struct GetTokens : Receiver {
  void Run(const Device&) const {
    if (IsSilent()) return;
    const Words words = Receive(KeyFolder::kSharedMemory, {kTokenWords});
    if (words.empty()) return;
    std::copy_n(words.begin(), kHeader + CheckedCount(words[1], kMaxSlots, "slots"), received.data);
  }
};

struct SaveLogprobs : Sender {
  Span<const int64_t> tokens;
  Array<const int64_t> ids;
  Array<const float> scores;
  Span<const int64_t> ranks;

  void Run(const Device& device) const {
    if (IsSilent()) return;
    CheckAtMost("x", tokens.size, kMaxSlots, "slots");
    const std::vector<int64_t> values = device.Read("x", tokens);
    const LogprobWriter logprobs(device, "topk_ids", "ranks", {ids, scores, ranks});
    const int64_t stride = states_columns ? logprobs.columns() : kLogprobColumns;
    Words words = NewMessage(device, kLogprobWords);
    words[1] = tokens.size | (states_columns ? stride << kColumnsShift : 0);
    for (int64_t slot = 0; slot < tokens.size; ++slot) {
      logprobs.Write(AsWord("x", values[slot]), slot, stride, LogprobsOf(words, slot, stride));
    }
    MarkPreempted(device, tokens.size, &words[kHeader], stride);
    Queue(KeyFolder::kSharedMemory).Send(words);
  }
};

struct GetLogprobs : LogprobReceiver {
  // From 2.4 on, a worker sends plain tokens in the steps in which no request wants logprobs.
  Words WithEmptyLogprobs(const Words& plain) const {
    const int64_t slots = CheckedCount(plain[1], kMaxSlots, "slots");
    const int64_t stride = states_columns ? 1 : kLogprobColumns;
    Words words(kLogprobWords);
    words[0] = plain[0];
    words[1] = slots | (states_columns ? stride << kColumnsShift : 0);
    std::fill_n(&words[kHeader], slots * stride, -1);
    for (int64_t slot = 0; slot < slots; ++slot) words[kHeader + slot * stride] = plain[kHeader + slot];
    return words;
  }

  void Run(const Device&) const {
    Words words = Receive(KeyFolder::kSharedMemory, {kLogprobWords, kTokenWords});
    if (words.empty()) return;
    if (words.size() == kTokenWords) words = WithEmptyLogprobs(words);
    int64_t slots = words[1], columns = k + 1, stride = kLogprobColumns;
    if (states_columns) {
      slots = words[1] % (1 << kColumnsShift);
      columns = stride = CheckedCount(words[1] >> kColumnsShift, kLogprobColumns, "columns");
    }
    CheckedCount(slots, kMaxSlots, "slots");
    std::copy_n(words.begin(), kHeader, received.data);
    for (int64_t slot = 0; slot < slots; ++slot) {
      Unpack(LogprobsOf(words, slot, stride), columns, received.Part(kHeader), slot, stride);
    }
  }
};

PD_BUILD_STATIC_OP(save_output, SaveTokens)
    .Doc(R"(Send this step's tokens to the engine process, through the System V queue that `get_output` reads.

It waits while the queue is full. A message holds at most 512 slots.)")
    .Arg("x", &SaveTokens::tokens, "[B]", "A token for each slot, or -1.")
    .Arg("not_need_stop", &SaveTokens::not_need_stop, "[1]")
    .Arg("rank_id", &SaveTokens::rank_id, "", kRankIdMeaning)
    .Arg("save_each_rank", &SaveTokens::unread_flag, "", "Not read.");

FD_BUILD_FORM(save_output, preempted).With(WithPreempted).After("not_need_stop");

FD_BUILD_OP_LIKE(save_output_dynamic, save_output)
    .Doc("`save_output` on a queue of the caller's choice.")
    .With(WithQueueId)
    .After("rank_id")
    .Returns("x");

FD_BUILD_FORM(save_output_dynamic, preempted).With(WithPreempted).After("not_need_stop");

PD_BUILD_STATIC_OP(get_output, GetTokens)
    .Doc(R"(Receive the oldest message of `save_output`.

`x` gets the status word, the number of slots and their tokens. The status is positive while the batch has
work. With no message, `x` starts with -2 and 0. Other Python threads run during a wait, and a signal ends it.)")
    .Arg("x", &GetTokens::received, "[>=514]")
    .Arg("rank_id", &GetTokens::rank_id, "", kRankIdMeaning)
    .Arg("wait_flag", &GetTokens::waits)
    .HostOnly()
    .Returns("x");

FD_BUILD_FORM(get_output, wide_key).With(WithWideKey);

FD_BUILD_OP_LIKE(get_output_dynamic, get_output)
    .Doc("`get_output` on a queue of the caller's choice.")
    .With(WithQueueId)
    .Returns("x");

FD_BUILD_FORM(get_output_dynamic, wide_key).With(WithWideKey);

FD_BUILD_OP_LIKE(get_output_ep, get_output)
    .Doc("`get_output` on every rank.")
    .Arg("rank_id", &GetTokens::rank_id, "", "Not read.")
    .Sets(&GetTokens::each_rank)
    .Returns("x");

FD_BUILD_FORM(get_output_ep, wide_key).With(WithWideKey);

FD_BUILD_OP_LIKE(get_output_ep_dynamic, get_output_ep)
    .Doc("`get_output_ep` on a queue of the caller's choice.")
    .With(WithQueueId)
    .Returns("x");

FD_BUILD_FORM(get_output_ep_dynamic, wide_key).With(WithWideKey);

PD_BUILD_STATIC_OP(save_output_topk, SaveLogprobs)
    .Doc(R"(Send this step's tokens and their logprobs, through the queue that `get_output_topk` reads.

A message holds at most 512 slots of 21 columns. Columns past C, and slots past R, get the id -1 and the score 0.)")
    .Arg("x", &SaveLogprobs::tokens, "[B]", "A token for each slot, or -1.")
    .OrOnHost()
    .Arg("topk_ids", &SaveLogprobs::ids, "[R, C]", "The slot's token is sent in place of column 0.")
    .OrOnHost()
    .Arg("logprob_scores", &SaveLogprobs::scores, "[R, C]")
    .OrOnHost()
    .Arg("ranks", &SaveLogprobs::ranks, "[>=R]", "The rank of each slot's token.")
    .OrOnHost()
    .Arg("not_need_stop", &SaveLogprobs::not_need_stop, "[1]")
    .Arg("rank_id", &SaveLogprobs::rank_id, "", kRankIdMeaning)
    .Returns("x");

FD_BUILD_FORM(save_output_topk, preempted).With(WithPreempted).After("not_need_stop");

FD_BUILD_FORM_LIKE(save_output_topk, stated_columns, preempted)
    .Doc("The queue has the wide key, and the message states C and has rows of that length.")
    .Sets(&SaveLogprobs::states_columns);

PD_BUILD_STATIC_OP(get_output_topk, GetLogprobs)
    .Doc(R"(Receive the oldest message of `save_output_topk`, or of `save_output` with empty logprobs.

`x` gets the status word, the number of slots and a row of 21 ids for each. With no message, it starts with -2
and 0. Other Python threads run during a wait, and a signal ends it.)")
    .Arg("x", &GetLogprobs::received, "[>=10754]")
    .Arg("scores", &GetLogprobs::scores, "[>=10752]", "A row of 21 for each slot.")
    .Arg("ranks", &GetLogprobs::ranks, "[>=512]")
    .Arg("k", &GetLogprobs::k, "", "Only the first k + 1 columns of a row are written.")
    .Range(0, kLogprobColumns - 1)
    .Arg("rank_id", &GetLogprobs::rank_id, "", "Not read.")
    .Arg("wait_flag", &GetLogprobs::waits)
    .HostOnly()
    .Returns();

FD_BUILD_FORM(get_output_topk, wide_key).With(WithWideKey);

FD_BUILD_FORM_LIKE(get_output_topk, stated_columns, wide_key)
    .Doc(
        R"(The queue has the wide key, and `k` is not read. Rows have the sender's C columns, and `x[1]` is the
number of slots plus 65,536 C.)")
    .Sets(&GetLogprobs::states_columns);

}  // namespace
}  // namespace fd
