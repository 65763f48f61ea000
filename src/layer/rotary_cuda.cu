// The rotary ops on a GPU.
//
// A pack is `kSize` adjacent elements of a head. A thread owns one piece of a head, which is two packs. A rotating
// piece holds both elements of each of its pairs, so threads share nothing, and the output may be the input. With
// packs of two:
//
//   column          0  1  2  3  4  5  6  7 | 8  9 10 11       R = 8, D = 12
//   piece           0  0  1  1  0  0  1  1 | 2  2  2  2       The third passes through.
//   pair, halves    0  1  2  3  0  1  2  3 |
//   interleaved     0  0  1  1  2  2  3  3 |
//
// So a warp's accesses are the same for both pairings, and cover whole cache lines. A token's heads go to neighbouring
// threads in any layout, so most angles come from L1.
#include <algorithm>

#include "core/divisor.h"
#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"
#include "cuda/with_element.cuh"
#include "layer/rotary.h"
#include "layer/rotary_math.h"

namespace arcweld::rope {
namespace {

using gpu::Pack;

constexpr int kThreads = 256;
constexpr int kMostThreads = 1 << 28;

// With narrow packs, a thread takes the same piece of several heads, to spread the cost of addresses and angles.
template <int kSize>
constexpr int kThreadHeads = kSize > 2 ? 1 : 4;

// Threads are numbered by token, then by first head, then by piece.
struct Plan {
  Divisor pieces;
  Divisor first_heads;  // Also the distance between one thread's heads.
  Divisor length;
  int rotating_pieces;
  int passing_pieces;
  int first_token = 0;
  int threads = 0;
  bool has_pack_tables;
};

// Where a piece's packs start. If an odd number of them pass through, one piece has the same one twice.
struct Columns {
  int first;
  int second;
};

template <int kSize>
ARCWELD_DEVICE Columns find_columns(const Problem& problem, const Plan& plan, int piece) {
  if (piece >= plan.rotating_pieces) {
    const int first = problem.pairs + piece * kSize;
    const int second = first + plan.passing_pieces * kSize;
    return {first, second < problem.width ? second : first};
  }
  if (kSize == 1 && problem.is_interleaved) return {2 * piece, 2 * piece + 1};
  return {piece * kSize, piece * kSize + problem.pairs};
}

template <int kSize>
struct Angles {
  float cos[kSize];
  float sin[kSize];
};

template <int kCount, bool kIsPack, class Table>
ARCWELD_DEVICE void load_run(const Table* row, int64_t stride, int column, float* out) {
  Pack<Table, kCount> run;
  if constexpr (kIsPack) run = *reinterpret_cast<const Pack<Table, kCount>*>(row + column);
#pragma unroll
  for (int i = 0; i < kCount; ++i) out[i] = kIsPack ? run[i] : static_cast<float>(row[(column + i) * stride]);
}

// Where one piece's angles are in the tables. Their type and layout are branches that all threads take alike.
template <int kSize, bool kInterleaved>
struct AngleReader {
  // Interleaved, each of a piece's packs has a run of angles of its own.
  static constexpr int kRun = kInterleaved ? kSize / 2 : kSize;

  ARCWELD_DEVICE Angles<kSize> read(bool is_pack) const {
    return gpu::with_element(problem.cos.dtype, [&]<class Table>(Table) {
      return is_pack ? read_as<Table, true>() : read_as<Table, false>();
    });
  }

  template <class Table, bool kIsPack>
  ARCWELD_DEVICE Angles<kSize> read_as() const {
    const auto* cos = problem.cos.at<const Table>(batch, position);
    const auto* sin = problem.sin.at<const Table>(batch, position);
    Angles<kSize> angles;
#pragma unroll
    for (int run = 0; run < kSize / kRun; ++run) {
      const int column = piece * kRun + run * (problem.pairs / 2);
      load_run<kRun, kIsPack>(cos, problem.cos.column_stride(), column, &angles.cos[run * kRun]);
      load_run<kRun, kIsPack>(sin, problem.sin.column_stride(), column, &angles.sin[run * kRun]);
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) angles.sin[i] *= problem.is_backward ? -1.0F : 1.0F;
    return angles;
  }

