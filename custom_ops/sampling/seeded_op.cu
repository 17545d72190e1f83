#include "sampling/seeded_op.h"

#include "primitives/upload.h"

namespace fd {
namespace {

// Finding repeated ids takes time that grows with the square of this.
constexpr int64_t kMostBiases = 4096;

void CheckSettings(const SamplingJob& job, int64_t slots) {
  const int64_t width = job.logits.width, words = CeilDiv(width, 32);
  CheckRowWidth("logits", width);
  if (width == 0 && job.logits.count > 0) throw ArgumentError("logits", "at least one column", "none");
  CheckCountable("history", job.history.width + Max(job.drafts.width - 1, 0),
                 job.bias_ids.given ? kBiased - 1 : kCountMask);
  if (job.bias_ids.width > kMostBiases) {
    throw ArgumentError("bias_ids", "at most " + std::to_string(kMostBiases) + " columns",
                        std::to_string(job.bias_ids.width));
  }
  if (job.banned.given) CheckOwnOrShared("banned_tokens", job.banned.count, slots);
  if (job.allowed.given && job.allowed.width < words) {
    throw ArgumentError(
        "allowed_mask",
        "at least " + std::to_string(words) + " columns, for " + std::to_string(width) + " tokens",
        std::to_string(job.allowed.width));
  }
  // A setting that could have no effect is a mistake.
  const auto require = [](bool is_missing, const char* argument, const char* setting) {
    if (is_missing)
      throw ArgumentError(argument, std::string("a tensor, since '") + setting + "' is set", "None");
  };
  const auto is_set = [](const PerRow<float>& setting, float off) {
    return setting.values.given || setting.number != off;
  };
  require(is_set(job.repetition, 1) && !job.has_penalties(), "history", "repetition_penalty");
  require(is_set(job.frequency, 0) && !job.history.given, "history", "frequency_penalty");
  require(is_set(job.presence, 0) && !job.history.given, "history", "presence_penalty");
  require(job.history_lens.given && !job.history.given, "history", "history_lens");
  require(job.prompt_lens.given && !job.prompt.given, "prompt_ids", "prompt_lens");
  require(job.history_starts.given && !job.history.given, "history", "history_starts");
  require(job.history_slack > 0 && !job.history_lens.given, "history_lens", "history_slack");
  require(job.banned_lens.given && !job.banned.given, "banned_tokens", "banned_lens");
  require(job.bias_ids.given && !job.biases.given, "bias_values", "bias_ids");
  require(job.biases.given && !job.bias_ids.given, "bias_ids", "bias_values");
  require(job.has_min_length() && !job.end_ids.given, "end_tokens", "min_dec_len");
}

void ComputeLogprobs([[maybe_unused]] const Device& device, const LogprobJob& job) {
#ifdef __CUDACC__
  if (device.is_gpu()) return LogprobsOnGpu(device, job);
#endif
  LogprobsOnHost(job);
}

}  // namespace

int64_t SeededOp::TopCount(const Device&) const {
  if (top_count <= logits.width) return top_count;
  throw ArgumentError("num_logprobs", "at most the vocabulary's " + std::to_string(logits.width),
                      std::to_string(top_count));
}

void SeededOp::Prepare(const Device& device, int64_t slots) {
  CheckSettings(*this, slots);
  if (is_filtered && is_penalized)
    throw ArgumentError("penalized_logprobs", "False, since 'filtered_logprobs' is set", "True");
  carries_seeds = seeds.on_host && slots <= kMostCarriedSeeds && !device.IsCapturing();
  if (carries_seeds) {
    std::copy_n(seeds.data, slots, carried_seeds);
  } else {
    seeds = Uploaded(device, "seeds", seeds, slots);
  }
}

void SeededOp::DrawTokens([[maybe_unused]] const Device& device) const {
#ifdef __CUDACC__
  if (device.is_gpu())
    return candidates > 0 ? ChooseCandidatesOnGpu(device, *this) : DrawOnGpu(device, *this);
#endif
  candidates > 0 ? ChooseCandidatesOnHost(*this) : DrawOnHost(*this);
}

void SeededOp::Report(const Device& device) const {
  if ((logprob.given || ranks.given) && !(device.is_gpu() && ComesWithDraw()))
    ComputeLogprobs(device, AsReported());
  if (!probability.given) return;
  LogprobJob job{*this};
  job.is_filtered = false;
  job.is_penalized = job.gives_probability = true;
  job.within_top_p = {};
  job.top_count = 0;
  job.ranks = {};
  job.logprob = probability;
  ComputeLogprobs(device, job);
}

}  // namespace fd
