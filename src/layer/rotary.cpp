// The rotary ops: argument checks, and the choice of back end.
#include "layer/rotary.h"

#include "arcweld/detail/rotary.h"
#include "arcweld/layer/rotary.h"
#include "core/checks.h"
#include "core/overlap.h"
#include "core/rows.h"
#include "layer/rotary_checks.h"

namespace arcweld {
namespace {

using rope::Operand;

struct Pass {
  std::string_view op;
  std::string_view input;
  std::string_view output;
  bool is_backward = false;
};

// Axes are counted from the last, which is 1, since the batch's may be missing.
int64_t size_from_end(const TensorView& tensor, int axis) {
  return axis <= tensor.rank() ? tensor.shape()[tensor.rank() - axis] : 1;
}

int64_t stride_from_end(const TensorView& tensor, int axis) {
  return size_from_end(tensor, axis) > 1 ? tensor.strides()[tensor.rank() - axis] : 0;
}

constexpr int kHeadsRank = 3;      // [S, heads, D]
constexpr int kTableRank = 2;      // [S, R/2]
constexpr int kPositionsRank = 1;  // [S]

// `rank` is what the tensor has without a batch axis.
Operand to_operand(const TensorView& tensor, int rank) {
  return {tensor.data(),
          tensor.dtype(),
          {stride_from_end(tensor, rank + 1), stride_from_end(tensor, rank),
           rank == kHeadsRank ? stride_from_end(tensor, 2) : 0, rank >= kTableRank ? stride_from_end(tensor, 1) : 0}};
}

void check_angles(Checks& check, const RotaryAngles& angles, std::string_view x_name, const TensorView& x) {
  const int64_t batch = size_from_end(x, kHeadsRank + 1);
  const int64_t length = size_from_end(x, kHeadsRank);
  const auto check_by_token = [&](std::string_view name, const TensorView& tensor, int rank, std::string_view shapes) {
    const int64_t own_batch = size_from_end(tensor, rank + 1);
    const bool has_rank = tensor.rank() == rank || tensor.rank() == rank + 1;
    if (has_rank && size_from_end(tensor, rank) == length && (own_batch == batch || own_batch == 1)) return;
    check.fail(name, " must have shape ", shapes, " with B = ", batch, " and S = ", length, " as in ", x_name,
               ", but has shape ", to_string(tensor.shape()));
  };

  Checks::Argument cos = check.tensor("cos", angles.cos).floating();
  if (angles.positions) {
    cos.shape({"P", "R/2"});
    check.tensor("positions", *angles.positions).index();
    check_by_token("positions", *angles.positions, kPositionsRank, "[S] or [B, S]");
  } else {
    check_by_token("cos", angles.cos, kTableRank, "[S, R/2] or [B, S, R/2]");
  }
  check.tensor("sin", angles.sin).dtype_of("cos", angles.cos);
  if (angles.sin.shape() != angles.cos.shape()) {
    check.fail("sin must have shape ", to_string(angles.cos.shape()), " like cos, but has shape ",
               to_string(angles.sin.shape()));
  }
  if (size_from_end(angles.cos, 1) > size_from_end(x, 1) / 2) {
    check.fail("cos must have one column for each pair, so at most ", size_from_end(x, 1) / 2, " for ", x_name,
               "'s D = ", size_from_end(x, 1), ", but has shape ", to_string(angles.cos.shape()));
  }
}

void run(const Pass& pass, const TensorView& x, const RotaryAngles& angles, const MutableTensorView& out,
         const Context& context) {
  Checks check(pass.op);
  rope::Problem problem = rope::check_rotation(check, pass.input, x, angles);
  check.tensor(pass.output, out).dtype_of(pass.input, x).shape({"..."});
  check_writable(check, pass.output, out);
  check_apart_or_same(check, pass.input, x, pass.output, out);
  check_apart(check, "cos", angles.cos, pass.output, out);
  check_apart(check, "sin", angles.sin, pass.output, out);
  if (angles.positions) check_apart(check, "positions", *angles.positions, pass.output, out);

  const Site site = Site::of(x.device(), context);
  if (site.is_cpu() && angles.positions) detail::check_positions(pass.op, *angles.positions, problem.table_rows);
  if (x.numel() == 0) return;
  problem.out = rope::heads_of(out);
  problem.is_backward = pass.is_backward;
  site.run(problem);
}

}  // namespace

Operand rope::heads_of(const TensorView& tensor) { return to_operand(tensor, kHeadsRank); }

rope::Problem rope::check_rotation(Checks& check, std::string_view name, const TensorView& x,
                                   const RotaryAngles& angles) {
  check.tensor(name, x).floating().shape({"..."});
  if (x.rank() != kHeadsRank && x.rank() != kHeadsRank + 1) {
    check.fail(name, " must have shape [B, S, heads, D] or [S, heads, D], but has shape ", to_string(x.shape()));
  }
  check.at_most("the number of tokens B * S", size_from_end(x, 4) * size_from_end(x, 3), kMaxTokens);
  check.at_most("a token's size heads * D", size_from_end(x, 2) * size_from_end(x, 1), kMaxTokenSize);
  check_angles(check, angles, name, x);
  return {.x = heads_of(x),
          .out = {},
          .cos = to_operand(angles.cos, kTableRank),
          .sin = to_operand(angles.sin, kTableRank),
          .positions = angles.positions ? to_operand(*angles.positions, kPositionsRank) : Operand{},
          .table_rows = size_from_end(angles.cos, kTableRank),
          .tokens = static_cast<int>(size_from_end(x, 4) * size_from_end(x, 3)),
          .length = static_cast<int>(size_from_end(x, 3)),
          .heads = static_cast<int>(size_from_end(x, 2)),
          .width = static_cast<int>(size_from_end(x, 1)),
          .pairs = static_cast<int>(size_from_end(angles.cos, 1)),
          .is_interleaved = angles.pairing == RotaryPairing::kInterleaved,
          .is_backward = false};
}

void detail::check_positions(std::string_view op, const TensorView& positions, int64_t table_rows) {
  Checks check(op);
  check.tensor("positions", positions).index();
  const Rows tokens = Rows::of_scalars(positions);
  for (int64_t token = 0; token < tokens.count; ++token) {
    const int64_t position = tokens.integer(token);
    if (position < 0 || position >= table_rows) {
      check.fail<IndexError>("positions must be in [0, ", table_rows, "), the rows of cos and sin, but is ", position,
                             " for token ", token);
    }
  }
}

void rotary(const TensorView& x, const RotaryAngles& angles, const MutableTensorView& out, const Context& context) {
  run({.op = "rotary", .input = "x", .output = "out"}, x, angles, out, context);
}

void rotary_in_place(const MutableTensorView& x, const RotaryAngles& angles, const Context& context) {
  run({.op = "rotary_", .input = "x", .output = "x"}, x, angles, x, context);
}

void rotary_backward(const TensorView& grad_out, const RotaryAngles& angles, const MutableTensorView& grad_x,
                     const Context& context) {
  run({.op = "rotary_backward", .input = "grad_out", .output = "grad_x", .is_backward = true}, grad_out, angles, grad_x,
      context);
}

}  // namespace arcweld
