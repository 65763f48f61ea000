// Which mainloops take which epilogues and schedulers. What one can't serve must fail to compile, and not be skipped.
#include "gemm/portable/dual_mainloop.cuh"
#include "gemm/schedulers/tile_scheduler.cuh"
#include "gemm/sm90/dual_mainloop.cuh"
#include "gemm/sm90/float_mainloop.cuh"
#include "gemm/sm90/streaming_mainloop.cuh"

namespace arcweld::gemm::contracts {

using Plain = Gemm<gpu::BFloat16, Major::kK, Major::kK>;

template <class Mainloop, class Epilogue, class Problem = Plain, class Scheduler = TileScheduler<Mainloop>>
concept Serves = requires(gpu::Stream stream, Problem problem, Scheduler scheduler, Epilogue epilogue) {
  Mainloop::launch(stream, nullptr, problem, scheduler, epilogue);
};

// NOLINTBEGIN(misc-use-internal-linkage): their functions are only declared.
struct Undeclared {
  using Carry = NoCarry;

  template <class Acc>
  void operator()(const Tile& tile, Acc& acc, Carry& carry) const;
};

template <Output kDeclared>
struct Declared : Undeclared {
  static constexpr Output kOutput = kDeclared;
};

struct Staged : Declared<Output::kStaged> {
  static constexpr int kPasses = 1;

  [[nodiscard]] float load(const Tile& tile, int first_col, int pass) const;
  void read_staged(const Tile& tile, int first_col, int pass, sm90::ConsumerStaging::Boxes& boxes, float inputs) const;

  bool stores_tile;
};

template <Output kDeclared>
struct Dual {
  static constexpr Output kOutput = kDeclared;
  using Carry = NoCarry;

  template <class Acc>
  void operator()(const Tile& tile, Acc& first, Acc& second, Carry& carry) const;
};
// NOLINTEND(misc-use-internal-linkage)

template <class Mainloop>
constexpr std::array<bool, 3> kServed{Serves<Mainloop, Declared<Output::kNone>>,
                                      Serves<Mainloop, Declared<Output::kTile>>, Serves<Mainloop, Staged>};

static_assert(kServed<CooperativeMainloop> == std::array{true, true, true});
static_assert(kServed<PingPongMainloop> == std::array{true, true, false});
static_assert(kServed<PortableMainloop> == std::array{true, true, false});
static_assert(kServed<FloatMainloop> == std::array{true, true, false});
static_assert(kServed<StreamingMainloop> == std::array{true, false, false});

static_assert(!Serves<CooperativeMainloop, Undeclared>);
static_assert(!Serves<CooperativeMainloop, Declared<Output::kStaged>>, "It has no read_staged.");
static_assert(!Serves<CooperativeMainloop, Dual<Output::kTile>>);
static_assert(!Serves<CooperativeMainloop, Declared<Output::kTile>, Plain, TileScheduler<PingPongMainloop>>);

template <class Mainloop>
constexpr std::array<bool, 3> kServedInDual{Serves<Mainloop, Dual<Output::kTile>, DualGemm>,
                                            Serves<Mainloop, Dual<Output::kStaged>, DualGemm>,
                                            Serves<Mainloop, Declared<Output::kTile>, DualGemm>};

static_assert(kServedInDual<DualMainloop> == std::array{true, false, false});
static_assert(kServedInDual<PortableDualMainloop> == std::array{true, false, false});

}  // namespace arcweld::gemm::contracts
