// The epilogue of the attention's projections. A tile is of one part, so a warp has only queries, keys or values.
#include "dense/heads.cuh"
#include "dense/launches.cuh"

namespace arcweld::dense {
namespace {

template <class T>
struct TransformHeads {
  using Element = T;

  struct Lane {
    [[nodiscard]] ARCWELD_DEVICE Rotation::Angles load(int row) const {
      return is_transformed ? rotation.load(row) : Rotation::Angles{};
    }

    ARCWELD_DEVICE void operator()(int row, gemm::RowPack<T> pack, const Rotation::Angles& angles) const {
      if (!is_transformed) return out.store(row, pack);
      unnormed.store(row, pack);
      Floats x;
      widen(pack, x);
      if (norm.is_on()) {
        norm.normalize(x);
        norm.apply_weight(x);
      }
      rotation.turn<false>(angles, x);
      out.store(row, gemm::RowPack<T>::rounded(x));
    }

    bool is_transformed;
    HeadNorm norm;
    Rotation rotation;
    gemm::ColumnView<T> out, unnormed;
  };

  [[nodiscard]] ARCWELD_DEVICE Lane open(const gemm::Column& column, int first_row) const {
    // The shuffle tells the compiler that the warp agrees on it.
    const int part = __shfl_sync(gpu::kAllLanes, column.part, 0);
    const int side = min(part, kTransformedParts - 1);
    return {part < kTransformedParts, HeadNorm(transform, side), Rotation(transform, first_row),
            outs[part].from(column.in_part, column.is_live), unnormed[side].from(column.in_part, column.is_live)};
  }

  Transform transform;
  std::array<gemm::RowView<T>, gemm::kMostParts> outs{};
  std::array<gemm::RowView<T>, kTransformedParts> unnormed{};
};

}  // namespace

void run_sm90(const Heads& problem, Arena& arena, const Site& site) {
  run_with_epilogue<gemm::Major::kK>(problem.operands, arena, site, [&]<class T>(T) {
    TransformHeads<T> epilogue{problem.transform};
    for (int part = 0; part < gemm::kMostParts; ++part) {
      const int width = problem.operands.parts.widths[part];
      epilogue.outs[part] = {static_cast<T*>(problem.outs[part]), width};
      if (part < kTransformedParts) epilogue.unnormed[part] = {static_cast<T*>(problem.unnormed[part]), width};
    }
    return epilogue;
  });
}

}  // namespace arcweld::dense
