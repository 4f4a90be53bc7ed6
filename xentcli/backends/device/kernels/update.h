// Elementwise updates; each group takes `job.width` of the `job.rows` elements.

DEVICE Span group_span(Job job, u64 address, int type) {
    i64 offset = group_index() * job.width;
    return span_at(address, type, offset, 1, (int)min((i64)job.width, job.rows - offset));
}

KERNEL(update_floats) {
    Span params = group_span(job, job.params, job.params_type);
    Span update = group_span(job, job.update, job.update_type);
    Span output = group_span(job, job.output, job.output_type);
    u32 overflowed = 0, nonzero = 0, rounded_away = 0;
    for (int first = thread_index() * CHUNK - lead_of(output); first < output.width; first += thread_count() * CHUNK) {
        real old[CHUNK], given[CHUNK], values[CHUNK];
        // Exactly the chunks of the output, which may be these very bytes.
        if (job.update_op != ASSIGN) load_chunk(params, first, old);
        else EACH(j) old[j] = 0;
        load_chunk(update, first, given);
        EACH(j) {
            real step = job.scale * (job.update_op == LERP ? given[j] - old[j] : given[j]);
            values[j] = job.update_op == ASSIGN ? step : job.update_op == SUB ? old[j] - step : old[j] + step;
            real kept = rounded(values[j], output.type);
            bool moves = holds(output, first + j) && step != 0;
            overflowed += isfinite(old[j]) && isfinite(given[j]) && isinf(kept);
            nonzero += moves;
            rounded_away += moves && kept == old[j];
        }
        store_chunk(output, first, values);
    }
    COUNT(job, OVERFLOWED, overflowed);
    COUNT(job, NONZERO, nonzero);
    COUNT(job, ROUNDED_AWAY, rounded_away);
}

// Unsigned arithmetic wraps to the same bits as signed.
#define UPDATE_AS(type) \
    { \
        type given = POINTER(type, job.update)[at], old = job.update_op == ASSIGN ? 0 : POINTER(type, job.params)[at]; \
        POINTER(type, job.output)[at] = job.update_op == SUB ? old - given : old + given; \
    }

KERNEL(update_integers) {
    i64 start = group_index() * job.width, end = min(start + job.width, job.rows);
    for (i64 at = start + thread_index(); at < end; at += thread_count()) {
        if (job.integer_bytes == 1) UPDATE_AS(u8)
        else if (job.integer_bytes == 2) UPDATE_AS(u16)
        else if (job.integer_bytes == 4) UPDATE_AS(u32)
        else UPDATE_AS(u64)
    }
}
