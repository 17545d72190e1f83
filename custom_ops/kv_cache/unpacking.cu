// A press reads and moves whole tokens, but FastDeploy's quantised tiles scatter each token's codes.
#include "kv_cache/restore.h"
#include "primitives/pieces.h"
#include "runtime/declaration.h"
#include "runtime/for_each.h"

namespace fd {
namespace {

// Some blocks of a pool. An item is a piece of one token of one head, in the order of the unpacked rows.
template <typename Byte, typename Number>
struct UnpackedBlocks {
  static constexpr int kPieces = kTileChannels / kWidePiece;
  Array<Byte> pool;
  Span<const int32_t> blocks;
  std::string_view format_name;
  bool is_value;
  TypedCube<Number> codes;
  CacheFormat format;  // Run sets it.

  struct Place {
    int head, channel;
    int64_t row;  // It is negative if the block is missing.
  };
  FD_HD Place PlaceOf(int64_t item) const {
    const int64_t tile = item / (kPieces * kTileTokens), heads = pool.sizes[1], block = blocks[tile / heads];
    const int head = tile % heads, token = item / kPieces % kTileTokens;
    return {head, static_cast<int>(item % kPieces) * kWidePiece,
            InRange(block, pool.sizes[0]) ? (block * heads + head) * kTileTokens + token : -1};
  }

  int64_t Tiles(const Device&) const {
    const int64_t width = kTileChannels / (CacheFormatNamed(format_name) == CacheFormat::kInt4 ? 2 : 1);
    if (pool.sizes[3] != width) {
      throw ArgumentError("cache",
                          std::to_string(width) + " bytes a token for '" + std::string(format_name) + "'",
                          std::to_string(pool.sizes[3]));
    }
    if (blocks.size > 0 && pool.sizes[1] > INT32_MAX / blocks.size)
      throw ArgumentError("blocks", "fewer than 2^31 tiles in all heads",
                          std::to_string(blocks.size) + " blocks");
    return blocks.size * pool.sizes[1];
  }

  template <typename Op>
  static void ForEachPiece(const Device& device, Op op) {
    op.format = CacheFormatNamed(op.format_name);
    DispatchFloat(op.codes.dtype, [&](auto zero) {
      ForEach(device, op.codes.count * kTileTokens * kPieces, Pieces<Op, decltype(zero)>{op});
    });
  }
  template <typename Op, typename T>
  struct Pieces {
    Op op;
    FD_HD void operator()(int64_t item) const { op.template Apply<T>(item); }
  };
};

template <typename Op>
void DeclareUnpackedBlocks(Declare<Op>& op) {
  op.Internal()
      .Arg("cache", &Op::pool, "[N, H, 64, E]", "FastDeploy's quantised keys or values.")
      .Arg("blocks", &Op::blocks, "[B]")
      .Arg("cache_quant_type", &Op::format_name)
      .OneOf(kQuantizedFormatList)
      .Arg("is_value", &Op::is_value);
}

struct UnpackBlocks : UnpackedBlocks<const uint8_t, AnyFloat> {
  Span<const AnyFloat> scales, zero_points;
  TypedCube<AnyFloat> numbers;
  Dequantization side;  // Run sets it.

  template <typename T>
  FD_HD void Apply(int64_t item) const {
    const Place place = PlaceOf(item);
    Piece<T, kWidePiece> own_codes = {}, own_numbers = {};
    FD_UNROLL
    for (int i = 0; i < kWidePiece; ++i) {
      if (place.row < 0) break;
      const uint8_t code = LoadCode(format, pool.data, is_value, place.row, place.channel + i);
      own_codes.at[i] = FromFloat<T>(code);
      own_numbers.at[i] =
          FromFloat<T>(NumberOfCode<T>(format, code, side, place.head, place.row, place.channel + i));
    }
    StorePiece(codes.Flat<T>().data + item * kWidePiece, own_codes);
    StorePiece(numbers.Flat<T>().data + item * kWidePiece, own_numbers);
  }

  void Run(const Device& device) const {
    UnpackBlocks op = *this;
    const int64_t heads = pool.sizes[1];
    if (CacheFormatNamed(format_name) == CacheFormat::kBlockwiseFp8) {
      CheckTokenScales("scales", scales.size, pool.sizes[0] * heads);
      op.side.token_scales = const_cast<AnyFloat*>(scales.data);
    } else {
      op.side.scales = HeadScales::From("scales", scales, heads);
    }
    if (CacheFormatNamed(format_name) == CacheFormat::kInt4)
      op.side.zero_points = HeadScales::From("zero_points", zero_points, heads);
    ForEachPiece(device, op);
  }
};

PD_BUILD_STATIC_OP(unpack_blocks, UnpackBlocks)
    .Doc(
        "Copy blocks of a quantised cache into pools with a row for each token. A missing block gives zeros.")
    .With(DeclareUnpackedBlocks)
    .Arg("scales", &UnpackBlocks::scales, "[P?, Q?, X]", "Those that `append_attention` restores by.")
    .Arg("zero_points", &UnpackBlocks::zero_points, "[V?, Z]")
    .OrNone()
    .Size("A", &UnpackBlocks::Tiles)
    .Result("numbers", &UnpackBlocks::numbers, "[A, 64, 128]", "A is B * H.")
    .Result("codes", &UnpackBlocks::codes, "[A, 64, 128]", "Each code's bits, as a whole number.");

struct PackBlocks : UnpackedBlocks<uint8_t, const AnyFloat> {
  template <typename T>
  FD_HD void Apply(int64_t item) const {
    const Place place = PlaceOf(item);
    if (place.row < 0) return;
    const T* const own = codes.Flat<const T>().data + item * kWidePiece;
    const float largest = format == CacheFormat::kInt4 ? 15 : 255;
    FD_UNROLL
    for (int i = 0; i < kWidePiece; ++i)
      StoreCode(format, pool.data, is_value, place.row, place.channel + i,
                RoundInto(ToFloat(own[i]), 0, largest));
  }

  void Run(const Device& device) const {
    if (const int64_t tiles = Tiles(device); codes.count != tiles)
      throw ArgumentError("codes", "B * H = " + std::to_string(tiles) + " tiles",
                          std::to_string(codes.count));
    ForEachPiece(device, *this);
  }
};

PD_BUILD_STATIC_OP(pack_blocks, PackBlocks)
    .Doc("Write codes like those of `unpack_blocks` to distinct blocks. A missing block is skipped.")
    .With(DeclareUnpackedBlocks)
    .Arg("codes", &PackBlocks::codes, "[A, 64, 128]");

}  // namespace
}  // namespace fd