  const Problem& problem;
  int batch;
  int64_t position;
  int piece;
};

template <bool kInterleaved, class T, int kSize>
ARCWELD_DEVICE void rotate_piece(Pack<T, kSize> (&piece)[2], const Angles<kSize>& angles) {
  const auto x = [&](int i) { return piece[i / kSize][i % kSize]; };
  float y[2][kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const int first = kInterleaved ? 2 * i : i;
    const int second = kInterleaved ? 2 * i + 1 : i + kSize;
    const Pair pair = rotate({x(first), x(second)}, angles.cos[i], angles.sin[i]);
    y[first / kSize][first % kSize] = pair.first;
    y[second / kSize][second % kSize] = pair.second;
  }
  piece[0] = Pack<T, kSize>::rounded(y[0]);
  piece[1] = Pack<T, kSize>::rounded(y[1]);
}

// One thread's part of one token.
struct Share {
  int batch;
  int index;
  int first_head;
  int head_step;
  int heads;  // Fewer than `kThreadHeads` in some threads, unless that divides the number of heads.
  int piece;
};

// The addresses of a thread's packs in one tensor. Heads that it lacks repeat its first, so loads need no branches.
template <class T, int kSize>
class Packs {
 public:
  ARCWELD_DEVICE Packs(const Operand& tensor, const Share& share, const Columns& columns) {
    const int64_t column_stride = kSize == 1 ? tensor.column_stride() : 1;
    T* first = tensor.at<T>(share.batch, share.index) + columns.first * column_stride;
    gap_ = (columns.second - columns.first) * column_stride;
#pragma unroll
    for (int i = 0; i < kThreadHeads<kSize>; ++i) {
      const int head = share.first_head + (i < share.heads ? i * share.head_step : 0);
      heads_[i] = first + head * tensor.strides[kHeadAxis];
    }
  }

  ARCWELD_DEVICE Pack<T, kSize>& operator()(int head, int half) const {
    return *reinterpret_cast<Pack<T, kSize>*>(heads_[head] + half * gap_);
  }

