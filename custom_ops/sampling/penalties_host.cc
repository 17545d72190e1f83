#include "sampling/penalties.h"

#include <vector>

namespace fd {
namespace {

template <typename T>
FD_HD void PenalizeRow(const RowPenalties& penalties, Span<T> logits) {
  std::vector<Mark> marks(logits.size);
  std::vector<std::pair<int64_t, T>> marked;
  penalties.MarkTokens(0, 1, [&](int64_t token, Mark flag) {
    if (!InRange(token, logits.size)) return;
    if (AddMark(marks[token], flag) == 0) marked.emplace_back(token, logits[token]);
  });
  // The marked tokens are redone afterwards, which leaves this loop free of branches.
  const RowPenalties local = penalties;
  const int64_t scaled = penalties.scales() ? logits.size : 0;
  for (int64_t i = 0; i < scaled; ++i) logits[i] = local.Apply(logits[i], 0);
  for (const auto& [token, logit] : marked) logits[token] = penalties.Apply(logit, marks[token]);
}

}  // namespace

FD_VECTORIZED void PenalizeOnHost(const RowPenalties& penalties, Span<AnyFloat> logits) {
  if (logits.dtype == DType::kFloat16) return PenalizeRow(penalties, logits.As<Half>());
  if (logits.dtype == DType::kBFloat16) return PenalizeRow(penalties, logits.As<BFloat16>());
  PenalizeRow(penalties, logits.As<float>());
}

}  // namespace fd
