// Softmax routing from the tokens themselves, by a router that is stored as Paddle's layers store theirs.
#pragma once

#include "routing/selection.h"

namespace fd {

using AnyRouter = DTypeVariable<3, float, Half, BFloat16>;

struct StoredRouter {
  Rows<const AnyFloat> x;
  Span<const AnyFloat> norm_weight;
  float epsilon;
  Rows<const AnyRouter> router;  // [H, E]
  Span<const float> bias;
  int64_t top_k;

  void CheckRouter() const;
  // `normed` is written if there is a norm. The weights are not normalised. On a GPU, the stream's next
  // kernel starts only once the previous one has ended.
  void Choose(const Device& device, const Rows<AnyFloat>& normed, const Rows<int32_t>& ids,
              const Rows<float>& weights) const;
};

}  // namespace fd
