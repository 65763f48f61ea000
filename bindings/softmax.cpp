#include "arcweld/detail/binding.h"
#include "call.h"

namespace arcweld::binding {
namespace {

void check(Call& call) {
  detail::check_tokens(
      call.op(), call.tensor("target"),
      {.ignore_index = call.integer("ignore_index"), .temperatures = call.optional_tensor("temperatures")},
      call.integer("vocab"));
}

const Exports kExports{{"check_tokens", check}};

}  // namespace
}  // namespace arcweld::binding
