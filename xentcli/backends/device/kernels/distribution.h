// The first sweep over a tile: a row's largest logit, and the sum of the other classes' exponentials.

// A lane's sums are relative to a base, which catches up with the lane's maximum only once it is this many
// powers of two behind. Rescaling at every rise would compound the rounding along an ascending row.
#define LANE_SLACK 8

// What one lane knows of its share of a row. Looking for the best class in every chunk would double the
// work, so a lane only notes its best chunk, and keeps that chunk's exponentials apart from the others'.
typedef struct {
    Peak best;  // the chunk's largest stored value, and where the chunk starts
    // Sums of exp((z - base) / temperature). A lane adds few enough chunks for plain sums.
    real base, in_best, in_others;
    real stored_sum;
} Lane;

DEVICE void add_chunk(const Call *call, Lane *lane, int first, real *values) {
    real largest = chunk_max(values), largest_logit = largest;
    if (transforms(call)) {
        lane->stored_sum += chunk_sum(values);
        EACH(j) values[j] = logit_of(call, values[j]);
        largest_logit = chunk_max(values);
    }
    real rise = (largest_logit - lane->base) * exponent_scale(call);
    if (rise > LANE_SLACK) {
        real factor = power_of_two(-rise);
        lane->base = largest_logit, lane->in_best *= factor, lane->in_others *= factor;
    }
    EACH(j) values[j] = exp_above(call, lane->base, values[j]);
    real sum = chunk_sum(values);
    bool better = largest > lane->best.value;
    lane->in_others += better ? lane->in_best : sum;
    if (better) lane->in_best = sum, lane->best = peak_of(largest, first);
}

DEVICE void load_candidates(const Call *call, const Place *place, Input input, bool unlisted_only, int first, real *stored) {
    load_stored(call, input, first, stored);
    if (!unlisted_only) return;
    real listed[CHUNK];
    load_listed(call, place->listing, first, listed);
    EACH(j) stored[j] = listed[j] == UNLISTED ? stored[j] : stored_nothing(call);
}

// Computes the row's Distribution, except for `label_logit` and `log_sum`.
DEVICE Distribution distribution_of(const Call *call, const Place *place, Input input, bool unlisted_only, bool live) {
    Lane lane = {{-INFINITY, 0}, -REAL_MAX, 0, 0, 0};
    real stored[CHUNK], terms[CHUNK];
    UNROLL for (int step = 1; step < PREFETCHED_CHUNKS; step++) prefetch_chunk(call, input, place->team.lane * CHUNK, step);
    EACH_CHUNK(first, call, place->team, live) {
        prefetch_chunk(call, input, first, PREFETCHED_CHUNKS);
        load_candidates(call, place, input, unlisted_only, first, stored);
        add_chunk(call, &lane, first, stored);
    }

    // Every lane reads the row's best chunk again, and adds it up without its best class.
    Peak best = team_peak(place->team, lane.best);
    int first = best.index & -CHUNK, top = 0;  // the mask only tells the compiler that this starts a chunk
    load_candidates(call, place, input, unlisted_only, first, stored);
    Distribution d = {0};
    d.peak = best.value, d.shift = logit_of(call, best.value);
    real base = centre(d.shift), own = lane.in_others + (lane.best.index == first ? 0 : lane.in_best);
    real elsewhere = team_sum(place->team, own * exp_above(call, base, fmin(lane.base, base)));
    UNROLL for (int j = CHUNK - 1; j >= 0; j--) top = stored[j] == d.peak ? j : top;
    logits_in(call, &d, stored, terms);
    EACH(j) terms[j] = exp_above(call, base, terms[j]);
    EACH(j) terms[j] = j == top ? 0 : terms[j];
    d.top = call->start + first + top;
    d.rest = elsewhere + chunk_sum(terms);
    if (from_probs(call)) d.stored_sum = team_sum(place->team, lane.stored_sum);
    return d;
}
