// Distillation's epilogues, on a tile of both heads' products. A thread has columns of two rows, and four lanes share
// each row.
#pragma once

#include <array>

#include "head/bias_terms.cuh"
#include "head/columns.cuh"
#include "head/distill/kept.cuh"
#include "head/own_row.cuh"

namespace arcweld::head::distill {

// With a predicate, where the compiler would branch. What is stored is too large for L2 to be of use.
template <bool kAnyRange>
ARCWELD_DEVICE void store_if(bool is_wanted, void* out, PackedPair<kAnyRange> left, PackedPair<kAnyRange> right) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v2.b32 [%1], {%2, %3}; }" ::"r"(int{is_wanted}),
               "l"(out), "r"(std::bit_cast<uint32_t>(left)), "r"(std::bit_cast<uint32_t>(right)));
}

ARCWELD_DEVICE void store_if(bool is_wanted, void* out, LogPair left, LogPair right) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{is_wanted}),
      "l"(out), "f"(left.first), "f"(left.second), "f"(right.first), "f"(right.second));
}

// Restates a row's scores in bits below their maximum, which it returns.
template <class Accumulator>
ARCWELD_DEVICE float subtract_max(Accumulator& scores, int r, const ScoreMap& map) {
  static_assert(Accumulator::kLanesPerRow == kLanesPerRow);
  float maxima[] = {kLowest, kLowest};
#pragma unroll
  for (int c = 0; c < Accumulator::kOwnCols; ++c) maxima[c % 2] = fmaxf(maxima[c % 2], scores.at(r, c));
  float max = fmaxf(maxima[0], maxima[1]);
  gpu::butterfly_outwards(kLanesPerRow, [&](gpu::Peer peer) { max = fmaxf(max, peer(max)); });
#pragma unroll
  for (int c = 0; c < Accumulator::kOwnCols; ++c) scores.at(r, c) = map.log2_below(scores.at(r, c), max);
  return max;
}

// Lanes r and r + 2 both own row r, and each carries half of its summary. There are no registers for more.
class HalfSummary {
 public:
  HalfSummary() = default;
  ARCWELD_DEVICE explicit HalfSummary(const Summary& whole) {
    const auto halves = std::bit_cast<Halves>(whole);
    half_ = is_upper() ? halves[1] : halves[0];
  }

  [[nodiscard]] ARCWELD_DEVICE Summary whole() const {
    const gpu::Peer peer{2};
    const float4 other{peer(half_.x), peer(half_.y), peer(half_.z), peer(half_.w)};
    return std::bit_cast<Summary>(is_upper() ? Halves{other, half_} : Halves{half_, other});
  }

 private:
  using Halves = std::array<float4, 2>;

  ARCWELD_DEVICE static bool is_upper() { return own_row() >= 2; }

  float4 half_;
};

// Forward's: a `Summary` of each row and chain. It also keeps the logits, if there is room for them.
struct Compare {
  static constexpr auto kOutput = gemm::Output::kNone;
  using Carry = HalfSummary;

  Columns first_columns;
  Columns second_columns;
  Detail detail;
  Matrix<Summary> chains;
  Kept kept;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& first, Accumulator& second, Carry& running) const {
    first_columns.make_scores(tile, first);
    second_columns.make_scores(tile, second);
    float2 maxima{};
    // Only behind a branch does the compiler leave the results in the accumulators' registers.
    if (tile.row < tile.row_end) {
#pragma unroll
      for (int r = 0; r < Accumulator::kOwnRows; ++r) {
        const float2 found{subtract_max(first, r, first_columns.map), subtract_max(second, r, second_columns.map)};
        maxima = own_row() % Accumulator::kOwnRows == r ? found : maxima;
      }
    }
    const int row = tile.row + Accumulator::row(own_row());
    const bool owns_row = own_row() < Accumulator::kOwnRows && row < tile.row_end;
    if (kept.exists() && owns_row) {
      for (int group = 0; group < kept_groups<Accumulator>(tile); ++group) {
        kept.maxima.at(row)[tile.col / Kept::kGroup + group] = maxima;
      }
    }
    if (kept.exists() && !kept.is_packed) for_each_pair<LogPair>(tile, first, second, true, [](int, LogPair) {});

    Summary own;
    with_detail(detail, [&]<Detail kDetail>() { own = summarize<kDetail>(tile, first, second, maxima); });
    if (!tile.opens_chain) own.merge(running.whole(), {first_columns.map.log2_factor, second_columns.map.log2_factor});
    running = HalfSummary(own);
    if (tile.closes_chain && owns_row) chains.at(row)[tile.chain] = own;
  }

 private:
  template <class Accumulator>
  ARCWELD_DEVICE int kept_groups(const Tile& tile) const {
    return min(kept.maxima.cols - tile.col / Kept::kGroup, Accumulator::kCols / Kept::kGroup);
  }

  // Calls `visit(r, logs)` with each of the thread's columns. If it `keeps` them, that work hides the stores.
  template <class Pair, class Accumulator, class Visit>
  ARCWELD_DEVICE void for_each_pair(const Tile& tile, Accumulator& first, Accumulator& second, bool keeps,
                                    const Visit& visit) const {
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const int row = tile.row + Accumulator::row(r);
      const int groups = keeps && row < tile.row_end ? kept_groups<Accumulator>(tile) : 0;
      auto* out = kept.at<Pair, 2>(row, tile.col + Accumulator::first_col());
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; c += 2) {
        const LogPair left{first.at(r, c), second.at(r, c)};
        const LogPair right{first.at(r, c + 1), second.at(r, c + 1)};
        store_if(Accumulator::col_step(c) / Kept::kGroup < groups, out + Accumulator::col_step(c) / 2, Pair(left),
                 Pair(right));
        visit(r, left);
        visit(r, right);
      }
    }
  }

  // That of the thread's own row.
  template <Detail kDetail, class Accumulator>
  ARCWELD_DEVICE Summary summarize(const Tile& tile, Accumulator& first, Accumulator& second, float2 maxima) const {
    static_assert(Accumulator::kOwnRows == 2);
    RunSums<kDetail> rows[2];
    for_each_pair<PackedPair<kDetail == Detail::kLeanAndFirstMoment>>(
        tile, first, second, kept.exists() && kept.is_packed,
        [&](int r, LogPair logs) { rows[r].add(logs.first, logs.second); });
    // Neighbours trade a row each, and then the two pairs add up.
    rows[0].combine(rows[1], [](float upper, float lower) {
      const bool keeps_lower = own_row() % 2 == 1;
      const float sum = (keeps_lower ? lower : upper) + gpu::Peer{1}(keeps_lower ? upper : lower);
      return sum + gpu::Peer{2}(sum);
    });
    return rows[0].summary(maxima.x, maxima.y, Accumulator::kCols);
  }
};

