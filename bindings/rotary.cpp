#include "arcweld/layer/rotary.h"

#include "arcweld/detail/rotary.h"
#include "shared.h"

namespace arcweld::binding {
namespace {

void forward(Call& call) { rotary(call.tensor("x"), angles(call), call.tensor("out"), call.context()); }

void in_place(Call& call) { rotary_in_place(call.tensor("x"), angles(call), call.context()); }

void backward(Call& call) {
  rotary_backward(call.tensor("grad_out"), angles(call), call.tensor("grad_x"), call.context());
}

void check(Call& call) { detail::check_positions(call.op(), call.tensor("positions"), call.integer("table_rows")); }

const Exports kExports{
    {"rotary", forward}, {"rotary_", in_place}, {"rotary_backward", backward}, {"check_positions", check}};

}  // namespace
}  // namespace arcweld::binding
