// From a weight's numbers to Paddle's packed layout, and back.
#include "gemm/arguments.h"
#include "gemm/fitted_scales.h"
#include "gemm/fp8_values.h"
#include "primitives/pieces.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// Magnitudes are compared by their bits. A NaN is then the largest, and reaches the scale.
template <typename T>
struct BlockMaxima {
  Rows<const T> weight;
  Rows<uint16_t> maxima;

  FD_HD void operator()(int64_t item) const {
    const int64_t block = item * kWidePiece / weight.width, first = item * kWidePiece % weight.width;
    uint16_t largest[kWidePiece] = {};
    for (int64_t k = block * Int8::kBlockK; k < (block + 1) * Int8::kBlockK; ++k) {
      for (int j = 0; j < kWidePiece; ++j) largest[j] = Max(largest[j], weight[k][first + j].bits & 0x7fff);
    }
    for (int j = 0; j < kWidePiece; ++j) maxima[block][first + j] = largest[j];
  }
};

template <typename T, typename Format>
struct GroupScales {
  GemmWeight layout;
  Rows<uint16_t> maxima;
  Rows<T> scales;

  FD_HD void operator()(int64_t item) const {
    const int64_t group = item / layout.n, output = item % layout.n;
    uint16_t largest = 0;
    for (int block = group << layout.group_shift; block < layout.blocks() && layout.GroupOf(block) == group;
         ++block)
      largest = Max(largest, maxima[block][output]);
    scales[group][output] = FromFloat<T>(ToFloat(T{largest}) / Format::kLargestValue);
  }
};

// The line that an item packs or unpacks. Neighbouring items have neighbouring columns of the 16-bit weight.
template <typename Format>
struct LineOfItem {
  int block;
  int64_t line_row;

  FD_HD LineOfItem(const GemmWeight& layout, int64_t item)
      : block(item / (layout.n / Format::kLineRows)), line_row(item % (layout.n / Format::kLineRows)) {}
  static int64_t Count(const GemmWeight& layout) {
    return int64_t{layout.n} / Format::kLineRows * layout.blocks();
  }
  FD_HD int64_t OutputOf(int word) const { return line_row * Format::kLineRows + Format::RowOf(word); }
  FD_HD int64_t KOf(int word, int place) const {
    return int64_t{block} * Int8::kBlockK + Format::KOf(word, place);
  }
};

// Halves round away from zero, as in Paddle.
template <typename T, typename Format>
struct QuantizedCodes {
  Rows<const T> weight;
  Rows<T> scales;

  FD_HD uint32_t operator()(int64_t k, int64_t output, int group) const {
    const float scale = ToFloat(scales[group][output]), largest = Format::kLargestValue;
    if (scale == 0 || !std::isfinite(scale)) return Format::kZeroCode;
    return static_cast<int>(roundf(Min(Max(ToFloat(weight[k][output]) / scale, -largest), largest))) +
           Format::kZeroCode;
  }
};

template <typename Format>
struct GivenCodes {
  Rows<const uint8_t> codes;

  FD_HD uint32_t operator()(int64_t k, int64_t output, int) const {
    return Min(codes[k][output], (1 << Format::kBits) - 1);
  }
};

template <typename Format, typename Codes>
struct PackLine {
  GemmWeight layout;
  Codes code_at;

  FD_HD void operator()(int64_t item) const {
    const LineOfItem<Format> line(layout, item);
    auto* const words = reinterpret_cast<uint32_t*>(
        const_cast<char*>(layout.LineAt<Format>(0, line.OutputOf(0), line.block)));
    for (int word = 0; word < kLineWords; ++word) {
      uint32_t packed = 0;
      for (int place = 0; place < Format::kWordCodes; ++place)
        packed |= code_at(line.KOf(word, place), line.OutputOf(word), layout.GroupOf(line.block))
                  << place * Format::kBits;
      words[word] = packed;
    }
  }
};

template <typename T, typename Format>
struct UnpackLine {
  GemmWeight weight;
  Rows<T> out;

  FD_HD void operator()(int64_t item) const {
    const LineOfItem<Format> line(weight, item);
    for (int word = 0; word < kLineWords; ++word) {
      const int output = line.OutputOf(word), group = weight.GroupOf(line.block);
      const float scale = ToFloat(weight.scales.At<T>(0, output, group));
      const int zero_point = weight.ZeroPointAt<Format>(0, output, group);
      uint32_t packed;
      memcpy(&packed, weight.LineAt<Format>(0, output, line.block) + word * sizeof(packed), sizeof(packed));
      for (int place = 0; place < Format::kWordCodes; ++place)
        out[line.KOf(word, place)][output] =
            FromFloat<T>((Format::CodeOf(packed, place) - zero_point) * scale);
    }
  }
};

template <typename Number>
struct Packing {
  Rows<const Number> x;
  std::string_view algo;
  int64_t group_size = -1;
  Rows<int8_t> packed;

