#include "head/number_tokens.cuh"
#include "head/token_rows.cuh"

namespace arcweld::head {
namespace {

struct ForwardReader {
  Problem problem;

  ARCWELD_DEVICE Entry<TokenSlopes> operator()(int token) const {
    const softmax::Token asked = problem.asked[token];
    return {.is_live = asked.target >= 0,
            .row = {.target = problem.column_of(asked.target), .log2_factor = asked.map.log2_factor}};
  }
};

struct BackwardReader {
  Problem problem;
  Upstream upstream;
  bool keeps_forward_rows;
  bool anchors_targets;

  ARCWELD_DEVICE Entry<TokenSlopes> operator()(int token) const {
    const softmax::Token asked = problem.asked[token];
    const bool is_reached = upstream.reaches(token);
    const TokenSlopes row = upstream.slopes(token, asked, problem.column_of(asked.target));
    const auto [on_target, on_probability, on_log, on_allowed] = row.slopes;
    return {.is_live = asked.target >= 0 && (is_reached || keeps_forward_rows),
            .dz_bound = fabsf(on_target) + fabsf(on_probability) + fabsf(on_log) + fabsf(on_allowed),
            .row = row,
            .anchor = anchors_targets ? fabsf(on_target) : 0};
  }
};

struct ListedReader {
  const ListedDz::Row* rows;

  ARCWELD_DEVICE Entry<TokenSlopes> operator()(int token) const {
    const ListedDz::Row& row = rows[token];
    return {.is_live = row.is_reached, .dz_bound = row.dz_bound, .row = row.slopes};
  }
};

}  // namespace

void number_targets(const gpu::Stream& stream, const Forward& pass, const LiveTokens& live, TokenSlopes* rows) {
  number_tokens(stream, ForwardReader{pass.problem}, live, rows);
}

void number_targets(const gpu::Stream& stream, const Backward& pass, const LiveTokens& live, TokenSlopes* rows) {
  if (pass.listed.is_given()) return number_tokens(stream, ListedReader{pass.listed.rows}, live, rows);
  // Under one upstream gradient, every unlikely target has the same dz, whose rounding would then bias a whole sum.
  // That is worth avoiding where the sum itself stays unrounded.
  const auto is_unrounded = [&](const Gradient& gradient) {
    return gradient.is_wanted() && gradient.dtype != pass.problem.hidden.dtype;
  };
  const BackwardReader reader{pass.problem, pass.upstream, pass.kept.form == Kept::Form::kExponentials,
                              is_unrounded(pass.gradients.hidden) || is_unrounded(pass.gradients.weight)};
  number_tokens(stream, reader, live, rows);
}

}  // namespace arcweld::head
