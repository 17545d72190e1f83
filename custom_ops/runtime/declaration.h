// How an op is declared. The binding derives the registered op, the eager entry point and the argument
// checks from a declaration, and the Python signatures and the op reference are generated from it.
// Nothing here includes Paddle, which keeps op sources quick to compile.
#pragma once

#include <deque>
#include <functional>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/callbacks.h"
#include "runtime/device.h"
#include "runtime/dtype_set.h"
#include "runtime/errors.h"

namespace fd {

constexpr size_t kMaxParams = 64;
constexpr size_t kMaxSymbols = 64;
constexpr size_t kMaxOpBytes = 8192;

// The kinds of tensor come first, then those of attribute.
enum class Kind : uint8_t {
  kSpan,
  kRows,
  kCube,
  kTypedCube,
  kArray,
  kStridedView,
  kCell,
  kIgnored,
  kInt,
  kBool,
  kFloat,
  kString
};

// One axis of a declared shape: "B", "B+1", ">=B" or "1". Leading axes like "N?" may be left out, and
// are then 1; a result leaves them out too. A Span with several axes is read flat.
struct Axis {
  int symbol = -1;  // Index into Declaration::symbols, or -1 for a constant.
  int64_t offset = 0;
  bool at_least = false;
  bool omissible = false;
};

// An argument or a result, and the field of the op's struct that receives it.
struct Param {
  std::string name;
  std::string meaning;
  std::string shape;
  std::vector<Axis> axes;
  Kind kind = {};
  DTypeSet dtypes;
  size_t field = 0;
  bool written = false;
  bool optional = false;
  bool returned = false;
  bool may_stay_on_host = false;
  bool takes_any_strides = false;
  int64_t lowest = INT64_MIN;
  int64_t highest = INT64_MAX;
  bool keyword_only = false;
  // For a PerRow.
  bool takes_number = false;
  double number_when_none = 0;
  // For a PerRow or a float.
  bool (*accepts_number)(double) = nullptr;
  const char* accepted_numbers = nullptr;
  // For a string. Without choices it takes any.
  std::vector<std::string> choices, refused_choices;
  // For a result that exists only if one of these arguments is neither 0 nor None.
  std::vector<size_t> requested_by;
  // For a result whose dtype follows from the attributes.
  std::function<DType(const void* op)> choose_dtype;
  // For a result whose columns can be contiguous, in place of its rows: their stride, or 0.
  std::function<int64_t(const void* op)> column_stride;
  // For a result that is an argument under another name.
  std::string alias_of;

  bool is_tensor() const { return kind <= Kind::kIgnored; }
  bool takes_float() const { return kind == Kind::kFloat || (takes_number && dtypes.Has(DType::kFloat32)); }
};

// A size of a result that no argument's shape gives.
struct Extent {
  int symbol;
  std::function<int64_t(const void* op, const Device& device)> compute;
};

// One form of an op. The op's record in fastdeploy_ops/_upstream says which FastDeploy releases have it.
struct Declaration {
  std::string name;
  std::string label;
  std::string family;  // The folder that declares it.
  bool host_only = false;
  bool internal = false;
  std::string doc;
  std::string result_class;
  std::vector<std::string> symbols;
  std::vector<Param> params;
  std::vector<Param> results;
  std::vector<Extent> extents;
  std::vector<size_t> raised_flags;
  void (*construct)(void* op);
  void (*run)(const void* op, const Device& device);
  registered::Callbacks callbacks;

  std::string EntryName() const { return label.empty() ? name : name + "__" + label; }
  // Whether the registered op has an output that aliases the argument.
  bool IsAliased(const Param& param) const;

  // Throws if the declaration is past a limit of the binding.
  void CheckLimits() const;

