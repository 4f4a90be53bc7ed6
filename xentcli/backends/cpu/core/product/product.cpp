// The product of two matrices. Compiled for each instruction set, with XENT_PRODUCT naming the result.
//
// Each element of the result has a lane of its own, which sums the element's terms in order, a run at a
// time. So its bits depend on its own row and column alone, however the rows are cut up.
//
// A block of the right factor is packed into panels, and stays in the second cache. A strip of a few rows
// of the left factor then meets each panel in registers. few_columns.h takes over for few classes.
#include "../elementary.h"
#include "few_columns.h"

namespace xent {
namespace {

// Rows in a strip and vectors in a panel, whose sums take most of the registers.
#if defined(__AVX512F__)
constexpr size_t kStripRows = 8, kPanelVectors = 3;
#elif defined(__aarch64__)
// GCC gives each row's value a register of its own here.
constexpr size_t kStripRows = 6, kPanelVectors = 3;
#else
constexpr size_t kStripRows = 6, kPanelVectors = 2;
#endif
constexpr size_t kBlockBytes = 384 << 10;
// Narrower blocks would read the left factor too often, and wider ones push a strip's sums out of the first cache.
constexpr size_t kLeastBlockColumns = 192, kMostBlockColumns = 384;
constexpr size_t kStepsPerFetch = kVectorBytes == 64 ? 16 : 32, kPanelAheadBytes = 768, kStripAheadBytes = 1024;
// Packing reads this many stored rows side by side, each in order.
constexpr size_t kRowsAtOnce = 8;
// Narrow vectors leave too little time for a loop's own instructions.
constexpr int kUnrolled = kVectorBytes == 64 ? 1 : 4;
// The stored rows of the next block that one strip prefetches.
constexpr size_t kFetchedRows = 8;

// A part of the right factor that is packed at once.
struct Block {
  Range terms, columns;
};

template <class R>
struct Widened {
  using Real = R;
  using Element = R;
  static constexpr size_t kRun = kRunTerms;
  static XENT_INLINE Reals<R> add(Reals<R> sum, Reals<R> left, Reals<R> right) { return mul_add(left, right, sum); }
};

struct PairsInSoftware {
  using Real = float;
  using Element = int32_t;
  static constexpr size_t kRun = kRunTerms / 2;
  static XENT_INLINE Reals<float> upper(Ints<float> pair) { return (Reals<float>)((pair & 0x7F800000) == 0 ? 0 : pair & ~0xFFFF); }
  static XENT_INLINE Reals<float> add(Reals<float> sum, Ints<float> left, Ints<float> right) {
    return mul_add(upper(left << 16), upper(right << 16), mul_add(upper(left), upper(right), sum));
  }
};

#if defined(__AVX512F__)
struct Pairs : PairsInSoftware {
  // The intrinsic would need a compiler flag that lets BF16 instructions into the other kernels too.
  static XENT_INLINE Reals<float> add(Reals<float> sum, Ints<float> left, Ints<float> right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};
#else
using Pairs = PairsInSoftware;
#endif

// With ByTerm the left factor is transposed, so a strip's terms each lie on a page of their own. A block of
// it is therefore packed first, in one sweep, with each strip's values one term after another.
template <class Terms, bool ByTerm = false>
class BlockedProduct {
  using R = typename Terms::Real;
  using V = Reals<R>;
  static constexpr size_t W = kLanes<R>, kRun = Terms::kRun, kPanel = kPanelVectors * W;
  static constexpr size_t kTermStride = ByTerm ? kStripRows : 1;

  struct Scratch {
    R panels[kBlockBytes / sizeof(R)];
    R strip[kStripRows][kRun];
    R sums[kStripRows][kMostBlockColumns + W];
    R bias[kMostBlockColumns];
  };
  static_assert(sizeof(Scratch) <= kProductScratchBytes);
  static constexpr size_t kSumsStride = kMostBlockColumns + W;

  // For each row of a strip: its terms, the sums so far, and where the new sums go.
  struct Strip {
    const R *terms[kStripRows], *start[kStripRows];
    R* sums[kStripRows];
  };

  const ProductCall& call;
  Scratch& scratch = *static_cast<Scratch*>(call.scratch);
  R* const packed_left = static_cast<R*>(call.scratch) + kProductScratchBytes / sizeof(R);
  const size_t all_rows = call.out.rows(), all_columns = call.out.columns(), all_terms = call.left.columns();
  // Rows that lie a multiple of 2 kB apart would push each other out of the first cache.
  const bool copies_left = !ByTerm && (call.left.array.type != call.out.array.type || all_terms * sizeof(R) % 2048 == 0);

