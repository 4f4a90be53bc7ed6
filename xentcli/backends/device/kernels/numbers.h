// Reading one number of any dtype. Its kind is NumPy's letter, with 'V' for bfloat16.

DEVICE bool is_whole_kind(int kind) { return kind == 'i' || kind == 'u' || kind == 'b'; }

// The largest uint64 values come out negative.
DEVICE i64 load_whole(u64 at, int kind, int size) {
    if (size == 8) return *POINTER(i64, at);
    u32 bits = size == 4 ? *POINTER(u32, at) : size == 2 ? *POINTER(u16, at) : *POINTER(u8, at);
    int spare = 32 - 8 * size;
    return kind == 'i' ? (i64)((int)(bits << spare) >> spare) : (i64)bits;
}

DEVICE widest load_number(u64 at, int kind, int size) {
    if (is_whole_kind(kind)) {
        i64 whole = load_whole(at, kind, size);
        return kind == 'i' ? (widest)whole : (widest)(u64)whole;
    }
#if HAS_FLOAT64
    if (size == 8) return *POINTER(double, at);
#endif
    if (size == 4) return *POINTER(float, at);
    u32 bits = *POINTER(u16, at);
    return kind == 'V' ? float_from_bits(bits << 16) : float_from_half(bits);
}

// Keeps the low bytes.
DEVICE void store_whole(u64 at, int size, i64 value) {
    if (size == 8) *POINTER(i64, at) = value;
    else if (size == 4) *POINTER(u32, at) = (u32)value;
    else if (size == 2) *POINTER(u16, at) = (u16)value;
    else *POINTER(u8, at) = (u8)value;
}

// Stores an integer, a float32 or a float64.
DEVICE void store_number(u64 at, int kind, int size, widest value) {
    if (is_whole_kind(kind)) store_whole(at, size, (i64)value);
    else if (size == 4) *POINTER(float, at) = (float)value;
    else *POINTER(widest, at) = value;
}
