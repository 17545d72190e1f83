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
    call_.symbols.fill(0);  // A symbol stays 0 if the tensor that would set it is None.
  }

  void Run() {
    const int count = op_.params.size();
    // A string can say why the tensors do not fit.
    for (int i = 0; i < count; ++i) {
      if (op_.params[i].kind == Kind::kString) CheckString(i);
    }
    for (int i = 0; i < count; ++i) {
      call_.tensors[i].data = nullptr;
      if (op_.params[i].kind == Kind::kInt) {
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
    const DTypeSet allowed = op_.params[i].dtypes;
    const paddle::DataType given = tensor(i).dtype();
    const std::optional<DType> dtype = FromPaddle(given, allowed);
    if (allowed.variable >= 0) {
      std::optional<DType>& shared = call_.dtypes[allowed.variable];
      if (!shared) {
        shared = dtype;
        dtype_sources_[allowed.variable] = i;
      } else if (given != ToPaddle(*shared)) {
        const std::string& source = op_.params[dtype_sources_[allowed.variable]].name;
        Refuse(i, "dtype " + NameOf(*shared) + ", that of '" + source + "'", phi::DataTypeToString(given));
      }
    }
    if (!dtype) {
      const bool stands_in = allowed.Has(DType::kFloat8) && kPaddleFloat8 == paddle::DataType::UINT8;
      Refuse(i, "dtype " + NameOf(allowed) + (stands_in ? " (uint8 in this Paddle)" : ""),
             phi::DataTypeToString(given));
    }
    call_.tensors[i].dtype = *dtype;
  }

  void CheckString(int i) const {
    const std::string_view given = arguments_[i].text;
    const auto starts_keywords = [](const Param& param) { return param.keyword_only; };
    // A keyword's default is the empty string.
    if (given.empty() && std::any_of(&op_.params[0], &op_.params[i] + 1, starts_keywords)) return;
    const auto check = [&](const std::vector<std::string>& choices, bool are_allowed) {
      if (choices.empty() || (std::count(choices.begin(), choices.end(), given) > 0) == are_allowed) return;
      std::vector<std::string> quoted;
      for (const std::string& choice : choices) quoted.push_back("'" + choice + "'");
      Refuse(i, (are_allowed ? "" : "anything but ") + Alternatives(quoted), "'" + std::string(given) + "'");
    };
    check(op_.params[i].choices, true);
    check(op_.params[i].refused_choices, false);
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
    call_.tensors[i].omitted_axes = omitted;
    for (int axis = 0; axis < omitted; ++axis) {
      if (const int symbol = param.axes[axis].symbol; symbol >= 0) call_.omitted.set(symbol);
    }

    Strided& layout = call_.tensors[i].layout;
    layout.rank = rank;
    int64_t dense_stride = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int own = axis - omitted;
      const bool exists = InRange(own, dims.size());
      layout.sizes[axis] = exists ? dims[own] : 1;
      layout.strides[axis] = !exists ? 0 : strides.size() == dims.size() ? strides[own] : dense_stride;
      dense_stride *= layout.sizes[axis];
    }
    for (int axis = 0; axis < rank; ++axis) SetSymbol(param.axes[axis], layout.sizes[axis], i);

    if (dense_stride == 0) {
      if (rank > 0 && *std::max_element(layout.sizes, layout.sizes + rank) > kLongestEmptyAxis)
        call_.oversized = i;
      return;
    }
    if (!tensor(i).initialized()) Refuse(i, "a tensor with data", "one without");
    places_[i] = &Unpinned(tensor(i).place());
    call_.tensors[i].data = const_cast<void*>(tensor(i).data());
    call_.tensors[i].on_gpu = IsGpu(*places_[i]);
    if (param.written) RequireContiguous(i, "it is written in place");
  }

  void RequireContiguous(int i, const char* reason) const {
    if (call_.tensors[i].layout.IsContiguous()) return;
    Refuse(i, std::string("a contiguous tensor, since ") + reason,
           "shape " + Text(tensor(i).dims()) + " with strides " + Text(tensor(i).strides()));
  }

  void CheckSizes(int i) const {
    const Param& param = op_.params[i];
    const int64_t* size = call_.tensors[i].layout.sizes;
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
    // A Boyer-Moore majority vote picks the call's place, so that the error names the tensor that differs.
    int votes = 0, majority = kUnset;
    for (int i = 0; i < count; ++i) {
      if (!SetsPlace(i)) continue;
      if (votes == 0) majority = i;
      votes += Same(*places_[i], *places_[majority]) ? 1 : -1;
    }
    call_.place = majority == kUnset ? PlaceOfEmptyCall() : *places_[majority];

    for (int i = 0; i < count; ++i) {
      if (!HasData(i)) continue;
      const phi::Place& place = *places_[i];
      const bool on_host = place.GetType() == phi::AllocationType::CPU;
      if (!on_host && op_.host_only) Refuse(i, "place cpu", Text(place));
      if (!on_host && !IsGpu(place)) Refuse(i, "a CPU or GPU tensor", "place " + Text(place));
      if (Same(place, call_.place)) continue;
      if (on_host && op_.params[i].may_stay_on_host) {
        RequireContiguous(i, "it stays on the CPU");
        continue;
      }
      const std::string peer = majority == kUnset ? "" : ", that of '" + op_.params[majority].name + "'";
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
  std::array<int, kMaxDTypeVariables> dtype_sources_;
};

}  // namespace

bool IsRequested(const Param& result, const Arguments& arguments) {
  const std::vector<size_t>& by = result.requested_by;
  return by.empty() || std::any_of(by.begin(), by.end(), [&](size_t i) {
           return arguments[i].integer != 0 || arguments[i].tensor;
         });
}

void RefuseOversized(const Declaration& op, const Arguments& arguments, int position) {
  throw ArgumentError(op.params[position].name,
                      "axes of at most " + std::to_string(kLongestEmptyAxis) + " in an empty tensor",
                      Text(arguments[position].tensor->dims()));
}

CheckedCall Check(const Declaration& op, const Arguments& arguments) {
  CheckedCall call;
  Checker(op, arguments, call).Run();
  return call;
}

}  // namespace fd
