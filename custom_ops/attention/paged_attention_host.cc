// Paged attention on the CPU. Query rows lie across the vector lanes, so keys and values are read as they
// are stored, one number at a time, and the softmax needs no sums across lanes.
#pragma GCC optimize("no-trapping-math")

#include "runtime/host.h"

#include <vector>

#include "attention/paged_attention.h"
#include "kv_cache/restore.h"
#include "primitives/exponential.h"

namespace fd {
namespace {

constexpr int kChunkTokens = 64, kPadding = 8;

// Tokens of one block as float32. Both sizes can be read up to a multiple of kPadding.
struct Chunk {
  const float *keys, *values;
  int count;
};

class ChunkReader {
 public:
  ChunkReader(const AttentionJob& job, const HeadWork& work)
      : job_(job),
        work_(work),
        size_(job.head_size()),
        width_(CeilDiv(Max(size_, job.value_size), kPadding) * kPadding) {}

  int64_t width() const { return width_; }

  FD_HD Chunk Read(const PagedHead& head, bool is_int4, int first, int end) {
    const int most = Min(kChunkTokens, 1 << head.shift), count = Min(end - first, most - first % most);
    const int64_t row = head.RowOf(first);
    const bool is_plain = !is_int4 && job_.format == CacheFormat::kPlain;
    // Whole tiles of keys are read, so a chunk that starts inside a block could end past the pool.
    if (row >= 0 && is_plain && first % kPadding == 0 && job_.keys.dtype == DType::kFloat32 &&
        size_ == width_ && !job_.is_ragged()) {
      return {job_.keys.Flat<const float>()[row].data, job_.values.Flat<const float>()[row].data, count};
    }
    buffer_.resize(2 * kChunkTokens * width_);
    if (job_.format != CacheFormat::kPlain) {
      DispatchFloat(job_.keys.dtype,
                    [&](auto zero) { Restore<decltype(zero)>(head.head_in_block, row, count); });
    } else if (row < 0) {
      std::fill(buffer_.begin(), buffer_.end(), 0.0f);
    } else if (job_.keys.dtype == DType::kFloat16) {
      Widen<Half>(is_int4, row, count);
    } else if (job_.keys.dtype == DType::kBFloat16) {
      Widen<BFloat16>(is_int4, row, count);
    } else {
      Widen<float>(is_int4, row, count);
    }
    return {&buffer_[0], &buffer_[job_.is_latent ? 0 : kChunkTokens * width_], count};
  }

 private:
  template <typename T>
  void Restore(int head, int64_t first_row, int count) {
    RestoreTokens<T>(job_.format, job_.keys.data, job_.key_side, false, head, first_row, count, &buffer_[0]);
    RestoreTokens<T>(job_.format, job_.values.data, job_.value_side, true, head, first_row, count,
                     &buffer_[kChunkTokens * width_]);
  }

  template <typename T>
  FD_HD void Widen(bool is_int4, int64_t first_row, int count) {
    for (int side = 0; side < (job_.is_latent ? 1 : 2); ++side) {
      for (int64_t row = first_row; row < first_row + count; ++row) {
        float* __restrict to = &buffer_[(side * kChunkTokens + row - first_row) * width_];
        if (!is_int4) {
          const T* from = job_.RowIn<T>(side ? job_.values : job_.keys, work_, row);
          for (int64_t size = side ? job_.value_size : size_, i = 0; i < size; ++i) to[i] = ToFloat(from[i]);
          continue;
        }
        for (int64_t first = 0; first < size_; first += kGroupChannels) {
          const int64_t group = (side * size_ + first) / kGroupChannels;
          DequantizeGroup(job_.CodesOf(row, group), job_.RangeOf<const T>(row, group), to + first);
        }
      }
    }
  }

  // Eight neighbouring channels have the same bits of eight neighbouring words.
  template <typename T>
  static FD_HD void DequantizeGroup(const uint16_t* codes, const T* range, float* to) {
    typedef uint16_t Words __attribute__((vector_size(16)));
    using Eight = Lanes<8>;
    const float scale = ToFloat(range[0]), low = ToFloat(range[1]);
#pragma GCC unroll 8
    for (int first = 0; first < kGroupChannels; first += 8) {
      Words words;
      memcpy(&words, codes + CodeWord(first), sizeof(words));
      const Eight::Ints code = __builtin_convertvector(words, Eight::Ints) >> CodeShift(first) & kLargestCode;
      const Eight::Floats numbers = __builtin_convertvector(code, Eight::Floats) * scale + low;
      memcpy(to + first, &numbers, sizeof(numbers));
    }
    for (int i = 0; i < kGroupChannels; ++i) to[i] = ToFloat(FromFloat<T>(to[i]));
  }

