// Merges a tile into each row's list of its K largest stored values. NaN ranks as -inf, since its row
// gives NaN whatever is picked.
//
// A group takes one row. It gathers the candidates that pass a cheap threshold, finds the exact cut among
// them by bisection, and after the last tile sorts what is above the cut.
#include "elements.h"

typedef struct {
    u64 logits, top_logits, top_indices;
    i64 rows, inner, first_row;
    int k, logits_type;
    int spare_bits;      // low bits of `real` that are 0 in every value so far
    int start, width;    // the tile's first class, and how many it has
    int listed, wanted;  // entries of the list before and after this tile
    int filters, sorts, capacity, sort_length, counter_bytes;
    u64 room;  // for the candidates, where shared memory is too small
    i64 room_bytes;
} Call;

#define ANY_CLASS 0x7FFFFFFF
#define SIGN ((Key)1 << (8 * sizeof(Key) - 1))

// An entry also serves as a cut, which admits the entries that it does not outrank.
typedef struct __attribute__((aligned(8))) {
    Key key;
    int index;
} Entry;

DEVICE Entry entry_of(Key key, int index) {
    Entry entry = {key, index};
    return entry;
}

DEVICE bool outranks(Entry a, Entry b) { return (a.key > b.key) | ((a.key == b.key) & (a.index < b.index)); }

// Keys are ordered as their values are, and lack the low bits that the tile's dtype leaves 0. No key is 0.
DEVICE Key key_of(Call call, real value) {
    Key bits = BITS_OF(fmax(value, (real)-INFINITY) + 0);  // -0 ties with 0
    return (bits & SIGN ? ~bits : bits | SIGN) >> call.spare_bits;
}

DEVICE real value_of(Call call, Key key) {
    Key bits = key << call.spare_bits;
    return FROM_BITS(bits & SIGN ? bits ^ SIGN : ~key << call.spare_bits);
}

typedef struct {
    Span tile;
    // The row's list, whose places are `call.inner` apart.
    real *values;
    int *classes;
    // The candidates, in no order.
    Key *keys;
    int *indices;
    int held;
    Entry *chosen;
    // In shared memory: the next free place in `keys` and in `chosen`, then a sum for each warp.
    u32 *counters;
} Row;

DEVICE Row row_at(Call call, i64 number) {
    Row row;
    i64 outer = number / call.inner, inner = number - outer * call.inner;
    row.tile = span_at(call.logits, call.logits_type, outer * call.width * call.inner + inner, call.inner, call.width);
    row.values = POINTER(real, call.top_logits) + outer * call.k * call.inner + inner;
    row.classes = POINTER(int, call.top_indices) + outer * call.k * call.inner + inner;
    return row;
}

DEVICE Entry listed(Call call, Row row, int place) {
    return entry_of(key_of(call, row.values[place * call.inner]), row.classes[place * call.inner]);
}

DEVICE int group_sum(Row row, int count) {
    for (int mask = 1; mask < WARP; mask *= 2) count += shuffle_xor(count, mask);
    if (thread_count() == WARP) return count;
    sync_group();
    if (thread_index() % WARP == 0) row.counters[2 + thread_index() / WARP] = count;
    sync_group();
    count = 0;
    for (int warp = 0; warp < thread_count() / WARP; warp++) count += row.counters[2 + warp];
    return count;
}

DEVICE int offer(Call call, Row row, Entry entry, Entry cut) {
    if (outranks(cut, entry)) return 0;
    int place = atomic_increase_shared(row.counters, 1u);
    if (place < call.capacity) row.keys[place] = entry.key, row.indices[place] = entry.index;
    return 1;
}

// Stores the entries of the tile and the list that the cut admits, as far as they fit, and counts them all.
DEVICE int gather(Call call, Row row, Entry cut) {
    sync_group();
    if (thread_index() == 0) row.counters[0] = 0;
    sync_group();
    real least = value_of(call, cut.key);
    int count = 0;
    for (int first = thread_index() * CHUNK; first < call.width; first += thread_count() * CHUNK) {
        real stored[CHUNK];
        load_chunk(row.tile, first, stored);
        u32 passing = 0;
        EACH(j) passing |= (u32)!(stored[j] < least) << j;
        for (int at = first; passing && at < call.width; passing >>= 1, at++)
            if (passing & 1) count += offer(call, row, entry_of(key_of(call, load_value(row.tile, at)), call.start + at), cut);
    }
    for (int place = thread_index(); place < call.listed; place += thread_count())
        count += offer(call, row, listed(call, row, place), cut);
    return count;
}

