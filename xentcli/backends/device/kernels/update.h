// Sums of weighted terms; numpy/update.py states the same steps. Each group takes a stretch of the values.
// A hot build has one term, and one type for all arrays.
#include "elements.h"

typedef struct {
    u64 base, earlier, output, counters;
    int base_type, output_type, output_size;
    i64 length;
    int relative, compensated, last, divisor, term_count;
    u64 terms;  // a table of `Term`, for the general build
    u64 value;  // the only term, in the other builds
    float weight;
} Call;

typedef struct {
    u64 address;
    real weight, rest_of_weight;
    int type;
} Term;

typedef struct {
    u32 overflowed, nans;
    float change, lost_change;
} Counts;

DEVICE int group_length() { return thread_count() * VALUES_PER_THREAD; }

// The group's stretch of an array of `length` values, or of one of its rows of that length.
DEVICE Span group_span(u64 address, int type, i64 length, int row) {
    i64 offset = group_index() * group_length();
    return span_at(address, type, row * length + offset, 1, (int)min((i64)group_length(), length - offset));
}

// An absent array reads as -0.0, which changes nothing that it is added to, not even a zero's sign.
DEVICE void load_or_zeros(bool present, Span span, int first, real *values) {
    if (present) load_chunk(span, first, values);
    else EACH(j) values[j] = -0.0f;
}

DEVICE bool same_bits(real a, real b) {
#if REAL_TYPE == FLOAT64
    return bits_of_double(a) == bits_of_double(b);
#else
    return bits_of_float(a) == bits_of_float(b);
#endif
}

DEVICE real step_of(real value, real base, real weight, bool relative) {
    if (!relative) return weight * value;
    return same_bits(value, base) ? -0.0f : weight * (value - base);
}

// `given` is the only term's value, or else the sum of all terms.
DEVICE void count_value(Counts *counts, real base, real given, real step, real stored) {
    if (isfinite(stored)) {
        float size = fabs(step);
        counts->change += size;
        counts->lost_change += stored == base ? size : 0.0f;
    } else {
        counts->overflowed += isinf(stored) && isfinite(base) && isfinite(given);
        counts->nans += isnan(stored) ? 1 : 0;
    }
}

// A warp sums its threads' counts, and one of them then adds those to the group's set of counters.
DEVICE void add_counts(u64 counters, Counts counts) {
    u32 pair = counts.overflowed | counts.nans << 16;
    UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
        pair += shuffle_xor(pair, mask);
        counts.change += shuffle_xor(counts.change, mask);
        counts.lost_change += shuffle_xor(counts.lost_change, mask);
    }
    if (thread_index() % WARP) return;
    u64 set = counters + 4 * COUNTER_SET_WORDS * (group_index() & (COUNTER_SETS - 1));
    if (pair & 0xFFFF) atomic_increase(set + 4 * OVERFLOWED_WORD, pair & 0xFFFF);
    if (pair >> 16) atomic_increase(set + 4 * NANS_WORD, pair >> 16);
    if (counts.change > 0) atomic_increase_float(set + 4 * CHANGE_WORD, counts.change);
    if (counts.lost_change > 0) atomic_increase_float(set + 4 * LOST_CHANGE_WORD, counts.lost_change);
}

#if !GENERAL
#define VECTOR_VALUES (HOT_TYPE == FLOAT32 ? 4 : 8)
// Vectors of each input that a thread asks for before it uses any, to keep the memory busy.
#define VECTORS_IN_FLIGHT 4

// Unpacks one of a word's two 16-bit values, or its float32.
DEVICE float value_in(u32 word, int half_word) {
    if (HOT_TYPE == FLOAT32) return float_from_bits(word);
    if (HOT_TYPE == FLOAT16) return float_from_half(word >> 16 * half_word);
    return float_from_bits(half_word ? word & 0xFFFF0000 : word << 16);
}

