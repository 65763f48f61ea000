#include "arcweld/dense/lora_backward.h"

#include <array>

#include "call.h"

namespace arcweld::binding {
namespace {

struct Slot {
  std::string_view rows;
  std::string_view rank;
  std::string_view scale;
  std::string_view gradient;
};

constexpr std::array<Slot, 3> kSlots{{{"rows0", "rank0", "scale0", "gradient0"},
                                      {"rows1", "rank1", "scale1", "gradient1"},
                                      {"rows2", "rank2", "scale2", "gradient2"}}};

std::vector<AdapterGradient> adapters(const Call& call) {
  std::vector<AdapterGradient> found;
  std::int64_t first_row = 0;
  for (const Slot& slot : std::span(kSlots).first(static_cast<std::size_t>(call.integer("layers")))) {
    const std::int64_t rows = call.integer(slot.rows);
    found.push_back(
        {first_row, rows, call.integer(slot.rank), call.number(slot.scale), call.optional_tensor(slot.gradient)});
    first_row += rows;
  }
  return found;
}

void backward_b(Call& call) {
  call.run_in_workspace(adapters_backward_b_workspace_bytes, adapters_backward_b,
                        AdaptersUpstream{call.tensor("grad_out"), call.tensor("xa"), call.tensor("lora_b")},
                        adapters(call), call.tensor("grad_xa"));
}

void backward_a(Call& call) {
  call.run_in_workspace(adapters_backward_a_workspace_bytes, adapters_backward_a, call.tensor("x"), adapters(call),
                        call.tensor("grad_xa"));
}

const Exports kExports{{"adapters_backward_a", backward_a}, {"adapters_backward_b", backward_b}};

}  // namespace
}  // namespace arcweld::binding
