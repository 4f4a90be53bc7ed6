// Phase 3: a value for each class, from the finished statistics of its row.

// Below this, no output type overflows.
#define SAFE_MAGNITUDE 65504

typedef struct {
    u32 overflowed, nonzero, rounded_away;
} Rounding;

// The gradient is `scale * (p * (mass + z_term) - t)`.
typedef struct {
    real mass, z_term, scale;
} Gradient;

OUTLINED real softcap_slope(real stored, real cap) {
    real inverse = 1 / cosh(stored / cap);
    return inverse * inverse;
}

// At the maximum p - 1 is -rest / (1 + rest), which does not cancel.
DEVICE real gradient_at_top(Gradient gradient, Normaliser normaliser, real t) {
    return (gradient.mass - t + gradient.z_term - t * normaliser.rest) * normaliser.top_probability;
}

// Turns exp(z - max) into the gradient.
DEVICE void gradient_chunk(Call call, Row row, Normaliser normaliser, Gradient gradient, int first, const real *stored,
                           real *values) {
    real pull = (gradient.mass + gradient.z_term) * normaliser.top_probability;
    int top = normaliser.predicted - call.start - first, label = row.label - call.start - first;
    if (soft(call)) {
        real y[CHUNK], weighted[CHUNK], t[CHUNK];
        load_targets(call, row, first, y, weighted, t);
        EACH(j) values[j] = j == top ? gradient_at_top(gradient, normaliser, t[j]) : values[j] * pull - t[j];
    } else {
        EACH(j) values[j] *= pull;
        if ((u32)label < CHUNK) {
            real at_top = gradient_at_top(gradient, normaliser, gradient.mass);
            EACH(j) values[j] = j != label ? values[j] : j == top ? at_top : values[j] - gradient.mass;
        }
    }
    if (GENERAL && call.softcap != 0) EACH(j) values[j] *= softcap_slope(stored[j], call.softcap);
    EACH(j) values[j] = row.live ? values[j] * gradient.scale : 0;
}

DEVICE void count_rounding(Span output, int first, const real *z, const real *values, Rounding *rounding) {
    bool counts_zeros = OP == LOSS && output.type == FLOAT16;
    real largest = 0;
    EACH(j) largest = fmax(largest, fabs(values[j]));
    if (largest > SAFE_MAGNITUDE) EACH(j) {
        bool finite = isfinite(OP == SOFTMAX ? z[j] : values[j]);
        rounding->overflowed += holds(output, first + j) && finite && isinf(rounded(values[j], output.type));
    }
    if (counts_zeros) EACH(j) {
        bool nonzero = holds(output, first + j) && values[j] != 0;
        rounding->nonzero += nonzero;
        // Half of float16's least subnormal, which ties to 0.
        rounding->rounded_away += nonzero && fabs(values[j]) <= (real)1 / (1 << 25);
    }
}

// No sum runs over these values, so chunks may follow the output's alignment.
DEVICE void emit_values(Call call, Row row, Distribution distribution, Normaliser normaliser, Gradient gradient) {
    Rounding rounding = {0, 0, 0};
    int lead = call.output_room || !row.team.active ? 0 : lead_of(row.output);
    for (int first = row.team.lane * CHUNK - lead; first < row.output.width; first += call.lanes * CHUNK) {
        real stored[CHUNK], z[CHUNK], values[CHUNK];
        load_logits(call, distribution, row.logits, first, stored, z);
        EACH(j) values[j] = z[j] - distribution.shift;
        if (OP == SOFTMAX && call.log) {
            EACH(j) values[j] = values[j] * call.inverse_temperature - normaliser.log_sum;
        } else {
            EACH(j) values[j] = exponential(call, values[j]);
            if (OP == SOFTMAX) EACH(j) values[j] *= normaliser.top_probability;
            else gradient_chunk(call, row, normaliser, gradient, first, stored, values);
        }
        if (OP == LOSS || call.log) count_rounding(row.output, first, z, values, &rounding);
        store_chunk(row.output, first, values);
    }
    COUNT(call, OVERFLOWED, rounding.overflowed);
    COUNT(call, NONZERO, rounding.nonzero);
    COUNT(call, ROUNDED_AWAY, rounding.rounded_away);
}

// exp(-u) - 1 + u = u^2 / 2 * (1 - u / 3 * (1 - u / 4 * ...)), for |u| < 1/4.
DEVICE real exponential_excess(real u) {
    real series = 1;
    UNROLL for (int n = sizeof(real) == 4 ? 7 : 13; n > 2; n--) series = fma(u * ((real)-1 / n), series, (real)1);
    return u * u * series / 2;
}

// This lane's terms p * u - p + q with u = log(p / q): they sum to the KL, and none is negative.
DEVICE real kl_terms(Call call, Row row, Statistics all, Normaliser reference, Normaliser candidate) {
    real kl = 0, log_ratio = reference.log_sum - candidate.log_sum;
    for (int first = row.team.lane * CHUNK; first < row.logits.width; first += call.lanes * CHUNK) {
        real stored[CHUNK], z[CHUNK], other_z[CHUNK], terms[CHUNK];
        load_logits(call, all.first, row.logits, first, stored, z);
        load_logits(call, all.second, row.other, first, stored, other_z);
        EACH(j) {
            // Between close models u is no larger than the rounding of these differences.
            Sum d = plus(sum_of(z[j]), -all.first.shift), other_d = plus(sum_of(other_z[j]), -all.second.shift);
            real u = ((d.rough - other_d.rough) + (d.lost - other_d.lost)) * call.inverse_temperature - log_ratio;
            real p = exponential(call, d.rough) * reference.top_probability;
            real q = exponential(call, other_d.rough) * candidate.top_probability;
            real term = 4 * fabs(u) < 1 ? p * exponential_excess(u) : times(p, u - 1) + q;
            terms[j] = d.rough == -INFINITY ? q : other_d.rough == -INFINITY ? INFINITY : term;
        }
        kl += chunk_sum(terms);
    }
    return kl;
}