  // sums = start + a run of the strip times that of a panel. Nearly all the time is spent here.
  template <size_t Vectors>
  static XENT_APART void multiply_run(const Strip& strip, const R* panel, size_t steps, size_t column, Fetcher& fetcher) {
    using Elements = Vec<typename Terms::Element, W>;
    V run[kStripRows][Vectors];
#pragma GCC unroll 32
    for (size_t i = 0; i < kStripRows * Vectors; i++) run[i / Vectors][i % Vectors] = V{};
    size_t k = 0;
    auto step = [&]() XENT_LAMBDA {
      Elements right[Vectors];
#pragma GCC unroll 4
      for (size_t v = 0; v < Vectors; v++) {
        if (v * sizeof(V) % kLine == 0) __builtin_prefetch(panel + v * W + kPanelAheadBytes / sizeof(R));
        right[v] = load<Elements>(panel + v * W);
      }
      if constexpr (ByTerm) __builtin_prefetch(strip.terms[0] + k + kStripAheadBytes / sizeof(R));
#pragma GCC unroll 16
      for (size_t row = 0; row < kStripRows; row++) {
        const R* const terms = ByTerm ? strip.terms[0] + row : strip.terms[row];
        const Elements left = splat<Elements>(load<typename Terms::Element>(terms + k));
#pragma GCC unroll 4
        for (size_t v = 0; v < Vectors; v++) run[row][v] = Terms::add(run[row][v], left, right[v]);
      }
      k += kTermStride, panel += Vectors * W;
    };
    for (; steps >= kStepsPerFetch; steps -= kStepsPerFetch) {
      fetcher.fetch_some();
#pragma GCC unroll kUnrolled
      for (size_t i = 0; i < kStepsPerFetch; i++) step();
    }
    for (; steps; steps--) step();
#pragma GCC unroll 16
    for (size_t row = 0; row < kStripRows; row++) {
      const R* const start = strip.start[row] + column;
      R* const sums = strip.sums[row] + column;
#pragma GCC unroll 4
      for (size_t v = 0; v < Vectors; v++) store(sums + v * W, load<V>(start + v * W) + run[row][v]);
    }
  }

  // The last panel of a block may have fewer vectors.
  template <size_t Vectors = kPanelVectors, class... Arguments>
  static XENT_INLINE void multiply_run_of(size_t lanes, Arguments&&... arguments) {
    if (lanes == Vectors * W) return multiply_run<Vectors>(arguments...);
    if constexpr (Vectors > 1) multiply_run_of<Vectors - 1>(lanes, arguments...);
  }

  // A panel of one vector is slow, so the last two share their vectors where that avoids it.
  static size_t panel_lanes(Range columns, size_t first) {
    const size_t left = rounded_up(columns.count - first, W);
    return left == kPanel + W && kPanelVectors > 2 ? kPanel - W : lesser(kPanel, left);
  }

  void pack(Range terms, Range columns) {
    const size_t step = call.right.transposed ? terms.count : kRowsAtOnce;
    for (size_t k = 0; k < terms.count; k += step) {
      const Range some = Range::from(terms.first + k, step, terms.end());
      if (!call.right.transposed) fetch(call.right, Range::from(some.end(), step, terms.end()), columns);
      for (size_t j = 0, lanes; j < columns.count; j += lanes) {
        lanes = panel_lanes(columns, j);
        const Range panel = Range::from(columns.first + j, lanes, columns.end());
        copy_block(call.right, some, panel, scratch.panels + j * terms.count + k * lanes, lanes);
      }
    }
  }

  const R* left_row(size_t stored) const { return stored_row(call.left, static_cast<const R*>(call.left.array.data), stored); }

  XENT_APART void pack_left(Range rows, Range terms) {
    for (size_t k = 0; k < terms.count; k += kRowsAtOnce) {
      const Range some = Range::from(terms.first + k, kRowsAtOnce, terms.end());
      const R* from[kRowsAtOnce];
      for (size_t t = 0; t < some.count; t++) from[t] = left_row(some.first + t) + rows.first;
      for (size_t i = 0; i < rows.count; i += kStripRows) {
        R* const to = packed_left + i * terms.count + k * kStripRows;
        const size_t count = lesser(kStripRows, rows.count - i);
        if (count < kStripRows) memset(to, 0, some.count * kStripRows * sizeof(R));
        for (size_t t = 0; t < some.count; t++)
          if (count == kStripRows) memcpy(to + t * kStripRows, from[t] + i, kStripRows * sizeof(R));
          else memcpy(to + t * kStripRows, from[t] + i, count * sizeof(R));
      }
    }
  }