DEVICE u32 update_word(u32 base_word, u32 value_word, float weight, bool relative, Counts *counts) {
    float bases[2], values[2], steps[2], sums[2];
    UNROLL for (int i = 0; i < 2; i++) {
        bases[i] = value_in(base_word, i), values[i] = value_in(value_word, i);
        steps[i] = step_of(values[i], bases[i], weight, relative);
        sums[i] = bases[i] + steps[i];
    }
    u32 word = HOT_TYPE == FLOAT32   ? bits_of_float(sums[0])
               : HOT_TYPE == FLOAT16 ? half_pair(sums[0], sums[1])
                                     : bfloat_pair(sums[0], sums[1]);
    UNROLL for (int i = 0; i < VECTOR_VALUES / 4; i++) count_value(counts, bases[i], values[i], steps[i], value_in(word, i));
    return word;
}

// Updates a whole, aligned stretch: neighbouring threads take neighbouring 16-byte vectors. `base` may be null.
DEVICE void update_vectors(const uint4 *base, const uint4 *value, uint4 *output, float weight, const bool relative,
                           Counts *counts) {
    const u32 zeros = HOT_TYPE == FLOAT32 ? 0x80000000 : 0x80008000;
    const uint4 absent = {zeros, zeros, zeros, zeros};
    for (int round = 0; round < VALUES_PER_THREAD / VECTOR_VALUES; round += VECTORS_IN_FLIGHT) {
        uint4 bases[VECTORS_IN_FLIGHT], values[VECTORS_IN_FLIGHT];
        int first = round * thread_count() + thread_index();
        UNROLL for (int i = 0; i < VECTORS_IN_FLIGHT; i++) {
            values[i] = value[first + i * thread_count()];
            bases[i] = absent;
            if (base) bases[i] = base[first + i * thread_count()];
        }
        UNROLL for (int i = 0; i < VECTORS_IN_FLIGHT; i++) {
            uint4 result = {update_word(bases[i].x, values[i].x, weight, relative, counts),
                            update_word(bases[i].y, values[i].y, weight, relative, counts),
                            update_word(bases[i].z, values[i].z, weight, relative, counts),
                            update_word(bases[i].w, values[i].w, weight, relative, counts)};
            output[first + i * thread_count()] = result;
        }
    }
}

#define TYPE_OF(array) HOT_TYPE
DEVICE Term term_of(Call call, int number) {
    Term term = {call.value, call.weight, 0, HOT_TYPE};
    return term;
}
#else
#define TYPE_OF(array) call.array##_type
DEVICE Term term_of(Call call, int number) { return POINTER(Term, call.terms)[number]; }
#endif

#if REAL_TYPE == FLOAT64
// A sum and its rounding errors, both times `scale`.
typedef struct {
    double total, error, scale;
} Compensated;

// Returns the rounded sum, and puts its exact rounding error in `lost`.
DEVICE double two_sum(double a, double b, double *lost) {
    double sum = a + b, share = sum - a;
    *lost = (a - (sum - share)) + (b - share);
    return sum;
}

DEVICE Compensated add_compensated(Compensated sum, double value, double base, Term term, bool relative) {
    double change = sum.scale == SHRUNK || fabs(value) < TINY_VALUE ? 1 : SHRUNK / MAGNIFIED, lost = 0;
    sum.scale *= change;
    double factor = relative ? two_sum(value * sum.scale, -base * sum.scale, &lost) : value * sum.scale;
    double leading = double_from_bits(bits_of_double(factor) & LEADING_MASK);
    bool adds_nothing = relative && same_bits(value, base);
    double exact = adds_nothing ? -0.0 : term.weight * leading;
    double rest = adds_nothing ? 0.0 : term.weight * ((factor - leading) + lost) + term.rest_of_weight * factor;
    sum.total = two_sum(sum.total * change, exact, &lost);
    sum.error = sum.error * change + (lost + rest);
    return sum;
}

