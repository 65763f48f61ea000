#include "softmax/row_sums.cuh"

namespace arcweld::softmax {

void find_weight(const gpu::Stream& stream, const Reducer& reducer, Partials partials, float* weight) {
  const WeightSum sum{reducer, weight};
  sum_rows(stream, sum, sum.rows(), partials);
}

void reduce_losses(const gpu::Stream& stream, const Reducer& reducer, Partials partials, const float* row_losses,
                   float* loss, float* weight) {
  sum_rows(stream, LossSum{reducer, row_losses, loss, weight}, reducer.live.count(), partials);
}

}  // namespace arcweld::softmax
