// Reporting each slot's accepted tokens to the engine process, in FastDeploy's wire format.
#include "step/output.h"

namespace fd {
namespace {

constexpr int64_t kMaxRun = 6;

// The status word, the number of slots, a count for each slot, and then a row of tokens for each.
struct RunsMessage {
  static constexpr int64_t kMaxSlots = 256, kFirstCount = 2, kFirstToken = kFirstCount + kMaxSlots;
  static constexpr int64_t kWords = kFirstToken + kMaxSlots * kMaxRun;
};

// The status word, the caller's flag, the number of slots and a count for each. Then each slot has its ids,
// its scores and its ranks.
struct LogprobRunsMessage {
  static constexpr int64_t kMaxSlots = 512, kFirstCount = 3, kFirstSlot = kFirstCount + kMaxSlots;
  static constexpr int64_t kSlotIds = kMaxRun * kLogprobColumns, kSlotWords = 2 * kSlotIds + kMaxRun;
  // FastDeploy also sends the word that pads its struct to a multiple of 8 bytes.
  static constexpr int64_t kWords = kFirstSlot + kMaxSlots * kSlotWords + 1;
  // Where the number of columns lies in the word that has the flag.
  static constexpr int kColumnsShift = 8;

  static LogprobWords LogprobsOf(Words& words, int64_t slot, int64_t position) {
    int32_t* const ids = &words[kFirstSlot + slot * kSlotWords];
    const int64_t row = position * kLogprobColumns;
    return {ids + row, ids + kSlotIds + row, ids + 2 * kSlotIds + position};
  }
};

struct RunSender : Sender {
  Span<const int32_t> counts, decoder;
  Span<const int64_t> prompt_lens;
  bool skips_prefill;

  Words ReportedCounts(const Device& device, const char* argument, int64_t slots) const {
    Words reported = device.Read(argument, counts.Part(0, slots));
    if (skips_prefill) {
      const Words cached = device.Read("seq_lens_decoder", decoder.Part(0, slots));
      const std::vector<int64_t> prompts = device.Read("prompt_lens", prompt_lens.Part(0, slots));
      for (int64_t slot = 0; slot < slots; ++slot) {
        if (cached[slot] < prompts[slot]) reported[slot] = 0;
      }
    }
    return reported;
  }
};

struct SaveRuns : RunSender, RunsMessage {
  Array<const int64_t> accept_tokens;

  void Run(const Device& device) const {
    if (IsSilent()) return;
    const HostRows<int64_t> tokens(device, "accept_tokens", accept_tokens);
    CheckAtMost("accept_tokens", tokens.count, kMaxSlots, "slots");
    CheckAtMost("accept_tokens", tokens.width, kMaxRun, "columns");
    const Words reported = ReportedCounts(device, "accept_num", tokens.count);
    Words words = NewMessage(device, kWords);
    words[1] = tokens.count;
    for (int64_t slot = 0; slot < tokens.count; ++slot) {
      words[kFirstCount + slot] = reported[slot];
      for (int64_t i = 0; i < tokens.width; ++i) {
        const int64_t token = tokens[slot][i];
        words[kFirstToken + slot * kMaxRun + i] = i < reported[slot] ? AsWord("accept_tokens", token) : token;
      }
    }
    MarkPreempted(device, tokens.count, &words[kFirstCount]);
    Queue(KeyFolder::kWorking).Send(words);
  }
};

struct GetRuns : Receiver, RunsMessage {
  void Run(const Device&) const {
    if (IsSilent()) return;
    const Words words = Receive(KeyFolder::kWorking, {kWords});
    std::copy(words.begin(), words.end(), received.data);
  }
};

struct SaveLogprobRuns : RunSender, LogprobRunsMessage {
  Span<const int64_t> packed_tokens, ranks;
  Array<const int64_t> token_rows, ids;
  Array<const float> scores;
  Span<const int32_t> first_rows;
  int64_t flag;

