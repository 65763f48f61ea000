#pragma once

namespace arcweld::gemm {

// For concepts that a launch checks. There clang would make the call as the host, and find no device function.
template <class Function, class... Args>
inline constexpr bool kIsCallable = requires(const Function function, Args... args) { function(args...); };

}  // namespace arcweld::gemm
