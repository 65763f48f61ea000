#include "core/cpu.h"

#include <algorithm>
#include <exception>

#include <omp.h>

namespace arcweld::cpu {

int thread_count(const Context& context) { return context.threads > 0 ? context.threads : omp_get_max_threads(); }

void parallel_for(int64_t count, int threads, const std::function<void(int64_t, int)>& task) {
  // An exception that left an OpenMP region would end the process.
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (count > 1)
  for (int64_t index = 0; index < count; ++index) {
    try {
      task(index, omp_get_thread_num());
    } catch (...) {
#pragma omp critical(arcweld_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_ranges(int64_t count, int64_t item_elements, const Context& context,
                     const std::function<void(int64_t, int64_t)>& task) {
  const int64_t step = ceil_div(kTaskElements, std::max<int64_t>(item_elements, 1));
  parallel_for(ceil_div(count, step), thread_count(context),
               [&](int64_t index, int /*thread*/) { task(index * step, std::min((index + 1) * step, count)); });
}

}  // namespace arcweld::cpu
