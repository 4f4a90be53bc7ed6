// A divergence's sums over a tile or a top k, and its gradient. They need the Row's normalisers.

DEVICE void pairs_of_chunk(const Call *call, const Place *place, const Row *row, int first, const real *z, Pair *pairs) {
    Normalisers n = normalisers_of(row);
    real stored[CHUNK], x[CHUNK];
    load_stored(call, place->other, first, stored);
    logits_in(call, &row->other, stored, x);
    EACH(j) {
        real p = exp_above(call, row->other.shift, x[j]) * n.p_top, q = exp_above(call, row->model.shift, z[j]) * n.q_top;
        pairs[j] = reference_pair(n, x[j], z[j], p, q);
    }
}

DEVICE Compared over_team(const Constants *k, Team team, Compared sums) {
    sums.value = team_sum(team, sums.value);
    if (HAS(PULLS)) sums.top_pull = team_sum(team, sums.top_pull), sums.other_pulls = team_sum(team, sums.other_pulls);
    return sums;
}

DEVICE void compare_tile(const Call *call, const Place *place, Row *row) {
    Compared sums = {0, 0, 0}, added[CHUNK];
    EACH_CHUNK(first, call, place->team, row->live) {
        real stored[CHUNK], z[CHUNK], terms[CHUNK];
        Pair pairs[CHUNK];
        prefetch_chunk(call, place->logits, first, PREFETCHED_CHUNKS);
        prefetch_chunk(call, place->other, first, PREFETCHED_CHUNKS);
        load_stored(call, place->logits, first, stored);
        logits_in(call, &row->model, stored, z);
        pairs_of_chunk(call, place, row, first, z, pairs);
        EACH(j) added[j] = compared_terms(&call->k, pairs[j], call->start + first + j == row->model.top);
#define ADD_CHUNK(name) \
    EACH(j) terms[j] = added[j].name; \
    sums.name += chunk_sum(terms);
        EACH_COMPARED(ADD_CHUNK)
    }
    row->compared = over_team(&call->k, place->team, sums);
}

// ---- The model's values at the classes that a top k lists. Their terms need the whole row's normaliser.

#define EACH_ENTRY(entry, call, place, row) \
    if ((row)->live) \
        for (int entry = (place)->team.lane; entry < (call)->listed && (place)->listing.classes[entry] != NO_CLASS; entry += (call)->lanes)

DEVICE real *kept_listed(const Call *call, const Place *place) { return POINTER(real, call->kept_listed) + place->team.row * call->listed; }

DEVICE void keep_listed(const Call *call, const Place *place, const Row *row) {
    EACH_ENTRY(entry, call, place, row) {
        int index = place->listing.classes[entry] - call->start;
        if (holds(place->logits.span, index)) kept_listed(call, place)[entry] = load_class(call, place->logits, index);
    }
}

DEVICE void compare_listed(const Call *call, const Place *place, Row *row) {
    const Constants *k = &call->k;
    Compared sums = {0, 0, 0}, lost = {0, 0, 0};
    EACH_ENTRY(entry, call, place, row) {
        int listed = place->listing.classes[entry];
        real stored = call->steps & LOAD_STATE ? kept_listed(call, place)[entry] : load_class(call, place->logits, listed);
        Pair c = listed_pair(k, row, as_given(place->listing.probabilities[entry]), logit_in(call, &row->model, stored), 0);
        Compared added = compared_terms(k, c, listed == row->model.top);
#define ADD_ENTRY(name) add_carefully(&sums.name, &lost.name, added.name);
        EACH_COMPARED(ADD_ENTRY)
    }
    row->compared = over_team(k, place->team, sums);
    add_bucket(k, row);
}

// ---- The gradient of a chunk. `values` come in as the model's exponentials.

DEVICE void reference_gradient(const Call *call, const Place *place, const Row *row, int first, const real *z, real *values) {
    Pair pairs[CHUNK];
    pairs_of_chunk(call, place, row, first, z, pairs);
    EACH(j) values[j] = divergence_gradient(&call->k, row, pairs[j], call->start + first + j == row->model.top);
}

// `unlisted` is from take_unlisted_gradient.
DEVICE void listed_gradient(const Call *call, const Place *place, const Row *row, real unlisted, int first, const real *z, real *values) {
    real given[CHUNK];
    load_listed(call, place->listing, first, given);
    EACH(j) {
        if (given[j] == UNLISTED) {
            values[j] = exp_above(call, centre(row->other.shift), z[j]) * unlisted;
        } else {
            Pair c = listed_pair(&call->k, row, given[j], z[j], 0);
            c.q = values[j] * top_probability(&row->model);
            values[j] = divergence_gradient(&call->k, row, c, call->start + first + j == row->model.top);
        }
    }
}