 private:
  T* heads_[kThreadHeads<kSize>];
  int64_t gap_;
};

template <int kSize, class Visit>
ARCWELD_DEVICE void for_each_pack(const Visit& visit) {
#pragma unroll
  for (int head = 0; head < kThreadHeads<kSize>; ++head) {
    visit(head, 0);
    visit(head, 1);
  }
}

// What a bad position leaves behind. A head's threads take its columns in turn, since in place their pieces miss some.
template <class T>
ARCWELD_DEVICE void spoil(const Problem& problem, const Share& share, int pieces) {
  const Operand& out = problem.out;
#pragma unroll 1
  for (int head = share.first_head; head < problem.heads; head += share.head_step) {
    T* row = out.at<T>(share.batch, share.index) + head * out.strides[kHeadAxis];
#pragma unroll 1
    for (int column = share.piece; column < problem.width; column += pieces) {
      row[column * out.column_stride()] = problem.is_backward ? 0.0F : kNaN;
    }
  }
}

// Angles by position can't be found before the kernel ahead has finished, but the position can.
ARCWELD_DEVICE void prefetch_angles(const Problem& problem, const Share& share, int column) {
  const auto prefetch = [&](const Operand& tensor) {
    gpu::prefetch_line(tensor.address(share.batch, share.index, 0, column));
  };
  if (problem.positions.data != nullptr) return prefetch(problem.positions);
  prefetch(problem.cos);
  prefetch(problem.sin);
}

template <int kSize>
ARCWELD_DEVICE Share find_share(const Problem& problem, const Plan& plan, int thread) {
  const int row = plan.pieces.divide(thread);
  const int token = plan.first_token + plan.first_heads.divide(row);
  const int first_head = plan.first_heads.remainder(row);
  return {.batch = plan.length.divide(token),
          .index = plan.length.remainder(token),
          .first_head = first_head,
          .head_step = plan.first_heads.value(),
          .heads = kThreadHeads<kSize> == 1 ? 1 : plan.first_heads.divide(problem.heads - 1 - first_head) + 1,
          .piece = plan.pieces.remainder(thread)};
}

// Packs of one element may have any stride. `find_columns` alone pairs them, so `kInterleaved` is off.
template <class T, int kSize, bool kInterleaved>
__global__ void __launch_bounds__(kThreads) rotary_kernel(const Problem problem, const Plan plan) {
  const int thread = gpu::block_index() * kThreads + gpu::thread_index();
  if (thread >= plan.threads) return;
  const Share share = find_share<kSize>(problem, plan, thread);
  const Columns columns = find_columns<kSize>(problem, plan, share.piece);
  const bool rotates = share.piece < plan.rotating_pieces;
  const Packs<T, kSize> x(problem.x, share, columns);
  for_each_pack<kSize>([&](int head, int half) { gpu::prefetch_line(&x(head, half)); });
  if (share.first_head == 0 && rotates) prefetch_angles(problem, share, share.piece * kSize);
  gpu::await_previous_kernel_then_release();

  Pack<T, kSize> pieces[kThreadHeads<kSize>][2];
  for_each_pack<kSize>([&](int head, int half) { pieces[head][half] = x(head, half); });
  const int64_t position = problem.position(share.batch, share.index);
  const bool has_angles = problem.has_row(position);
  if (has_angles && rotates) {
    const AngleReader<kSize, kInterleaved> reader{problem, share.batch, position, share.piece};
    const Angles<kSize> angles = reader.read(kSize > 1 && plan.has_pack_tables);
#pragma unroll
    for (auto& piece : pieces) rotate_piece<kInterleaved>(piece, angles);
  }
  if (!has_angles) return spoil<T>(problem, share, plan.pieces.value());

  const Packs<T, kSize> out(problem.out, share, columns);
  for_each_pack<kSize>([&](int head, int half) {
    if (head < share.heads) out(head, half) = pieces[head][half];
  });
}

// Whether every row of the tensor consists of aligned packs of `size` elements.
bool has_packs(const Operand& tensor, int size) {
  const int64_t strides = tensor.strides[kBatchAxis] | tensor.strides[kTokenAxis] | tensor.strides[kHeadAxis];
  return tensor.column_stride() == 1 && strides % size == 0 &&
         is_aligned(tensor.data, int64_t{size} * tensor.element_bytes);
}

bool fits_packs(const Problem& problem, int size) {
  const bool has_whole_pieces = problem.pairs % size == 0 && problem.width % size == 0;
  return has_whole_pieces && has_packs(problem.x, size) && has_packs(problem.out, size);
}

template <class T, int kSize>
void launch(const Problem& problem, const gpu::Stream& stream) {
  const int rotating_pieces = problem.pairs / kSize;
  const bool visits_rest = !problem.is_in_place() || problem.pairs == 0;
  const int passing_pieces = visits_rest ? ceil_div(problem.width - 2 * problem.pairs, 2 * kSize) : 0;
  Plan plan{.pieces = Divisor(rotating_pieces + passing_pieces),
            .first_heads = Divisor(ceil_div(problem.heads, kThreadHeads<kSize>)),
            .length = Divisor(problem.length),
            .rotating_pieces = rotating_pieces,
            .passing_pieces = passing_pieces,
            .has_pack_tables = has_packs(problem.cos, kSize) && has_packs(problem.sin, kSize)};
  const auto kernel = problem.is_interleaved ? rotary_kernel<T, kSize, (kSize > 1)> : rotary_kernel<T, kSize, false>;

  // Thread numbers must stay within 31 bits, so a tensor of many gigabytes takes several launches.
  const int token_threads = plan.pieces.value() * plan.first_heads.value();
  const int most_tokens = kMostThreads / token_threads;
  for (; plan.first_token < problem.tokens; plan.first_token += most_tokens) {
    plan.threads = std::min(problem.tokens - plan.first_token, most_tokens) * token_threads;
    stream.launch(kernel, {ceil_div(plan.threads, kThreads), kThreads}, problem, plan);
  }
}

}  // namespace

void run_cuda(const Problem& problem, const Site& site) {
  const gpu::Stream stream(site);
  gpu::with_float_type(problem.x.dtype, [&]<class T>(T) {
    constexpr int kWidest = gpu::kVectorSize<T>;
    if (fits_packs(problem, kWidest)) return launch<T, kWidest>(problem, stream);
    if (fits_packs(problem, 4)) return launch<T, 4>(problem, stream);
    if (fits_packs(problem, 2)) return launch<T, 2>(problem, stream);
    launch<T, 1>(problem, stream);
  });
}

}  // namespace arcweld::rope
