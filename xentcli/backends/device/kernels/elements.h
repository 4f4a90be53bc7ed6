// Reading and writing the four float types, CHUNK values at a time.

#define UNROLL _Pragma("unroll")
#define EACH(j) UNROLL for (int j = 0; j < CHUNK; j++)

// `width` values, `step` bytes apart.
typedef struct {
    u8 *start;
    i64 step;
    int width;
    int type;
} Span;

DEVICE int size_of(int type) { return type == FLOAT64 ? 8 : type == FLOAT32 ? 4 : 2; }
DEVICE int misalignment(const u8 *at) { return (int)((u64)at & 15); }
DEVICE bool holds(Span span, int index) { return (u32)index < (u32)span.width; }

DEVICE Span span_at(u64 address, int type, i64 offset, i64 stride, int width) {
    Span span = {POINTER(u8, address) + offset * size_of(type), stride * size_of(type), width, type};
    return span;
}

DEVICE float float_from_bfloat(u32 bits) { return float_from_bits(bits << 16); }

DEVICE u32 bfloat_from_float(float value) {
    u32 bits = bits_of_float(value);
    return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#ifndef HAS_BFLOAT_PAIR
DEVICE u32 bfloat_pair(float low, float high) { return bfloat_from_float(low) | bfloat_from_float(high) << 16; }
#endif

DEVICE u32 half_pair(float low, float high) { return half_from_float(low) | half_from_float(high) << 16; }

// Rounding to odd keeps a second rounding, to 16 bits, from meeting a false tie.
DEVICE float odd_float(real value) {
    float single = (float)value;
    if (sizeof(real) == 4 || single == value || isnan(value)) return single;
    return float_from_bits((bits_of_float(single) - (fabs(single) > fabs(value) ? 1 : 0)) | 1);
}

// What is read back after storing the value as `type`.
DEVICE real rounded(real value, int type) {
    if (type == FLOAT16) return float_from_half(half_from_float(odd_float(value)));
    if (type == BFLOAT16) return float_from_bfloat(bfloat_from_float(odd_float(value)));
    return type == FLOAT32 ? (real)(float)value : value;
}

DEVICE real load_value(Span span, int index) {
    const u8 *at = span.start + index * span.step;
#if HAS_FLOAT64
    if (span.type == FLOAT64) return (real) * (const double *)at;
#endif
    if (span.type == FLOAT32) return *(const float *)at;
    u32 bits = *(const u16 *)at;
    return span.type == FLOAT16 ? float_from_half(bits) : float_from_bfloat(bits);
}

DEVICE void load_vector(const u8 *at, u32 *words) {
    uint4 vector = *(const uint4 *)at;
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
}

// The bytes of a chunk of `size`-byte values; `words` has room for one vector more.
// Which thread gets a class must not depend on its address, or sums would. So an unaligned
// chunk is cut out of the aligned vectors around it, wherever those lie inside the span.
DEVICE void load_words(Span span, int first, const int size, u32 *words) {
    const int count = CHUNK * size / 4;
    const u8 *at = span.start + first * span.step;
    int skew = misalignment(at), margin = skew ? 16 / size : 0;
    if (span.step == size && first >= margin && first + CHUNK + margin <= span.width) {
        UNROLL for (int i = 0; i < count; i += 4) load_vector(at - skew + 4 * i, words + i);
        if (!skew) return;
        load_vector(at - skew + 4 * count, words + count);
        UNROLL for (int i = 0; i < count + 2; i++) words[i] = skew & 8 ? words[i + 2] : words[i];
        if (size > 4) return;
        UNROLL for (int i = 0; i < count + 1; i++) words[i] = skew & 4 ? words[i + 1] : words[i];
        if (size > 2 || !(skew & 2)) return;
        UNROLL for (int i = 0; i < count; i++) words[i] = words[i] >> 16 | words[i + 1] << 16;
        return;
    }
    EACH(j) {
        bool inside = holds(span, first + j);
        if (size == 2) {
            u32 bits = inside ? *(const u16 *)at : 0;
            words[j / 2] = j % 2 ? words[j / 2] | bits << 16 : bits;
        } else if (size == 4) {
            words[j] = inside ? *(const u32 *)at : 0;
        } else {
            u64 bits = inside ? *(const u64 *)at : 0;
            words[2 * j] = (u32)bits, words[2 * j + 1] = (u32)(bits >> 32);
        }
        at += span.step;
    }
}

DEVICE void pad_chunk(Span span, int first, real padding, real *values) {
    if (first < 0 || first + CHUNK > span.width) EACH(j) values[j] = holds(span, first + j) ? values[j] : padding;
}

// Values `first` to `first + CHUNK`, with 0 for those outside the span.
DEVICE void load_chunk(Span span, int first, real *values) {
    u32 words[2 * CHUNK + 4];
    if (span.type == FLOAT32) {
        load_words(span, first, 4, words);
        EACH(j) values[j] = float_from_bits(words[j]);
#if HAS_FLOAT64
    } else if (span.type == FLOAT64) {
        load_words(span, first, 8, words);
        EACH(j) values[j] = (real)double_from_bits(words[2 * j] | (u64)words[2 * j + 1] << 32);
#endif
    } else {
        load_words(span, first, 2, words);
        if (span.type == FLOAT16) EACH(j) values[j] = float_from_half(words[j / 2] >> j % 2 * 16);
        else EACH(j) values[j] = float_from_bfloat(words[j / 2] >> j % 2 * 16);
    }
}

DEVICE void store_words(Span span, int first, const int size, const u32 *words) {
    u8 *at = span.start + first * span.step;
    if (span.step == size && !misalignment(at) && first >= 0 && first + CHUNK <= span.width) {
        UNROLL for (int i = 0; i < CHUNK * size / 4; i += 4) {
            uint4 vector = {words[i], words[i + 1], words[i + 2], words[i + 3]};
            *(uint4 *)(at + 4 * i) = vector;
        }
        return;
    }
    EACH(j) {
        if (holds(span, first + j)) {
            if (size == 2) *(u16 *)at = (u16)(words[j / 2] >> j % 2 * 16);
            else if (size == 4) *(u32 *)at = words[j];
            else *(u64 *)at = words[2 * j] | (u64)words[2 * j + 1] << 32;
        }
        at += span.step;
    }
}

// Rounds and stores those values that lie inside the span.
DEVICE void store_chunk(Span span, int first, const real *values) {
    u32 words[2 * CHUNK];
    if (span.type == FLOAT32) {
        EACH(j) words[j] = bits_of_float((float)values[j]);
        store_words(span, first, 4, words);
#if HAS_FLOAT64
    } else if (span.type == FLOAT64) {
        EACH(j) {
            u64 bits = bits_of_double((double)values[j]);
            words[2 * j] = (u32)bits, words[2 * j + 1] = (u32)(bits >> 32);
        }
        store_words(span, first, 8, words);
#endif
    } else {
        UNROLL for (int i = 0; i < CHUNK / 2; i++) {
            float low = odd_float(values[2 * i]), high = odd_float(values[2 * i + 1]);
            words[i] = span.type == FLOAT16 ? half_pair(low, high) : bfloat_pair(low, high);
        }
        store_words(span, first, 2, words);
    }
}

// How many values before a span its first chunk must begin for all chunks to be aligned.
DEVICE int lead_of(Span span) { return span.step == size_of(span.type) ? misalignment(span.start) / size_of(span.type) : 0; }

// Adds to one of the call's counters. Groups take turns among slots, so that few contend and none wraps.
#define COUNT(call, counter, amount) \
    if (amount) atomic_increase(call.counters + 4 * (counter * SLOTS + (group_index() & (SLOTS - 1))), (u32)(amount))