  void read_bias(Range columns) {
    if (call.bias.array.data) copy_block(call.bias, {0, 1}, columns, scratch.bias, 0);
    else memset(scratch.bias, 0, sizeof scratch.bias);
  }

  R* out_row(size_t row, Range columns) const {
    return stored_row(call.out, static_cast<R*>(call.out.array.data), row) + columns.first;
  }

  template <class Finish>
  XENT_INLINE void write_sums(Range rows, Range columns, bool in_place, Finish finish) {
    for (size_t row = 0; row < rows.count; row++) {
      R* const out = out_row(rows.first + row, columns);
      const R* const sums = in_place ? out : scratch.sums[row];
      for (size_t j = 0; j < columns.count; j += W) write_first(out + j, finish(load<V>(sums + j)), columns.count - j);
    }
  }

  XENT_APART void write(Range rows, Range columns, bool in_place, bool are_logits) {
    const R scale = are_logits ? call.scale : 1;
    if (are_logits && call.cap) {
      const Softcap<R> softcap(call.cap);
      write_sums(rows, columns, in_place, [=](V sum) XENT_LAMBDA { return softcap(sum * scale); });
    } else if (scale != 1 || !in_place) {
      write_sums(rows, columns, in_place, [=](V sum) XENT_LAMBDA { return sum * scale; });
    }
  }

  // `packed` has the strip's terms under ByTerm. `upcoming` is what to fetch of the right factor's next block.
  void multiply_strip(Range rows, Range terms, Range columns, const R* packed, Block upcoming) {
    const Range next_rows = Range::from(rows.end(), kStripRows, all_rows);
    // The kernel stores whole vectors of a whole strip. At the result's edges they go through the scratch.
    const bool adds = call.is_gradient || terms.first, in_place = rows.count == kStripRows && columns.count % W == 0;
    Fetcher fetcher;
    fetcher.add(call.right, upcoming.terms, upcoming.columns);
    fetcher.add(call.out, next_rows, columns);
    if (!ByTerm) fetcher.add(call.left, next_rows, terms);
    fetcher.spread_over(terms.count / kStepsPerFetch * ((columns.count + kPanel - 1) / kPanel) * 3 / 4);

    Strip strip;
    if (adds && !in_place) copy_block(call.out, rows, columns, scratch.sums[0], kSumsStride);
    for (size_t row = 0; row < kStripRows; row++) strip.sums[row] = in_place ? out_row(rows.first + row, columns) : scratch.sums[row];
    for (size_t k = 0; k < terms.count; k += kRun) {
      const Range run = Range::from(terms.first + k, kRun, terms.end());
      if (copies_left) copy_block(call.left, rows, run, scratch.strip[0], kRun);
      for (size_t row = 0; row < kStripRows; row++) {
        strip.start[row] = adds || k ? strip.sums[row] : scratch.bias;
        const size_t own = lesser(row, rows.count - 1);  // A short strip repeats its last row.
        if (ByTerm) strip.terms[row] = packed + k * kStripRows + row;
        else strip.terms[row] = copies_left ? scratch.strip[own] : left_row(rows.first + own) + run.first;
      }
      for (size_t j = 0, lanes; j < columns.count; j += lanes) {
        lanes = panel_lanes(columns, j);
        multiply_run_of(lanes, strip, scratch.panels + j * terms.count + k * lanes, run.count, j, fetcher);
      }
    }
    write(rows, columns, in_place, terms.end() == all_terms && !call.is_gradient);
  }

  void multiply_block(Range rows, Block block, Block next) {
    pack(block.terms, block.columns);
    read_bias(block.columns);
    // The last strips each fetch a few stored rows of the next block, so that packing it need not wait for memory.
    const Range stored = call.right.transposed ? next.columns : next.terms;
    for (size_t i = 0; i < rows.count; i += kStripRows) {
      Block upcoming = next;
      const size_t strips_after = (rows.count - i - 1) / kStripRows;
      (call.right.transposed ? upcoming.columns : upcoming.terms) =
          Range::from(stored.first + strips_after * kFetchedRows, kFetchedRows, stored.end());
      const R* const packed = ByTerm ? packed_left + i * block.terms.count : nullptr;
      multiply_strip(Range::from(rows.first + i, kStripRows, rows.end()), block.terms, block.columns, packed, upcoming);
    }
  }

