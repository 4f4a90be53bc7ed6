// Logits of so few classes that a lane for each would leave many lanes idle.
//
// Here the lanes share the terms of one sum, and the left factor is read where it lies. The order of
// a sum depends on the shape of the right factor alone.
#pragma once
#include "blocks.h"

namespace xent {
namespace {

template <class R>
class FewColumns {
  using V = Reals<R>;
  static constexpr size_t W = kLanes<R>, kColumns = 5, kMostColumns = 25;
  // Adding up the lanes would outweigh shorter sums.
  static constexpr size_t kLeastTerms = 16 * W;

 public:
  static constexpr size_t kRows = kVectorBytes == 64 ? 4 : 2;

  static bool suits(const ProductCall& call, size_t room) {
    const size_t columns = rounded_up(call.out.columns(), kColumns), terms = rounded_up(call.left.columns(), W);
    return !call.is_gradient && !call.left.transposed && columns <= kMostColumns && terms >= kLeastTerms &&
           columns * 5 <= rounded_up(call.out.columns(), W) * 4 && columns * terms * sizeof(R) <= room;
  }

  // Copies each column of the right factor into `packed`, padded with zeros.
  FewColumns(const ProductCall& call, R* packed) : call(call), packed(packed) {
    Matrix by_column = call.right;
    by_column.transposed = !by_column.transposed;
    memset(packed, 0, groups * kColumns * stride * sizeof(R));
    copy_block(by_column, {0, by_column.rows()}, {0, terms}, packed, stride);
    for (size_t j = 0; j < by_column.rows(); j++) memset(packed + j * stride + terms, 0, (stride - terms) * sizeof(R));
  }

  XENT_APART void multiply(Range rows, const R* bias, R* sums, size_t sums_stride) const {
    typed(call.left.array, [&](auto* data) XENT_LAMBDA {
      auto row_at = [&](size_t row) { return stored_row(call.left, data, lesser(row, call.left.rows() - 1)); };
      for (size_t group = 0; group < groups; group++) {
        // The groups take turns to fetch the next rows, which keeps the memory busy throughout.
        decltype(data) left[kRows], ahead[kRows];
        for (size_t row = 0; row < kRows; row++) {
          const size_t next = group * share + row;
          left[row] = row_at(rows.first + row);
          ahead[row] = row < share && next < kRows ? row_at(rows.first + kRows + next) : nullptr;
          memcpy(sums + row * sums_stride + group * kColumns, bias + group * kColumns, kColumns * sizeof(R));
        }
        for (size_t k = 0; k < terms; k += kRunTerms * W)
          add_run(left, ahead, packed + group * kColumns * stride, Range::from(k, kRunTerms * W, terms),
                  sums + group * kColumns, sums_stride);
      }
    });
  }

 private:
  const ProductCall& call;
  R* const packed;
  const size_t terms = call.left.columns(), stride = rounded_up(terms, W);
  const size_t groups = (call.out.columns() + kColumns - 1) / kColumns, share = (kRows + groups - 1) / groups;

  template <class T>
  XENT_APART void add_run(T* const* left, T* const* ahead, const R* right, Range run, R* sums, size_t sums_stride) const {
    V lanes[kRows][kColumns];
#pragma GCC unroll 32
    for (size_t i = 0; i < kRows * kColumns; i++) lanes[i / kColumns][i % kColumns] = V{};
    auto step = [&](size_t k, auto read_row) XENT_LAMBDA {
      V values[kRows];
#pragma GCC unroll 4
      for (size_t row = 0; row < kRows; row++) {
        if (ahead[row]) __builtin_prefetch(ahead[row] + k, 0, 2);
        values[row] = read_row(row);
      }
#pragma GCC unroll 8
      for (size_t j = 0; j < kColumns; j++) {
        const V weights = load<V>(right + j * stride + k);
#pragma GCC unroll 4
        for (size_t row = 0; row < kRows; row++) lanes[row][j] = mul_add(values[row], weights, lanes[row][j]);
      }
    };
    // The odd terms come first, since the calls that read them would take sums out of their registers.
    const size_t whole = run.end() / W * W;
    if (whole < run.end()) step(whole, [&](size_t row) XENT_LAMBDA { return read_first<R>(left[row] + whole, run.end() - whole); });
    for (size_t k = run.first; k < whole; k += W) step(k, [&](size_t row) XENT_LAMBDA { return read<R>(left[row] + k); });
#pragma GCC unroll 32
    for (size_t i = 0; i < kRows * kColumns; i++)
      sums[i / kColumns * sums_stride + i % kColumns] += fold(lanes[i / kColumns][i % kColumns], [](V a, V b) { return a + b; })[0];
  }
};

}  // namespace
}  // namespace xent
