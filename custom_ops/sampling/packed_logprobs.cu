// The seeded samplers' logprobs, in the layout of FastDeploy's.
#include <cfloat>

#include "primitives/ragged.h"
#include "runtime/declaration.h"

namespace fd {
namespace {

struct PackLogprobs {
  Span<const int64_t> tokens, ranks;
  Span<const float> logprob;
  TypedCube<const int64_t> top_ids;
  TypedCube<const float> top_logprobs;
  Span<const int32_t> counts;
  Span<int32_t> offsets;
  int64_t rows;
  Rows<int64_t> ids;
  Rows<float> values;
  Span<int64_t> packed_ranks;

  FD_HD int64_t slots() const { return counts.given ? counts.size : tokens.size; }
  FD_HD int64_t draws_of_slot() const { return tokens.size / Max(slots(), 1); }

  // FastDeploy decodes every id, so a place without a token gets the next one that is not listed.
  static FD_HD int64_t NextUnlisted(Span<const int64_t> listed, int64_t token) {
    for (int64_t i = 0; i < listed.size; ++i) {
      if (listed[i] != token) continue;
      ++token;
      i = -1;
    }
    return token;
  }

  FD_HD int64_t Length(int64_t slot) const {
    return counts.given ? Clamp(counts[slot], 0, draws_of_slot()) : 1;
  }
  FD_HD void OnSlot(int64_t slot, int64_t start, int64_t) const { offsets.Set(slot, start); }
  FD_HD void OnTotal(int64_t total) const { offsets.Set(slots(), total); }
  FD_HD void OnPosition(int64_t row, int64_t slot, int64_t index) const {
    const int64_t draw = slot * draws_of_slot() + index, count = ids.width - 1;
    ids[row][0] = Max(tokens[draw], 0);
    values[row][0] = Max(logprob[draw], -FLT_MAX);
    packed_ranks[row] = ranks[draw];
    const Span<const int64_t> listed{top_ids.data + draw * count, count};
    for (int64_t i = 0, spare = -1; i < count; ++i) {
      if (listed[i] < 0) spare = NextUnlisted(listed, spare + 1);
      ids[row][1 + i] = listed[i] < 0 ? spare : listed[i];
      values[row][1 + i] = Max(top_logprobs.data[draw * count + i], -FLT_MAX);
    }
  }
  FD_HD void OnUnowned(int64_t row) const {
    packed_ranks[row] = 0;
    for (int64_t i = 0; i < ids.width; ++i) values[row][i] = ids[row][i] = 0;
  }

  int64_t Columns(const Device&) const {
    constexpr int kMostListed = 256;
    if (top_ids.given != top_logprobs.given)
      throw ArgumentError("top_logprobs", "a tensor if and only if 'top_ids' is one", "the opposite");
    if (top_ids.width > kMostListed)
      throw ArgumentError("top_ids", "at most 256 columns", std::to_string(top_ids.width));
    if (counts.given && counts.size > tokens.size)
      throw ArgumentError("counts", "at most one for each token", std::to_string(counts.size));
    return 1 + top_ids.width;
  }

  void Run(const Device& device) const { ForEachRagged(device, slots(), rows, *this); }
};

PD_BUILD_STATIC_OP(pack_logprobs, PackLogprobs)
    .Doc(
        "Put each drawn token before the likeliest, and the slots' tokens end to end. -inf becomes the least "
        "float.")
    .Internal()
    .Arg("tokens", &PackLogprobs::tokens, "[B?, D]")
    .Arg("logprob", &PackLogprobs::logprob, "[B?, D]")
    .Arg("top_ids", &PackLogprobs::top_ids, "[B?, D, N]")
    .OrNone()
    .Arg("top_logprobs", &PackLogprobs::top_logprobs, "[B?, D, N]")
    .OrNone()
    .Arg("rank", &PackLogprobs::ranks, "[B?, D]")
    .Arg("counts", &PackLogprobs::counts, "[S]", "Each slot's tokens. None makes each token a slot.")
    .OrNone()
    .Arg("offsets", &PackLogprobs::offsets, "[>=S+1]",
         "It gets each slot's first row, and the end of the last.")
    .OrNone()
    .Arg("rows", &PackLogprobs::rows, "R")
    .Range(0, INT32_MAX)
    .Size("C", &PackLogprobs::Columns)
    .Result("ids", &PackLogprobs::ids, "[R, C]")
    .Result("values", &PackLogprobs::values, "[R, C]")
    .Result("ranks", &PackLogprobs::packed_ranks, "[R]");

}  // namespace
}  // namespace fd