// Joins the sums of the lanes that share a row.
ARCWELD_DEVICE MixtureSums across_row(MixtureSums sums) {
  gpu::butterfly_outwards(kLanesPerRow, [&](gpu::Peer peer) {
    sums.merge({peer(sums.divergence), peer(sums.other_excess), peer(sums.dominant_excess)});
  });
  return sums;
}

// JSD's second sweep, with the student first. A lane adds its columns in order along a whole chain. So does
// `mix_kept`, and from logits that are rounded alike it gets the same bits.
struct Mix {
  static constexpr auto kOutput = gemm::Output::kNone;
  struct Carry {
    MixtureSums rows[2];
  };

  Columns student_columns;
  Columns teacher_columns;
  Objective objective;
  bool rounds_as_kept;
  const Row* saved;  // By token.
  const int* token_of_row;
  Matrix<MixtureSums> chains;

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& student, Accumulator& teacher, Carry& running) const {
    if (tile.row >= tile.row_end) return;
    student_columns.make_scores(tile, student);
    teacher_columns.make_scores(tile, teacher);
    if (tile.opens_chain) running = {};
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const int row = tile.row + Accumulator::row(r);
      const Unshift unshift(objective, saved[token_of_row[min(row, tile.row_end - 1)]],
                            {subtract_max(student, r, objective.student), subtract_max(teacher, r, objective.teacher)});
#pragma unroll
      for (int c = 0; c < Accumulator::kOwnCols; ++c) {
        const LogPair logs{student.at(r, c), teacher.at(r, c)};
        running.rows[r].add(objective.mixture, unshift(rounds_as_kept ? PackedPair<false>(logs).unpack() : logs));
      }
      if (!tile.closes_chain) continue;
      const MixtureSums sums = across_row(running.rows[r]);
      if (own_row() == 0 && row < tile.row_end) chains.at(row)[tile.chain] = sums;
    }
  }
};

// Backward's, with the student first. It leaves dz in the teacher's place, and 0 in the padding after the live rows.
struct MakeDz {
  static constexpr auto kOutput = gemm::Output::kTile;
  using Carry = gemm::NoCarry;

  Columns student_columns;
  Columns teacher_columns;
  Objective objective;
  bool has_entropy;
  const Slopes* slopes;  // By row.
  const LiveSummary* summary;
  Matrix<float> bias_terms;  // Zeros, or null.

  template <class Accumulator>
  ARCWELD_DEVICE void operator()(const Tile& tile, Accumulator& student, Accumulator& teacher, Carry& /*carry*/) const {
    student_columns.make_scores(tile, student);
    teacher_columns.make_scores(tile, teacher);
#pragma unroll
    for (int r = 0; r < Accumulator::kOwnRows; ++r) {
      const int row = tile.row + Accumulator::row(r);
      const Slopes own = (row < tile.row_end ? slopes[row] : Slopes{}).times(summary->dz_scale);
      objective.differentiate(own, has_entropy, [&](const auto& change) {
#pragma unroll
        for (int c = 0; c < Accumulator::kOwnCols; ++c) {
          float& dz = teacher.at(r, c);
          dz = change(objective.column(own.row, student.at(r, c), dz), dz);
        }
      });
    }
    store_bias_terms(tile, teacher, bias_terms, student_columns.count);
  }
};

}  // namespace arcweld::head::distill
