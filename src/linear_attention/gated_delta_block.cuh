// What one block of the gated delta rule does. It owns a tile of one head of one sequence, for all of its tokens.
//
// Its first four warps read the tokens, one ahead of the others, and write the outputs, one behind. The others hold the
// tile. All meet at one barrier before each token, and once after the last. Before `await_previous_kernel` a thread
// only works out addresses and hints to L2, which costs nothing while the kernel ahead is still running.
#pragma once

#include "core/divisor.h"
#include "linear_attention/gated_delta_tile.cuh"
#include "linear_attention/gated_delta_tokens.cuh"

namespace arcweld::delta {

constexpr int block_threads(Tiling tiling) { return tiling.threads() + kReaderWarps * gpu::kWarpSize; }

// The tile that a block owns.
struct Place {
  int sequence;
  int head;
  int first_value;
  int values;  // How many of the tile's values exist.
};

// Blocks are numbered by sequence, then head, then tile.
struct BlockMap {
  Divisor tiles;
  Divisor heads;
  Divisor group_size;
  int prefetch_distance;  // In blocks. 0 for no prefetch.
  int early_blocks;       // The first blocks, which start while the kernel ahead is still running.
};

template <class State, Tiling kTiling>
class Block {
 public:
  // One of each pair is filled while the other is used.
  struct Shared {
    Token<kTiling.keys> tokens[2];
    Partials<kTiling> outputs[2];
    Partials<kTiling> recalled;
  };

  ARCWELD_DEVICE Block(const Problem& problem, const BlockMap& map, Shared& shared)
      : problem_(problem), map_(map), shared_(shared), place_(place_of(blockIdx.x)) {}

  // With cu_seqlens there are blocks for one more sequence, which own the tokens that are in none.
  ARCWELD_DEVICE void run() const {
    if (place_.sequence == problem_.sequences.count) return clear_uncovered_tokens();
    gpu::warp_index() < kReaderWarps ? serve_tokens() : advance_state();
  }

 private:
  static_assert(kTiling.values() <= kReaderWarps * gpu::kWarpSize && kTiling.values() <= kTiling.keys);

  [[nodiscard]] ARCWELD_DEVICE Place place_of(unsigned block) const {
    const int state = map_.tiles.divide(block);
    const int first_value = map_.tiles.remainder(block) * kTiling.values();
    return {.sequence = map_.heads.divide(state),
            .head = map_.heads.remainder(state),
            .first_value = first_value,
            .values = min(problem_.value_size - first_value, kTiling.values())};
  }

  ARCWELD_DEVICE void advance_state() const {
    const Sequences& sequences = problem_.sequences;
    Tile<State, kTiling> tile(gpu::warp_index() - kReaderWarps, problem_.key_size, place_.values);
    const auto corner = [&](const States& states, int slot, int step) {
      return states.at<State>(slot, step, place_.head, tile.first_key(), place_.first_value + tile.first_value());
    };
    State* state = gpu::computed_here(corner(problem_.pool, 0, 0));

    gpu::await_previous_kernel();
    const int64_t slot = sequences.slot(place_.sequence);
    state += slot * problem_.pool.strides[kSlotAxis];
    tile.disconnect_if(!sequences.has_state(slot));
    tile.load(state, problem_.pool);
    const Span span = sequences.span(place_.sequence);
    tile.disconnect_if(!span.is_valid);
    const int length = span.end - span.begin;
    if (length <= 0) return;

#pragma unroll 1
    for (int step = 0; step < length; ++step) {
      gpu::block_sync();
      const auto& token = shared_.tokens[step & 1];
      auto corrections = tile.recall(token.k, shared_.recalled);
      const Gates gates = token.gates;
#pragma unroll
      for (int j = 0; j < kTiling.own_values; ++j) {
        corrections.values[j] = correction(token.v[tile.first_value() + j], corrections.values[j], gates);
      }
      const auto outputs = tile.update(token.k, token.q, corrections, gates);
      if (step + 1 == length && problem_.update_state) tile.store(state, problem_.pool);
      tile.share(tile.across_lanes(outputs), shared_.outputs[step & 1]);
      if (step < problem_.steps) tile.store(corner(problem_.step_states, place_.sequence, step), problem_.step_states);
    }
    gpu::block_sync();
  }

