// Cuts the caller's workspace into buffers.
//
// A back end takes all its buffers first, and returns if the arena is only measuring. So one function gives both the
// workspace's size and its layout, and the two can't disagree.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "arcweld/error.h"
#include "core/common.h"
#include "core/text.h"

namespace arcweld {

class Arena {
 public:
  // The bytes that `pass(arena)` takes.
  template <class Pass>
  static size_t measure(const Pass& pass) {
    Arena arena;
    pass(arena);
    return arena.used_ + kAlignment;
  }

  template <class Pass>
  static void run(std::string_view op, std::span<std::byte> workspace, const Pass& pass) {
    if (const size_t needed = measure(pass); workspace.size() < needed) {
      throw ValueError(concat(op, ": workspace must hold ", needed, " bytes, but holds ", workspace.size()));
    }
    const auto address = reinterpret_cast<std::uintptr_t>(workspace.data());
    Arena arena;
    arena.base_ = workspace.data() + (round_up(address, kAlignment) - address);
    pass(arena);
  }

  template <class T>
  T* take(int64_t count) {
    T* buffer = is_measuring() ? nullptr : reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T), kAlignment);
    return buffer;
  }

  [[nodiscard]] bool is_measuring() const { return base_ == nullptr; }

 private:
  static constexpr size_t kAlignment = 256;

  Arena() = default;

  std::byte* base_ = nullptr;
  size_t used_ = 0;
};

}  // namespace arcweld
