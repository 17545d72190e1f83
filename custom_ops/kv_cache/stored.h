// A layer's tokens as its readers see them: the 4-bit ones, then those at full precision.
#pragma once

#include "kv_cache/int4.h"
#include "primitives/pieces.h"

namespace fd {

// A row of one of the pools, or -1 for a token that reads as zeros.
struct TokenPlace {
  int64_t row;
  bool is_int4;
};

struct StoredHead {
  PagedHead int4_part, plain;

  FD_HD int length() const { return int4_part.length + plain.length; }
  FD_HD TokenPlace Locate(int64_t token) const {
    if (token < int4_part.length) return {int4_part.RowOf(token), true};
    return {token < length() ? plain.RowOf(token - int4_part.length) : -1, false};
  }
};

struct StoredTokens : PlainCache<const AnyFloat>, Int4Cache<const int32_t, const AnyFloat> {
  FD_HD StoredHead HeadOf(int64_t slot, int64_t head) const {
    return {Int4Head(slot, head), PlainHead(slot, head)};
  }

  template <typename T, int kWidth>
  FD_HD Piece<T, kWidth> StoredPiece(TokenPlace place, int64_t channel, bool is_value) const {
    Piece<T, kWidth> piece = {};
    if (place.row >= 0 && !place.is_int4) {
      piece = LoadPiece<kWidth>(&(is_value ? values : keys).Flat<const T>()[place.row][channel]);
    } else if (place.row >= 0) {
      const int group = (is_value * head_size() + channel) / kGroupChannels,
                within = channel % kGroupChannels;
      const auto words = LoadPiece<kWidth>(CodesOf(place.row, group) + CodeWord(within));
      FD_UNROLL
      for (int j = 0; j < kWidth; ++j)
        piece.at[j] = DequantizedFrom(words.at[j], RangeOf<const T>(place.row, group), within);
    }
    return piece;
  }

  template <typename T, int kWidth>
  FD_HD Piece<float, kWidth> KeyPiece(TokenPlace place, int64_t channel) const {
    const Piece<T, kWidth> piece = StoredPiece<T, kWidth>(place, channel, false);
    Piece<float, kWidth> numbers;
    FD_UNROLL
    for (int j = 0; j < kWidth; ++j) numbers.at[j] = ToFloat(piece.at[j]);
    return numbers;
  }

  bool PoolsAreAligned() const {
    return StartsAligned(keys.data) && StartsAligned(values.data) && StartsAligned(codes.data) &&
           StartsAligned(ranges.data);
  }

  void CheckForTensorCores(const char* queries = "q") const {
    if (keys.dtype == DType::kFloat32)
      throw ArgumentError(queries, "dtype float16 or bfloat16 on a GPU", "float32");
    if (head_size() == 64 || head_size() == 128) return;
    throw ArgumentError("key_cache", "a head size of 64 or 128 on a GPU", std::to_string(head_size()));
  }
};

}  // namespace fd
