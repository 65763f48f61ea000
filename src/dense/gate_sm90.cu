// The epilogue of the gate and up projections. An even lane has a pack of the gate, and the next lane that of the up.
// They trade halves, and each activates four pairs.
#include "dense/launches.cuh"

namespace arcweld::dense {
namespace {

template <class T>
struct Activate {
  using Element = T;
  static constexpr int kHalf = gemm::kPackSize / 2;

  struct Lane {
    struct Nothing {};

    [[nodiscard]] ARCWELD_DEVICE static Nothing load(int /*row*/) { return {}; }

    ARCWELD_DEVICE void operator()(int row, gemm::RowPack<T> pack, Nothing /*inputs*/) const {
      using Half = gpu::Pack<T, kHalf>;
      gate_up.store(row, pack);

      const bool has_up = gpu::lane_index() % 2 == 1;
      const auto words = std::bit_cast<uint4>(pack);
      const uint2 traded{__shfl_xor_sync(gpu::kAllLanes, has_up ? words.x : words.z, 1),
                         __shfl_xor_sync(gpu::kAllLanes, has_up ? words.y : words.w, 1)};
      const auto gate = std::bit_cast<Half>(uint2{has_up ? traded.x : words.x, has_up ? traded.y : words.y});
      const auto up = std::bit_cast<Half>(uint2{has_up ? words.z : traded.x, has_up ? words.w : traded.y});
      float values[kHalf];
      with_gating(*gating, [&](const auto& kind) {
#pragma unroll
        for (int i = 0; i < kHalf; ++i) values[i] = gated(kind, gate[i], up[i]);
      });
      activated.store(row, Half::rounded(values));
    }

    const Gating* gating;
    gemm::ColumnView<T> activated;
    gemm::ColumnView<T> gate_up;
  };

  [[nodiscard]] ARCWELD_DEVICE Lane open(const gemm::Column& column, int /*first_row*/) const {
    return {&gating, activated.from(column.in_part + column.part * kHalf, column.is_live),
            gate_up.from(column.joined, column.is_live)};
  }

  Gating gating;
  gemm::RowView<T> activated;
  gemm::RowView<T> gate_up;
};

}  // namespace

void run_sm90(const Gate& problem, Arena& arena, const Site& site) {
  run_with_epilogue<gemm::Major::kK>(problem.operands, arena, site, [&]<class T>(T) {
    return Activate<T>{problem.gating, view_of<T>(problem.activated), view_of<T>(problem.gate_up)};
  });
}

}  // namespace arcweld::dense
