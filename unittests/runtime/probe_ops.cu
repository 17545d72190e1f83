// Ops that use every feature of a declaration, for test_declarations.py. They run on the CPU.
#include "runtime/declaration.h"

namespace fd {
namespace {

using Codes = DTypeVariable<1, int8_t, uint8_t, BFloat16>;
using Quantized = DTypeVariable<2, int8_t, Float8, float, Half, BFloat16>;

struct Mixed {
  Array<const AnyFloat> x;
  Span<const Codes> keys, values;
  Span<const Float8> codes;
  float scale;
  std::string_view quant_type, note;
  Array<Quantized> out;
  Span<int64_t> seen;

  DType OutputDType() const {
    if (quant_type == "none") return x.dtype;
    return scale > 200 ? DType::kFloat8 : DType::kInt8;
  }

  // Reports what arrived. Without quantisation, `out` is a copy of `x`.
  void Run(const Device&) const {
    int64_t elements = 1;
    for (int axis = 0; axis < kMaxRank; ++axis) elements *= seen[axis] = x.sizes[axis];
    seen[6] = scale * 4;
    seen[7] = note.size();
    seen[8] = SizeOf(keys.dtype);
    seen[9] = codes.given ? codes[0].bits : -1;
    std::memset(out.data, 0, elements * SizeOf(out.dtype));
    if (out.dtype == x.dtype) std::memcpy(out.data, x.data, elements * SizeOf(x.dtype));
  }
};

PD_BUILD_STATIC_OP(mixed, Mixed)
    .Arg("x", &Mixed::x, "[A?, N, S, H, G, D]")
    .Arg("keys", &Mixed::keys, "[K]")
    .Arg("values", &Mixed::values, "[K]")
    .Arg("codes", &Mixed::codes, "[1]")
    .OrNone()
    .Arg("scale", &Mixed::scale)
    .Requires("a positive number", [](double value) { return value > 0; })
    .Arg("quant_type", &Mixed::quant_type)
    .OneOf("none, quantized")
    .Arg("note", &Mixed::note)
    .Result("out", &Mixed::out, "[A, N, S, H, G, D]")
    .DTypeFrom(&Mixed::OutputDType)
    .Result("seen", &Mixed::seen, "[10]");

// Each base class gives the struct one more field.
template <size_t kIndex>
struct Term {
  Array<const int8_t> term;
};

template <typename Indices>
struct Weighted;
template <size_t... kIndices>
struct Weighted<std::index_sequence<kIndices...>> : Term<kIndices>... {
  static void DeclareTerms(Declare<Weighted>& op) {
    (op.Arg(("term" + std::to_string(kIndices)).c_str(), &Term<kIndices>::term, "[1]"), ...);
  }

  Span<int64_t> sum;
  void Run(const Device&) const { sum[0] = ((int64_t{kIndices} * Term<kIndices>::term.data[0]) + ...); }
};

using SixtyFour = Weighted<std::make_index_sequence<64>>;
PD_BUILD_STATIC_OP(sixty_four, SixtyFour).With(SixtyFour::DeclareTerms).Result("sum", &SixtyFour::sum, "[1]");

struct Zeros {
  Span<const int32_t> x;
  Span<int32_t> out;
  void Run(const Device&) const { Fill(out, 0); }
};

// Op i returns i zeros, which shows that each has callbacks of its own.
template <size_t... kIndices>
bool DeclareMany(std::index_sequence<kIndices...>) {
  const auto declare = [](Declare<Zeros> op, size_t size) {
    op.Arg("x", &Zeros::x, "[1]").Result("out", &Zeros::out, ("[" + std::to_string(size) + "]").c_str());
  };
  (declare({std::index_sequence<kIndices>{}, FD_FAMILY, ("zeros" + std::to_string(kIndices)).c_str()},
           kIndices),
   ...);
  return true;
}
[[maybe_unused]] const bool declared_many = DeclareMany(std::make_index_sequence<260>());

}  // namespace
}  // namespace fd
