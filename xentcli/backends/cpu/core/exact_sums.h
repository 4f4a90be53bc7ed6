// Counts and exact sums by key. backends/exact_sums.py describes the table, and states this in NumPy.
#pragma once
#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "buffers.h"

namespace xent {
namespace exact_sums {

enum Field { kCount, kPlusInfinities, kMinusInfinities, kFirstDigit };
constexpr int kDigitBits = 32, kLowestExponent = -160;
// Rows whose lines are worked out together, in a loop that the compiler can vectorise.
constexpr size_t kBatch = 1024;

struct Key {
  const void* array;  // null if absent; else uint8, int32 or int64
  Py_ssize_t itemsize, size;
};

// Appends a key to each row's line. A negative line leaves its row out.
template <class T>
void join(const T* keys, int32_t size, size_t count, int32_t* lines) {
  for (size_t i = 0; i < count; i++) {
    const bool kept = (std::make_unsigned_t<T>(keys[i]) < uint32_t(size)) & (lines[i] >= 0);
    lines[i] = kept ? int32_t(uint32_t(lines[i]) * size + uint32_t(keys[i])) : -1;
  }
}

template <class T>
inline void add(T value, int64_t* line) {
  constexpr bool single = sizeof(T) == 4;
  constexpr int fraction_bits = std::numeric_limits<T>::digits - 1, bias = std::numeric_limits<T>::max_exponent - 1;
  std::conditional_t<single, uint32_t, uint64_t> bits;
  memcpy(&bits, &value, sizeof bits);
  const int exponent = bits >> fraction_bits & (2 * bias + 1);
  if (__builtin_expect(exponent == 2 * bias + 1, 0)) {
    line[kPlusInfinities] += !(value < 0), line[kMinusInfinities] += !(value > 0);
    return;
  }
  // The value is `mantissa` times 2^place, in units of the lowest digit.
  uint64_t mantissa = (bits & ((uint64_t(1) << fraction_bits) - 1)) | uint64_t(exponent > 0) << fraction_bits;
  int place = std::max(exponent, 1) - bias - fraction_bits - kLowestExponent;
  if (!single && place < 0) mantissa >>= std::min(-place, 63), place = 0;
  const int64_t sign = bits >> (8 * sizeof bits - 1) ? -1 : 1;
  int64_t* digits = line + kFirstDigit + unsigned(place) / kDigitBits;
  const unsigned shift = unsigned(place) % kDigitBits;
  const uint64_t upper = mantissa >> (kDigitBits - shift);
  digits[0] += sign * uint32_t(mantissa << shift);
  digits[1] += sign * uint32_t(upper);
  if (!single) digits[2] += sign * int64_t(upper >> kDigitBits);
}

// T is the type of the values, or void without any.
template <class T>
void fill(const Key (&keys)[2], const T* values, size_t rows, int64_t* table, size_t width) {
  int32_t lines[kBatch];
  for (size_t first = 0; first < rows; first += kBatch) {
    const size_t count = std::min(kBatch, rows - first);
    std::fill_n(lines, count, 0);
    for (const Key& key : keys) {
      if (!key.array) continue;
      if (key.itemsize == 1) join(static_cast<const uint8_t*>(key.array) + first, key.size, count, lines);
      else if (key.itemsize == 4) join(static_cast<const int32_t*>(key.array) + first, key.size, count, lines);
      else join(static_cast<const int64_t*>(key.array) + first, key.size, count, lines);
    }
    for (size_t i = 0; i < count; i++) {
      if (lines[i] < 0) continue;
      int64_t* line = table + lines[i] * width;
      line[kCount]++;
      if constexpr (!std::is_void_v<T>) add(values[first + i], line);
    }
  }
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
  else if (itemsize == 4) fill(keys, static_cast<const float*>(values), rows, table, width);
  else fill(keys, static_cast<const double*>(values), rows, table, width);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

}  // namespace xent