  void run_on_few_columns() {
    const FewColumns<R> few(call, scratch.panels);
    read_bias({0, all_columns});
    for (size_t i = 0; i < all_rows; i += few.kRows) {
      const Range rows = Range::from(i, few.kRows, all_rows);
      few.multiply(rows, scratch.bias, scratch.sums[0], kSumsStride);
      write(rows, {0, all_columns}, false, true);
    }
  }

  // The size of equal parts of up to `most`, which like the result is a multiple of `step`.
  static size_t part_size(size_t all, size_t most, size_t step) {
    const size_t parts = (all + most - 1) / most;
    return rounded_up((all + parts - 1) / parts, step);
  }

 public:
  explicit BlockedProduct(const ProductCall& call) : call(call) {}

  void run() {
    if constexpr (std::is_same_v<Terms, Widened<R>>)
      if (FewColumns<R>::suits(call, sizeof scratch.panels)) return run_on_few_columns();
    constexpr size_t kElements = kBlockBytes / sizeof(R);
    const size_t least_columns = lesser(kLeastBlockColumns, rounded_up(all_columns, kPanel));
    const size_t depth = part_size(all_terms, kElements / least_columns / kRun * kRun, kRun);
    const size_t width = part_size(all_columns, lesser(kMostBlockColumns, kElements / depth) / kPanel * kPanel, kPanel);
    auto block_at = [&](size_t k, size_t j) { return Block{Range::from(k, depth, all_terms), Range::from(j, width, all_columns)}; };
    if constexpr (ByTerm) {
      const size_t height = kPackedLeftBytes / sizeof(R) / depth / kStripRows * kStripRows;
      for (size_t i = 0; i < all_rows; i += height)
        for (size_t k = 0; k < all_terms; k += depth) {
          const Range rows = Range::from(i, height, all_rows);
          pack_left(rows, block_at(k, 0).terms);
          for (size_t j = 0; j < all_columns; j += width) multiply_block(rows, block_at(k, j), block_at(k, j + width));
        }
    } else {
      for (size_t j = 0; j < all_columns; j += width)
        for (size_t k = 0; k < all_terms; k += depth)
          multiply_block({0, all_rows}, block_at(k, j), k + depth < all_terms ? block_at(k + depth, j) : block_at(0, j + width));
    }
  }
};

void multiply(const ProductCall& call) {
  [[maybe_unused]] FlushSubnormals flush;
  const bool is_wide = call.out.array.type == Type::float64;
  if (call.left.transposed && is_wide) BlockedProduct<Widened<double>, true>(call).run();
  else if (call.left.transposed) BlockedProduct<Widened<float>, true>(call).run();
  else if (is_wide) BlockedProduct<Widened<double>>(call).run();
  else if (call.multiplication == Multiplication::kWidened) BlockedProduct<Widened<float>>(call).run();
  else if (call.multiplication == Multiplication::kPairs) BlockedProduct<Pairs>(call).run();
  else BlockedProduct<PairsInSoftware>(call).run();
}

template <class R>
void apply_slope_in(const SlopeCall& call) {
  using V = Reals<R>;
  R* const gradient = static_cast<R*>(call.gradient.data);
  const R* const logits = static_cast<const R*>(call.logits.data);
  const R scale = call.scale, inverse_cap = logits ? 1 / call.cap : 0;
  for (size_t i = 0, count = call.count; i < count; i += kLanes<R>) {
    const V tanh = logits ? read_first<R>(logits + i, count - i) * inverse_cap : V{};
    const V slope = scale * greater(V{}, mul_add(-tanh, tanh, splat<V>(1)));
    write_first(gradient + i, read_first<R>(gradient + i, count - i) * slope, count - i);
  }
}

void apply_slope(const SlopeCall& call) {
  [[maybe_unused]] FlushSubnormals flush;
  call.gradient.type == Type::float64 ? apply_slope_in<double>(call) : apply_slope_in<float>(call);
}

}  // namespace

extern const ProductKernels XENT_PRODUCT = {multiply, apply_slope};

}  // namespace xent
