#include "arcweld/info.h"

#include <string>

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include "convert.h"

namespace arcweld::binding {
namespace {

using tvm::ffi::String;

String to_ffi(std::string_view text) { return std::string(text); }

tvm::ffi::Array<String> build_info() {
  const BuildInfo info = arcweld::build_info();
  return {to_ffi(info.version), to_ffi(info.compiler), to_ffi(info.cuda_version), to_ffi(info.cuda_architectures),
          to_ffi(info.cpu_vectors)};
}

std::optional<String> cuda_backend(int index, bool force_portable) {
  const std::optional<Backend> chosen = backend(Device::cuda(index), {.force_portable = force_portable});
  return chosen ? std::optional(to_ffi(to_string(*chosen))) : std::nullopt;
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(build_info)
ARCWELD_BIND(cuda_backend)
