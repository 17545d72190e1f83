#include "runtime/compact.h"

#include "runtime/for_each.h"

namespace fd {
namespace {

template <typename Word>
struct GatherElement {
  Word* to;
  const Word* from;
  Strided layout;

  FD_HD void operator()(int64_t element) const {
    int64_t rest = element, offset = 0;
    for (int axis = kMaxRank - 1; axis >= 0; --axis) {
      offset += rest % layout.sizes[axis] * layout.strides[axis];
      rest /= layout.sizes[axis];
    }
    to[element] = from[offset];
  }
};

template <typename Word>
void* CompactWords(const Device& device, const void* data, const Strided& layout) {
  int64_t count = 1;
  for (const int64_t size : layout.sizes) count *= size;
  Word* copy = device.Scratch<Word>(count).data;
  ForEach(device, count, GatherElement<Word>{copy, static_cast<const Word*>(data), layout});
  return copy;
}

}  // namespace

void* Compact(const Device& device, const void* data, const Strided& layout, DType dtype) {
  switch (SizeOf(dtype)) {
    case 1:
      return CompactWords<uint8_t>(device, data, layout);
    case 2:
      return CompactWords<uint16_t>(device, data, layout);
    case 4:
      return CompactWords<uint32_t>(device, data, layout);
    default:
      return CompactWords<uint64_t>(device, data, layout);
  }
}

}  // namespace fd
