// Proposing the tokens that followed an earlier occurrence of a slot's newest ones.
#include "speculative/ngram.h"

#include "primitives/batch_flag.h"
#include "runtime/collectives.h"
#include "runtime/declaration.h"
#include "runtime/environment.h"

namespace fd {
namespace {

// A slot's part in the batch's token budget.
struct Role {
  int64_t held;   // The tokens that it feeds without lookups.
  int64_t limit;  // How many it may add.
  bool reserves;  // It holds back one token of the budget from the start.
  bool releases;  // It frees one such token when its turn comes.
};

struct Tally {
  int64_t tokens, released;
  FD_HD Tally operator+(const Tally& other) const {
    return {tokens + other.tokens, released + other.released};
  }
};

struct Proposer {
  Rows<const int64_t> prompts, history;
  Span<const int64_t> prompt_sizes, history_starts, step_idx, max_dec_len;
  Span<const int32_t> draft_budget, encoder, decoder;
  Rows<int64_t> draft_tokens;
  Span<int32_t> this_time;
  int64_t max_size, min_size = 1, max_draft_tokens;
  bool is_hybrid;

  // Run sets these. A slot's search has `parts`, each of which leaves its best match.
  int64_t threshold, parts;
  Span<MatchRank> matches;

  FD_HD Role RoleOf(int64_t slot) const {
    const int64_t fed = Max(this_time[slot], 0),
                  remaining = Bounded(max_dec_len[slot]) - Bounded(step_idx[slot]) - 1;
    const int32_t cached = decoder[slot];
    if (is_hybrid) {
      const int64_t limit = fed == 0 ? 0 : Min(max_draft_tokens + 1 - fed, remaining);
      return {fed, Min(limit, draft_tokens.width - fed), cached > 0, limit > 0};
    }
    const int64_t limit = Min(Min(draft_budget[slot], remaining), draft_tokens.width - 1);
    if (encoder[slot] > 0) return {fed, 0, true, false};
    return cached == 0 ? Role{} : Role{1, limit, true, true};
  }

  FD_HD bool follows_prompt() const { return history_starts.given; }

  // FastDeploy's runner never fills `input_ids` for `ngram_match`, and leaves its lengths at 0.
  FD_HD Span<const int64_t> PromptOf(int64_t slot) const {
    const int64_t size = prompt_sizes[slot];
    if (size == 0 && follows_prompt()) return history[slot].Part(0, history_starts[slot]);
    return prompts[slot].Part(0, size);
  }

  FD_HD NgramQuery QueryOf(int64_t slot, const Role& role) const {
    const Span<const int64_t> row = history[slot].Part(history_starts.Get(slot, 0)), prompt = PromptOf(slot);
    const int64_t step = step_idx[slot], size = Min(max_size, step);
    if (role.limit <= 0 || size < min_size) return {};
    // FastDeploy 2.6 has ops that record the output from column 0, and ops that record it from column 1.
    const int64_t newest = follows_prompt() && row.Get(step, -1) < 0 ? step - 1 : step;
    if (newest >= row.size) return {};
    return {prompt, row.Part(0, step), row.Part(newest - size + 1, size), min_size};
  }

  FD_HD Span<const int64_t> Found(int64_t slot, const Role& role) const {
    MatchRank best = 0;
    for (int64_t part = 0; part < parts; ++part) best = Max(best, matches[slot * parts + part]);
    const Span<const int64_t> found = QueryOf(slot, role).TokensAfter(best).Part(0, role.limit);
    if (!follows_prompt()) return found;
    // A request that resumes after a preemption has -1 in place of its earlier output.
    int64_t tokens = 0;
    while (tokens < found.size && found[tokens] >= 0) ++tokens;
    return found.Part(0, tokens);
  }

  // FastDeploy gives each slot what the earlier ones left of the budget. That room never grows, and is
  // gone after the first slot that gets fewer tokens than it found. So a prefix sum of the found tokens gives
  // the same result in parallel.
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t) const {
    const int64_t slots = this_time.size;
    const int32_t reserved =
        SumEach(team, slots, [&](int64_t slot) -> int32_t { return RoleOf(slot).reserves; });
    Role role;
    Span<const int64_t> found;
    const auto wish = [&](int64_t slot) {
      role = RoleOf(slot);
      found = Found(slot, role);
      found.Prefetch(0);
      return Tally{role.held + found.size, role.releases};
    };
    ScanEach(team, slots, wish, [&](int64_t slot, Tally before, Tally wished) {
      const int64_t room =
          threshold - role.held - before.tokens - (reserved - before.released - wished.released);
      const Span<const int64_t> drafts = found.Part(0, room > 1 ? room : 0);
      CopyFitting(draft_tokens[slot].Part(role.held), drafts);
      if (drafts.size > 0 || (!is_hybrid && encoder[slot] <= 0)) this_time[slot] = role.held + drafts.size;
    });
  }

  void Run(const Device& device) const;
};

#ifdef __CUDACC__
struct SearchKernel {
  static constexpr int kThreads = kNgramThreads, kBlocksPerSm = kNgramBlocksPerSm;
  Proposer op;

  FD_DEVICE void Run() const {
    const uint32_t parts = op.parts, slot = blockIdx.x / parts, part = blockIdx.x % parts;
    const NgramQuery query = op.QueryOf(slot, op.RoleOf(slot));
    const MatchRank own = Search(query, part * kThreads + threadIdx.x, parts * kThreads);
    const MatchRank best = BlockTeam<kThreads>{}.Reduce(own, Larger{});
    if (threadIdx.x == 0) op.matches[blockIdx.x] = best;
  }

