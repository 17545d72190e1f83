// The Python module: an eager entry point for each op, which skips Paddle's dispatch, and `describe()`.
#include "binding/call.h"
#include "binding/registered.h"
#include "runtime/array_kernel.h"
#include "runtime/block_swap.h"
#include "runtime/deferred_fault.h"
#include "runtime/host.h"
#include "runtime/lazy_kernels.h"
#include "runtime/shared_memory.h"
#include "runtime/transfers.h"

// With CUDA, Paddle 3.3's pybind.h adds casters for ATen, whose headers need cuBLAS. The tensor's own header
// has been included above, so hiding the macro cannot change its layout.
#pragma push_macro("PADDLE_WITH_CUDA")
#undef PADDLE_WITH_CUDA
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/utils/pybind.h"
#pragma pop_macro("PADDLE_WITH_CUDA")

namespace fd {

// A registered op runs without the interpreter lock already.
ReleasedInterpreter::ReleasedInterpreter()
    : thread_state_(PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}

ReleasedInterpreter::~ReleasedInterpreter() noexcept(false) {
  if (thread_state_) PyEval_RestoreThread(static_cast<PyThreadState*>(thread_state_));
}

void HandleSignals() {
  if (PyGILState_Check() && PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void LoadPart(std::string_view part) {
  const py::gil_scoped_acquire interpreter;
  py::module_::import("fastdeploy_ops._library").attr("load_parts")(std::string(part));
}

namespace {

[[noreturn]] void RefuseType(const Declaration& op, const Param& param, const char* expected, PyObject* got) {
  throw py::type_error(op.name + ": " + ArgumentError(param.name, expected, Py_TYPE(got)->tp_name).what());
}

int64_t ToInteger(const Declaration& op, const Param& param, PyObject* object) {
  auto number = py::reinterpret_borrow<py::object>(object);
  // NumPy scalars and one-element tensors or arrays.
  if (!PyLong_Check(object) && py::hasattr(number, "item")) {
    number = py::reinterpret_steal<py::object>(PyObject_CallMethod(object, "item", nullptr));
  }
  const int64_t value = number ? PyLong_AsLongLong(number.ptr()) : -1;
  if (value == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    RefuseType(op, param, param.kind == Kind::kBool ? "a bool" : "an integer that fits 64 bits", object);
  }
  return value;
}

float ToFloat(const Declaration& op, const Param& param, PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value != -1 || !PyErr_Occurred()) return value;
  PyErr_Clear();
  RefuseType(op, param, "a number", object);
}

std::string_view ToText(const Declaration& op, const Param& param, PyObject* object) {
  Py_ssize_t size;
  if (const char* text = PyUnicode_AsUTF8AndSize(object, &size)) return {text, static_cast<size_t>(size)};
  PyErr_Clear();
  RefuseType(op, param, "a string", object);
}

Argument ToNumber(const Declaration& op, const Param& param, PyObject* object) {
  Argument number{nullptr, static_cast<int64_t>(param.number_when_none),
                  static_cast<float>(param.number_when_none)};
  if (object == Py_None) return number;
  if (param.takes_float()) {
    number.real = PyFloat_AsDouble(object);
  } else {
    number.integer = PyLong_AsLongLong(object);
  }
  if (!PyErr_Occurred()) return number;
  PyErr_Clear();
  RefuseType(op, param,
             param.takes_float() ? "a paddle.Tensor, a number or None"
                                 : "a paddle.Tensor, an integer that fits 64 bits or None",
             object);
}

Arguments ToArguments(const Declaration& op, PyObject* const* objects, size_t count) {
  if (count != op.params.size()) {
    throw py::type_error(op.name + ": expected " + std::to_string(op.params.size()) + " arguments, got " +
                         std::to_string(count));
  }
  Arguments arguments;
  for (size_t i = 0; i < count; ++i) {
    const Param& param = op.params[i];
    if (param.kind == Kind::kFloat) {
      arguments[i].real = ToFloat(op, param, objects[i]);
    } else if (param.kind == Kind::kString) {
      arguments[i].text = ToText(op, param, objects[i]);
    } else if (!param.is_tensor()) {
      arguments[i].integer = ToInteger(op, param, objects[i]);
    } else if (paddle::pybind::PyCheckTensor(objects[i])) {
      arguments[i].tensor = &reinterpret_cast<paddle::pybind::TensorObject*>(objects[i])->tensor;
    } else if (param.takes_number) {
      arguments[i] = ToNumber(op, param, objects[i]);
    } else if (!param.optional || objects[i] != Py_None) {
      RefuseType(op, param, "a paddle.Tensor", objects[i]);
    }
  }
  return arguments;
}

// None, one tensor or a list, as FastDeploy's eager ops return.
PyObject* ToPython(const Declaration& op, PyObject* const* objects,
                   const std::vector<paddle::Tensor>& results) {
  py::list list;
  for (const paddle::Tensor& result : results) {
    list.append(result.defined() ? py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(result))
                                 : py::none());
  }
  for (size_t i = 0; i < op.params.size(); ++i) {
    if (op.params[i].returned) list.append(py::handle(objects[i]));
  }
  if (list.empty()) Py_RETURN_NONE;
  return (list.size() == 1 ? py::object(list[0]) : list).release().ptr();
}

// A bare CPython function, since pybind11's dispatch would be a visible part of a call.
template <Results kKept>
PyObject* CallEagerly(PyObject* index, PyObject* const* objects, Py_ssize_t count) {
  const Declaration& op = Declarations()[PyLong_AsSize_t(index)];
  try {
    // A step that replays a graph calls no attention, but it does call some op.
    RaiseDeferredFault();
    return ToPython(op, objects, Call(op, ToArguments(op, objects, count), kKept));
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <Results kKept>
void AddFunction(const py::module_& module, size_t index) {
  static std::deque<PyMethodDef> methods;
  const Declaration& op = Declarations()[index];
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(&CallEagerly<kKept>));
  methods.push_back({op.name.c_str(), function, METH_FASTCALL, nullptr});
  module.attr(op.EntryName().c_str()) =
      py::reinterpret_steal<py::object>(PyCFunction_New(&methods.back(), py::int_(index).ptr()));
}

py::list Describe(const Declaration& op, const std::vector<Param>& params) {
  using py::literals::operator""_a;
  constexpr const char* kKinds[] = {"vector", "matrix",  "cube", "cube", "array", "array",
                                    "cell",   "ignored", "int",  "bool", "float", "str"};
  py::list described;
  for (const Param& param : params) {
    const std::string dtype = param.kind == Kind::kIgnored ? "any tensor" : NameOf(param.dtypes);
    const char* number = !param.takes_number ? "" : param.takes_float() ? "float" : "int";
    py::list choices, requested_by;
    for (const std::string& choice : param.choices) choices.append(choice);
    for (const size_t i : param.requested_by) requested_by.append(op.params[i].name);
    described.append(py::dict(
        "name"_a = param.name, "kind"_a = kKinds[static_cast<int>(param.kind)],
        "dtype"_a = param.is_tensor() ? dtype : "", "may_stay_on_host"_a = param.may_stay_on_host,
        "shape"_a = param.shape, "meaning"_a = param.meaning, "written"_a = param.written,
        "optional"_a = param.optional, "returned"_a = param.returned, "aliased"_a = op.IsAliased(param),
        "keyword_only"_a = param.keyword_only, "number_when_none"_a = param.number_when_none,
        "number"_a = number, "dtype_variable"_a = param.dtypes.variable, "choices"_a = choices,
        "requested_by"_a = requested_by, "has_strides"_a = bool(param.column_stride)));
  }
  return described;
}

// Adds the ops that have been declared since the last call. The entry points in `without_results` are for
// callers who read only what an op writes in place.
void AddNewOps(const py::module_& module) {
  static size_t added = 0;
  for (; added < Declarations().size(); ++added) {
    RegisterWithPaddle(Declarations()[added]);
    AddFunction<Results::kReturned>(module, added);
    AddFunction<Results::kDiscarded>(module.attr("without_results"), added);
  }
}

py::list DescribeOpsFrom(size_t first) {
  using py::literals::operator""_a;
  py::list described;
  for (size_t index = first; index < Declarations().size(); ++index) {
    const Declaration& op = Declarations()[index];
    described.append(py::dict("name"_a = op.name, "entry"_a = op.EntryName(), "family"_a = op.family,
                              "host_only"_a = op.host_only, "internal"_a = op.internal,
                              "registered_name"_a = RegisteredName(op), "doc"_a = op.doc,
                              "result_class"_a = op.result_class, "params"_a = Describe(op, op.params),
                              "results"_a = Describe(op, op.results)));
  }
  return described;
}

bool IsCapturing(const paddle::Tensor& tensor) {
  bool is_capturing;
  OnDeviceOf(tensor, [&](const Device& device) { is_capturing = device.IsCapturing(); });
  return is_capturing;
}

size_t BytesOf(const paddle::Tensor& tensor) { return tensor.numel() * phi::SizeOf(tensor.dtype()); }

// The package's own classes use these, on contiguous tensors.
void AddTransfers(py::module_& module) {
  module.def("upload", [](const paddle::Tensor& to, size_t offset, const py::bytes& bytes) {
    const std::string_view from(PyBytes_AS_STRING(bytes.ptr()), PyBytes_GET_SIZE(bytes.ptr()));
    if (offset > BytesOf(to) || from.size() > BytesOf(to) - offset)
      throw std::out_of_range("upload: the bytes pass the tensor's end");
    char* const start = static_cast<char*>(const_cast<void*>(to.data())) + offset;
    OnDeviceOf(to, [&](const Device& device) { Upload(device, start, from.data(), from.size()); });
  });
  module.def("free_gpu_bytes", [](const paddle::Tensor& beside) {
    size_t bytes;
    OnDeviceOf(beside, [&](const Device& device) { bytes = FreeGpuBytes(device); });
    return bytes;
  });
  module.def("swap_blocks", [](const py::list& caches, const std::vector<uintptr_t>& host_addresses,
                               const py::bytes& pairs, bool to_host) {
    std::vector<SwappedCache> layers;
    const auto tensor = [&](size_t i) -> const paddle::Tensor& {
      return reinterpret_cast<paddle::pybind::TensorObject*>(caches[i].ptr())->tensor;
    };
    for (size_t i = 0; i < caches.size(); ++i) {
      layers.push_back({static_cast<char*>(const_cast<void*>(tensor(i).data())),
                        reinterpret_cast<char*>(host_addresses.at(i)),
                        static_cast<int64_t>(BytesOf(tensor(i))) / tensor(i).dims()[0]});
    }
    const Span<const BlockPair> blocks{reinterpret_cast<const BlockPair*>(PyBytes_AS_STRING(pairs.ptr())),
                                       PyBytes_GET_SIZE(pairs.ptr()) / int64_t{sizeof(BlockPair)}};
    OnDeviceOf(tensor(0), [&](const Device& device) { SwapBlocks(device, layers, blocks, to_host); });
  });
  py::class_<Download>(module, "Download", py::module_local())
      .def(py::init())
      .def("start",
           [](Download& download, const paddle::Tensor& from) {
             const auto* const words = static_cast<const uint32_t*>(from.data());
             OnDeviceOf(from,
                        [&](const Device& device) { download.Start(device, words, BytesOf(from) / 4); });
           })
      .def("wait", [](const Download& download) {
        const Span<const uint32_t> words = download.Wait();
        return py::bytes(reinterpret_cast<const char*>(words.data), 4 * words.size);
      });
}

// Gives Paddle one given piece of memory, which lasts until its last tensor is gone.
class Lender final : public phi::Allocator {
 public:
  Lender(std::shared_ptr<void> memory, const phi::Place& place) : memory_(std::move(memory)), place_(place) {}

  AllocationPtr Allocate(size_t bytes) override {
    return {new phi::Allocation(memory_.get(), bytes, place_),
            [memory = memory_](phi::Allocation* allocation) { delete allocation; }};
  }

 private:
  std::shared_ptr<void> memory_;
  phi::Place place_;
};

using Shape = std::vector<int64_t>;

// The result has the dtype and the place of `like`.
paddle::Tensor TensorOn(std::shared_ptr<void> memory, const paddle::Tensor& like, const Shape& shape) {
  paddle::Tensor tensor = paddle::experimental::empty(Shape{0}, like.dtype(), like.place());
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  dense.clear();
  dense.Resize(common::make_ddim(shape));
  Lender lender(std::move(memory), like.place());
  dense.AllocateFrom(&lender, like.dtype());
  return tensor;
}

// The ops in fastdeploy_ops/_host_ops check the arguments of these.
void AddSharedMemory(py::module_& module) {
  module.def("map_file", [](const paddle::Tensor& like, const Shape& shape, int descriptor, size_t offset) {
    const size_t bytes = common::product(common::make_ddim(shape)) * phi::SizeOf(like.dtype());
    return TensorOn(MapFile(descriptor, offset, bytes), like, shape);
  });
  module.def("alias_memory",
             [](const paddle::Tensor& like, const Shape& shape, const paddle::Tensor& source) {
               return TensorOn({source.impl(), const_cast<void*>(source.data())}, like, shape);
             });
  module.def("export_gpu_memory", [](const paddle::Tensor& tensor) {
    std::string exported;
    OnDeviceOf(tensor, [&](const Device& device) { exported = ExportGpuMemory(device, tensor.data()); });
    return py::bytes(exported);
  });
  module.def("import_gpu_memory",
             [](const paddle::Tensor& like, const Shape& shape, const py::bytes& exported) {
               std::shared_ptr<void> memory;
               OnDeviceOf(like, [&](const Device&) { memory = ImportGpuMemory(exported); });
               return TensorOn(std::move(memory), like, shape);
             });
  module.def("allocate_pinned", [](size_t bytes, unsigned flags) {
    const ReleasedInterpreter released;
    return reinterpret_cast<uintptr_t>(AllocatePinned(bytes, flags));
  });
  module.def("free_pinned", [](uintptr_t address) { FreePinned(reinterpret_cast<void*>(address)); });
}

// A view is None, a number, or (a tensor or a number, offset, sizes, strides). Returns its tensor, if any.
const paddle::Tensor* ToView(py::handle given, View& view) {
  if (given.is_none()) return nullptr;
  view.given = true;
  if (!py::isinstance<py::tuple>(given)) return view.constant = given.cast<float>(), nullptr;
  const auto [source, offset, sizes, strides] =
      given.cast<std::tuple<py::handle, int64_t, py::tuple, py::tuple>>();
  FD_EXPECT(sizes.size() <= kMaxRank && strides.size() == sizes.size());
  view.rank = sizes.size();
  int64_t lowest = offset, highest = offset;
  for (int axis = 0; axis < view.rank; ++axis) {
    view.sizes[axis] = sizes[axis].cast<int64_t>();
    view.strides[axis] = strides[axis].cast<int64_t>();
    (view.strides[axis] < 0 ? lowest : highest) += (view.sizes[axis] - 1) * view.strides[axis];
  }
  if (!paddle::pybind::PyCheckTensor(source.ptr()))
    return view.constant = source.cast<double>() + offset, nullptr;

  const paddle::Tensor& tensor = reinterpret_cast<paddle::pybind::TensorObject*>(source.ptr())->tensor;
  const auto dtype = FromPaddle(
      tensor.dtype(), DTypesOf<DTypeVariable<0, bool, int32_t, int64_t, float, Half, BFloat16>>::kSet);
  FD_EXPECT(dtype.has_value());
  view.dtype = *dtype;
  if (view.Elements() == 0) return nullptr;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.dims().size(); ++axis)
    last += (tensor.dims()[axis] - 1) * tensor.strides()[axis];
  FD_EXPECT(tensor.numel() > 0 && lowest >= 0 && highest <= last);
  view.data = static_cast<char*>(const_cast<void*>(tensor.data())) + offset * SizeOf(view.dtype);
  return &tensor;
}

// A tensor that shares the memory of a view, which is not empty. Paddle's own `as_strided` depends on a flag.
paddle::Tensor TensorOfView(const py::tuple& given) {
  View view{};
  const paddle::Tensor* const source = ToView(given, view);
  FD_EXPECT(source != nullptr);
  int64_t spanned = 1;
  for (int axis = 0; axis < view.rank; ++axis) {
    FD_EXPECT(view.strides[axis] >= 0);
    spanned += (view.sizes[axis] - 1) * view.strides[axis];
  }
  paddle::Tensor tensor = TensorOn({source->impl(), view.data}, *source, {spanned});
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  dense.Resize(common::DDim(view.sizes, view.rank));
  dense.set_strides(common::DDim(view.strides, view.rank));
  return tensor;
}

void RunMapReduce(const py::tuple& views, const py::tuple& numbers) {
  FD_EXPECT(views.size() <= ArrayCall::kMostViews && numbers.size() <= ArrayCall::kMostNumbers);
  ArrayCall call;
  const paddle::Tensor* const result = ToView(views[0], call.views[0]);
  if (!result) return;
  for (size_t i = 1; i < views.size(); ++i) {
    const paddle::Tensor* const tensor = ToView(views[i], call.views[i]);
    FD_EXPECT(!tensor || tensor->place() == result->place());
  }
  for (size_t i = 0; i < numbers.size(); ++i) call.numbers[i] = numbers[i].cast<double>();
  OnDeviceOf(*result, [&](const Device& device) { RunLazyKernels("arrays", device, call); });
}

}  // namespace
}  // namespace fd

