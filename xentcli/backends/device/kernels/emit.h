// A value for each class, from the finished Row: the softmax, its logarithm, or the gradient.

// Below this, no output type overflows.
#define SAFE_MAGNITUDE 65504
// Half of float16's least subnormal, which ties to 0.
#define FLOAT16_VANISHES ((real)1 / (1 << 25))

typedef struct {
    u32 overflowed, nonzero, rounded_away;
} Rounding;

OUTLINED real softcap_slope(real stored, real cap) {
    real inverse = 1 / cosh(stored / cap);
    return inverse * inverse;
}

// With sparse labels, a chunk that does not hold the label needs only a multiplication.
DEVICE void sparse_gradient(const Call *call, const Row *row, Gradient g, int first, real *values) {
    int label = row->label - call->start - first;
    EACH(j) values[j] *= g.pull;
    if ((u32)label >= CHUNK) return;
    real at_top = gradient_at_top(row, g, g.mass);
    EACH(j) if (j == label) values[j] = row->label == row->model.top ? at_top : values[j] - g.mass;
}

DEVICE void soft_gradient(const Call *call, const Place *place, const Row *row, Gradient g, int first, real *values) {
    real t[CHUNK], y[CHUNK] = {0}, w[CHUNK];
    if (has_other(call)) load_stored(call, place->other, first, y);
    soft_targets(call, place, row, first, y, w, t);
    int top = row->model.top - call->start - first;
    EACH(j) values[j] = values[j] * g.pull - t[j];
    if ((u32)top < CHUNK) EACH(j) if (j == top) values[j] = gradient_at_top(row, g, t[j]);
}

DEVICE void count_rounding(const Call *call, Span output, int first, const real *z, const real *values, Rounding *rounding) {
    const Constants *k = &call->k;
    real sizes[CHUNK];
    EACH(j) sizes[j] = fabs(values[j]);
    if (chunk_max(sizes) > SAFE_MAGNITUDE) EACH(j) {
        bool finite = isfinite(HAS(TARGET) ? values[j] : z[j]);
        rounding->overflowed += holds(output, first + j) && finite && isinf(rounded(values[j], output.type));
    }
    if (HAS(TARGET) && output.type == FLOAT16) {
        if (first < 0 || first + CHUNK > output.width) EACH(j) sizes[j] = holds(output, first + j) ? sizes[j] : 0;
        EACH(j) {
            rounding->nonzero += sizes[j] != 0;
            rounding->rounded_away += sizes[j] != 0 && sizes[j] <= FLOAT16_VANISHES;
        }
    }
}

// Stores round(255 * p) of each probability, and 0 for NaN.
DEVICE void store_levels(Span span, int first, const real *p) {
    u8 *at = span.start + first * span.step;
    u64 levels = 0;
    EACH(j) levels |= (u64)(u32)rint(fmax(255 * p[j], (real)0)) << 8 * j;
    if (fits_vectors(span, first, 1, 0) && skew_of(span, first, 1) % CHUNK == 0) *(u64 *)at = levels;
    else EACH(j) if (holds(span, first + j)) at[j * span.step] = (u8)(levels >> 8 * j);
}

DEVICE void values_of_chunk(const Call *call, const Place *place, const Row *row, Gradient g, real unlisted, int first, real *values, Rounding *rounding) {
    const Constants *k = &call->k;
    real stored[CHUNK], z[CHUNK];
    load_stored(call, place->logits, first, stored);
    logits_in(call, &row->model, stored, z);
    if (k->log) EACH(j) values[j] = log_probability(k, &row->model, z[j]);
    else EACH(j) values[j] = exp_above(call, row->model.shift, z[j]);
    if (HAS(TARGET)) {
        if (HAS(REFERENCE)) reference_gradient(call, place, row, first, z, values);
        else if (HAS(LISTED)) listed_gradient(call, place, row, unlisted, first, z, values);
        else if (HAS(SOFT)) soft_gradient(call, place, row, g, first, values);
        else sparse_gradient(call, row, g, first, values);
        if (k->softcap != 0) EACH(j) values[j] *= softcap_slope(stored[j], k->softcap);
        EACH(j) values[j] *= gradient_scale(k, row);
    } else if (!k->log) {
        EACH(j) values[j] *= g.top_probability;
        return;  // a probability fits any type
    }
    count_rounding(call, place->output, first, z, values, rounding);
}

// No sum runs over these values, so the chunks may follow the output's alignment. They come last first,
// since of the classes that were not staged, those read last are the likeliest to be in the cache still.
DEVICE void emit_values(const Call *call, const Place *place, Row *row) {
    const Constants *k = &call->k;
    Gradient g = gradient_of(k, row);
    real unlisted = HAS(LISTED) ? take_unlisted_gradient(k, row) : 0;
    Rounding rounding = {0, 0, 0};
    int stride = call->lanes * CHUNK, start = place->team.lane * CHUNK - lead_of(place->output);
    int last = start + ((call->width - 1 - start) & -stride);
    if (place->team.active) for (int first = last; first >= start; first -= stride) {
        if (row->live) prefetch_chunk(call, place->logits, first, -PREFETCHED_CHUNKS);
        real values[CHUNK] = {0};
        if (row->live) values_of_chunk(call, place, row, g, unlisted, first, values, &rounding);
        if (place->output.type == UINT8) store_levels(place->output, first, values);
        else store_chunk(place->output, first, values);
    }
    COUNT(call, overflowed, rounding.overflowed);
    COUNT(call, nonzero, rounding.nonzero);
    COUNT(call, rounded_away, rounding.rounded_away);
}
