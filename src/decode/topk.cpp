// `block_topk` and `block_topk_pages`: argument checks, and the choice of back end.
#include "decode/topk.h"

#include "arcweld/decode/topk.h"
#include "arcweld/detail/binding.h"
#include "core/checks.h"

namespace arcweld {
namespace {

using topk::Problem;

// Rows, positions and entries are counted in 32 bits, with room for one sum. Offsets are 64-bit.
constexpr int64_t kMaxSize = int64_t{1} << 30;

int check_count(const Checks& check, std::string_view name, int64_t value, int64_t limit) {
  if (value < 1) check.fail(name, " must be at least 1, but is ", value);
  check.at_most(name, value, limit);
  return static_cast<int>(value);
}

void check_output(Checks& check, std::string_view name, const TensorView& tensor, std::initializer_list<Dim> shape) {
  check.tensor(name, tensor).dtype({DType::kInt32}).shape(shape);
  if (is_broadcast(tensor)) {
    check.fail(name, " must not overlap itself, but has shape ", to_string(tensor.shape()), " and strides ",
               to_string(tensor.strides()));
  }
}

Problem check_problem(Checks& check, const BlockTopkInputs& inputs) {
  const TensorView& score = inputs.score;
  check.tensor("score", score).floating().shape({"heads", "B", "S"});
  check.tensor("seq_lens", inputs.seq_lens).index().shape({"B"});
  const int block_size = check_count(check, "block_size", inputs.block_size, kMaxSize);
  const int k = check_count(check, "k", inputs.k, BlockTopkInputs::kMaxK);

  const int64_t heads = score.shape()[0];
  const int64_t batch = score.shape()[1];
  const int64_t width = score.shape()[2];
  check.at_most("score's heads", heads, kMaxSize);
  check.at_most("score's batch B", batch, kMaxSize);
  check.at_most("score's heads * B", heads * batch, kMaxSize);
  check.at_most("score's width S", width, topk::kMaxWidth);
  check.at_most("S * block_size", width * block_size, kMaxSize);
  return {.score = {score.data(), {score.strides()[0], score.strides()[1], width > 1 ? score.strides()[2] : 1}},
          .seq_lens = Indices::of(inputs.seq_lens),
          .blocks = {.size = Divisor(block_size), .max_tokens = static_cast<int>(width * block_size)},
          .heads = static_cast<int>(heads),
          .batch = static_cast<int>(batch),
          .width = static_cast<int>(width),
          .k = k,
          .dtype = score.dtype()};
}

topk::Pages check_cache(Checks& check, const Problem& problem, const BlockTopkCache& cache) {
  check.tensor("req_to_token", cache.req_to_token).dtype({DType::kInt32}).shape({"requests", "M"});
  check.tensor("slot_ids", cache.slot_ids).index().shape({"B"});
  const int positions = check_count(check, "req_to_token's width M", cache.req_to_token.shape()[1], kMaxSize);
  const int page_size = check_count(check, "page_size", cache.page_size, kMaxSize);
  const int block_size = problem.blocks.size.value();
  if (block_size % page_size != 0)
    check.fail("page_size must divide block_size (", block_size, "), but is ", page_size);
  const int per_block = block_size / page_size;
  check.at_most("k * block_size / page_size", int64_t{problem.k} * per_block, BlockTopkPages::kMaxEntries);
  return {.size = Divisor(page_size), .per_block = Divisor(per_block), .last_position = positions - 1};
}

int* integers(const MutableTensorView& tensor) { return static_cast<int*>(tensor.mutable_data()); }

}  // namespace

void detail::check_topk_indices(std::string_view op, const TensorView& seq_lens,
                                const std::optional<TensorView>& slot_ids, int64_t requests) {
  Checks check(op);
  check.tensor("seq_lens", seq_lens).index().shape({"B"});
  if (slot_ids) check.tensor("slot_ids", *slot_ids).index().shape({"B"});
  for (int64_t sequence = 0; sequence < seq_lens.shape()[0]; ++sequence) {
    if (const int64_t length = Indices::of(seq_lens)[sequence]; length < 0) {
      check.fail<IndexError>("seq_lens must not be negative, but is ", length, " for sequence ", sequence);
    }
    if (!slot_ids) continue;
    if (const int64_t slot = Indices::of(*slot_ids)[sequence]; slot < 0 || slot >= requests) {
      check.fail<IndexError>("slot_ids must be in [0, ", requests, "), but is ", slot, " for sequence ", sequence);
    }
  }
}

void block_topk(const BlockTopkInputs& inputs, const MutableTensorView& out, const Context& context) {
  constexpr std::string_view kName = "block_topk";
  Checks check(kName);
  const Problem problem = check_problem(check, inputs);
  check_output(check, "out", out, {"heads", "B", problem.k});
  const Site site = Site::of(inputs.score.device(), context);
  if (site.is_cpu()) detail::check_topk_indices(kName, inputs.seq_lens, std::nullopt, 0);
  site.run(problem, topk::IdOutput{{integers(out), {out.strides()[0], out.strides()[1], out.strides()[2]}}});
}

void block_topk_pages(const BlockTopkInputs& inputs, const BlockTopkCache& cache, const BlockTopkPages& outputs,
                      const Context& context) {
  constexpr std::string_view kName = "block_topk_pages";
  Checks check(kName);
  const Problem problem = check_problem(check, inputs);
  const topk::Pages pages = check_cache(check, problem, cache);
  const auto& [table, lengths] = outputs;
  check_output(check, "page_table", table, {problem.rows(), problem.k * pages.per_block.value()});
  check_output(check, "lengths", lengths, {problem.rows()});
  const TensorView& tokens = cache.req_to_token;
  const int64_t requests = tokens.shape()[0];
  const Site site = Site::of(inputs.score.device(), context);
  if (site.is_cpu()) detail::check_topk_indices(kName, inputs.seq_lens, cache.slot_ids, requests);

  const topk::PageOutput output{
      .table = {integers(table), {table.strides()[0], problem.heads * table.strides()[0], table.strides()[1]}},
      .lengths = {integers(lengths), {lengths.strides()[0]}},
      .req_to_token = {static_cast<const int*>(tokens.data()), {0, tokens.strides()[0], tokens.strides()[1]}},
      .slot_ids = Indices::of(cache.slot_ids),
      .requests = requests,
      .pages = pages};
  site.run(problem, output);
}

}  // namespace arcweld
