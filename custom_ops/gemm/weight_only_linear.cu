// A linear layer on int8 or int4 weights.
#include "gemm/arguments.h"
#include "runtime/contiguous.h"

namespace fd {
namespace {

struct WeightOnlyLinear : WeightArguments {
  Array<const AnyHalf> x;
  Span<const AnyHalf> bias;
  Array<AnyHalf> out;

  GemmJob CheckedJob() const {
    const PackedWeight weight = CheckedWeight("weight", "weight_scale");
    const int64_t rows = x.sizes[0] * x.sizes[1] * x.sizes[2];
    if (rows > kMaxGemmSize) throw ArgumentError("x", "at most 2^30 rows", std::to_string(rows));
    return {{reinterpret_cast<const AnyFloat*>(x.data), rows, weight.k, weight.k, x.dtype},
            weight,
            {reinterpret_cast<const AnyFloat*>(bias.data), bias.size, x.dtype, bias.given},
            {reinterpret_cast<AnyFloat*>(out.data), rows, weight.n, weight.n, x.dtype}};
  }

  // Only a view that starts inside another tensor can need the copy.
  template <typename T>
  static void Align(const Device& device, const T*& data, int64_t size, DType dtype) {
    if (!StartsAligned(data))
      data = static_cast<const T*>(ContiguousCopy(device, data, {1, {size}, {1}}, dtype));
  }

  void Run(const Device& device) const {
    GemmJob job = CheckedJob();
    if (job.x.count == 0) return;
#ifdef __CUDACC__
    if (device.is_gpu()) {
      PackedWeight& weight = job.weight;
      Align(device, job.x.data, job.x.count * weight.k, x.dtype);
      Align(device, weight.codes, codes.sizes[0] * weight.k, DType::kInt8);
      if (weight.has_groups) Align(device, weight.scales.data, weight.groups() * weight.n, x.dtype);
      return DispatchFormat(weight.bits, [&](auto format) { GemmOnGpu<decltype(format)>(device, job); });
    }
#endif
    GemmOnHost(job);
  }
};

PD_BUILD_STATIC_OP(weight_only_linear, WeightOnlyLinear)
    .Internal()
    .Doc("Multiply rows by a weight in Paddle's packed layout, and add the bias.")
    .Arg("x", &WeightOnlyLinear::x, "[A?, B?, M?, K]")
    .Arg("weight", &WeightOnlyLinear::codes, "[P, K]", "P is N for int8, and N / 2 for int4.")
    .Arg("weight_scale", &WeightOnlyLinear::scales, "[G?, N]")
    .Arg("bias", &WeightOnlyLinear::bias, "[N]")
    .OrNone()
    .Arg("weight_dtype", &WeightOnlyLinear::format)
    .OneOf("int8, int4")
    .Arg("group_size", &WeightOnlyLinear::group_size)
    .Result("out", &WeightOnlyLinear::out, "[A?, B?, M?, N]");

}  // namespace
}  // namespace fd