  void Run(const Device& device) const {
    if (IsSilent()) return;
    const int64_t slots = counts.size;
    CheckAtMost("token_num_per_batch", slots, kMaxSlots, "slots");
    const Array<const int64_t> one_row{packed_tokens.data, {1, packed_tokens.size}};
    const HostRows<int64_t> tokens(device, "sampled_token_ids", token_rows.given ? token_rows : one_row);
    const bool is_packed = !token_rows.given || token_rows.omitted_axes > 0;
    const LogprobWriter logprobs(device, "logprob_token_ids", "logprob_ranks", {ids, scores, ranks});
    const Words reported = ReportedCounts(device, "token_num_per_batch", slots);
    const Words offsets = device.Read("cu_batch_token_offset", first_rows);
    const int64_t width = states_columns ? logprobs.columns() : kLogprobColumns;
    Words words = NewMessage(device, kWords);
    words[1] = flag | (states_columns ? width << kColumnsShift : 0);
    words[2] = slots;
    for (int64_t slot = 0; slot < slots; ++slot) {
      CheckAtMost("token_num_per_batch", reported[slot], kMaxRun, "tokens for a slot");
      words[kFirstCount + slot] = reported[slot];
      for (int64_t i = 0; i < reported[slot]; ++i) {
        // The counts cover all of the server's slots, and the offsets only those up to the last busy one.
        const int64_t row = slot < first_rows.size ? offsets[slot] + i : -1;
        const int64_t token = is_packed ? tokens[0].Get(row, -1) : tokens[slot].Get(i, -1);
        logprobs.Write(AsWord("sampled_token_ids", token), row, width, LogprobsOf(words, slot, i));
      }
    }
    MarkPreempted(device, slots, &words[kFirstCount]);
    Queue(KeyFolder::kSharedMemory).Send(words);
  }
};

struct GetLogprobRuns : LogprobReceiver, LogprobRunsMessage {
  void Run(const Device&) const {
    Words words = Receive(KeyFolder::kSharedMemory, {kWords}, kFirstCount);
    if (words.empty()) return;
    const int64_t slots = CheckedCount(words[2], kMaxSlots, "slots");
    const int64_t columns =
        states_columns ? CheckedCount(words[1] >> kColumnsShift, kLogprobColumns, "columns") : k + 1;
    for (int64_t slot = 0; slot < slots; ++slot) {
      CheckedCount(Max(words[kFirstCount + slot], 0), kMaxRun, "tokens for a slot");
    }
    std::copy_n(words.begin(), kFirstCount + slots, received.data);
    for (int64_t slot = 0; slot < slots; ++slot) {
      for (int64_t i = 0; i < words[kFirstCount + slot]; ++i) {
        Unpack(LogprobsOf(words, slot, i), columns, received.Part(kFirstSlot), slot * kMaxRun + i,
               kLogprobColumns);
      }
    }
  }
};

constexpr char kEachRankMeaning[] = "Without it, ranks above 0 do nothing.";

template <typename Op>
void WithFirstRankOnly(Declare<Op>& op) {
  op.Doc("The queue has the wide key, and ranks above 0 do nothing.")
      .Arg("save_each_rank", &Op::unread_flag, "", "Not read.");
}

PD_BUILD_STATIC_OP(speculate_save_output, SaveRuns)
    .Doc(
        R"(Send each slot's accepted tokens to the engine process, through the queue that `speculate_get_output` reads.

It waits while the queue is full. A message holds at most 256 slots of 6 columns.)")
    .Arg("accept_tokens", &SaveRuns::accept_tokens, "[B, D]")
    .OrOnHost()
    .Arg("accept_num", &SaveRuns::counts, "[>=B]")
    .OrOnHost()
    .Arg("not_need_stop", &SaveRuns::not_need_stop, "[1]")
    .Arg("seq_lens_decoder", &SaveRuns::decoder, "[>=B]")
    .OrOnHost()
    .Arg("prompt_lens", &SaveRuns::prompt_lens, "[>=B]")
    .OrOnHost()
    .Arg("rank_id", &SaveRuns::rank_id)
    .Arg("save_each_rank", &SaveRuns::each_rank, "", kEachRankMeaning)
    .Arg("skip_prefill", &SaveRuns::skips_prefill, "",
         "A slot with more of its prompt to come reports no tokens.");

FD_BUILD_FORM(speculate_save_output, preempted).With(WithPreempted).After("prompt_lens");

FD_BUILD_FORM_LIKE(speculate_save_output, first_rank, preempted).With(WithFirstRankOnly);

FD_BUILD_OP_LIKE(speculate_save_output_dynamic, speculate_save_output)
    .Doc("`speculate_save_output` on a queue of the caller's choice.")
    .With(WithQueueId)
    .After("rank_id")
    .Returns("accept_tokens");

FD_BUILD_FORM(speculate_save_output_dynamic, preempted).With(WithPreempted).After("prompt_lens");

FD_BUILD_FORM_LIKE(speculate_save_output_dynamic, first_rank, preempted).With(WithFirstRankOnly);

PD_BUILD_STATIC_OP(speculate_get_output, GetRuns)
    .Doc(R"(Receive the oldest message of `speculate_save_output`.

`x` gets the status word, the number of slots, 256 counts and 256 rows of 6 tokens. With no message, it starts
with -2 and 0. Other Python threads run during a wait, and a signal ends it.)")
    .Arg("x", &GetRuns::received, "[>=1794]")
    .Arg("rank_id", &GetRuns::rank_id)
    .Arg("wait_flag", &GetRuns::waits)
    .Arg("get_each_rank", &GetRuns::each_rank, "", kEachRankMeaning)
    .HostOnly()
    .Returns("x");

FD_BUILD_FORM(speculate_get_output, wide_key).With(WithWideKey);

FD_BUILD_OP_LIKE(speculate_get_output_dynamic, speculate_get_output)
    .Doc("`speculate_get_output` on a queue of the caller's choice.")
    .With(WithQueueId)
    .After("wait_flag")
    .Returns("x");

FD_BUILD_FORM(speculate_get_output_dynamic, wide_key).With(WithWideKey);

PD_BUILD_STATIC_OP(speculate_save_output_topk, SaveLogprobRuns)
    .Doc(
        R"(Send each slot's tokens and their logprobs, through the queue that `speculate_get_output_topk` reads.

A message holds at most 512 slots of 6 tokens with 21 columns. Columns past C, and rows that do not exist, get
the id -1 and the score 0.)")
    .Arg("sampled_token_ids", &SaveLogprobRuns::packed_tokens, "[T]", "The token of each row of logprobs.")
    .OrOnHost()
    .Arg("logprob_token_ids", &SaveLogprobRuns::ids, "[R, C]", "The token is sent in place of column 0.")
    .OrOnHost()
    .Arg("logprob_scores", &SaveLogprobRuns::scores, "[R, C]")
    .OrOnHost()
    .Arg("logprob_ranks", &SaveLogprobRuns::ranks, "[>=R]")
    .OrOnHost()
    .Arg("token_num_per_batch", &SaveLogprobRuns::counts, "[B]")
    .OrOnHost()
    .Arg("cu_batch_token_offset", &SaveLogprobRuns::first_rows, "[N]", "Each slot's first row.")
    .OrOnHost()
    .Arg("not_need_stop", &SaveLogprobRuns::not_need_stop, "[1]")
    .Arg("message_flag", &SaveLogprobRuns::flag, "", "3 for the model's tokens, and 4 for the draft model's.")
    .Range(0, (1 << SaveLogprobRuns::kColumnsShift) - 1)
    .Arg("rank_id", &SaveLogprobRuns::rank_id, "", kRankIdMeaning);

FD_BUILD_FORM(speculate_save_output_topk, token_rows)
    .Doc("A slot with more of its prompt to come reports no tokens.")
    .Arg("sampled_token_ids", &SaveLogprobRuns::token_rows, "[S?, D]",
         "A row for each slot, or with one axis the token of each row of logprobs.")
    .OrOnHost()
    .Arg("seq_lens_decoder", &SaveLogprobRuns::decoder, "[>=B]")
    .OrOnHost()
    .After("not_need_stop")
    .Arg("prompt_lens", &SaveLogprobRuns::prompt_lens, "[>=B]")
    .OrOnHost()
    .After("seq_lens_decoder")
    .Arg("rank_id", &SaveLogprobRuns::rank_id)
    .Arg("save_each_rank", &SaveLogprobRuns::each_rank, "", kEachRankMeaning)
    .Sets(&SaveLogprobRuns::skips_prefill);

FD_BUILD_FORM_LIKE(speculate_save_output_topk, preempted, token_rows)
    .With(WithPreempted)
    .After("prompt_lens")
    .Doc("It is `token_rows` on the queue with the wide key.");

FD_BUILD_FORM_LIKE(speculate_save_output_topk, stated_columns, preempted)
    .With(WithFirstRankOnly)
    .Doc("It is `preempted`, but the message states C, and ranks above 0 do nothing.")
    .Sets(&SaveLogprobRuns::states_columns);

PD_BUILD_STATIC_OP(speculate_get_output_topk, GetLogprobRuns)
    .Doc(R"(Receive the oldest message of `speculate_save_output_topk`.

`output_tokens` gets the status word, the sender's flag, the number of slots, 512 counts, and for each slot 6 rows
of 21 ids. Rows past a slot's count are left alone. With no message, it starts with -2, 0 and 0. Other Python
threads run during a wait, and a signal ends it.)")
    .Arg("output_tokens", &GetLogprobRuns::received, "[>=65027]")
    .Arg("output_scores", &GetLogprobRuns::scores, "[>=64512]", "6 rows of 21 for each slot.")
    .Arg("output_ranks", &GetLogprobRuns::ranks, "[>=3072]", "6 for each slot.")
    .Arg("real_k", &GetLogprobRuns::k, "", "Only the first real_k + 1 columns of a row are written.")
    .Range(0, kLogprobColumns - 1)
    .Arg("rank_id", &GetLogprobRuns::rank_id, "", "Not read.")
    .Arg("wait_flag", &GetLogprobRuns::waits)
    .HostOnly()
    .Returns();

FD_BUILD_FORM(speculate_get_output_topk, wide_key).With(WithWideKey);

FD_BUILD_FORM_LIKE(speculate_get_output_topk, stated_columns, wide_key)
    .Doc(
        R"(The queue has the wide key, and `real_k` is not read. The sender's C columns are written, and the flag's
word has 256 C added.)")
    .Sets(&GetLogprobRuns::states_columns);

}  // namespace
}  // namespace fd
