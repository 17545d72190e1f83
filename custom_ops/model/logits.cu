// From the output head's results to what a sampler takes.
#include "primitives/pieces.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename T, int kWidth>
struct WidenPiece {
  Rows<const T> logits;
  int64_t vocabulary;
  Rows<float> out;

  FD_HD void operator()(int64_t piece) const {
#ifdef __CUDA_ARCH__
    TriggerDependentLaunch();
#endif
    const int64_t row = piece * kWidth / out.width, column = piece * kWidth % out.width;
    auto numbers = LoadFloats<kWidth>(&logits[row][column]);
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      if (column + j >= vocabulary) numbers.at[j] = -INFINITY;
    }
    StorePiece(&out[row][column], numbers);
  }
};

struct WidenLogits {
  Rows<const AnyFloat> logits;
  int64_t vocabulary;
  Rows<float> out;

  void Run(const Device& device) const {
    DispatchPieces(logits.dtype, HaveWidePieces(logits), [&](auto zero, auto width) {
      using T = decltype(zero);
      ForEach(device, out.count * out.width / width(),
              WidenPiece<T, width()>{logits.As<const T>(), vocabulary, out});
    });
  }
};

PD_BUILD_STATIC_OP(widen_logits, WidenLogits)
    .Doc("Copy logits to float32. The columns that only pad the vocabulary get minus infinity.")
    .Internal()
    .Arg("logits", &WidenLogits::logits, "[T, V]")
    .Arg("vocab_size", &WidenLogits::vocabulary)
    .Range(0)
    .Result("out", &WidenLogits::out, "[T, V]");

}  // namespace
}  // namespace fd
