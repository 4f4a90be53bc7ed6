// Reduces a tile to the Row that its classes alone would have. After distribution.h's sweep, a second one adds the sums
// that need the tile's largest logit, if the job has any.

DEVICE void add_class_sums(const Call *call, Row *row, int first, const real *z) {
    const Constants *k = &call->k;
    real gaps[CHUNK], exponentials[CHUNK], terms[CHUNK];
    EACH(j) {
        // The top class is left out by giving it no probability.
        real logit = call->start + first + j == row->model.top ? -INFINITY : z[j];
        gaps[j] = finite_gap(gap_of(k, centre(row->model.shift), logit));
        exponentials[j] = exp_above(call, centre(row->model.shift), logit);
    }
#define ADD(name) \
    EACH(j) terms[j] = name##_term(gaps[j], exponentials[j]); \
    row->sums.name += chunk_sum(terms);
    EACH_CLASS_SUM(ADD)
#undef ADD
}

DEVICE void add_targets(const Call *call, const Place *place, Row *row, int first, const real *z, real *y) {
    real w[CHUNK], t[CHUNK], terms[CHUNK];
    soft_targets(call, place, row, first, y, w, t);
    row->targets.mass += chunk_sum(t);
    EACH(j) terms[j] = magnitude(y[j]);
    row->targets.label_sum += chunk_sum(terms);
    EACH(j) terms[j] = w[j] * y[j];
    row->targets.label_weight += chunk_sum(terms);
    EACH(j) terms[j] = times(t[j], half_gap(centre(row->model.shift), z[j]));
    row->targets.half_gap += chunk_sum(terms);
}

DEVICE void sweep_sums(const Call *call, const Place *place, Row *row) {
    const Constants *k = &call->k;
    Team team = place->team;
    EACH_CHUNK(first, call, team, row->live) {
        real stored[CHUNK], z[CHUNK], other[CHUNK] = {0};
        prefetch_chunk(call, place->logits, first, PREFETCHED_CHUNKS);
        load_stored(call, place->logits, first, stored);
        logits_in(call, &row->model, stored, z);
        if (HAS(DENSE)) {
            prefetch_chunk(call, place->other, first, PREFETCHED_CHUNKS);
            load_stored(call, place->other, first, other);
        }
        if (HAS(CLASS_SUMS)) add_class_sums(call, row, first, z);
        if (HAS(SOFT)) add_targets(call, place, row, first, z, other);
    }
#define OVER_TEAM(sum) row->sum = team_sum(team, row->sum);
#define CLASS_SUM_OVER_TEAM(name) OVER_TEAM(sums.name)
    if (HAS(CLASS_SUMS)) { EACH_CLASS_SUM(CLASS_SUM_OVER_TEAM) }
    if (HAS(SOFT)) { OVER_TEAM(targets.mass) OVER_TEAM(targets.half_gap) }
    if (HAS(DENSE)) { OVER_TEAM(targets.label_sum) OVER_TEAM(targets.label_weight) }
}

// `row` comes in as `open_row` gave it.
DEVICE void reduce_tile(const Call *call, const Place *place, Row *row) {
    const Constants *k = &call->k;
    // These loads come first, so that the sweep hides their latency.
    int label = row->label - call->start;
    bool has_label = HAS(LABELS) && row->live && holds(place->logits.span, label);
    real stored_label = has_label ? load_class(call, place->logits, label) : 0;
    real reference_label = has_label && HAS(REFERENCE) ? load_class(call, place->other, label) : 0;

    row->model = distribution_of(call, place, place->logits, false, row->live);
    if (HAS(DIVERGENCE)) row->other = distribution_of(call, place, HAS(LISTED) ? place->logits : place->other, HAS(LISTED), row->live);
    row->stored_label = stored_label;
    if (HAS(LABELS)) row->model.label_logit = logit_in(call, &row->model, stored_label);
    if (HAS(LABELS) && HAS(REFERENCE)) row->other.label_logit = logit_in(call, &row->other, reference_label);
    if (HAS(CLASS_SUMS) || HAS(SOFT)) sweep_sums(call, place, row);
}

// How many of the tile's classes come before the label. A launch has few enough to count them in a real.
DEVICE int classes_before_label(const Call *call, const Place *place, const Row *row) {
    int count = 0, label = row->label - call->start;
    EACH_CHUNK(first, call, place->team, row->live) {
        real stored[CHUNK];
        load_input(call, place->logits, first, NAN, stored);
        EACH(j) count += stored[j] > row->stored_label || (stored[j] == row->stored_label && first + j < label) ? 1 : 0;
    }
    return (int)team_sum(place->team, count);
}