  // Thread i owns the output of the tile's value i.
  ARCWELD_DEVICE void serve_tokens() const {
    const Sequences& sequences = problem_.sequences;
    const int batch = sequences.batch(place_.sequence);
    const TokenReader<kTiling.keys> reader(problem_, batch, map_.group_size.divide(place_.head), place_.head,
                                           place_.first_value, place_.values);

    if (gpu::block_index() < map_.early_blocks) prefetch_inputs(reader);
    gpu::await_previous_kernel();
    const Span span = sequences.span(place_.sequence);
    if (span.is_empty()) return;
    reader.read(span.begin, shared_.tokens[0]);
    gpu::block_sync();
    const bool has_output = gpu::thread_index() < place_.values;
    const int64_t slot = has_output ? sequences.slot(place_.sequence) : 0;
    const bool is_live = span.is_valid && sequences.has_state(slot);
    const float filler = span.is_valid && sequences.is_padding(slot) ? 0 : kNaN;

#pragma unroll 1
    for (int token = span.begin; token < span.end; ++token) {
      const int parity = (token - span.begin) & 1;
      token + 1 < span.end ? reader.read(token + 1, shared_.tokens[parity ^ 1]) : prefetch_for_successor();
      Tile<State, kTiling>::join_recall();
      gpu::block_sync();
      if (has_output) write_output(batch, token, is_live ? shared_.outputs[parity].value_total(threadIdx.x) : filler);
    }
  }

  // Where a packed sequence's tokens and a slot's state lie can't be known before the wait.
  ARCWELD_DEVICE void prefetch_inputs(const TokenReader<kTiling.keys>& reader) const {
    const Sequences& sequences = problem_.sequences;
    if (!sequences.is_packed()) reader.prefetch_first();
    if (gpu::thread_index() != 0) return;
    if (sequences.is_packed()) gpu::prefetch_line(sequences.bounds.address(place_.sequence));
    if (sequences.slots.is_given()) gpu::prefetch_line(sequences.slots.address(place_.sequence));
  }

  // Brings a tile's worth of state into L2 for the block that will take this one's place. It is one stretch of that
  // block's head, even where a tile is a strip of every row: DRAM serves strips more slowly.
  ARCWELD_DEVICE void prefetch_for_successor() const {
    if (map_.prefetch_distance == 0 || gpu::thread_index() != (kReaderWarps - 1) * gpu::kWarpSize) return;
    const Place next = place_of(blockIdx.x + map_.prefetch_distance);
    if (next.sequence >= problem_.sequences.count) return;
    const int64_t slot = problem_.sequences.slot(next.sequence);
    if (!problem_.sequences.has_state(slot)) return;
    const State* head = problem_.pool.at<State>(slot, 0, next.head);
    gpu::prefetch_to_l2(head + int64_t{next.first_value} * problem_.key_size,
                        static_cast<uint32_t>(next.values * problem_.key_size) * sizeof(State));
  }

  ARCWELD_DEVICE void clear_uncovered_tokens() const {
    gpu::await_previous_kernel();
    if (gpu::thread_index() >= place_.values) return;
    const auto clear = [&](int begin, int end) {
#pragma unroll 1
      for (int token = begin; token < end; ++token) write_output(0, token, 0);
    };
    const Span covered = problem_.sequences.covered();
    clear(0, covered.begin);
    clear(covered.end, problem_.sequences.tokens);
  }

  ARCWELD_DEVICE void write_output(int batch, int token, float value) const {
    const Operand& out = problem_.out;
    gpu::store_float(out.data, out.dtype,
                     out.offset(batch, token, place_.head, place_.first_value + gpu::thread_index()), value);
  }

  const Problem& problem_;
  const BlockMap& map_;
  Shared& shared_;
  Place place_;
};

}  // namespace arcweld::delta
