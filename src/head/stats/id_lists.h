// The tokens of the vocabulary that each row names.
//
// A row's lists are numbered as one run of slots: its support, its ids, its likeliest tokens, and last its target.
#pragma once

#include <string_view>

#include "core/matrix.h"
#include "softmax/tokens.h"

namespace arcweld::head {

inline constexpr int kPadding = -1;

struct IdLists {
  Rows support;
  Rows ids;
  Rows top;  // Forward knows only its width.
  bool has_support;

  [[nodiscard]] ARCWELD_INLINE int ids_slot() const { return static_cast<int>(support.width); }
  [[nodiscard]] ARCWELD_INLINE int top_slot() const { return ids_slot() + static_cast<int>(ids.width); }
  [[nodiscard]] ARCWELD_INLINE int target_slot() const { return top_slot() + top_k(); }
  [[nodiscard]] ARCWELD_INLINE int slots() const { return target_slot() + 1; }
  [[nodiscard]] ARCWELD_INLINE int top_k() const { return static_cast<int>(top.width); }
  // The slots that forward takes scores for. It finds those of the ids in a support.
  [[nodiscard]] ARCWELD_INLINE int scored_slots() const { return has_support ? ids_slot() : top_slot(); }

  [[nodiscard]] ARCWELD_INLINE int64_t id(int token, int target, int slot) const {
    if (slot < ids_slot()) return read(support, token, slot);
    if (slot < top_slot()) return read(ids, token, slot - ids_slot());
    return slot < target_slot() ? read(top, token, slot - top_slot()) : target;
  }

  // Throws IndexError for the first bad id of a token that isn't ignored. All are in host memory.
  void check_values(std::string_view op, const softmax::Tokens& asked) const;

 private:
  ARCWELD_INLINE static int64_t read(const Rows& list, int token, int index) {
    const int64_t at = index * list.column_stride;
    return list.dtype == DType::kInt32 ? list.row<std::int32_t>(token)[at] : list.row<int64_t>(token)[at];
  }
};

// The first index below `size` that isn't `is_before` the point, or `size`.
template <class Predicate>
ARCWELD_INLINE int partition_point(int size, const Predicate& is_before) {
  int low = 0;
  for (int high = size; low < high;) {
    const int middle = (low + high) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

struct alignas(8) Listed {
  int slot;
  int id;

  ARCWELD_INLINE bool operator<(const Listed& other) const {
    return id != other.id ? id < other.id : slot < other.slot;
  }
};

// One token's slots in order of id, without the padding.
struct SortedList {
  const Listed* entries;
  int size;

  // The first entry whose id is at least `id`.
  [[nodiscard]] ARCWELD_INLINE int lower_bound(int id) const {
    return partition_point(size, [&](int index) { return entries[index].id < id; });
  }

  [[nodiscard]] ARCWELD_INLINE bool is_first_of_its_id(int index) const {
    return index == 0 || entries[index - 1].id != entries[index].id;
  }
};

// The first `entries.cols` slots of every token. That of a token which is ignored or bad is empty.
struct SortedLists {
  static SortedLists take(Arena& arena, int tokens, int slots) {
    return {Matrix<Listed>::take(arena, tokens, slots), arena.take<int>(tokens)};
  }

  ARCWELD_INLINE SortedList operator[](int token) const { return {entries.at(token), sizes[token]}; }

  Matrix<Listed> entries;
  int* sizes = nullptr;
};

}  // namespace arcweld::head
