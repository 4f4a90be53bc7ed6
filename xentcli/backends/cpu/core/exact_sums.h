// Counts and exact sums by key. backends/exact_sums.py describes the table, and states this in NumPy.
#pragma once
#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>

#include "buffers.h"

namespace xent {
namespace exact_sums {

enum Field { kCount, kPlusInfinities, kMinusInfinities, kFirstDigit };
constexpr int kDigitBits = 32, kLowestExponent = -160;
// The table lines of this many rows are computed together, in a loop that the compiler can vectorise.
constexpr size_t kLinesAtOnce = 1024;

struct Key {
  const void* array;  // null if absent; else uint8, int32 or int64
  Py_ssize_t itemsize, size;
};

// Folds one more key into each row's line number. A negative line leaves its row out.
template <class T>
void join(const T* keys, int32_t size, size_t count, int32_t* lines) {
  for (size_t i = 0; i < count; i++) {
    const bool kept = (std::make_unsigned_t<T>(keys[i]) < uint32_t(size)) & (lines[i] >= 0);
    lines[i] = kept ? int32_t(uint32_t(lines[i]) * size + uint32_t(keys[i])) : -1;
  }
}

// Calls `use(row, line)` for each of the rows from `begin` to `end`.
template <class Use>
void each_row(const Key (&keys)[2], size_t begin, size_t end, Use use) {
  int32_t lines[kLinesAtOnce];
  for (size_t first = begin; first < end; first += kLinesAtOnce) {
    const size_t count = std::min(kLinesAtOnce, end - first);
    std::fill_n(lines, count, 0);
    for (const Key& key : keys) {
      if (!key.array) continue;
      if (key.itemsize == 1) join(static_cast<const uint8_t*>(key.array) + first, key.size, count, lines);
      else if (key.itemsize == 4) join(static_cast<const int32_t*>(key.array) + first, key.size, count, lines);
      else join(static_cast<const int64_t*>(key.array) + first, key.size, count, lines);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) use(first + i, lines[i]);
  }
}

// A float's bits, as a head (its sign and exponent) and a fraction.
template <class T>
struct FloatBits {
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1, kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr unsigned kHeads = 4 * (kBias + 1);
  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> bits;

  explicit FloatBits(const T* value) { memcpy(&bits, value, sizeof bits); }
  unsigned head() const { return bits >> kFractionBits; }
  uint64_t fraction() const { return bits & ((uint64_t(1) << kFractionBits) - 1); }
};

// Adds `count` values that share a head, given the sum of their fractions.
template <class T>
inline void add(unsigned head, uint64_t count, uint64_t fractions, int64_t* line) {
  using P = FloatBits<T>;
  constexpr bool single = sizeof(T) == 4;
  const int exponent = head % (P::kHeads / 2);
  const int64_t sign = head < P::kHeads / 2 ? 1 : -1;
  line[kCount] += count;
  if (__builtin_expect(exponent == 2 * P::kBias + 1, 0)) {
    line[kPlusInfinities] += fractions || sign > 0, line[kMinusInfinities] += fractions || sign < 0;
    return;
  }
  // The sum is `mantissa` times 2^place, in units of the lowest digit.
  uint64_t mantissa = fractions + (exponent > 0 ? count << P::kFractionBits : 0);
  int place = std::max(exponent, 1) - P::kBias - P::kFractionBits - kLowestExponent;
  if (!single && place < 0) mantissa >>= std::min(-place, 63), place = 0;
  int64_t* digits = line + kFirstDigit + unsigned(place) / kDigitBits;
  const unsigned shift = unsigned(place) % kDigitBits;
  const uint64_t upper = mantissa >> (kDigitBits - shift);
  digits[0] += sign * uint32_t(mantissa << shift);
  digits[1] += sign * int64_t(single ? upper : uint32_t(upper));
  if (!single) digits[2] += sign * int64_t(upper >> kDigitBits);
}

// Adds each row to its line of the table. T is the type of the values, or void if there are none.
template <class T>
void fill(const Key (&keys)[2], const T* values, size_t rows, int64_t* table, size_t width) {
  each_row(keys, 0, rows, [=](size_t row, int32_t line) {
    if (line < 0) return;
    if constexpr (std::is_void_v<T>) table[line * width]++;
    else add<T>(FloatBits(values + row).head(), 1, FloatBits(values + row).fraction(), table + line * width);
  });
}

// A faster `fill`: each row takes one addition, into a bin for its line and head. A bin's high bits count, and its low
// bits sum fractions. Returns false, with nothing done, if there would be more bins than rows.
inline bool fill_through_bins(const Key (&keys)[2], const float* values, size_t rows, int64_t* table, size_t width) {
  using P = FloatBits<float>;
  constexpr size_t kMostLines = 128, kRowsAtOnce = 1 << 20, kCountShift = P::kFractionBits + 20;
  const size_t lines = keys[0].size * keys[1].size, bin_count = lines * P::kHeads;
  if (lines > kMostLines || bin_count > rows) return false;
  // The rows that are left out go to a line before the first.
  const std::unique_ptr<uint64_t[]> memory(new (std::nothrow) uint64_t[P::kHeads + bin_count]);
  if (!memory) return false;
  uint64_t* const bins = memory.get() + P::kHeads;
  for (size_t first = 0; first < rows; first += kRowsAtOnce) {
    std::fill(memory.get(), bins + bin_count, 0);
    each_row(keys, first, std::min(rows, first + kRowsAtOnce), [=](size_t row, int32_t line) {
      const P value(values + row);
      bins[ptrdiff_t(line) * P::kHeads + value.head()] += value.fraction() | uint64_t(1) << kCountShift;
    });
    for (size_t i = 0; i < bin_count; i++)
      if (const uint64_t count = bins[i] >> kCountShift)
        add<float>(i % P::kHeads, count, bins[i] - (count << kCountShift), table + i / P::kHeads * width);
  }
  return true;
}

}  // namespace exact_sums

// Takes the number of rows, (array, itemsize, size) for two keys, (array, itemsize) of the values, and (table, width).
inline PyObject* sum_by_key(PyObject*, PyObject* arguments) {
  using namespace exact_sums;
  Key keys[2];
  PyObject *key_arrays[2], *value_array, *table_array;
  Py_ssize_t rows, itemsize, width;
  if (!PyArg_ParseTuple(arguments, "n(Onn)(Onn)(On)(On)", &rows, &key_arrays[0], &keys[0].itemsize, &keys[0].size,
                        &key_arrays[1], &keys[1].itemsize, &keys[1].size, &value_array, &itemsize, &table_array, &width))
    return nullptr;
  Buffers buffers;
  for (int i = 0; i < 2; i++) keys[i].array = buffers.get(key_arrays[i], rows * keys[i].itemsize, false);
  const void* values = buffers.get(value_array, rows * itemsize, false);
  int64_t* table = buffers.get<int64_t>(table_array, keys[0].size * keys[1].size * width * sizeof(int64_t), true);
  if (buffers.failed) return nullptr;

  PyThreadState* thread = PyEval_SaveThread();
  if (!values) fill<void>(keys, nullptr, rows, table, width);
  else if (itemsize == 8) fill(keys, static_cast<const double*>(values), rows, table, width);
  else if (auto* floats = static_cast<const float*>(values); !fill_through_bins(keys, floats, rows, table, width))
    fill(keys, floats, rows, table, width);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

}  // namespace xent