  const AttentionJob& job_;
  const HeadWork& work_;
  const int64_t size_, width_;
  std::vector<float> buffer_;
};

// Up to kLanes * kVectors rows of one head.
template <int kLanes, int kVectors>
class QueryTile {
  using Floats = typename Lanes<kLanes>::Floats;
  using Bits = typename Lanes<kLanes>::Bits;
  struct alignas(4 * kLanes) Line {
    Floats parts[kVectors];
  };

 public:
  static constexpr int kRows = kLanes * kVectors;

  FD_HD QueryTile(const AttentionJob& job, const HeadWork& work, int first_row)
      : job_(job),
        work_(work),
        first_row_(first_row),
        rows_(Min(work.rows - first_row, kRows)),
        reader_(job, work),
        queries_(reader_.width()),
        outputs_(reader_.width()) {}

  FD_HD void Run() {
    DispatchFloat(job_.q.dtype, [&](auto zero) { Load<decltype(zero)>(); });
    for (const bool is_int4 : {true, false}) {
      const PagedHead& head = is_int4 ? work_.int4_part : work_.paged;
      const auto [begin, end] = is_int4 ? KeyRange{0, head.length} : reach_.any;
      for (int first = begin; first < end;) {
        const Chunk chunk = reader_.Read(head, is_int4, first, end);
        Multiply<false>(chunk.keys, reader_.width(), 1, chunk.count, job_.head_size(), queries_.data(),
                        scores_);
        if (!is_int4 && !reach_.every.Holds(first, chunk.count)) Mask(first, chunk.count);
        UpdateOnlineSoftmax(chunk.count);
        Multiply<true>(chunk.values, 1, reader_.width(), job_.value_size, chunk.count, scores_,
                       outputs_.data());
        first += chunk.count;
      }
    }
    DispatchFloat(job_.q.dtype, [&](auto zero) { Store<decltype(zero)>(); });
  }

 private:
  static FD_HD float& At(Line& line, int row) { return reinterpret_cast<float*>(&line)[row]; }

  template <typename T>
  void Load() {
    for (int row = 0; row < kRows; ++row) At(largest_, row) = kNoScore;
    reach_ = job_.visibility.ReachOf(work_, first_row_);
    for (int row = 0; row < rows_; ++row) {
      reach_.Add(job_.visibility.ReachOf(work_, first_row_ + row));
      // The sink is the softmax's first logit.
      const float sink = job_.SinkOf<T>(work_, first_row_ + row);
      At(largest_, row) = Max(kNoScore, sink);
      At(sums_, row) = sink > kNoScore;
      const T* query = job_.QueryOf<T>(work_, first_row_ + row);
      for (int64_t i = 0; i < job_.head_size(); ++i) At(queries_[i], row) = ToFloat(query[i]) * job_.scale;
    }
  }

  template <typename T>
  void Store() {
    for (int row = 0; row < rows_; ++row) {
      T* out = job_.out.As<T>().data + job_.OutputOf(work_, first_row_ + row) * job_.value_size;
      const float inverse = InverseOfSum(At(sums_, row));
      for (int64_t i = 0; i < job_.value_size; ++i) out[i] = FromFloat<T>(At(outputs_[i], row) * inverse);
    }
  }

  // to[i] gets the sum over j of numbers[i * i_step + j * j_step] * lines[j]. With kAdds, the sum is added to
  // the rescaled to[i].
  template <bool kAdds>
  FD_HD void Multiply(const float* numbers, int64_t i_step, int64_t j_step, int64_t count, int64_t terms,
                      const Line* lines, Line* to) const {
    constexpr int kAtOnce = kVectors == 1 ? kPadding : 4;
    for (int64_t first = 0; first < count; first += kAtOnce) {
      Floats sums[kAtOnce][kVectors];
#pragma GCC unroll 16
      for (int n = 0; n < kAtOnce * kVectors; ++n) {
        const int i = n / kVectors, v = n % kVectors;
        sums[i][v] = kAdds ? to[first + i].parts[v] * decay_.parts[v] : Floats{};
      }
      for (int64_t j = 0; j < terms; ++j) {
#pragma GCC unroll 16
        for (int n = 0; n < kAtOnce * kVectors; ++n) {
          const int i = n / kVectors, v = n % kVectors;
          sums[i][v] += numbers[(first + i) * i_step + j * j_step] * lines[j].parts[v];
        }
      }
#pragma GCC unroll 16
      for (int n = 0; n < kAtOnce * kVectors; ++n) {
        to[first + n / kVectors].parts[n % kVectors] = sums[n / kVectors][n % kVectors];
      }
    }
  }