  size_t PositionOf(const std::string& param_name) const;
  Param& Find(const std::string& param_name) { return params[PositionOf(param_name)]; }
  static Param& Put(std::vector<Param>& list, const Param& param);
  Param& MoveAfter(Param param, const char* name);
  std::vector<size_t> PositionsOf(const char* names);
  void Keep(const char* names);
  void Drop(const char* names);
  int Symbol(const std::string& symbol);
  Param Describe(Param field, const char* name, const char* shape, const char* meaning);
};

std::deque<Declaration>& Declarations();

// Splits a list such as "a, b" or "[B, V]".
std::vector<std::string> SplitList(std::string text);

template <typename T>
struct StridedView;  // See strided_view.h.

namespace detail {

template <typename T>
Param TensorField(Kind kind) {
  Param param;
  param.kind = kind;
  param.dtypes = DTypesOf<std::remove_const_t<T>>::kSet;
  param.written = !std::is_const_v<T>;
  param.may_stay_on_host = kind == Kind::kCell;
  return param;
}
template <typename T>
Param FieldOfType(const Span<T>&) {
  return TensorField<T>(Kind::kSpan);
}
template <typename T>
Param FieldOfType(const PerRow<T>& setting) {
  Param param = TensorField<const T>(Kind::kSpan);
  param.optional = param.takes_number = true;
  param.number_when_none = setting.number;
  return param;
}
template <typename T>
Param FieldOfType(const Rows<T>&) {
  return TensorField<T>(Kind::kRows);
}
template <typename T>
Param FieldOfType(const Cube<T>&) {
  return TensorField<T>(Kind::kCube);
}
template <typename T>
Param FieldOfType(const TypedCube<T>&) {
  return TensorField<T>(Kind::kTypedCube);
}
template <typename T>
Param FieldOfType(const Array<T>&) {
  return TensorField<T>(Kind::kArray);
}
template <typename T>
Param FieldOfType(const StridedView<T>&) {
  return TensorField<T>(Kind::kStridedView);
}
template <typename T>
Param FieldOfType(const Cell<T>&) {
  return TensorField<T>(Kind::kCell);
}
inline Param AttributeField(Kind kind) {
  Param param;
  param.kind = kind;
  return param;
}
inline Param FieldOfType(const int64_t&) { return AttributeField(Kind::kInt); }
inline Param FieldOfType(const bool&) { return AttributeField(Kind::kBool); }
inline Param FieldOfType(const float&) { return AttributeField(Kind::kFloat); }
// The text is on the host, and lasts until the call returns.
inline Param FieldOfType(const std::string_view&) { return AttributeField(Kind::kString); }

}  // namespace detail

// An Op is a struct of views and scalars with a method `void Run(const Device&) const`.
// A field's type gives the argument's dtype and whether it is written in place.
template <typename Op>
class Declare {
  static_assert(std::is_trivially_copyable_v<Op> && sizeof(Op) <= kMaxOpBytes);

 public:
  template <typename Site>
  Declare(Site, const char* family, const char* name) : op_(&Declarations().emplace_back()) {
    op_->name = name;
    op_->family = family;
    op_->callbacks = registered::CallbacksFor<Site>(*op_);
    op_->construct = [](void* op) { new (op) Op{}; };
    op_->run = [](const void* op, const Device& device) { static_cast<const Op*>(op)->Run(device); };
  }

  // Starts from a copy of another declaration of the same struct. Under a new name, it returns no argument
  // until it calls Returns.
  template <typename Site>
  Declare(Site, const Declare& base, const char* name, const char* label)
      : op_(&Declarations().emplace_back(*base.op_)) {
    if (op_->name != name) {
      for (Param& param : op_->params) param.returned = false;
    }
    op_->name = name;
    op_->label = label;
    op_->callbacks = registered::CallbacksFor<Site>(*op_);
  }

  Declare& Doc(const char* text) {
    op_->doc = text;
    return *this;
  }

  // The next argument, or a new meaning for one of that name. A tensor's `shape` reads like "[>=B, V]"; an
  // integer's is a symbol or empty. The first exact use of a symbol sets it, and all other uses are checked
  // against that.
  template <typename Field, typename Owner>
  Declare& Arg(const char* name, Field Owner::* field, const char* shape = "", const char* meaning = "") {
    last_ = &Declaration::Put(op_->params, op_->Describe(Locate<Field>(field), name, shape, meaning));
    return *this;
  }

  // Bounds the integer argument before it.
  Declare& Range(int64_t lowest, int64_t highest = INT64_MAX) {
    last_->lowest = lowest;
    last_->highest = highest;
    return *this;
  }

  // Limits the numbers that the PerRow or float before it takes.
  Declare& Requires(const char* description, bool (*accepts)(double)) {
    last_->accepted_numbers = description;
    last_->accepts_number = accepts;
    return *this;
  }

  // Limits the string before it to a list such as "none, cache_int8".
  Declare& OneOf(const char* choices) {
    last_->choices = SplitList(choices);
    return *this;
  }

  // Lets the string before it be anything but these.
  Declare& NoneOf(const char* choices) {
    last_->refused_choices = SplitList(choices);
    return *this;
  }

  // The argument before it and all later ones go by keyword, and default to None, 0, False or "".
  Declare& StartsKeywords() {
    last_->keyword_only = true;
    return *this;
  }

  // Lets a function add what several ops share.
  Declare& With(void (*declare)(Declare&)) {
    declare(*this);
    return *this;
  }

  // Moves the argument before it to follow `name`.
  Declare& After(const char* name) {
    last_ = &op_->MoveAfter(*last_, name);
    return *this;
  }

  // Puts the argument before it where `name` was.
  Declare& InPlaceOf(const char* name) { return After(name).Without(name); }

  // Lets the tensor argument before it be None.
  Declare& OrNone() {
    last_->optional = true;
    return *this;
  }

  // Lets the Span before it be on the CPU in a GPU call. Only Device::Read and Uploaded may touch it.
  Declare& OrOnHost() {
    last_->may_stay_on_host = true;
    return *this;
  }

  // Lets the last axis of the StridedView before it have gaps too.
  Declare& WithAnyStrides() {
    last_->takes_any_strides = true;
    return *this;
  }

