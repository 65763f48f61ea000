// `linear_distill_loss`: its checks, and the choice of back end.
#include <utility>

#include "head/distill/pass.h"
#include "head/operand_checks.h"
#include "softmax/options.h"

namespace arcweld {
namespace {

using head::distill::Backward;
using head::distill::Forward;
using head::distill::KeptBuffers;
using head::distill::Kind;
using head::distill::Objective;
using head::distill::Problem;
using head::distill::Row;

static_assert(sizeof(Row) == LinearDistillState::kSavedFloats * sizeof(float));

// `check` knows the student's "..." and "V".
head::Operands check_teacher(Checks& check, const LinearDistillInputs::Side& teacher, const head::Operands& student) {
  check.tensor("teacher_hidden", teacher.hidden).floating().shape({"...", "Ht"});
  check.tensor("teacher_weight", teacher.weight).dtype_of("teacher_hidden", teacher.hidden).shape({"V", "Ht"});
  if (teacher.bias) check.tensor("teacher_bias", *teacher.bias).floating().shape({"V"});
  head::Operands operands = student;
  operands.hidden = Rows::of_vectors(teacher.hidden);
  operands.weight = Rows::of_vectors(teacher.weight);
  operands.bias = teacher.bias ? Rows::of_scalars(*teacher.bias) : Rows{};
  check.at_most("teacher_hidden's width Ht", operands.hidden.width, head::kMaxSize);
  operands.width = static_cast<int>(operands.hidden.width);
  return operands;
}

Objective check_objective(const Checks& check, const LinearDistillOptions& options) {
  const softmax::ScoreMap student =
      softmax::check_logit_options(check, {options.temperature, options.logit_scale, options.softcap});
  check.positive("teacher_logit_scale", options.teacher_logit_scale);
  if (options.teacher_softcap) check.positive("teacher_softcap", *options.teacher_softcap);
  const LogitOptions teacher{
      softmax::check_teacher_temperature(check, options.teacher_temperature, options.temperature),
      options.teacher_logit_scale, options.teacher_softcap};
  return {.kind = options.kind,
          .mixture = options.kind == Kind::kJsd ? softmax::check_beta(check, options.beta) : softmax::Mixture{},
          .student = student,
          .teacher = softmax::check_logit_options(Checks("linear_distill_loss, of the teacher"), teacher)};
}

// Packing has float16's precision, which is lost only beside bfloat16's. JSD is itself summed from what is kept, so
// for it both sides' logits must be that coarse: products of bfloat16, with no bias that might outweigh them.
bool packs_logits(const LinearDistillInputs& inputs, Kind kind) {
  const LinearDistillInputs::Side& student = inputs.student;
  const LinearDistillInputs::Side& teacher = inputs.teacher;
  if (!student.hidden.device().is_cuda() || student.hidden.dtype() != DType::kBFloat16) return false;
  return kind != Kind::kJsd || (teacher.hidden.dtype() == DType::kBFloat16 && !student.bias && !teacher.bias);
}

Problem check_problem(Checks& check, const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                      const LinearDistillState& state) {
  const auto& [hidden, weight, bias] = inputs.student;
  head::Operands student = head::check_operands(check, hidden, weight, bias, state.shard).operands;
  student.allows_tf32 = inputs.allow_tf32;
  return {.student = student,
          .teacher = check_teacher(check, inputs.teacher, student),
          .objective = check_objective(check, options),
          .reducer = softmax::check_reduction(check, options.reduction,
                                              softmax::check_mask(check, inputs.mask, student.tokens)),
          .packs_logits = packs_logits(inputs, options.kind)};
}

Row* check_saved(Checks& check, const MutableTensorView& saved) {
  check.tensor("state.saved", saved)
      .dtype({DType::kFloat32})
      .shape({"...", LinearDistillState::kSavedFloats})
      .contiguous()
      .aligned(alignof(Row));
  return static_cast<Row*>(saved.mutable_data());
}

KeptBuffers check_kept(Checks& check, const std::optional<KeptLogits>& kept, const Problem& problem) {
  if (!kept) return {};
  const head::Operands& student = problem.student;
  const auto groups = static_cast<int>(ceil_div(student.weight.count, KeptLogits::kGroup));
  check.at_most("the vocabulary V of kept logits", student.weight.count, head::kMaxSize / 2);
  check.tensor("state.kept.logits", kept->logits)
      .dtype({problem.packs_logits ? DType::kFloat16 : DType::kFloat32})
      .shape({student.tokens, 2 * groups * KeptLogits::kGroup})
      .contiguous()
      .aligned(64);
  check.tensor("state.kept.notes", kept->notes)
      .dtype({DType::kFloat32})
      .shape({student.tokens, 2 * groups + KeptLogits::kExtraNotes})
      .contiguous()
      .aligned(8);
  return {kept->logits.mutable_data(), static_cast<float*>(kept->notes.mutable_data()), groups};
}

Forward check_pass(Checks check, const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                   const LinearDistillState& state, const LinearDistillOutputs& outputs) {
  const Problem problem = check_problem(check, inputs, options, state);
  softmax::check_loss(check, "loss", outputs.loss, problem.reducer).contiguous();
  if (outputs.entropy) check.tensor("entropy", *outputs.entropy).dtype({DType::kFloat32}).shape({"..."}).contiguous();
  auto* const loss = static_cast<float*>(outputs.loss.mutable_data());
  return {.problem = problem,
          .kept = check_kept(check, state.kept, problem),
          .results = {.objective = problem.objective,
                      .live = problem.reducer.live,
                      .exchange = softmax::check_exchange(check, state.shard, problem.student.tokens,
                                                          options.kind == Kind::kJsd),
                      .saved = check_saved(check, state.saved),
                      .loss = loss,
                      .entropy = outputs.entropy ? static_cast<float*>(outputs.entropy->mutable_data()) : nullptr}};
}

Backward check_pass(Checks check, const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                    const LinearDistillState& state, const LinearDistillUpstream& upstream,
                    const HeadGradients& gradients) {
  const Problem problem = check_problem(check, inputs, options, state);
  Backward pass{.problem = problem,
                .kept = check_kept(check, state.kept, problem),
                .upstream = {.objective = problem.objective, .saved = check_saved(check, state.saved)},
                .gradients = head::check_gradients(check, inputs.student.weight, inputs.student.bias, gradients)};
  if (upstream.loss) {
    softmax::check_loss(check, "grad_loss", *upstream.loss, problem.reducer);
    // With no strides, every token reads the one scalar.
    pass.upstream.loss =
        problem.reducer.reduces() ? Rows{.data = upstream.loss->data()} : Rows::of_scalars(*upstream.loss);
  }
  if (upstream.entropy) {
    check.tensor("grad_entropy", *upstream.entropy).dtype({DType::kFloat32}).shape({"..."});
    pass.upstream.entropy = Rows::of_scalars(*upstream.entropy);
  }
  return pass;
}

[[maybe_unused]] bool suits_hopper(const Forward& pass) { return pass.problem.suits_hopper(); }
[[maybe_unused]] bool suits_hopper(const Backward& pass) {
  return pass.problem.suits_hopper() && pass.gradients.suit_hopper();
}

void take_reduction_buffers(Forward& pass, Arena& arena) {
  pass.partials = softmax::Partials::take(arena);
  pass.reduced_loss = std::exchange(pass.results.loss, arena.take<float>(pass.problem.student.tokens));
}

void take_reduction_buffers(Backward& pass, Arena& arena) {
  pass.partials = softmax::Partials::take(arena);
  pass.upstream.loss_weight = arena.take<float>(1);
}

// The checked call, as a function of its arena.
template <class... Args>
auto plan(std::string_view op, const Context& context, const Args&... args) {
  const auto checked = check_pass(Checks(op), args...);
  return [checked, site = Site::of(checked.problem.student.device, context)](Arena& arena) {
    auto pass = checked;
    if (pass.problem.reducer.reduces()) take_reduction_buffers(pass, arena);
    if constexpr (kHasHopper) {
      if (site.is_hopper() && suits_hopper(pass)) return run_hopper(pass, arena, site);
    }
    site.run(pass, arena);
  };
}

constexpr std::string_view kForward = "linear_distill_loss";
constexpr std::string_view kBackward = "linear_distill_loss_backward";

}  // namespace

void linear_distill_loss(const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                         const LinearDistillState& state, const LinearDistillOutputs& outputs, const Context& context) {
  Arena::run(kForward, context.workspace, plan(kForward, context, inputs, options, state, outputs));
}

size_t linear_distill_loss_workspace_bytes(const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                                           const LinearDistillState& state, const LinearDistillOutputs& outputs,
                                           const Context& context) {
  return Arena::measure(plan(kForward, context, inputs, options, state, outputs));
}

void linear_distill_loss_backward(const LinearDistillInputs& inputs, const LinearDistillOptions& options,
                                  const LinearDistillState& state, const LinearDistillUpstream& upstream,
                                  const HeadGradients& gradients, const Context& context) {
  Arena::run(kBackward, context.workspace, plan(kBackward, context, inputs, options, state, upstream, gradients));
}

size_t linear_distill_loss_backward_workspace_bytes(const LinearDistillInputs& inputs,
                                                    const LinearDistillOptions& options,
                                                    const LinearDistillState& state,
                                                    const LinearDistillUpstream& upstream,
                                                    const HeadGradients& gradients, const Context& context) {
  return Arena::measure(plan(kBackward, context, inputs, options, state, upstream, gradients));
}

}  // namespace arcweld
