// Epilogues that see a tile's accumulator, in the layout that every mainloop shares. row_epilogue.cuh has the other
// kind.
#pragma once

#include <concepts>
#include <cstdint>

#include "gemm/callable.h"
#include "gemm/tile/accumulator.cuh"
#include "gemm/tile/tile.cuh"

namespace arcweld::gemm {

// What the mainloop does with the accumulator once the epilogue has had it. An epilogue declares one as `kOutput`, and
// a mainloop's `launch` lists those that it can serve.
enum class Output : std::uint8_t {
  kNone,    // Nothing: the epilogue writes its own results.
  kTile,    // Rounds it, and stores it to the problem's `out`.
  kStaged,  // Rounds it into shared memory, where the epilogue reads it again: `sm90::ReadsStaging`.
};

template <class Epilogue, Output... kServed>
concept OutputIsOneOf = ((Epilogue::kOutput == kServed) || ...);

template <class Epilogue>
inline constexpr bool kHasOutput = Epilogue::kOutput != Output::kNone;

struct NoCarry {};

// Whole warps call it. `Carry` is what a thread keeps from one tile of a chain to the next.
template <class Epilogue, class... Accumulators>
concept EpilogueOn = std::same_as<decltype(Epilogue::kOutput), const Output> &&
                     kIsCallable<Epilogue, const Tile&, Accumulators&..., typename Epilogue::Carry&>;

// It is a template over the accumulator, whose size is the mainloop's choice.
template <class Epilogue>
concept TileEpilogue = EpilogueOn<Epilogue, Accumulator<1, 128>>;

// For a `DualGemm`: it gets one strip of both results. The second is the output.
template <class Epilogue>
concept DualEpilogue = EpilogueOn<Epilogue, Accumulator<1, 128>, Accumulator<1, 128>>;

}  // namespace arcweld::gemm
