// Blocks of a matrix of any type and layout: copying one into the kernel's own, and fetching one ahead.
#pragma once
#include "../convert.h"
#include "call.h"

namespace xent {
namespace {

constexpr size_t kLine = 64;

constexpr size_t rounded_up(size_t count, size_t step) { return (count + step - 1) / step * step; }

struct Range {
  size_t first, count;

  // Up to `most` of the indices from `first` to before `end`.
  static Range from(size_t first, size_t most, size_t end) { return {first, first < end ? lesser(most, end - first) : 0}; }
  size_t end() const { return first + count; }
};

template <class T>
XENT_INLINE T* stored_row(const Matrix& matrix, T* data, size_t row) {
  return data + (matrix.picks ? matrix.picks[row] : row) * matrix.stored_columns;
}

template <class R, class T>
XENT_INLINE void copy_straight(const Matrix matrix, const T* data, Range rows, Range columns, R* to, size_t stride) {
  constexpr size_t W = kLanes<R>;
  for (size_t i = 0; i < rows.count; i++, to += stride) {
    const T* const from = stored_row(matrix, data, rows.first + i) + columns.first;
    size_t j = 0;
#pragma GCC unroll 4
    for (; j + W <= columns.count; j += W) store(to + j, read<R>(from + j));
    if (j < columns.count) store(to + j, read_first<R>(from + j, columns.count - j));
  }
}

template <class R, class T>
XENT_INLINE void copy_transposed(const Matrix matrix, const T* data, Range rows, Range columns, R* to, size_t stride) {
  constexpr size_t W = kLanes<R>;
  for (size_t j = 0; j < columns.count; j += W) {
    const T* from[W];
    for (size_t lane = 0; lane < W; lane++)
      from[lane] = stored_row(matrix, data, columns.first + lesser(j + lane, columns.count - 1)) + rows.first;
    for (size_t i = 0; i < rows.count; i += W) {
      Reals<R> square[W];
      if (rows.first + i + W <= matrix.stored_columns) {
#pragma GCC unroll 16
        for (size_t lane = 0; lane < W; lane++) {
          __builtin_prefetch(from[lane] + i + W * matrix.stored_columns, 0, 2);
          square[lane] = read<R>(from[lane] + i);
        }
      } else {
        T last[W][W] = {};
        for (size_t lane = 0; lane < W; lane++) memcpy(last[lane], from[lane] + i, (rows.count - i) * sizeof(T));
#pragma GCC unroll 16
        for (size_t lane = 0; lane < W; lane++) square[lane] = read<R>(last[lane]);
      }
      transpose(square);
#pragma GCC unroll 16
      for (size_t lane = 0; lane < W; lane++)
        if (i + lane < rows.count) store(to + (i + lane) * stride + j, square[lane]);
    }
  }
}

// Fills whole vectors of each row. The lanes past the last column hold nothing of use.
template <class R>
XENT_APART void copy_block(const Matrix& matrix, Range rows, Range columns, R* to, size_t stride) {
  typed(matrix.array, [&](auto* data) XENT_LAMBDA {
    if (matrix.transposed) copy_transposed(matrix, data, rows, columns, to, stride);
    else copy_straight(matrix, data, rows, columns, to, stride);
  });
}

// Asks at once for a small block of a matrix that is not transposed.
XENT_INLINE void fetch(const Matrix& matrix, Range rows, Range columns) {
  const size_t size = size_of(matrix.array.type);
  for (size_t i = rows.first; i < rows.end(); i++) {
    const size_t start = (matrix.picks ? matrix.picks[i] : i) * matrix.stored_columns + columns.first;
    for (size_t j = 0; j < columns.count * size; j += kLine)
      __builtin_prefetch(static_cast<const char*>(matrix.array.data) + start * size + j, 0, 2);
  }
}

// Brings blocks into the second cache a few lines at a time, between multiplications. Asked for all at
// once, the lines would stall those.
class Fetcher {
  struct Lines {
    const Matrix* matrix;
    Range rows;
    size_t offset, bytes;  // within each stored row
  };
  Lines blocks[3];
  size_t waiting = 0, lines = 0, pace = 0;
  const char *next = nullptr, *end = nullptr;

  XENT_INLINE bool start_row() {
    if (!waiting) return false;
    Lines& block = blocks[waiting - 1];
    const Matrix& matrix = *block.matrix;
    const size_t row = matrix.picks ? matrix.picks[block.rows.first] : block.rows.first;
    next = static_cast<const char*>(matrix.array.data) + row * matrix.stored_columns * size_of(matrix.array.type) + block.offset;
    end = next + block.bytes;
    next -= reinterpret_cast<uintptr_t>(next) % kLine;
    block.rows.first++;
    waiting -= !--block.rows.count;
    return true;
  }

 public:
  // The last that is added comes first.
  void add(const Matrix& matrix, Range rows, Range columns) {
    if (!rows.count || !columns.count) return;
    if (matrix.transposed) std::swap(rows, columns);
    const size_t size = size_of(matrix.array.type);
    blocks[waiting++] = {&matrix, rows, columns.first * size, columns.count * size};
    lines += rows.count * (columns.count * size / kLine + 2);
  }

  void spread_over(size_t calls) { pace = calls ? lines / calls + 1 : 0; }

  XENT_INLINE void fetch_some() {
    if (next >= end && !start_row()) return;
    const char *line = next, *const stop = lesser(end, line + pace * kLine);
    for (; line < stop; line += kLine) __builtin_prefetch(line, 0, 2);
    next = line;
  }
};

}  // namespace
}  // namespace xent
