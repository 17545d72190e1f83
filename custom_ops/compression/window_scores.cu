// Scores for the tokens of a paged KV cache from the attention of the newest tokens.
#include "compression/window_scores.h"
#include "runtime/collectives.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

struct WindowScores : WindowJob {
  int64_t kernel_size;
  bool across_heads;
  Divisor tiles;
  float* largest;  // Of each tile of each head.

  FD_HD int OlderTokensOf(int item) const { return Max(HeadAt(item).length() - window(), 0); }

  struct Smooth;
  struct RaiseWindows;
  void Run(const Device& device) const;
};

// An item is a tile of one head's tokens.
struct WindowScores::Smooth : WindowScores {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t index) const {
    constexpr int kTokensPerThread = kSmoothTileTokens / Team::kSize;
    const int item = tiles.Quotient(index), first = tiles.Remainder(index) * kSmoothTileTokens + team.rank();
    const int older = OlderTokensOf(item), reach = kernel_size / 2;
    const int sources = across_heads ? heads() : 1, first_source = item - by_heads.Remainder(item);
    float sums[kTokensPerThread] = {}, best = 0;
    const auto add = [&](int source, int end, int offset) {
      FD_UNROLL
      for (int i = 0; i < kTokensPerThread; ++i) {
        const int token = first + i * Team::kSize + offset;
        sums[i] += InRange(token, end) ? received[source * length + token] : 0;
      }
    };
    for (int offset = -reach; offset <= reach; ++offset) {
      if (!across_heads) add(item, older, offset);
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
      for (int head = 0; head < (across_heads ? sources : 0); ++head) {
        add(first_source + head, Min(OlderTokensOf(first_source + head), older), offset);
      }
    }
    FD_UNROLL
    for (int i = 0; i < kTokensPerThread; ++i) {
      const int token = first + i * Team::kSize;
      const float score = token < older ? sums[i] / (sources * kernel_size) : -INFINITY;
      if (token < length) scores.data[item * length + token] = score;
      best = Max(best, score);
    }
    best = team.Reduce(best, Larger{});
    if (team.rank() == 0) largest[index] = best;
  }
};

struct WindowScores::RaiseWindows : WindowScores {
  template <typename Team>
  FD_HD void operator()(const Team& team, int64_t item) const {
    const int64_t count = heads() * tiles, tokens = HeadAt(item).length();
    float best = 0;
    for (int64_t i = team.rank(); i < count; i += Team::kSize)
      best = Max(best, largest[by_heads.Quotient(item) * count + i]);
    best = team.Reduce(best, Larger{});
    for (int64_t token = OlderTokensOf(item) + team.rank(); token < tokens; token += Team::kSize) {
      scores.data[item * length + token] = best + 1;
    }
  }
};

void WindowScores::Run(const Device& device) const {
  WindowScores op = *this;
  op.group = Divisor(GroupOf(q.width));
  if (!InRange(q.rows - 1, kMaxHeadTokens / op.group)) {
    throw ArgumentError("q", "1 to 2^29 rows for each KV head", std::to_string(q.rows * op.group));
  }
  if (kernel_size % 2 == 0) throw ArgumentError("kernel_size", "an odd number", std::to_string(kernel_size));
  if (device.is_gpu()) CheckForTensorCores();
  if (items() * length == 0) return;
  op.by_heads = Divisor(heads());
  op.tiles = Divisor(CeilDiv(length, kSmoothTileTokens));
  op.has_aligned_pools = PoolsAreAligned();
  op.has_aligned_queries = StartsAligned(q.data);
  op.scale = M_LOG2E / std::sqrt(head_size());
  op.received =
      device.Scratch<float>(items() * length * (device.is_gpu() && StoresLogits(op) ? op.rows() : 1)).data;
  op.largest = device.Scratch<float>(items() * op.tiles).data;
#ifdef __CUDACC__
  if (device.is_gpu()) WindowAttentionOnGpu(device, op);
#endif
  if (!device.is_gpu()) WindowAttentionOnHost(op);
  ForEachInTeams<kSmoothThreads>(device, items() * op.tiles, 16 * kSmoothTileTokens * kernel_size,
                                 Smooth{op});
  ForEachInTeams<512>(device, items(), 4 * heads() * op.tiles, RaiseWindows{op});
}

PD_BUILD_STATIC_OP(window_attention_scores, WindowScores)
    .Doc(
        R"(Score each cached token by the attention that it gets from its head's last U tokens, as SnapKV does.

A token before that window gets its mean weight under the window's causal softmaxes, over the query heads that read
it. Those means are then averaged over `kernel_size` neighbours, with zeros past both ends. The window's own tokens get
1 more than the slot's largest score. On a GPU, the dtype must be float16 or bfloat16, and D 64 or 128.)")
    .Arg("q", &WindowScores::q, "[B, U, C]", "The window's rotated query heads, side by side.")
    .With(DeclarePlainCache<WindowScores, false>)
    .With(DeclareLength)
    .Arg("kernel_size", &WindowScores::kernel_size, "", "An odd number. 1 leaves the means as they are.")
    .Range(1, 4095)
    .With(DeclareInt4Cache<WindowScores>)
    .Arg("across_heads", &WindowScores::across_heads, "",
         "Average over the slot's KV heads too, as TOVA does.")
    .With(DeclareScores);

}  // namespace
}  // namespace fd