PYBIND11_MODULE(fastdeploy_ops_native, module) {
  module.def_submodule("without_results");
  module.def("add_new_ops", [module] { fd::AddNewOps(module); });
  module.def("describe", fd::DescribeOpsFrom);
  module.def("thread_limit", fd::ThreadLimit);
  module.def("share_threads_with_paddle", fd::ShareThreadsWithPaddle);
  // `os.environ.get` takes a microsecond for a variable that is not set, and a sampler's call reads several.
  module.def("getenv",
             [](const char* name) { return py::bytes(std::getenv(name) ? std::getenv(name) : ""); });
  module.def("is_capturing", fd::IsCapturing);
  module.def("pause_faults", fd::PauseFaults);
  module.def("resume_faults", fd::ResumeFaults);
  fd::AddTransfers(module);
  fd::AddSharedMemory(module);
  module.def("map_reduce", fd::RunMapReduce);
  module.def("tensor_of_view", fd::TensorOfView);
  module.def("impose_gpu_traits", [](int multiprocessors, int shared_per_block, int shared_per_sm,
                                     bool has_clusters) {
    fd::ImposeGpuTraits(fd::GpuTraits{multiprocessors, shared_per_block, shared_per_sm, has_clusters});
  });
  module.def("restore_gpu_traits", [] { fd::ImposeGpuTraits(std::nullopt); });
}
