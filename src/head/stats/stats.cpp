// The full form of `linear_token_stats`: its checks, and the buffers that every back end needs.
#include "head/stats/stats.h"

#include "arcweld/detail/head_stats.h"
#include "head/arguments.h"
#include "softmax/options.h"

namespace arcweld {
namespace head {
namespace {

constexpr std::string_view kForward = "linear_token_stats";
constexpr std::string_view kBackward = "linear_token_stats_backward";

Rows check_list(Checks& check, std::string_view name, const std::optional<TensorView>& list, const char* size) {
  if (!list) return {};
  check.tensor(name, *list).index().shape({"...", size});
  const Rows rows = Rows::of_vectors(*list);
  check.at_most(concat("the last dimension of ", name), rows.width, TokenLists::kMaxIds);
  return rows;
}

IdLists check_lists(Checks& check, const TokenLists& lists, const std::optional<TensorView>& top_ids, int vocab) {
  const IdLists checked{.support = check_list(check, "support", lists.support, "S"),
                        .ids = check_list(check, "ids", lists.ids, "K"),
                        .top = check_list(check, "top_ids", top_ids, "k"),
                        .has_support = lists.support.has_value()};
  check.at_most("top_k", checked.top_k(), FullTokenStats::kMaxTopK);
  if (checked.top_k() > vocab) check.fail("top_k must be at most V = ", vocab, ", but is ", checked.top_k());
  return checked;
}

SavedScores check_scores(Checks& check, const FullHeadState& state, const Kept& kept, const IdLists& lists,
                         int tokens) {
  if (kept.form == Kept::Form::kExponentials) check.fail("state.head.kept.logits must be float16, but is bfloat16");
  const int floats = SavedScores::kHeaderFloats + lists.slots();
  if (state.scores)
    check.tensor("state.scores", *state.scores).dtype({DType::kFloat32}).shape({"...", floats}).contiguous();
  return {{data_or_null<float>(state.scores), tokens, floats, floats}};
}

void check_together(const Checks& check, std::string_view name, bool is_given, std::string_view other, bool has_other) {
  if (is_given != has_other) check.fail(name, " and ", other, " go together, but only one was given");
}

float* check_list_result(Checks& check, std::string_view name, const std::optional<MutableTensorView>& result,
                         const char* size) {
  if (result) check.tensor(name, *result).dtype({DType::kFloat32}).shape({"...", size}).contiguous();
  return data_or_null<float>(result);
}

Rows check_list_upstream(Checks& check, std::string_view name, const std::optional<TensorView>& gradient, int size) {
  if (!gradient) return {};
  check.tensor(name, *gradient).dtype({DType::kFloat32}).shape({"...", size});
  return Rows::of_vectors(*gradient);
}

FullForward check_pass(const HeadInputs& inputs, const TokenLists& lists, const LogitOptions& options,
                       const FullHeadState& state, const FullTokenStats& outputs) {
  Checks check(kForward);
  FullForward pass{.dense =
                       check_token_stats(check, inputs, options, state.head, Saved::kDistribution, outputs.tokens)};
  const Problem& problem = pass.dense.problem;
  pass.lists = check_lists(check, lists, outputs.top_ids, problem.asked.vocab);
  pass.saved = check_scores(check, state, pass.dense.kept, pass.lists, problem.tokens);

  check_together(check, "ids", lists.ids.has_value(), "ids_logp", outputs.ids_logp.has_value());
  check_together(check, "top_ids", outputs.top_ids.has_value(), "top_logp", outputs.top_logp.has_value());
  if (outputs.top_ids) check.tensor("top_ids", *outputs.top_ids).dtype({DType::kInt64}).contiguous();
  pass.top_ids = data_or_null<int64_t>(outputs.top_ids);
  pass.top_logp = check_list_result(check, "top_logp", outputs.top_logp, "k");
  pass.ids_logp = check_list_result(check, "ids_logp", outputs.ids_logp, "K");
  pass.collision = check_result<float>(check, "collision", outputs.collision, DType::kFloat32);
  Results& results = pass.dense.results;
  results.mean_logit = check_result<float>(check, "mean_logit", outputs.mean_logit, DType::kFloat32);
  results.vocab = problem.asked.vocab;
  if (lists.support) {
    pass.support_logp = std::exchange(results.logp, nullptr);
    pass.support_lse = std::exchange(results.lse, nullptr);
  }

  const int64_t floats = FullHeadState::shard_floats(pass.lists.scored_slots(), pass.lists.top_k());
  const softmax::Exchange& exchange = pass.dense.exchange =
      softmax::check_exchange(check, state.head.shard, problem.tokens, false, static_cast<int>(floats));
  // The gathered ones are only read.
  Summary* records = exchange.only_merges() ? const_cast<Summary*>(exchange.gathered) : exchange.own;
  pass.records = {reinterpret_cast<float*>(records), problem.tokens, floats, pass.lists.top_k(),
                  std::max(exchange.ranks, 1)};
  return pass;
}

FullBackward check_pass(const HeadInputs& inputs, const TokenLists& lists, const LogitOptions& options,
                        const FullHeadState& state, const FullTokenStatsGradients& upstream,
                        const HeadGradients& gradients) {
  Checks check(kBackward);
  const Backward dense =
      check_token_stats(check, inputs, options, state.head, Saved::kDistribution, upstream.tokens, gradients);
  if (!state.scores) check.fail("state.scores must be what forward wrote, but was left out");
  const IdLists checked = check_lists(check, lists, upstream.top_ids, dense.problem.asked.vocab);
  return {.dense = dense,
          .lists = checked,
          .saved = check_scores(check, state, dense.kept, checked, dense.problem.tokens),
          .grad_ids_logp =
              check_list_upstream(check, "grad_ids_logp", upstream.ids_logp, static_cast<int>(checked.ids.width)),
          .grad_top_logp = check_list_upstream(check, "grad_top_logp", upstream.top_logp, checked.top_k()),
          .needs_product = !lists.support || upstream.tokens.entropy || (upstream.top_logp && checked.top_k() > 0)};
}

void take_buffers(FullForward& pass, Arena& arena) {
  const int tokens = pass.dense.problem.tokens;
  const softmax::Exchange& exchange = pass.dense.exchange;
  pass.sorted = SortedLists::take(arena, tokens, pass.lists.scored_slots());
  if (!exchange.only_summarizes && !exchange.only_merges()) {
    pass.records.data = arena.take<float>(tokens * pass.records.floats);
  }
  if (pass.saved.rows.data == nullptr) pass.saved.rows = Matrix<float>::take(arena, tokens, pass.saved.rows.cols);
}

void take_buffers(FullBackward& pass, Arena& arena) {
  const Problem& problem = pass.dense.problem;
  const bool has_excess = pass.needs_product && pass.dense.gradients.bias.is_wanted() && problem.device.is_cuda();
  pass.sorted = SortedLists::take(arena, problem.tokens, pass.lists.slots());
  pass.dense.listed = ListedDz::take(arena, problem.tokens, pass.lists.slots(), has_excess);
}

// One call, whose arguments have been checked.
template <class Pass>
class Call {
 public:
  Call(const Pass& pass, const Context& context) : pass_(pass), site_(Site::of(pass.dense.problem.device, context)) {}

