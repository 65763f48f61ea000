#include <tvm/ffi/string.h>

#include "arcweld/detail/binding.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

void check_tokens(const tvm::ffi::String& op, Tensor target, OptionalTensor temperatures, std::int64_t ignore_index,
                  std::int64_t vocab) {
  const std::string_view name(op.data(), op.size());
  const Arguments args(name);
  detail::check_tokens(name, args.view("target", target),
                       {.ignore_index = ignore_index, .temperatures = args.view("temperature", temperatures)}, vocab);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(check_tokens)
