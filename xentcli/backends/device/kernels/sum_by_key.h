// Counts and exact sums by key, in the table that backends/exact_sums.py describes.
//
// Amounts are split into half digits, so that a group can sum its rows with fast 32-bit atomic additions. A line's
// slots are its counts, then the halves of its digits.
#include "numbers.h"

typedef struct {
    u64 table, values, major, minor;  // the last two are the keys; one that is absent is 0 for every row
    int values_size, major_kind, major_size, minor_kind, minor_size;
    i64 rows, major_count, minor_count;
    int rows_in_group, columns, slots;
    int copies;  // of the table in shared memory; 0 where it does not fit
} Call;

#define HALF_BITS 16

DEVICE void add_to_table(Call call, i64 key, int slot, i64 amount) {
    int half_digit = max(0, slot - FIRST_DIGIT), column = min(slot, FIRST_DIGIT) + half_digit / 2;
    u64 bits = (u64)amount << HALF_BITS * (half_digit & 1), at = call.table + 8 * (key * call.columns + column);
    u32 low = (u32)bits, before = atomic_increase(at, low);
    u32 high = (u32)(bits >> 32) + (before + low < before);
    if (high) atomic_increase(at + 4, high);
}

// With few keys the group sums in shared memory, and its threads are spread over several copies.
DEVICE void add(Call call, u32 *shared, i64 key, int slot, int amount) {
    if (call.copies) atomic_increase_shared(shared + ((int)key * call.slots + slot) * call.copies + thread_index() % call.copies, (u32)amount);
    else add_to_table(call, key, slot, amount);
}

DEVICE void add_value(Call call, u32 *shared, i64 key, double value) {
    if (!(value < INFINITY)) add(call, shared, key, PLUS_INFINITIES, 1);
    if (!(value > -INFINITY)) add(call, shared, key, MINUS_INFINITIES, 1);
    if (!isfinite(value)) return;
    // The value's magnitude is `fraction` * 2^`place`, in units of the lowest digit. Subnormals lie far below that.
    u64 bits = bits_of_double(value), one = (u64)1 << 52, fraction = bits % one + one;
    int place = (int)(bits >> 52 & 0x7FF) - 1075 - (LOWEST_EXPONENT);
    if (place < 0) fraction >>= min(-place, 63), place = 0;
    int shift = place % HALF_BITS;
    for (int slot = FIRST_DIGIT + place / HALF_BITS; fraction; slot++, fraction >>= HALF_BITS - shift, shift = 0) {
        int amount = (int)(fraction << shift & 0xFFFF);
        if (amount) add(call, shared, key, slot, value < 0 ? -amount : amount);
    }
}

#define KEY(name) (call.name ? load_whole(call.name + row * call.name##_size, call.name##_kind, call.name##_size) : 0)

KERNEL(sum_by_key) {
    u32 *shared = (u32 *)SHARED_MEMORY;
    int entries = call.copies ? (int)(call.major_count * call.minor_count) * call.slots : 0;
    for (int at = thread_index(); at < entries * call.copies; at += thread_count()) shared[at] = 0;
    sync_group();
    i64 start = group_index() * call.rows_in_group, end = min(start + call.rows_in_group, call.rows);
    for (i64 row = start + thread_index(); row < end; row += thread_count()) {
        i64 major = KEY(major), minor = KEY(minor), key = major * call.minor_count + minor;
        if ((u64)major >= (u64)call.major_count || (u64)minor >= (u64)call.minor_count) continue;
        add(call, shared, key, COUNT, 1);
        if (call.values) add_value(call, shared, key, load_number(call.values + row * call.values_size, 'f', call.values_size));
    }
    sync_group();
    for (int entry = thread_index(); entry < entries; entry += thread_count()) {
        int sum = 0;
        for (int copy = 0; copy < call.copies; copy++) sum += (int)shared[entry * call.copies + copy];
        if (sum) add_to_table(call, entry / call.slots, entry % call.slots, sum);
    }
}