// Sums `call`'s terms at one place in the group's stretch.
DEVICE void update_compensated(Call call, int at, Counts *counts) {
    double base = call.base ? load_value(group_span(call.base, call.base_type, call.length, 0), at) : -0.0;
    i64 place = group_index() * group_length() + at;
    Compensated sum = {0, 0, fabs(base) < TINY_VALUE ? MAGNIFIED : SHRUNK};
    sum.total = base * sum.scale;
    if (call.earlier) {
        const double *earlier = POINTER(double, call.earlier) + place;
        sum.total = earlier[0], sum.error = earlier[call.length], sum.scale = earlier[2 * call.length];
    }
    for (int i = 0; i < call.term_count; i++) {
        Term term = term_of(call, i);
        sum = add_compensated(sum, load_value(group_span(term.address, term.type, call.length, 0), at), base, term, call.relative);
    }
    if (!call.last) {
        double *output = POINTER(double, call.output) + place;
        output[0] = sum.total, output[call.length] = sum.error, output[2 * call.length] = sum.scale;
        return;
    }
    double result = (isfinite(sum.total) && sum.error != 0 ? sum.total + sum.error : sum.total) / sum.scale;
    double stored = rounded(result, call.output_type), chunk[CHUNK] = {result};
    store_chunk(span_at(call.output, call.output_type, place, 1, 1), 0, chunk);
    counts->overflowed += isfinite(sum.total) && isinf(stored);
    counts->nans += isnan(stored) ? 1 : 0;
}
#endif

#if !INTEGERS
KERNEL(update) {
    Span base = group_span(call.base, TYPE_OF(base), call.length, 0);
    Span earlier = group_span(call.earlier, REAL_TYPE, call.length, 0);
    Span output = group_span(call.output, TYPE_OF(output), call.length, 0);
    Counts counts = {0, 0, 0, 0};
    // The values that the general loop below has to take.
    int end = output.width;
#if !GENERAL
    if (output.width == group_length() && !((call.base | call.value | call.output) & 15)) {
        const uint4 *bases = call.base ? (const uint4 *)base.start : 0;
        const uint4 *values = (const uint4 *)group_span(call.value, HOT_TYPE, call.length, 0).start;
        if (call.relative) update_vectors(bases, values, (uint4 *)output.start, call.weight, true, &counts);
        else update_vectors(bases, values, (uint4 *)output.start, call.weight, false, &counts);
        end = -CHUNK;
    }
#elif REAL_TYPE == FLOAT64
    if (call.compensated) {
        for (int at = thread_index(); at < output.width; at += thread_count()) update_compensated(call, at, &counts);
        end = -CHUNK;
    }
#endif
    const int term_count = GENERAL ? call.term_count : 1;
    const bool continues = GENERAL && call.earlier, lone = term_count == 1 && !continues;
    // Each thread reads exactly the chunks that it writes, since the output may be an input.
    for (int first = thread_index() * CHUNK - lead_of(output); first < end; first += thread_count() * CHUNK) {
        real bases[CHUNK], values[CHUNK], sums[CHUNK];
        load_or_zeros(call.base, base, first, bases);
        load_or_zeros(continues, earlier, first, sums);
        for (int i = 0; i < term_count; i++) {
            Term term = term_of(call, i);
            load_chunk(group_span(term.address, term.type, call.length, 0), first, values);
            EACH(j) sums[j] += step_of(values[j], bases[j], term.weight, call.relative);
        }
        if (call.last) EACH(j) {
            real step = REAL_TYPE == FLOAT64 && call.divisor > 1 ? sums[j] / call.divisor : sums[j];
            sums[j] = bases[j] + step;
            if (holds(output, first + j))
                count_value(&counts, bases[j], lone ? values[j] : step, step, rounded(sums[j], output.type));
        }
        store_chunk(output, first, sums);
    }
    add_counts(call.counters, counts);
}
#else
// Unsigned arithmetic wraps to the same bits as signed.
#define UPDATE_AS(type) \
    { \
        type value = POINTER(type, call.value)[at], base = call.base ? POINTER(type, call.base)[at] : 0; \
        POINTER(type, call.output)[at] = call.weight < 0 ? base - value : base + value; \
    }

KERNEL(update) {
    i64 start = group_index() * group_length(), end = min(start + group_length(), call.length);
    for (i64 at = start + thread_index(); at < end; at += thread_count()) {
        if (call.output_size == 1) UPDATE_AS(u8)
        else if (call.output_size == 2) UPDATE_AS(u16)
        else if (call.output_size == 4) UPDATE_AS(u32)
        else UPDATE_AS(u64)
    }
}
#endif