  // The next argument: a tensor that is neither read nor checked.
  Declare& Ignores(const char* name) {
    Param param;
    param.kind = Kind::kIgnored;
    last_ = &Declaration::Put(op_->params, op_->Describe(param, name, "", "Not read."));
    return *this;
  }

  // An eager call returns this argument, or with no name all that it writes, in place of None.
  Declare& Returns(const char* name = nullptr) {
    for (Param& param : op_->params) param.returned = name ? param.name == name : param.written;
    return *this;
  }

  Declare& HostOnly() {
    op_->host_only = true;
    return *this;
  }

  // Only the package calls the op. Its function goes to _ops/internal.py, and no page lists it.
  Declare& Internal() {
    op_->internal = true;
    return *this;
  }

  // The whole argument list of a form, by name.
  Declare& Takes(const char* names) {
    op_->Keep(names);
    return *this;
  }

  Declare& Without(const char* names) {
    op_->Drop(names);
    return *this;
  }

  // Sets a flag of the struct that no argument reaches.
  template <typename Owner>
  Declare& Sets(bool Owner::* flag) {
    op_->raised_flags.push_back(Locate<bool>(flag).field);
    return *this;
  }

  // Sets `symbol` from a method, once the arguments are bound.
  template <typename Owner>
  Declare& Size(const char* symbol, int64_t (Owner::*method)(const Device&) const) {
    op_->extents.push_back({op_->Symbol(symbol), [method](const void* op, const Device& device) {
                              return (static_cast<const Op*>(op)->*method)(device);
                            }});
    return *this;
  }

  // The next result, or a new meaning for one of that name: an uninitialised tensor that Run must fill.
  template <typename Field, typename Owner>
  Declare& Result(const char* name, Field Owner::* field, const char* shape, const char* meaning = "") {
    Declaration::Put(op_->results, op_->Describe(Locate<Field>(field), name, shape, meaning));
    return *this;
  }

  // The next result is that argument itself.
  Declare& ResultFrom(const char* argument, const char* name, const char* meaning) {
    Param result = op_->Find(argument);
    result.alias_of = argument;
    result.name = name;
    result.meaning = meaning;
    Declaration::Put(op_->results, result);
    return *this;
  }

  // Unless the method gives 0, the result before it has contiguous columns, which are that far apart.
  template <typename Owner>
  Declare& ColumnStrideFrom(int64_t (Owner::*method)() const) {
    op_->results.back().column_stride = [method](const void* op) {
      return (static_cast<const Op*>(op)->*method)();
    };
    return *this;
  }

  // The result before it is None unless one of these integers, flags or optional tensors is set.
  Declare& RequestedBy(const char* names) {
    op_->results.back().requested_by = op_->PositionsOf(names);
    return *this;
  }

  // The method picks the dtype of the result before it, among those of its DTypeVariable. It also runs while
  // a static graph is built, so it may read only attributes and the views' `dtype` and `given`.
  template <typename Owner>
  Declare& DTypeFrom(DType (Owner::*method)() const) {
    op_->results.back().choose_dtype = [method](const void* op) {
      return (static_cast<const Op*>(op)->*method)();
    };
    return *this;
  }

  // The results come as a named tuple of this class.
  Declare& ResultsAs(const char* class_name) {
    op_->result_class = class_name;
    return *this;
  }

 private:
  template <typename Field>
  static Param Locate(Field Op::* field) {
    const Op probe{};
    Param param = detail::FieldOfType(probe.*field);
    param.field = reinterpret_cast<const char*>(&(probe.*field)) - reinterpret_cast<const char*>(&probe);
    return param;
  }

  Declaration* op_;
  Param* last_ = nullptr;
};

}  // namespace fd

// Declares the op `name`, implemented by the struct `Op`. Paddle knows it as `fdops_<name>`. The build
// defines FD_FAMILY, and the empty lambda gives each declaration a type of its own.
#define PD_BUILD_STATIC_OP(name, Op) \
  [[maybe_unused]] const auto declared_##name = ::fd::Declare<Op>([] {}, FD_FAMILY, #name)

// Declares another op on the struct of `base`, starting from its arguments.
#define FD_BUILD_OP_LIKE(name, base)            \
  [[maybe_unused]] const auto declared_##name = \
      std::decay_t<decltype(declared_##base)>([] {}, declared_##base, #name, "")

// Declares the form that `name` has in another FastDeploy release, starting from its first form.
#define FD_BUILD_FORM(name, label)                        \
  [[maybe_unused]] const auto declared_##name##_##label = \
      std::decay_t<decltype(declared_##name)>([] {}, declared_##name, #name, #label)

// Declares a form of `name`, starting from its form `base`.
#define FD_BUILD_FORM_LIKE(name, label, base)             \
  [[maybe_unused]] const auto declared_##name##_##label = \
      std::decay_t<decltype(declared_##name)>([] {}, declared_##name##_##base, #name, #label)
