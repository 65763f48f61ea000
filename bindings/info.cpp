// What Python asks about the library itself.
#include "arcweld/info.h"

#include <cstdint>
#include <string>

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/string.h>

#include "arcweld/arcweld.h"

namespace arcweld::binding {
namespace {

using tvm::ffi::String;

String to_ffi(std::string_view text) { return std::string(text); }

tvm::ffi::Array<String> build_info() {
  const BuildInfo info = arcweld::build_info();
  return {to_ffi(info.version), to_ffi(info.compiler), to_ffi(info.cuda_version), to_ffi(info.cuda_architectures),
          to_ffi(info.cpu_vectors)};
}

tvm::ffi::Optional<String> cuda_backend(int index, bool force_portable) {
  const std::optional<Backend> chosen = backend(Device::cuda(index), {.force_portable = force_portable});
  if (!chosen) return std::nullopt;
  return to_ffi(to_string(*chosen));
}

// Those that Python sizes its outputs by, under their C++ names.
tvm::ffi::Map<String, std::int64_t> constants() {
#define ARCWELD_NAMED(constant) \
  {                             \
    #constant, constant         \
  }
  return {ARCWELD_NAMED(BlockTopkInputs::kMaxK),           ARCWELD_NAMED(BlockTopkPages::kMaxEntries),
          ARCWELD_NAMED(ForBackward::kSavedFloats),        ARCWELD_NAMED(FullHeadState::kExtraScores),
          ARCWELD_NAMED(FullHeadState::kExtraShardFloats), ARCWELD_NAMED(FullTokenStats::kMaxTopK),
          ARCWELD_NAMED(HeadState::kSavedFloats),          ARCWELD_NAMED(KeptLogits::kGroup),
          ARCWELD_NAMED(KeptLogits::kExtraNotes),          ARCWELD_NAMED(LinearDistillState::kSavedFloats),
          ARCWELD_NAMED(MoeRouting::kMaxExperts),          ARCWELD_NAMED(TokenLists::kMaxIds),
          ARCWELD_NAMED(VocabShard::kSummaryFloats),       ARCWELD_NAMED(Fp8Norm::kMaxWidth)};
#undef ARCWELD_NAMED
}

}  // namespace
}  // namespace arcweld::binding

TVM_FFI_DLL_EXPORT_TYPED_FUNC(build_info, arcweld::binding::build_info)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cuda_backend, arcweld::binding::cuda_backend)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(constants, arcweld::binding::constants)