  // Long rows are shared among blocks until the GPU is full.
  static int64_t PartsFor(const Device& device, int64_t slots, int64_t columns) {
    const int64_t spare = kBlocksPerSm * device.traits().multiprocessors / slots;
    return Clamp(Min(spare, columns / (kThreads * kNgramLoads)), 1, kMostNgramParts);
  }
};
#endif

void CheckColumns(const char* argument, int64_t columns) {
  if (columns <= NgramQuery::kMaxColumns) return;
  throw ArgumentError(argument, "at most " + std::to_string(NgramQuery::kMaxColumns) + " columns",
                      std::to_string(columns));
}

void Proposer::Run(const Device& device) const {
  CheckColumns("input_ids", prompts.width);
  CheckColumns(follows_prompt() ? "token_ids_all" : "pre_ids", history.width);
  Proposer op = *this;
  op.threshold = is_hybrid ? IntegerVariable("SPEC_TOKENUM_THRESHOLD", 1024)
                           : IntegerVariable("INFER_WITH_REFERENCE_TOKENUM_THRESHOLD", 128);
  const int64_t slots = this_time.size, columns = Max(prompts.width, history.width);
  if (slots == 0) return;
#ifdef __CUDACC__
  if (device.is_gpu()) {
    op.parts = SearchKernel::PartsFor(device, slots, columns);
    op.matches = device.Scratch<MatchRank>(slots * op.parts);
    Launch(device, {op.matches.size}, SearchKernel{op});
    return WithWholeBatch(device, slots, op);
  }
#endif
  op.parts = 1;
  op.matches = device.Scratch<MatchRank>(slots);
  ParallelFor(slots, columns * sizeof(int64_t),
              [&](int64_t slot) { op.matches[slot] = SearchOnHost(op.QueryOf(slot, RoleOf(slot))); });
  WithWholeBatch(device, slots, op);
}

PD_BUILD_STATIC_OP(ngram_match, Proposer)
    .Doc(R"(Propose the tokens that followed an earlier occurrence of each decoding slot's newest tokens.

The longest n-gram wins, then the prompt over the history, then the leftmost occurrence. A slot gets at most
`draft_token_num` guesses, and none that could pass `max_dec_len` or its row's end. A slot without cached tokens
gets length 0, and a prefilling one is untouched.

Lower slots are served first, from a budget of INFER_WITH_REFERENCE_TOKENUM_THRESHOLD tokens (default 128). Later
decoding slots and all prefilling ones reserve one token each, and room for a single guess goes unused.)")
    .Arg("input_ids", &Proposer::prompts, "[>=B, L]", "The prompts.")
    .Arg("input_ids_len", &Proposer::prompt_sizes, "[>=B]")
    .Arg("pre_ids", &Proposer::history, "[>=B, P]", "Column `step_idx` is the newest token.")
    .Arg("step_idx", &Proposer::step_idx, "[>=B]")
    .Arg("draft_token_num", &Proposer::draft_budget, "[>=B]")
    .Arg("draft_tokens", &Proposer::draft_tokens, "[>=B, D]", "The guesses go after column 0.")
    .Arg("seq_lens_this_time", &Proposer::this_time, "[B]")
    .Arg("seq_lens_encoder", &Proposer::encoder, "[>=B]")
    .Arg("seq_lens_decoder", &Proposer::decoder, "[>=B]")
    .Arg("max_dec_len", &Proposer::max_dec_len, "[>=B]")
    .Arg("max_ngram_size", &Proposer::max_size)
    .Range(0)
    .Arg("max_draft_tokens", &Proposer::max_draft_tokens, "", "Not read.");

FD_BUILD_FORM(ngram_match, token_ids_all)
    .Doc(R"(The history starts after the prompt. Its newest token is in column `step_idx - 1`, where
`unified_update_model_status` puts it, unless column `step_idx` holds a token too. A slot whose `input_ids_len`
is 0 has its prompt read from `token_ids_all`. The guesses end before a negative entry.)")
    .Arg("token_ids_all", &Proposer::history, "[>=B, P]", "The prompt, then the history, then -1.")
    .InPlaceOf("pre_ids")
    .Arg("prompt_lens", &Proposer::history_starts, "[>=B]")
    .After("token_ids_all");

FD_BUILD_OP_LIKE(hybrid_mtp_ngram, ngram_match)
    .Doc(R"(Append the guesses of `ngram_match`'s lookup to those of the draft model.

A slot that feeds tokens grows to at most `max_draft_tokens + 1`. The budget is SPEC_TOKENUM_THRESHOLD tokens
(default 1,024). Slots with cached tokens reserve one each, each slot that may grow frees one in its turn, and
room for a single guess goes unused.)")
    .Arg("pre_ids", &Proposer::history, "[>=B, P]",
         "The draft model's. Column `step_idx` is its newest guess.")
    .Ignores("draft_token_num")
    .Arg("draft_tokens", &Proposer::draft_tokens, "[>=B, D]", "The target's.")
    .Without("seq_lens_encoder")
    .Arg("min_ngram_size", &Proposer::min_size)
    .Range(1)
    .After("max_ngram_size")
    .Arg("max_draft_tokens", &Proposer::max_draft_tokens)
    .Range(0, INT32_MAX)
    .Sets(&Proposer::is_hybrid)
    .Returns();

}  // namespace
}  // namespace fd
