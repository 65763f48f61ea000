#include "arcweld/detail/binding.h"
#include "call.h"

namespace arcweld::binding {
namespace {

void probe(Call& call) {
  detail::move_bytes(call.tensor("source"), call.tensor("destination"), call.flag("dependent_launch"), call.context());
}

const Exports kExports{{"move_bytes", probe}};

}  // namespace
}  // namespace arcweld::binding
