// Makes the left factor of a product: the rows that count, side by side, in the type that it multiplies.
// A group takes one row. Steps are in bytes.
#include "numbers.h"

typedef struct {
    u64 target, source, row_indices, capped, units;
    int target_kind, target_size, source_kind, source_size, terms;
    i64 source_step, term_step, width;
    real cap;
} Call;

DEVICE real gathered(Call call, i64 row, i64 column) {
    i64 from = call.row_indices ? POINTER(i64, call.row_indices)[row] : row;
    u64 at = call.source + from * call.source_step + column * call.source_size;
    real value = (real)load_number(at, call.source_kind, call.source_size);
    if (!call.capped) return value;
    real squashed = POINTER(real, call.capped)[row * call.width + column] / call.cap;
    return value * (isinf(squashed) ? 0 : (1 - squashed) * (1 + squashed));
}

#define EACH_COLUMN(column) for (i64 column = thread_index(); column < call.width; column += thread_count())

// Stores the value as a sum of `call.terms` bfloat16 values, the largest first. Three terms are exact.
DEVICE void store_bfloats(Call call, u64 to, float value) {
    for (int term = 0; term < call.terms; term++, to += call.term_step) {
        u32 bits = isnan(value) ? 0x7FC00000 : bits_of_float(value);
        // Only the last term is rounded, since rounding an earlier one could make it infinite.
        if (term == call.terms - 1) bits += 0x8000;
        *POINTER(u16, to) = (u16)(bits >> 16);
        value = isinf(value) ? 0 : value - float_from_bits(bits & 0xFFFF0000);
    }
}

DEVICE void store_halves(Call call, u64 to, float value) {
    for (int term = 0; term < call.terms; term++, to += call.term_step) {
        u32 bits = half_from_float(value);
        *POINTER(u16, to) = (u16)bits;
        value = isinf(value) ? 0 : value - float_from_half(bits);
    }
}

DEVICE float largest_magnitude(Call call, i64 row, float *shared) {
    float largest = 0;
    EACH_COLUMN(column) largest = fmax(largest, fabs((float)gathered(call, row, column)));
    shared[thread_index()] = largest;
    sync_group();
    for (int others = thread_count() / 2; others; others /= 2) {
        if (thread_index() < others) shared[thread_index()] = fmax(shared[thread_index()], shared[thread_index() + others]);
        sync_group();
    }
    return shared[0];
}

DEVICE float exact_power_of_two(int exponent) { return float_from_bits((u32)(exponent + 127) << 23); }

KERNEL(gather) {
    i64 row = group_index();
    u64 to = call.target + row * call.width * call.target_size;
    if (call.units) {
        // Most of a gradient is too small for float16, so the row's largest value is moved to 2**14 or just above.
        int exponent = (int)(bits_of_float(largest_magnitude(call, row, (float *)SHARED_MEMORY)) >> 23) - 127;
        int unit = max(exponent - 14, -126);
        if (thread_index() == 0) POINTER(float, call.units)[row] = exact_power_of_two(unit);
        EACH_COLUMN(column) store_halves(call, to + 2 * column, (float)gathered(call, row, column) * exact_power_of_two(-unit));
    } else if (call.target_size == 2) {
        EACH_COLUMN(column) {
            float value = (float)gathered(call, row, column);
            if (call.target_kind == 'V') store_bfloats(call, to + 2 * column, value);
            else store_halves(call, to + 2 * column, value);
        }
    } else {
        EACH_COLUMN(column) POINTER(real, to)[column] = gathered(call, row, column);
    }
}
