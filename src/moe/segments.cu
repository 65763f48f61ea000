#include <cub/block/block_scan.cuh>

#include "moe/segments.cuh"

namespace arcweld::moe {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / gpu::kWarpSize;

// A thread owns one expert in each round.
ARCWELD_DEVICE void write_list(const Groups& groups, int segment_rows, int most_segments, Schedule* schedule) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int listed = 0;
  for (int first_expert = 0; first_expert < groups.count; first_expert += kThreads) {
    const int expert = first_expert + gpu::thread_index();
    const auto [begin, end] = expert < groups.count ? groups.owned(expert) : RowRange{};
    const int count = gemm::Segment::count(end - begin, segment_rows);
    int before = 0;
    int total = 0;
    Scan(storage).ExclusiveSum(count, before, total);
    // Only ranges that overlap can overfill the list.
    const int first = listed + before;
    for (int i = first; i < min(first + count, most_segments); ++i)
      schedule->segments()[i] = {{expert, begin, end}, first};
    listed = min(listed + total, most_segments);
    __syncthreads();
  }
  if (gpu::thread_index() == 0) *schedule = {.job_claims = 0, .finished_jobs = 0, .segment_count = listed};
}

// Each lane looks one row up, and the warp zeroes those that nobody owns. Neighbouring rows go to different warps.
template <class Word>
ARCWELD_DEVICE void zero_unowned_rows(const Groups& groups, const Matrix<Word>& out, int warp, int warps) {
  for (int first = warp; first < groups.rows; first += warps * gpu::kWarpSize) {
    const int row = first + gpu::lane_index() * warps;
    unsigned unowned = __ballot_sync(gpu::kAllLanes, row < groups.rows && !groups.owns(row));
    for (; unowned != 0; unowned &= unowned - 1) {
      Word* words = out.at(first + (__ffs(static_cast<int>(unowned)) - 1) * warps);
      for (int col = gpu::lane_index(); col < out.cols; col += gpu::kWarpSize) words[col] = Word{};
    }
  }
}

// The first block writes the list, and the others share the rows.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    list_segments_kernel(const Groups groups, int segment_rows, int most_segments, Schedule* schedule,
                         const Matrix<Word> out) {
  gpu::await_previous_kernel();
  if (gpu::block_index() == 0) {
    write_list(groups, segment_rows, most_segments, schedule);
  } else {
    zero_unowned_rows(groups, out, gpu::warp_index_in_grid() - kWarps, (gpu::block_count() - 1) * kWarps);
  }
}

}  // namespace

size_t gpu_scratch_bytes(const Groups& groups) {
  return sizeof(Schedule) + Schedule::most_segments(groups, kLeastSegmentRows) * sizeof(gemm::Segment);
}

void list_segments(const gpu::Stream& stream, const Groups& groups, int segment_rows, Schedule* schedule,
                   const MutableTensorView* out) {
  void* data = out == nullptr ? nullptr : out->mutable_data();
  const int64_t row_bytes = out == nullptr ? 0 : col_count(*out) * size_of(out->dtype());
  const int zeroing_blocks =
      out == nullptr ? 0 : std::min(ceil_div(groups.rows, kWarps), 2 * gpu::multiprocessor_count(stream.device()));
  const auto launch = [&]<class Word>(Word) {
    const int words = static_cast<int>(row_bytes / sizeof(Word));
    stream.launch(list_segments_kernel<Word>, {.blocks = 1 + zeroing_blocks, .threads = kThreads}, groups, segment_rows,
                  Schedule::most_segments(groups, segment_rows), schedule,
                  Matrix<Word>{static_cast<Word*>(data), groups.rows, words, words});
  };
  is_aligned(data, sizeof(uint4)) && row_bytes % sizeof(uint4) == 0 ? launch(uint4{}) : launch(std::uint16_t{});
}

}  // namespace arcweld::moe
