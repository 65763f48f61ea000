// Sorts a list of any length that only the device knows.
#pragma once

#include "cuda/thread.cuh"

namespace arcweld::head {

// A bitonic network whose every comparator puts the lesser item first. So the items past the end, which stand for
// infinities, never move and needn't exist.
template <class T>
ARCWELD_DEVICE void sort_in_place(T* items, int size) {
  const auto order_pairs = [&](int distance, int flipped_bits) {
    for (int pair = gpu::thread_index();; pair += static_cast<int>(blockDim.x)) {
      const int low = 2 * pair - (pair & (distance - 1));
      if (low >= size) break;
      const int high = low ^ flipped_bits;
      if (high >= size) continue;
      const T first = items[low];
      const T second = items[high];
      if (!(second < first)) continue;
      items[low] = second;
      items[high] = first;
    }
    __syncthreads();
  };
  for (int half = 1; half < size; half *= 2) {
    order_pairs(half, 2 * half - 1);
    for (int distance = half / 2; distance > 0; distance /= 2) order_pairs(distance, distance);
  }
}

// For a whole block, whose threads can all see `items`, in global memory. Those that fit are sorted in `shared`.
template <class T, int kRoom>
ARCWELD_DEVICE void block_sort(T* items, int size, T (&shared)[kRoom]) {
  if (size < 2) return;
  if (size > kRoom) return sort_in_place(items, size);
  const auto copy = [&](const T* from, T* to) {
    for (int index = gpu::thread_index(); index < size; index += static_cast<int>(blockDim.x)) to[index] = from[index];
    __syncthreads();
  };
  copy(items, shared);
  sort_in_place(shared, size);
  copy(shared, items);
}

}  // namespace arcweld::head