  FD_HD void Mask(int first, int count) {
    for (int row = 0; row < rows_; ++row) {
      uint64_t hidden = ~job_.visibility.BitsOf(work_, first_row_ + row, first) & KeyRange::LowBits(count);
      for (; hidden != 0; hidden &= hidden - 1) At(scores_[__builtin_ctzll(hidden)], row) = -INFINITY;
    }
  }

  // The online softmax: raises the running maximum, rescales the sums, and turns the scores into weights.
  FD_HD void UpdateOnlineSoftmax(int count) {
    for (int v = 0; v < kVectors; ++v) {
      Floats largest = largest_.parts[v], sum = {};
      for (int key = 0; key < count; ++key) {
        largest = scores_[key].parts[v] > largest ? scores_[key].parts[v] : largest;
      }
      for (int key = 0; key < count; ++key) {
        RaiseTwoTo<Bits>(scores_[key].parts[v] -= largest);
        sum += scores_[key].parts[v];
      }
      RaiseTwoTo<Bits>(decay_.parts[v] = largest_.parts[v] - largest);
      sums_.parts[v] = sums_.parts[v] * decay_.parts[v] + sum;
      largest_.parts[v] = largest;
    }
  }

  const AttentionJob& job_;
  const HeadWork& work_;
  const int first_row_, rows_;
  ChunkReader reader_;
  std::vector<Line> queries_, outputs_;
  Line scores_[kChunkTokens], largest_, decay_, sums_ = {};
  Reach reach_;
};

struct Task {
  HeadWork work;
  int first_row;
};

template <int kLanes, int kVectors>
FD_HD void RunTiles(const AttentionJob& job, const Task& task) {
  static_assert(kCpuTaskRows % (kLanes * kVectors) == 0);
  const int end = Min(task.first_row + kCpuTaskRows, task.work.rows);
  for (int row = task.first_row; row < end; row += kLanes * kVectors) {
    if (end - row <= kLanes) return QueryTile<kLanes, 1>(job, task.work, row).Run();
    QueryTile<kLanes, kVectors>(job, task.work, row).Run();
  }
}

// The tile fills the registers that each instruction set has. The loader picks the version.
#if defined(__x86_64__) && !defined(__clang__)
__attribute__((target("avx512f"))) void RunTask(const AttentionJob& job, const Task& task) {
  RunTiles<16, 4>(job, task);
}
__attribute__((target("avx2,fma"))) void RunTask(const AttentionJob& job, const Task& task) {
  RunTiles<8, 3>(job, task);
}
__attribute__((target("default")))
#endif
void RunTask(const AttentionJob& job, const Task& task) {
  RunTiles<4, 3>(job, task);
}

}  // namespace

void AttendOnHost(const AttentionJob& job) {
  if (!job.is_served() || job.is_latent)
    std::memset(job.out.data, 0, job.out.count * job.out.width * SizeOf(job.out.dtype));
  std::vector<Task> tasks;
  int64_t tokens_read = 0;
  for (int64_t slot = 0; slot < job.slots(); ++slot) {
    for (int head = 0; head < job.heads(); ++head) {
      const HeadWork work = job.WorkOf(slot, head);
      // Late rows cost more, so they alternate with early ones.
      for (int count = CeilDiv(work.rows, kCpuTaskRows), i = 0; i < count; ++i) {
        tasks.push_back({work, kCpuTaskRows * (i % 2 ? i / 2 : count - 1 - i / 2)});
        const KeyRange keys = job.visibility.ReachOf(work, tasks.back().first_row + kCpuTaskRows).any;
        tokens_read += work.int4_part.length + Max(keys.end - keys.first, 0);
      }
    }
  }
  const int64_t count = tasks.size(), bytes_per_task = 32 * job.head_size() * (tokens_read / Max(count, 1));
  ParallelFor(count, bytes_per_task, [&](int64_t task) { RunTask(job, tasks[task]); });
}

}  // namespace fd
