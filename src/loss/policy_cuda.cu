#include "loss/policy_sum.h"
#include "softmax/row_sums.cuh"

namespace arcweld::policy {

void evaluate(const gpu::Stream& stream, const Policy& policy, const softmax::Reducer& reducer,
              softmax::Partials partials, const float* logp, const Results& results) {
  const PolicySum sum{Batch::of_contiguous(policy, reducer, logp), results};
  softmax::sum_rows(stream, sum, reducer.live.count(), partials);
}

}  // namespace arcweld::policy
