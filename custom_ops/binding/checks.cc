#include "binding/checks.h"

#include <algorithm>
#include <cstdio>

namespace fd {
namespace {

constexpr int kUnset = -1;

std::string Text(const common::DDim& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.size(); ++axis) text += (axis ? ", " : "") + std::to_string(dims[axis]);
  return text + "]";
}

bool IsGpu(const phi::Place& place) { return place.GetType() == phi::AllocationType::GPU; }

std::string Text(const phi::Place& place) {
  return IsGpu(place) ? "gpu:" + std::to_string(place.GetDeviceId())
                      : phi::AllocationTypeStr(place.GetType());
}

// Pinned memory is host memory.
const phi::Place& Unpinned(const phi::Place& place) {
  static const phi::Place host = phi::CPUPlace();
  return place.GetType() == phi::AllocationType::GPUPINNED ? host : place;
}

bool Same(const phi::Place& a, const phi::Place& b) {
  return a.GetType() == b.GetType() && (!IsGpu(a) || a.GetDeviceId() == b.GetDeviceId());
}

class Checker {
 public:
  Checker(const Declaration& op, const Arguments& arguments, CheckedCall& call)
      : op_(op), arguments_(arguments), call_(call) {
    symbol_sources_.fill(kUnset);
    call_.symbols.fill(0);  // Stays so for a symbol that only a None would set.
  }

  void Run() {
    const int count = op_.params.size();
    for (int i = 0; i < count; ++i) {
      call_.tensors[i].data = nullptr;
      if (!op_.params[i].is_tensor()) {
        CheckInteger(i);
      } else if (arguments_[i].tensor && op_.params[i].kind != Kind::kIgnored) {
        CheckDType(i);
        ReadLayout(i);
      } else if (op_.params[i].accepts_number) {
        CheckFloat(i);
      }
    }
    for (int i = 0; i < count; ++i) {
      if (arguments_[i].tensor) CheckSizes(i);
    }
    CheckPlaces();
  }

 private:
  const paddle::Tensor& tensor(int i) const { return *arguments_[i].tensor; }

  [[noreturn]] void Refuse(int i, const std::string& expected, const std::string& got) const {
    throw ArgumentError(op_.params[i].name, expected, got);
  }

  void SetSymbol(const Axis& axis, int64_t size, int source) {
    if (axis.symbol < 0 || axis.at_least || symbol_sources_[axis.symbol] != kUnset) return;
    symbol_sources_[axis.symbol] = source;
    call_.symbols[axis.symbol] = Max(size - axis.offset, 0);
  }

  void CheckInteger(int i) {
    const Param& param = op_.params[i];
    const int64_t value = arguments_[i].integer;
    if (value < param.lowest) Refuse(i, "at least " + std::to_string(param.lowest), std::to_string(value));
    if (value > param.highest) Refuse(i, "at most " + std::to_string(param.highest), std::to_string(value));
    for (const Axis& axis : param.axes) SetSymbol(axis, value, i);
  }

  void CheckFloat(int i) const {
    if (op_.params[i].accepts_number(arguments_[i].real)) return;
    char got[32];
    std::snprintf(got, sizeof(got), "%.7g", arguments_[i].real);
    Refuse(i, op_.params[i].accepted_numbers, got);
  }

  void CheckDType(int i) {
    if (!tensor(i).defined() || !tensor(i).is_dense_tensor()) Refuse(i, "a dense tensor", "another kind");
    const DType declared = op_.params[i].dtype;
    const paddle::DataType given = tensor(i).dtype();
    if (!IsChosenByCall(declared)) {
      if (given != ToPaddle(declared)) Refuse(i, "dtype " + NameOf(declared), phi::DataTypeToString(given));
    } else if (float_source_ != kUnset) {
      if (given == ToPaddle(call_.float_dtype)) return;
      Refuse(i, "dtype " + NameOf(call_.float_dtype) + ", that of '" + op_.params[float_source_].name + "'",
             phi::DataTypeToString(given));
    } else {
      for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
        if (given != ToPaddle(dtype) || (declared == DType::kAnyHalf && SizeOf(dtype) != 2)) continue;
        call_.float_dtype = dtype;
        float_source_ = i;
        return;
      }
      Refuse(i, "dtype " + NameOf(declared), phi::DataTypeToString(given));
    }
  }

