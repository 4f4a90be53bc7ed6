// Elementwise updates; each group takes `call.width` of the `call.rows` elements.

DEVICE Span group_span(Call call, u64 address, int type) {
    i64 offset = group_index() * call.width;
    return span_at(address, type, offset, 1, (int)min((i64)call.width, call.rows - offset));
}

KERNEL(update_floats) {
    Span params = group_span(call, call.params, call.params_type);
    Span update = group_span(call, call.update, call.update_type);
    Span output = group_span(call, call.output, call.output_type);
    u32 overflowed = 0, nonzero = 0, rounded_away = 0;
    for (int first = thread_index() * CHUNK - lead_of(output); first < output.width; first += thread_count() * CHUNK) {
        real old[CHUNK], given[CHUNK], values[CHUNK];
        // Exactly the chunks of the output, which may be these very bytes.
        if (call.update_op != ASSIGN) load_chunk(params, first, old);
        else EACH(j) old[j] = 0;
        load_chunk(update, first, given);
        EACH(j) {
            real step = call.scale * (call.update_op == LERP ? given[j] - old[j] : given[j]);
            values[j] = call.update_op == ASSIGN ? step : call.update_op == SUB ? old[j] - step : old[j] + step;
            real kept = rounded(values[j], output.type);
            bool moves = holds(output, first + j) && step != 0;
            overflowed += isfinite(old[j]) && isfinite(given[j]) && isinf(kept);
            nonzero += moves;
            rounded_away += moves && kept == old[j];
        }
        store_chunk(output, first, values);
    }
    COUNT(call, OVERFLOWED, overflowed);
    COUNT(call, NONZERO, nonzero);
    COUNT(call, ROUNDED_AWAY, rounded_away);
}

// Unsigned arithmetic wraps to the same bits as signed.
#define UPDATE_AS(type) \
    { \
        type given = POINTER(type, call.update)[at], old = call.update_op == ASSIGN ? 0 : POINTER(type, call.params)[at]; \
        POINTER(type, call.output)[at] = call.update_op == SUB ? old - given : old + given; \
    }

KERNEL(update_integers) {
    i64 start = group_index() * call.width, end = min(start + call.width, call.rows);
    for (i64 at = start + thread_index(); at < end; at += thread_count()) {
        if (call.integer_bytes == 1) UPDATE_AS(u8)
        else if (call.integer_bytes == 2) UPDATE_AS(u16)
        else if (call.integer_bytes == 4) UPDATE_AS(u32)
        else UPDATE_AS(u64)
    }
}
