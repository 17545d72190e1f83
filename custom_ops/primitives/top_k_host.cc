// The k largest entries lie in the k tiles with the largest maxima. Finding those is one branch-free pass,
// so the cost does not depend on how the values are arranged.
#include "primitives/top_k_host.h"

#include <algorithm>

#include "primitives/tuning.h"
#include "runtime/host.h"

namespace fd {
namespace {

template <typename T>
FD_HD void KeyTiles(const T* row, int64_t width, int64_t tile, Key* keys) {
  using Format = FloatFormat<T>;
  using Bits = typename Format::Bits;
  constexpr Bits kNan = -Format::kMagnitude;
  for (int64_t begin = 0; begin < width; begin += tile) {
    const int64_t end = Min(begin + tile, width);
    // This is OrderOf in the element's own width, which doubles the vector lanes for 16-bit types.
    Bits best = kNan;
    for (int64_t i = begin; i < end; ++i) {
      const Bits bits = BitCast<Bits>(row[i]), magnitude = bits & Format::kMagnitude;
      const Bits value = bits < 0 ? static_cast<Bits>(-magnitude) : magnitude;
      best = std::max(best, magnitude > Format::kInfinity ? kNan : value);
    }
    *keys++ = MakeKey(best == kNan ? kNanOrder : kZeroOrder + best, begin);
  }
}

FD_VECTORIZED void KeyTiles(DType dtype, const void* row, int64_t width, int64_t tile, Key* keys) {
  if (dtype == DType::kFloat16) return KeyTiles(static_cast<const Half*>(row), width, tile, keys);
  if (dtype == DType::kBFloat16) return KeyTiles(static_cast<const BFloat16*>(row), width, tile, keys);
  KeyTiles(static_cast<const float*>(row), width, tile, keys);
}

void KeepLargest(std::vector<Key>& keys, size_t k) {
  if (keys.size() <= k) return;
  std::nth_element(keys.begin(), keys.begin() + k - 1, keys.end(), std::greater<>());
  keys.resize(k);
}

}  // namespace

template <typename T>
std::vector<Key> LargestKeys(Span<const T> row, int64_t k) {
  const int64_t tile = TopKTileSize(k);
  std::vector<Key> tiles(CeilDiv(row.size, tile)), keys;
  KeyTiles(row.dtype, row.data, row.size, tile, tiles.data());
  const bool cut = static_cast<int64_t>(tiles.size()) > k;
  KeepLargest(tiles, k);
  const Order lowest = cut ? OrderIn(tiles.back()) : kNanOrder;
  for (const Key tile_key : tiles) {
    const int64_t begin = PositionIn(tile_key), end = Min(begin + tile, row.size);
    for (int64_t i = begin; i < end; ++i) {
      if (const Order order = OrderOf(row[i]); order >= lowest) keys.push_back(MakeKey(order, i));
    }
  }
  KeepLargest(keys, k);
  std::sort(keys.begin(), keys.end(), std::greater<>());
  return keys;
}

template std::vector<Key> LargestKeys(Span<const float>, int64_t);
template std::vector<Key> LargestKeys(Span<const Half>, int64_t);
template std::vector<Key> LargestKeys(Span<const BFloat16>, int64_t);

}  // namespace fd
