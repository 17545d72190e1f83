// From a 16-bit weight [K, N] to Paddle's packed layout, and back.
#include "gemm/arguments.h"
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
    for (int64_t k = block * kBlockK; k < (block + 1) * kBlockK; ++k) {
      for (int j = 0; j < kWidePiece; ++j) largest[j] = Max(largest[j], weight[k][first + j].bits & 0x7fff);
    }
    for (int j = 0; j < kWidePiece; ++j) maxima[block][first + j] = largest[j];
  }
};

template <typename T, typename Format>
struct GroupScales {
  PackedLayout layout;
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

  FD_HD LineOfItem(const PackedLayout& layout, int64_t item)
      : block(item / (layout.n / Format::kLineRows)), line_row(item % (layout.n / Format::kLineRows)) {}
  static int64_t Count(const PackedLayout& layout) { return layout.n / Format::kLineRows * layout.blocks(); }
  FD_HD int64_t OutputOf(int word) const { return line_row * Format::kLineRows + Format::RowOf(word); }
  FD_HD int64_t KOf(int word, int place) const { return int64_t{block} * kBlockK + Format::KOf(word, place); }
};

template <typename T, typename Format>
struct PackLine {
  PackedLayout layout;
  Rows<const T> weight;
  Rows<T> scales;
  int8_t* codes;

  // Halves round away from zero, as in Paddle.
  static FD_HD int ValueOf(float number, float scale) {
    if (scale == 0 || !std::isfinite(scale)) return 0;
    const float largest = Format::kLargestValue;
    return static_cast<int>(roundf(Min(Max(number / scale, -largest), largest)));
  }

  FD_HD void operator()(int64_t item) const {
    const LineOfItem<Format> line(layout, item);
    uint32_t* const words = reinterpret_cast<uint32_t*>(codes + layout.OffsetOf(line.line_row, line.block));
    for (int word = 0; word < kLineWords; ++word) {
      const int64_t output = line.OutputOf(word);
      const float scale = ToFloat(scales[layout.GroupOf(line.block)][output]);
      uint32_t packed = 0;
      for (int place = 0; place < Format::kWordCodes; ++place) {
        const uint32_t code =
            ValueOf(ToFloat(weight[line.KOf(word, place)][output]), scale) + Format::kZeroCode;
        packed |= code << place * Format::kBits;
      }
      words[word] = packed;
    }
  }
};

template <typename T, typename Format>
struct UnpackLine {
  PackedWeight weight;
  Rows<T> out;

  FD_HD void operator()(int64_t item) const {
    const LineOfItem<Format> line(weight, item);
    for (int word = 0; word < kLineWords; ++word) {
      const int64_t output = line.OutputOf(word);
      const float scale = ToFloat(weight.scales.As<const T>()[weight.GroupOf(line.block)][output]);
      uint32_t packed;
      memcpy(&packed, weight.LineAt(line.line_row, line.block) + word * sizeof(packed), sizeof(packed));
      for (int place = 0; place < Format::kWordCodes; ++place)
        out[line.KOf(word, place)][output] = FromFloat<T>(Format::ValueOf(packed, place) * scale);
    }
  }
};

struct WeightQuantize : FormatArguments {
  Rows<const AnyHalf> x;
  Rows<int8_t> codes;
  Rows<AnyHalf> scales;

  PackedLayout layout() const { return CheckedLayout("x", x.width, x.count); }
  int64_t CodeRows(const Device&) const { return layout().n * bits() / 8; }
  int64_t Groups(const Device&) const { return layout().groups(); }

  template <typename T, typename Format>
  void RunAs(const Device& device, const PackedLayout& layout) const {
    const int64_t count = layout.blocks() * layout.n;
    const Rows<uint16_t> maxima{device.Scratch<uint16_t>(count).data, layout.blocks(), layout.n, layout.n};
    ForEach(device, count / kWidePiece, BlockMaxima<T>{x.As<const T>(), maxima});
    ForEach(device, layout.groups() * layout.n, GroupScales<T, Format>{layout, maxima, scales.As<T>()});
    ForEach(device, LineOfItem<Format>::Count(layout),
            PackLine<T, Format>{layout, x.As<const T>(), scales.As<T>(), codes.data});
  }

  void Run(const Device& device) const {
    DispatchFormat(bits(), [&](auto format) {
      DispatchHalf(x.dtype, [&](auto zero) { RunAs<decltype(zero), decltype(format)>(device, layout()); });
    });
  }
};

PD_BUILD_STATIC_OP(weight_quantize, WeightQuantize)
    .Internal()
    .Doc("Quantise a weight, and pack it in Paddle's layout.")
    .Arg("x", &WeightQuantize::x, "[K, N]")
    .Arg("algo", &WeightQuantize::format)
    .OneOf("weight_only_int8, weight_only_int4")
    .Arg("group_size", &WeightQuantize::group_size)
    .Size("P", &WeightQuantize::CodeRows)
    .Size("G", &WeightQuantize::Groups)
    .Result("out", &WeightQuantize::codes, "[P, K]", "P is N for int8, and N / 2 for int4.")
    .Result("scale", &WeightQuantize::scales, "[G, N]", "Without groups, G is 1.");

struct WeightDequantize : WeightArguments {
  Rows<AnyHalf> out;

  template <typename T, typename Format>
  void RunAs(const Device& device, const PackedWeight& weight) const {
    ForEach(device, LineOfItem<Format>::Count(weight), UnpackLine<T, Format>{weight, out.As<T>()});
  }

  void Run(const Device& device) const {
    const PackedWeight weight = CheckedWeight("x", "scale");
    DispatchFormat(bits(), [&](auto format) {
      DispatchHalf(scales.dtype, [&](auto zero) { RunAs<decltype(zero), decltype(format)>(device, weight); });
    });
  }
};

PD_BUILD_STATIC_OP(weight_dequantize, WeightDequantize)
    .Internal()
    .Doc("Unpack a weight from Paddle's layout, and apply its scales.")
    .Arg("x", &WeightDequantize::codes, "[P, K]", "P is N for int8, and N / 2 for int4.")
    .Arg("scale", &WeightDequantize::scales, "[G?, N]")
    .Arg("algo", &WeightDequantize::format)
    .OneOf("weight_only_int8, weight_only_int4")
    .Arg("group_size", &WeightDequantize::group_size)
    .Result("out", &WeightDequantize::out, "[K, N]");

}  // namespace
}  // namespace fd