  GemmWeight layout() const {
    GemmWeight weight = CheckedPackedSizes("x", FormatNamed(algo), x.width, x.count, group_size);
    weight.data = reinterpret_cast<const char*>(packed.data);
    return weight;
  }
  int64_t PackedRows(const Device&) const {
    return layout().n / (layout().format == WeightFormat::kInt4 ? 2 : 1);
  }

  template <typename Format, typename Codes>
  void Pack(const Device& device, const Codes& codes) const {
    ForEach(device, LineOfItem<Format>::Count(layout()), PackLine<Format, Codes>{layout(), codes});
  }
};

template <typename Op>
void DeclarePacking(Declare<Op>& op) {
  op.Arg("algo", &Op::algo)
      .OneOf("weight_only_int8, weight_only_int4")
      .Size("P", &Op::PackedRows)
      .Result("out", &Op::packed, "[P, K]", "P is N for int8, and N / 2 for int4.");
}

struct WeightQuantize : Packing<AnyHalf> {
  Rows<AnyHalf> scales;

  int64_t Groups(const Device&) const { return layout().groups(); }

  template <typename T, typename Format>
  void RunAs(const Device& device, const GemmWeight& layout) const {
    const int64_t n = layout.n, count = layout.blocks() * n;
    const Rows<uint16_t> maxima{device.Scratch<uint16_t>(count).data, layout.blocks(), n, n};
    ForEach(device, count / kWidePiece, BlockMaxima<T>{x.As<const T>(), maxima});
    ForEach(device, layout.groups() * n, GroupScales<T, Format>{layout, maxima, scales.As<T>()});
    Pack<Format>(device, QuantizedCodes<T, Format>{x.As<const T>(), scales.As<T>()});
  }

  void Run(const Device& device) const {
    DispatchPacked(FormatNamed(algo), [&](auto format) {
      DispatchHalf(x.dtype, [&](auto zero) { RunAs<decltype(zero), decltype(format)>(device, layout()); });
    });
  }
};

PD_BUILD_STATIC_OP(weight_quantize, WeightQuantize)
    .Internal()
    .Doc("Quantise a weight, and pack it in Paddle's layout.")
    .Arg("x", &WeightQuantize::x, "[K, N]")
    .With(DeclarePacking<WeightQuantize>)
    .Arg("group_size", &WeightQuantize::group_size)
    .Size("G", &WeightQuantize::Groups)
    .Result("scale", &WeightQuantize::scales, "[G, N]", "Without groups, G is 1.");

struct WeightPack : Packing<uint8_t> {
  void Run(const Device& device) const {
    DispatchPacked(FormatNamed(algo),
                   [&](auto format) { Pack<decltype(format)>(device, GivenCodes<decltype(format)>{x}); });
  }
};

PD_BUILD_STATIC_OP(weight_pack, WeightPack)
    .Doc(R"(Pack codes that are already quantised, such as AWQ's or GPTQ's, in Paddle's layout.

K is a multiple of 64, and N of 16.)")
    .Arg("x", &WeightPack::x, "[K, N]", "A code in each byte. For int4, one above 15 counts as 15.")
    .With(DeclarePacking<WeightPack>);

// For a weight [N, K], neighbouring items pack neighbouring blocks of K.
template <typename Format, typename Codes>
struct PackLineOfRows {
  PackLine<Format, Codes> pack;

  FD_HD void operator()(int64_t item) const {
    const int blocks = pack.layout.blocks();
    pack(item % blocks * (pack.layout.n / Format::kLineRows) + item / blocks);
  }
};

struct FitWeight {
  Rows<const AnyFloat> x;
  std::string_view format;
  int64_t group_size;
  Rows<int8_t> packed;
  Rows<AnyFloat> scales;

  GemmWeight layout() const {
    GemmWeight weight = CheckedPackedSizes("x", FormatNamed(format), x.count, x.width, group_size);
    weight.data = reinterpret_cast<const char*>(packed.data);
    return weight;
  }
  int64_t PackedRows(const Device&) const { return layout().bytes() / x.width; }
  int64_t Groups(const Device&) const { return layout().groups(); }

  template <typename T, typename Format>
  void RunAs(const Device& device, const GemmWeight& layout) const {
    const FittedScales<T, Format> fitted{x.As<const T>(), scales.As<T>(),
                                         group_size == -1 ? x.width : group_size};
    ForEach(device, int64_t{layout.groups()} * layout.n, fitted);
    ForEach(device, LineOfItem<Format>::Count(layout),
            PackLineOfRows<Format, NearestCodes<T, Format>>{{layout, {fitted.weight, fitted.scales}}});
  }

  void Run(const Device& device) const {
    DispatchPacked(FormatNamed(format), [&](auto format) {
      DispatchFloat(x.dtype, [&](auto zero) { RunAs<decltype(zero), decltype(format)>(device, layout()); });
    });
  }
};

