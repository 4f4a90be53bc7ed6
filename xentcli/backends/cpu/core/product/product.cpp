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
  static constexpr size_t kRowStride = ByTerm ? 1 : kRun, kTermStride = ByTerm ? kStripRows : 1;

  struct Scratch {
    R panels[kBlockBytes / sizeof(R)];
    R strip[kStripRows * kRun];
    R sums[kStripRows][kMostBlockColumns + W];
    R bias[kMostBlockColumns];
  };
  static_assert(sizeof(Scratch) <= kProductScratchBytes);
  static constexpr size_t kSumsStride = kMostBlockColumns + W;

  const ProductCall& call;
  Scratch& scratch = *static_cast<Scratch*>(call.scratch);
  R* const packed_left = static_cast<R*>(call.scratch) + kProductScratchBytes / sizeof(R);
  const size_t all_rows = call.out.rows(), all_columns = call.out.columns(), all_terms = call.left.columns();

  // sums = start + a run of the strip times that of a panel. Nearly all the time is spent here.
  template <size_t Vectors>
  static XENT_APART void multiply_run(const R* strip, const R* panel, size_t steps, const R* start, size_t start_stride,
                                      R* sums, Fetcher& fetcher) {
    using Elements = Vec<typename Terms::Element, W>;
    V run[kStripRows][Vectors];
#pragma GCC unroll 32
    for (size_t i = 0; i < kStripRows * Vectors; i++) run[i / Vectors][i % Vectors] = V{};
    auto step = [&]() XENT_LAMBDA {
      Elements right[Vectors];
#pragma GCC unroll 4
      for (size_t v = 0; v < Vectors; v++) {
        if (v * sizeof(V) % kLine == 0) __builtin_prefetch(panel + v * W + kPanelAheadBytes / sizeof(R));
        right[v] = load<Elements>(panel + v * W);
      }
      if constexpr (ByTerm) __builtin_prefetch(strip + kStripAheadBytes / sizeof(R));
#pragma GCC unroll 16
      for (size_t row = 0; row < kStripRows; row++) {
        const Elements left = splat<Elements>(load<typename Terms::Element>(strip + row * kRowStride));
#pragma GCC unroll 4
        for (size_t v = 0; v < Vectors; v++) run[row][v] = Terms::add(run[row][v], left, right[v]);
      }
      strip += kTermStride, panel += Vectors * W;
    };
    for (; steps >= kStepsPerFetch; steps -= kStepsPerFetch) {
      fetcher.fetch_some();
#pragma GCC unroll kUnrolled
      for (size_t i = 0; i < kStepsPerFetch; i++) step();
    }
    for (; steps; steps--) step();
#pragma GCC unroll 32
    for (size_t i = 0; i < kStripRows * Vectors; i++) {
      const size_t row = i / Vectors, v = i % Vectors;
      store(sums + row * kSumsStride + v * W, load<V>(start + row * start_stride + v * W) + run[row][v]);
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

  XENT_APART void pack_left(Range rows, Range terms) {
    const Matrix stored = call.left.as_stored();
    for (size_t k = 0; k < terms.count; k += kRowsAtOnce) {
      const Range some = Range::from(terms.first + k, kRowsAtOnce, terms.end());
      const R* from[kRowsAtOnce];
      for (size_t t = 0; t < some.count; t++)
        from[t] = stored_row(stored, static_cast<const R*>(stored.array.data), some.first + t) + rows.first;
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

  template <class Finish>
  XENT_INLINE void write_sums(Range rows, Range columns, Finish finish) {
    for (size_t row = 0; row < rows.count; row++) {
      R* const out = stored_row(call.out, static_cast<R*>(call.out.array.data), rows.first + row) + columns.first;
      const R* const sums = scratch.sums[row];
      for (size_t j = 0; j < columns.count; j += W) write_first(out + j, finish(load<V>(sums + j)), columns.count - j);
    }
  }

  XENT_APART void write(Range rows, Range columns, bool are_logits) {
    const R scale = are_logits ? call.scale : 1;
    if (!are_logits || !call.cap) return write_sums(rows, columns, [=](V sum) XENT_LAMBDA { return sum * scale; });
    const Softcap<R> softcap(call.cap);
    write_sums(rows, columns, [=](V sum) XENT_LAMBDA { return softcap(sum * scale); });
  }

  void multiply_strip(Range rows, Range terms, Range columns, const R* packed) {
    const Range next_rows = Range::from(rows.end(), kStripRows, all_rows);
    const bool adds = call.is_gradient || terms.first;
    Fetcher fetcher;
    fetcher.add(call.out, adds ? next_rows : rows, columns);
    if (!ByTerm) fetcher.add(call.left, next_rows, terms);
    fetcher.spread_over(terms.count / kStepsPerFetch * ((columns.count + kPanel - 1) / kPanel) * 3 / 4);

    if (adds) copy_block(call.out, rows, columns, scratch.sums[0], kSumsStride);
    for (size_t k = 0; k < terms.count; k += kRun) {
      const Range run = Range::from(terms.first + k, kRun, terms.end());
      if constexpr (!ByTerm) copy_block(call.left, rows, run, scratch.strip, kRowStride);
      const R* const strip = ByTerm ? packed + k * kStripRows : scratch.strip;
      const R* const start = adds || k ? scratch.sums[0] : scratch.bias;
      for (size_t j = 0, lanes; j < columns.count; j += lanes) {
        lanes = panel_lanes(columns, j);
        multiply_run_of(lanes, strip, scratch.panels + j * terms.count + k * lanes, run.count, start + j,
                        adds || k ? kSumsStride : 0, scratch.sums[0] + j, fetcher);
      }
    }
    write(rows, columns, terms.end() == all_terms && !call.is_gradient);
  }

  void multiply_block(Range rows, Range terms, Range columns) {
    pack(terms, columns);
    read_bias(columns);
    for (size_t i = 0; i < rows.count; i += kStripRows)
      multiply_strip(Range::from(rows.first + i, kStripRows, rows.end()), terms, columns, ByTerm ? packed_left + i * terms.count : nullptr);
  }

  void run_on_few_columns() {
    const FewColumns<R> few(call, scratch.panels);
    read_bias({0, all_columns});
    for (size_t i = 0; i < all_rows; i += few.kRows) {
      const Range rows = Range::from(i, few.kRows, all_rows);
      few.multiply(rows, scratch.bias, scratch.sums[0], kSumsStride);
      write(rows, {0, all_columns}, true);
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
    // The rows that a short strip lacks are multiplied too, and subnormal leftovers there would be slow.
    memset(scratch.strip, 0, sizeof scratch.strip);
    if constexpr (ByTerm) {
      const size_t height = kPackedLeftBytes / sizeof(R) / depth / kStripRows * kStripRows;
      for (size_t i = 0; i < all_rows; i += height)
        for (size_t k = 0; k < all_terms; k += depth) {
          const Range rows = Range::from(i, height, all_rows), terms = Range::from(k, depth, all_terms);
          pack_left(rows, terms);
          for (size_t j = 0; j < all_columns; j += width) multiply_block(rows, terms, Range::from(j, width, all_columns));
        }
    } else {
      for (size_t j = 0; j < all_columns; j += width)
        for (size_t k = 0; k < all_terms; k += depth)
          multiply_block({0, all_rows}, Range::from(k, depth, all_terms), Range::from(j, width, all_columns));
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