  void ReadLayout(int i) {
    const Param& param = op_.params[i];
    const common::DDim& dims = tensor(i).dims();
    const common::DDim& strides = tensor(i).strides();
    const int rank = param.axes.size();
    const bool fits_as_vector = rank == 1 && (dims.size() == 0 || (dims.size() == 2 && dims[1] == 1));
    int omitted = 0;
    while (dims.size() + omitted < rank && param.axes[omitted].omissible) ++omitted;
    if (dims.size() + omitted != rank && !fits_as_vector) Refuse(i, "shape " + param.shape, Text(dims));

    Strided& layout = call_.tensors[i].layout = {{1, 1, 1}, {0, 0, 1}};
    int64_t dense_stride = 1;
    for (int axis = Min(rank, dims.size()) - 1; axis >= 0; --axis) {
      layout.sizes[kMaxRank - rank + omitted + axis] = dims[axis];
      layout.strides[kMaxRank - rank + omitted + axis] =
          strides.size() == dims.size() ? strides[axis] : dense_stride;
      dense_stride *= dims[axis];
    }
    for (int axis = 0; axis < rank; ++axis) {
      SetSymbol(param.axes[axis], layout.sizes[kMaxRank - rank + axis], i);
    }

    if (dense_stride == 0) return;
    if (!tensor(i).initialized()) Refuse(i, "a tensor with data", "one without");
    places_[i] = &Unpinned(tensor(i).place());
    call_.tensors[i].data = const_cast<void*>(tensor(i).data());
    call_.tensors[i].on_gpu = IsGpu(*places_[i]);
    if ((param.written || param.may_stay_on_host) && !IsDense(layout)) {
      Refuse(i, param.written ? "a contiguous tensor, since it is written in place" : "a contiguous tensor",
             "shape " + Text(dims) + " with strides " + Text(strides));
    }
  }

  void CheckSizes(int i) const {
    const Param& param = op_.params[i];
    const int64_t* size = call_.tensors[i].layout.sizes + kMaxRank - param.axes.size();
    for (const Axis& axis : param.axes) {
      const int64_t given = *size++, expected = call_.SizeOf(axis);
      if (axis.at_least ? given >= expected : given == expected) continue;
      std::string origin;
      if (axis.symbol >= 0 && symbol_sources_[axis.symbol] != i && symbol_sources_[axis.symbol] != kUnset) {
        origin = " with " + op_.symbols[axis.symbol] + " = " + std::to_string(call_.symbols[axis.symbol]) +
                 " from '" + op_.params[symbol_sources_[axis.symbol]].name + "'";
      }
      Refuse(i, "shape " + param.shape + origin, Text(tensor(i).dims()));
    }
  }

  // An empty tensor is never touched, so its place does not matter.
  bool HasData(int i) const { return call_.tensors[i].data != nullptr; }
  bool SetsPlace(int i) const { return HasData(i) && !op_.params[i].may_stay_on_host; }

  void CheckPlaces() {
    const int count = op_.params.size();
    // A majority vote, so that the error names the odd one out.
    int lead = 0, leader = kUnset;
    for (int i = 0; i < count; ++i) {
      if (!SetsPlace(i)) continue;
      if (lead == 0) leader = i;
      lead += Same(*places_[i], *places_[leader]) ? 1 : -1;
    }
    call_.place = leader == kUnset ? PlaceOfEmptyCall() : *places_[leader];

    for (int i = 0; i < count; ++i) {
      if (!HasData(i)) continue;
      const phi::Place& place = *places_[i];
      const bool on_host = place.GetType() == phi::AllocationType::CPU;
      if (!on_host && op_.host_only) Refuse(i, "place cpu", Text(place));
      if (!on_host && !IsGpu(place)) Refuse(i, "a CPU or GPU tensor", "place " + Text(place));
      if (Same(place, call_.place) || (on_host && op_.params[i].may_stay_on_host)) continue;
      const std::string peer = leader == kUnset ? "" : ", that of '" + op_.params[leader].name + "'";
      Refuse(i, "place " + Text(call_.place) + peer, Text(place));
    }
  }

  phi::Place PlaceOfEmptyCall() const {
    for (size_t i = 0; i < op_.params.size(); ++i) {
      try {
        const bool counts = arguments_[i].tensor && op_.params[i].kind != Kind::kIgnored;
        if (counts && tensor(i).is_gpu()) return tensor(i).place();
      } catch (const std::exception&) {
        // Paddle throws for an empty tensor that was never given a place.
      }
    }
    return phi::CPUPlace();
  }

  const Declaration& op_;
  const Arguments& arguments_;
  CheckedCall& call_;
  std::array<int, kMaxSymbols> symbol_sources_;
  std::array<const phi::Place*, kMaxParams> places_;
  int float_source_ = kUnset;
};

}  // namespace

bool IsDense(const Strided& layout, int first_axis) {
  int64_t stride = 1;
  for (int axis = kMaxRank - 1; axis >= first_axis; --axis) {
    if (layout.sizes[axis] > 1 && layout.strides[axis] != stride) return false;
    stride *= layout.sizes[axis];
  }
  return true;
}

bool IsRequested(const Param& result, const Arguments& arguments) {
  const std::vector<size_t>& by = result.requested_by;
  return by.empty() || std::any_of(by.begin(), by.end(), [&](size_t i) { return arguments[i].integer != 0; });
}

CheckedCall Check(const Declaration& op, const Arguments& arguments) {
  CheckedCall call;
  Checker(op, arguments, call).Run();
  return call;
}

}  // namespace fd