DEVICE int count_candidates(Row row, Entry cut) {
    int count = 0;
    if (cut.index == ANY_CLASS)
        for (int at = thread_index(); at < row.held; at += thread_count()) count += row.keys[at] >= cut.key;
    else
        for (int at = thread_index(); at < row.held; at += thread_count())
            count += !outranks(cut, entry_of(row.keys[at], row.indices[at]));
    return count;
}

// The sets in which a cut is sought, in order.
enum { MAXIMA, WHOLE_ROW, CANDIDATES };

typedef struct {
    Entry cut;
    int admitted;
} Finding;

// Given a key that admits at least `call.wanted` entries, finds a cut that admits between that many and `most`. It
// bisects on the value, then on the class among equal values. Maxima have no classes, so their cut may admit more.
DEVICE Finding raise_cut(Call call, Row row, int among, Key start, int most) {
    Key low = start, high = key_of(call, INFINITY);
    int first = 0, last = call.start + call.width - 1;
    Finding found = {entry_of(start, ANY_CLASS), 0};
    while (true) {
        Entry cut = found.cut;
        found.admitted = group_sum(row, among == WHOLE_ROW ? gather(call, row, cut) : count_candidates(row, cut));
        if (found.admitted >= call.wanted && found.admitted <= most) return found;
        if (found.admitted > most) low = cut.key, last = min(last, cut.index);
        else if (low == high) first = cut.index + 1;
        else high = cut.key - 1;
        // The second try shows at once if the surplus ties at the lowest key, as masked classes do.
        if (low < high) found.cut.key = cut.key == start ? start + 1 : high - (high - low) / 2;
        else found.cut = entry_of(low, first + (last - first) / 2);
        if (low == high && among == MAXIMA) return found;
    }
}

// Fills the candidates, and returns their number. Without a filter they are the tile and the list, padded with the key
// 0, which no cut admits. With a filter they are the maxima of CHUNK sets of each thread's classes: a key that K of
// those reach admits at least K classes, and seldom twice as many.
DEVICE int survey(Call call, Row row) {
    int chunks = (call.width + CHUNK - 1) / CHUNK;
    real maxima[CHUNK];
    EACH(j) maxima[j] = -INFINITY;
    for (int chunk = thread_index(); chunk < chunks; chunk += thread_count()) {
        real stored[CHUNK];
        load_padded(row.tile, chunk * CHUNK, -INFINITY, stored);
        if (call.filters) {
            EACH(j) maxima[j] = fmax(maxima[j], stored[j]);
        } else EACH(j) {
            row.keys[j * chunks + chunk] = holds(row.tile, chunk * CHUNK + j) ? key_of(call, stored[j]) : 0;
            row.indices[j * chunks + chunk] = call.start + chunk * CHUNK + j;
        }
    }
    if (call.filters) {
        EACH(j) row.keys[j * thread_count() + thread_index()] = key_of(call, maxima[j]);
        return CHUNK * thread_count();
    }
    for (int place = thread_index(); place < call.listed; place += thread_count()) {
        Entry entry = listed(call, row, place);
        row.keys[CHUNK * chunks + place] = entry.key, row.indices[CHUNK * chunks + place] = entry.index;
    }
    return CHUNK * chunks + call.listed;
}

// A gap after every eighth entry keeps the threads of the sort on different banks of shared memory.
DEVICE Entry *chosen_at(Row row, int place) { return row.chosen + place + (place >> 3); }

