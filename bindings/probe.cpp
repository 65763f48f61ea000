#include "arcweld/detail/binding.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

void move_bytes(Tensor source, Tensor destination, bool dependent_launch) {
  const Arguments args("move_bytes");
  const MutableTensorView from = args.view("source", source);
  detail::move_bytes(from, args.view("destination", destination), dependent_launch,
                     make_context(from.device(), 0, false));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(move_bytes)