PD_BUILD_STATIC_OP(fit_weight, FitWeight)
    .Internal()
    .Doc("Quantise and pack a checkpoint's weight, with the scales that lose least. They can be negative.")
    .Arg("x", &FitWeight::x, "[N, K]")
    .Arg("weight_format", &FitWeight::format)
    .OneOf("int8, int4")
    .Arg("group_size", &FitWeight::group_size)
    .Size("P", &FitWeight::PackedRows)
    .Size("G", &FitWeight::Groups)
    .Result("out", &FitWeight::packed, "[P, K]", "P is N for int8, and N / 2 for int4.")
    .Result("scale", &FitWeight::scales, "[G, N]", "Without groups, G is 1.");

struct WeightDequantize {
  Array<const int8_t> codes;
  Array<const AnyHalf> scales;
  Array<const uint8_t> zero_points;
  std::string_view algo;
  int64_t group_size;
  Rows<AnyHalf> out;

  template <typename T, typename Format>
  void RunAs(const Device& device, const GemmWeight& weight) const {
    ForEach(device, LineOfItem<Format>::Count(weight), UnpackLine<T, Format>{weight, out.As<T>()});
  }

  void Run(const Device& device) const {
    const GemmWeight weight = WeightArguments{FormatNamed(algo),
                                              {"x", codes, 2},
                                              {"scale", scales, 2},
                                              {"zero_points", zero_points, 2},
                                              group_size}
                                  .Checked(scales.dtype);
    DispatchPacked(weight.format, [&](auto format) {
      DispatchHalf(scales.dtype, [&](auto zero) { RunAs<decltype(zero), decltype(format)>(device, weight); });
    });
  }
};

PD_BUILD_STATIC_OP(weight_dequantize, WeightDequantize)
    .Internal()
    .Doc("Unpack a weight from Paddle's layout, and apply its scales.")
    .Arg("x", &WeightDequantize::codes, "[P, K]", "P is N for int8, and N / 2 for int4.")
    .Arg("scale", &WeightDequantize::scales, "[G?, N]")
    .Arg("algo", &WeightDequantize::algo)
    .OneOf("weight_only_int8, weight_only_int4")
    .Arg("group_size", &WeightDequantize::group_size)
    .Arg("zero_points", &WeightDequantize::zero_points, "[G?, N]")
    .OrNone()
    .Result("out", &WeightDequantize::out, "[K, N]");

template <typename T>
struct UnpackFp8 {
  GemmWeight weight;
  Rows<T> out;

  FD_HD void operator()(int64_t item) const {
    const int k = item / weight.n, output = item % weight.n;
    const Float8 code = reinterpret_cast<const Float8*>(weight.data)[int64_t{output} * weight.k + k];
    const float scale = weight.scales.At<float>(0, output, weight.GroupOf(k / Fp8::kBlockK));
    out[k][output] = FromFloat<T>(ValueOf(code) * scale);
  }
};

struct UnpackWeight {
  Rows<AnyFloat> out;
  Array<const AnyWeight> codes;
  std::string_view format;
  Array<const AnyWeightScale> scales;
  Array<const uint8_t> zero_points;

  template <typename T, typename Format>
  void RunAs(const Device& device, const GemmWeight& weight) const {
    if constexpr (kIsPacked<Format>) {
      ForEach(device, LineOfItem<Format>::Count(weight), UnpackLine<T, Format>{weight, out.As<T>()});
    } else {
      ForEach(device, out.count * out.width, UnpackFp8<T>{weight, out.As<T>()});
    }
  }

  void Run(const Device& device) const {
    const GemmWeight weight = WeightArguments{FormatNamed(format),
                                              {"weight", codes, 2},
                                              {"weight_scale", scales, 2},
                                              {"zero_points", zero_points, 2}}
                                  .Checked(out.dtype);
    if (out.width != weight.n)
      throw ArgumentError("out", "N = " + std::to_string(weight.n) + " columns, by 'weight'",
                          std::to_string(out.width));
    DispatchQuantized(weight.format, [&](auto format) {
      DispatchFloat(out.dtype, [&](auto zero) { RunAs<decltype(zero), decltype(format)>(device, weight); });
    });
  }
};

PD_BUILD_STATIC_OP(unpack_weight, UnpackWeight)
    .Internal()
    .Doc("Write the numbers that a quantised weight of `fused_linear` stands for.")
    .Arg("out", &UnpackWeight::out, "[K, N]")
    .Arg("weight", &UnpackWeight::codes, "[P, K]")
    .Arg("weight_format", &UnpackWeight::format)
    .OneOf("int8, int4, fp8")
    .Arg("weight_scale", &UnpackWeight::scales, "[G?, S]")
    .Arg("zero_points", &UnpackWeight::zero_points, "[G?, S]")
    .OrNone();

}  // namespace
}  // namespace fd
