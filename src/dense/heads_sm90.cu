// The epilogue of the attention's projections. A tile is of one part, so a warp has only queries, keys or values.
#include "dense/heads.cuh"
#include "dense/launches.cuh"

namespace arcweld::dense {
namespace {

template <class T>
struct TransformHeads {
  using Element = T;
  using Inputs = Angles;

  [[nodiscard]] ARCWELD_DEVICE Inputs load(const gemm::Place& place) const {
    Angles angles;
    if (place.is_live() && place.column.part < kTransformedParts) angles.load(transform, place.row);
    return angles;
  }

  ARCWELD_DEVICE void operator()(const gemm::Place& place, gemm::RowPack<T> pack, const Inputs& angles) const {
    const int part = place.column.part;
    if (part < kTransformedParts) {
      unnormed[part].store(place, place.column.in_part, pack);
      Floats x;
      widen(pack, x);
      if (const Norm& norm = transform.norms[part]; norm.is_on) {
        normalize(transform, norm, x);
        apply_weight(transform, norm, x);
      }
      angles.rotate<false>(transform, x);
      pack = gemm::RowPack<T>::rounded(x);
    }
    outs[part].store(place, place.column.in_part, pack);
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