// A bitonic sort. A thread takes eight entries, and does up to three steps on them in registers.
DEVICE void sort_chosen(Row row, int length) {
    for (int merged = 2; merged <= length; merged *= 2) {
        for (int reach = merged / 2; reach > 0; reach /= 8) {
            int step = max(reach / 4, 1);
            for (int eighth = thread_index(); eighth < length / 8; eighth += thread_count()) {
                int first = (eighth & -step) * 8 + (eighth & (step - 1));
                Entry entries[8];
                UNROLL for (int i = 0; i < 8; i++) entries[i] = *chosen_at(row, first + i * step);
                UNROLL for (int apart = 4; apart > 0; apart /= 2) {
                    if (apart > reach) continue;
                    UNROLL for (int i = 0; i < 8; i++) {
                        if (i & apart) continue;
                        Entry a = entries[i], b = entries[i | apart];
                        bool swaps = outranks(b, a) == !((first + i * step) & merged);
                        entries[i] = entry_of(swaps ? b.key : a.key, swaps ? b.index : a.index);
                        entries[i | apart] = entry_of(swaps ? a.key : b.key, swaps ? a.index : b.index);
                    }
                }
                UNROLL for (int i = 0; i < 8; i++) *chosen_at(row, first + i * step) = entries[i];
            }
            sync_group();
        }
    }
}

#if BY_INSERTION
// For short lists of narrow or strided rows: a thread takes a row, and keeps its list sorted.
KERNEL(top_k) {
    i64 number = call.first_row + group_index() * thread_count() + thread_index(), step = call.inner;
    if (number >= call.rows) return;
    Row row = row_at(call, number);
    int filled = call.listed;
    real least = filled ? row.values[(filled - 1) * step] : 0;
    for (int at = 0; at < call.width; at++) {
        real value = fmax(load_value(row.tile, at), (real)-INFINITY);
        if (filled == call.k && value <= least) continue;
        int place = filled < call.k ? filled++ : filled - 1;
        for (; place > 0 && row.values[(place - 1) * step] < value; place--) {
            row.values[place * step] = row.values[(place - 1) * step];
            row.classes[place * step] = row.classes[(place - 1) * step];
        }
        row.values[place * step] = value, row.classes[place * step] = call.start + at;
        least = row.values[(filled - 1) * step];
    }
}
#else
KERNEL(top_k) {
    Row row = row_at(call, call.first_row + group_index());
    row.counters = (u32 *)SHARED_MEMORY;
    u8 *room = IN_SHARED ? SHARED_MEMORY + call.counter_bytes : POINTER(u8, call.room) + group_index() * call.room_bytes;
    row.chosen = (Entry *)room;
    row.keys = (Key *)chosen_at(row, call.sort_length);
    row.indices = (int *)(row.keys + call.capacity);
    if (thread_index() == 0) row.counters[1] = 0;
    row.held = survey(call, row);

    Entry cut = entry_of(key_of(call, -INFINITY), ANY_CLASS);
    for (int among = call.filters ? MAXIMA : CANDIDATES; among <= CANDIDATES; among++) {
        // The sort can shed a surplus; an unsorted list must be exact.
        int most = call.sorts ? call.sort_length : call.wanted;
        if (among != CANDIDATES) most = among == MAXIMA ? call.wanted + call.wanted / 4 : call.capacity;
        sync_group();
        Finding found = raise_cut(call, row, among, cut.key, most);
        cut = found.cut, row.held = among == WHOLE_ROW ? found.admitted : row.held;
    }
    for (int at = thread_index(); at < row.held; at += thread_count()) {
        Entry entry = entry_of(row.keys[at], row.indices[at]);
        if (!outranks(cut, entry)) *chosen_at(row, atomic_increase_shared(row.counters + 1, 1u)) = entry;
    }
    sync_group();
    if (call.sorts) {
        for (int place = row.counters[1] + thread_index(); place < call.sort_length; place += thread_count())
            *chosen_at(row, place) = entry_of(0, ANY_CLASS);
        sync_group();
        sort_chosen(row, call.sort_length);
    }
    for (int place = thread_index(); place < call.wanted; place += thread_count()) {
        Entry entry = *chosen_at(row, place);
        row.values[place * call.inner] = value_of(call, entry.key), row.classes[place * call.inner] = entry.index;
    }
}
#endif
