// `pack_adapters`: argument checks.
#include "core/matrix_of.h"
#include "dense/operands.h"
#include "dense/problems.h"

namespace arcweld {
namespace {

constexpr int64_t kMostSize = 1 << 30;

Matrix<void> check_packed(Checks& check, std::string_view name, const MutableTensorView& packed, DType dtype, Dim rows,
                          Dim cols) {
  check.tensor(name, packed).dtype({dtype}).shape({rows, cols}).contiguous();
  dense::check_packs(check, name, packed);
  for (const int64_t each : packed.shape()) check.at_most("a matrix's size", each, kMostSize);
  return matrix_of<void>(packed);
}

AnyStrided<2> strided(const TensorView& matrix) {
  return {matrix.data(), matrix.dtype(), {matrix.strides()[0], matrix.strides()[1]}};
}

}  // namespace

void pack_adapters(const std::vector<Adapter>& adapters, const PackedAdapters& packed, const Context& context) {
  Checks check("pack_adapters");
  check.at_most("the number of adapters", std::ssize(adapters), gemm::kMostParts);
  check.tensor("packed.a", packed.a).dtype({DType::kBFloat16, DType::kFloat16});
  dense::Adapters problem{.blocks = {},
                          .dtype = packed.a.dtype(),
                          .a = check_packed(check, "packed.a", packed.a, packed.a.dtype(), "R", "K"),
                          .b = check_packed(check, "packed.b", packed.b, packed.a.dtype(), "N", "R")};
  constexpr std::array<std::array<const char*, 2>, gemm::kMostParts> kSizes{
      {{"N_0", "r_0"}, {"N_1", "r_1"}, {"N_2", "r_2"}}};
  int first_rank = 0;
  for (size_t index = 0; index < adapters.size(); ++index) {
    const auto& [a, b, scale, first_row] = adapters[index];
    const auto [rows_name, rank_name] = kSizes[index];
    check.tensor("a", a).floating().shape({rank_name, "K"});
    check.tensor("b", b).floating().shape({rows_name, rank_name});
    check.at_most("the sum of the ranks", first_rank + a.shape()[0], problem.a.rows);
    if (first_row < 0) check.fail("first_row must be at least 0, but is ", first_row);
    check.at_most("an adapter's first row", first_row, problem.b.rows - b.shape()[0]);
    problem.blocks[index] = {.a = strided(a),
                             .b = strided(b),
                             .scale = static_cast<float>(scale),
                             .first_row = static_cast<int>(first_row),
                             .rows = static_cast<int>(b.shape()[0]),
                             .first_rank = first_rank,
                             .rank = static_cast<int>(a.shape()[0])};
    first_rank += problem.blocks[index].rank;
  }
  [[maybe_unused]] const Site site = hopper_site(check, packed.a.device(), context);
  if constexpr (kHasHopper) dense::run_sm90(problem, site);
}

}  // namespace arcweld
