// Puts the rows of a matrix where a product needs them, in the type that it needs. Steps are in bytes.

// Stores a value as the sum of `call.terms` bfloat16 values, the largest first. Three make it exactly.
DEVICE void store_terms(Call call, u64 to, float value) {
    for (int term = 0; term < call.terms; term++, to += call.term_step) {
        u32 bits = isnan(value) ? 0x7FC00000 : bits_of_float(value);
        // The last is rounded. Rounding an earlier one could make it infinite.
        if (term == call.terms - 1) bits += 0x8000;
        *POINTER(u16, to) = (u16)(bits >> 16);
        value = isinf(value) ? 0 : value - float_from_bits(bits & 0xFFFF0000);
    }
}

// Row r of the target is row `rows[r]` of the source, or zeros for -1; plus the bias.
KERNEL(arrange) {
    i64 runs = (call.width + call.run_length - 1) / call.run_length;
    i64 row = group_index() / runs, start = group_index() % runs * call.run_length;
    i64 from_row = call.rows ? POINTER(i64, call.rows)[row] : row;
    i64 end = min(start + call.run_length, call.width);
    u64 from = call.source + from_row * call.source_step, to = call.target + row * call.target_step;
    for (i64 at = start + thread_index(); at < end; at += thread_count()) {
        if (call.size == 2 && !call.terms) {
            POINTER(u16, to)[at] = from_row < 0 ? 0 : POINTER(u16, from)[at];
            continue;
        }
        real value = from_row < 0 ? 0 : (real)load_number(from + at * call.source_size, call.source_kind, call.source_size);
        if (call.bias) value += POINTER(real, call.bias)[at];
        if (call.terms) store_terms(call, to + 2 * at, (float)value);
        else POINTER(real, to)[at] = value;
    }
}