  [[nodiscard]] size_t workspace_bytes() const { return Arena::measure(*this); }

  void run(std::string_view op) const {
    if (site_.is_cpu()) {
      pass_.dense.problem.asked.check_values(op);
      pass_.lists.check_values(op, pass_.dense.problem.asked);
    }
    Arena::run(op, site_.context.workspace, *this);
  }

  void operator()(Arena& arena) const {
    Pass pass = pass_;
    take_buffers(pass, arena);
    site_.run(pass, arena);
  }

 private:
  Pass pass_;
  Site site_;
};

}  // namespace

void IdLists::check_values(std::string_view op, const softmax::Tokens& asked) const {
  for (int token = 0; token < asked.target.count; ++token) {
    if (asked[token].target < 0) continue;
    for (int slot = 0; slot < top_slot(); ++slot) {
      if (const int64_t value = id(token, 0, slot); value < kPadding || value >= asked.vocab) {
        Checks(op).fail<IndexError>(slot < ids_slot() ? "support" : "ids", " must be in [0, ", asked.vocab,
                                    ") or be -1 for padding, but has ", value, " for token ", token);
      }
    }
  }
}

}  // namespace head

void linear_token_stats_full(const HeadInputs& inputs, const TokenLists& lists, const LogitOptions& options,
                             const FullHeadState& state, const FullTokenStats& outputs, const Context& context) {
  head::Call(head::check_pass(inputs, lists, options, state, outputs), context).run(head::kForward);
}

size_t linear_token_stats_full_workspace_bytes(const HeadInputs& inputs, const TokenLists& lists,
                                               const LogitOptions& options, const FullHeadState& state,
                                               const FullTokenStats& outputs, const Context& context) {
  return head::Call(head::check_pass(inputs, lists, options, state, outputs), context).workspace_bytes();
}

void linear_token_stats_full_backward(const HeadInputs& inputs, const TokenLists& lists, const LogitOptions& options,
                                      const FullHeadState& state, const FullTokenStatsGradients& upstream,
                                      const HeadGradients& gradients, const Context& context) {
  head::Call(head::check_pass(inputs, lists, options, state, upstream, gradients), context).run(head::kBackward);
}

size_t linear_token_stats_full_backward_workspace_bytes(const HeadInputs& inputs, const TokenLists& lists,
                                                        const LogitOptions& options, const FullHeadState& state,
                                                        const FullTokenStatsGradients& upstream,
                                                        const HeadGradients& gradients, const Context& context) {
  return head::Call(head::check_pass(inputs, lists, options, state, upstream, gradients), context).workspace_bytes();
}

void detail::check_token_lists(const TensorView& target, const TokenLists& lists, const LogitOptions& options,
                               int64_t vocab) {
  Checks check(head::kForward);
  const softmax::Tokens asked = softmax::check_tokens(check, target, options, vocab);
  head::check_lists(check, lists, std::nullopt, asked.vocab).check_values(head::kForward, asked);
}

}  // namespace arcweld
