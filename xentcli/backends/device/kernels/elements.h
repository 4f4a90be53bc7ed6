// Reading and writing an array's values, a *chunk* of CHUNK at a time. Unsigned integers are only read.

#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define EACH(j) UNROLL for (int j = 0; j < CHUNK; j++)

// `width` values, `step` bytes apart.
typedef struct {
    u8 *start;
    i64 step;
    int width;
    int type;
    bool aligned;  // known to start at a multiple of 16 bytes, so the kernel need not check
} Span;

DEVICE int size_of(int type) { return type == FLOAT64 ? 8 : type == FLOAT32 ? 4 : type == UINT8 ? 1 : 2; }
DEVICE int misalignment(const u8 *at) { return (int)((u64)at & 15); }
DEVICE bool holds(Span span, int index) { return (u32)index < (u32)span.width; }

DEVICE Span span_at(u64 address, int type, i64 offset, i64 stride, int width) {
    Span span = {POINTER(u8, address) + offset * size_of(type), stride * size_of(type), width, type, false};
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

DEVICE real value_at(const u8 *at, int type) {
#if HAS_FLOAT64
    if (type == FLOAT64) return (real) * (const double *)at;
#endif
    if (type == FLOAT32) return *(const float *)at;
    if (type == UINT8) return *at;
    u32 bits = *(const u16 *)at;
    if (type == UINT16) return bits;
    return type == FLOAT16 ? float_from_half(bits) : float_from_bfloat(bits);
}

DEVICE real load_value(Span span, int index) { return value_at(span.start + index * span.step, span.type); }

DEVICE void load_vector(const u8 *at, u32 *words) {
    uint4 vector = *(const uint4 *)at;
    words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
}

// How many bytes past a multiple of 16 value `first` lies, if the span is contiguous.
DEVICE int skew_of(Span span, int first, int size) {
    return ((span.aligned ? 0 : misalignment(span.start)) + first * size) & 15;
}

// Whether the chunk, and `margin` values on each side, can be moved in 16-byte vectors. In a short span
// few chunks could, and threads of one warp that choose differently take the time of both ways.
DEVICE bool fits_vectors(Span span, int first, int size, int margin) {
    bool worthwhile = span.step == size && (span.aligned || span.width >= 4 * CHUNK);
    int starts = worthwhile ? max(span.width - 2 * margin - CHUNK + 1, 0) : 0;
    return (u32)(first - margin) < (u32)starts;
}

// A chunk that starts `skew` bytes past the aligned address `at`, cut out of the aligned vectors around it.
// Giving threads aligned chunks instead would make the order of a row's sums depend on its address.
DEVICE void load_words(const u8 *at, int skew, const int size, u32 *words) {
    const int count = CHUNK * size / 4;
    UNROLL for (int i = 0; i < count; i += 4) load_vector(at + 4 * i, words + i);
    if (!skew) return;
    load_vector(at + 4 * count, words + count);
    UNROLL for (int i = 0; i < count + 2; i++) words[i] = skew & 8 ? words[i + 2] : words[i];
    if (size > 4) return;
    UNROLL for (int i = 0; i < count + 1; i++) words[i] = skew & 4 ? words[i + 1] : words[i];
    if (size > 2) return;
    UNROLL for (int i = 0; i < count; i++) words[i] = funnel_right(words[i], words[i + 1], 8 * (skew & 2));
}

DEVICE real unpacked(const u32 *words, int j, const int type) {
#if HAS_FLOAT64
    if (type == FLOAT64) return (real)double_from_bits(words[2 * j] | (u64)words[2 * j + 1] << 32);
#endif
    if (type == FLOAT32) return float_from_bits(words[j]);
    if (type == FLOAT16) return float_from_half(words[j / 2] >> j % 2 * 16);
    return float_from_bits(j % 2 ? words[j / 2] & 0xFFFF0000 : words[j / 2] << 16);
}

DEVICE void load_as(Span span, const int type, int first, real padding, real *values) {
    const int size = size_of(type);
    const u8 *at = span.start + first * span.step;
    int skew = skew_of(span, first, size);
    if (type <= FLOAT64 && fits_vectors(span, first, size, skew ? 16 / size : 0)) {
        u32 words[2 * CHUNK + 4];
        load_words(span.start - skew + (i64)first * size, skew, size, words);
        EACH(j) values[j] = unpacked(words, j, type);
    } else {
        EACH(j) values[j] = holds(span, first + j) ? value_at(at + j * span.step, type) : padding;
    }
}

// Values `first` to `first + CHUNK`, with `padding` for those outside the span.
DEVICE void load_padded(Span span, int first, real padding, real *values) {
    if (span.type == FLOAT32) load_as(span, FLOAT32, first, padding, values);
    else if (span.type == FLOAT16) load_as(span, FLOAT16, first, padding, values);
    else if (span.type == BFLOAT16) load_as(span, BFLOAT16, first, padding, values);
    else if (span.type == UINT8) load_as(span, UINT8, first, padding, values);
    else if (span.type == UINT16 || !HAS_FLOAT64) load_as(span, UINT16, first, padding, values);
    else load_as(span, FLOAT64, first, padding, values);
}

DEVICE void load_chunk(Span span, int first, real *values) { load_padded(span, first, 0, values); }

DEVICE void store_words(Span span, int first, const int size, const u32 *words) {
    u8 *at = span.start + first * span.step;
    if (fits_vectors(span, first, size, 0) && !skew_of(span, first, size)) {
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
DEVICE int lead_of(Span span) {
    int size = size_of(span.type);
    return fits_vectors(span, 0, size, 0) ? skew_of(span, 0, size) / size % CHUNK : 0;
}
