#include "runtime/contiguous.h"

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
    for (int axis = layout.rank - 1; axis >= 0; --axis) {
      offset += rest % layout.sizes[axis] * layout.strides[axis];
      rest /= layout.sizes[axis];
    }
    to[element] = from[offset];
  }
};

template <typename Word>
void* GatherWords(const Device& device, const void* data, const Strided& layout) {
  const int64_t count = layout.Elements();
  Word* copy = device.Scratch<Word>(count).data;
  ForEach(device, count, GatherElement<Word>{copy, static_cast<const Word*>(data), layout});
  return copy;
}

}  // namespace

void* ContiguousCopy(const Device& device, const void* data, const Strided& layout, DType dtype) {
  switch (SizeOf(dtype)) {
    case 1:
      return GatherWords<uint8_t>(device, data, layout);
    case 2:
      return GatherWords<uint16_t>(device, data, layout);
    case 4:
      return GatherWords<uint32_t>(device, data, layout);
    default:
      return GatherWords<uint64_t>(device, data, layout);
  }
}

}  // namespace fd
