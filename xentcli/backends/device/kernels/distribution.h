// A row's largest logit and the sum of its *other* exponentials: for a lane, a team, then all tiles.

// Sums are kept relative to a base that follows the maximum only once it is this many powers of
// two behind. Rescaling at every rise would compound its rounding along an ascending row.
#define BASE_SLACK 8

// A sum, and what rounding has taken from it.
typedef struct {
    real rough, lost;
} Sum;

DEVICE Sum sum_of(real value) {
    Sum sum = {value, 0};
    return sum;
}

DEVICE Sum plus(Sum sum, real term) {
    real rough = sum.rough + term, taken = rough - sum.rough;
    Sum result = {rough, sum.lost + ((sum.rough - (rough - taken)) + (term - taken))};
    return result;
}

DEVICE real total(Sum sum) { return isfinite(sum.rough) ? sum.rough + sum.lost : sum.rough; }
DEVICE real chunk_sum(const real *x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

// The product, with 0 * inf = 0.
DEVICE real times(real weight, real value) { return weight == 0 ? 0 : weight * value; }

typedef struct {
    Peak peak;   // as stored, which softcap cannot tie
    real shift;  // the peak's logit, before temperature
    real base;
    Sum rest;
    real at_label;  // as stored
} Distribution;

DEVICE Distribution empty_distribution() {
    Distribution empty = {{-INFINITY, NO_CLASS}, -INFINITY, -INFINITY, {0, 0}, 0};
    return empty;
}

OUTLINED real transformed(real stored, int from_probs, real cap) {
    real x = from_probs ? log(stored) : stored;
    return cap == 0 || isinf(x) ? x : cap * tanh(x / cap);
}

DEVICE bool transforms(Call call) { return GENERAL && (call.from_probs || call.softcap != 0); }

// The peak gets `shift` itself: a compiler may use two versions of tanh, and the difference must be 0.
DEVICE real logit(Call call, Distribution row, real stored) {
    if (!transforms(call)) return stored;
    return stored == row.peak.value ? row.shift : transformed(stored, call.from_probs, call.softcap);
}

DEVICE void load_logits(Call call, Distribution row, Span span, int first, real *stored, real *z) {
    load_chunk(span, first, stored);
    pad_chunk(span, first, -INFINITY, stored);
    EACH(j) z[j] = stored[j];
    if (transforms(call)) {
        EACH(j) z[j] = logit(call, row, stored[j]);
        pad_chunk(span, first, -INFINITY, z);
    }
}

// Nothing but -inf so far must not make NaN.
DEVICE real centre(real shift) { return shift == -INFINITY ? 0 : shift; }
DEVICE real exponential(Call call, real difference) { return power_of_two(difference * call.exponent_scale); }
DEVICE real rise_between(real old_shift, real shift) { return old_shift == -INFINITY ? 0 : shift - old_shift; }

DEVICE void follow_shift(Call call, Distribution *row) {
    if ((row->shift - row->base) * call.exponent_scale > BASE_SLACK) {
        real factor = exponential(call, row->base - row->shift);
        row->rest.rough *= factor, row->rest.lost *= factor;
        row->base = row->shift;
    }
}

// A lane adds few enough chunks for a plain sum.
DEVICE void add_chunk(Call call, Distribution *lane, int first_class, const real *stored, const real *z) {
    real largest = stored[0], terms[CHUNK];
    EACH(j) largest = fmax(largest, stored[j]), terms[j] = z[j];
    if (largest > lane->peak.value) {
        int top = 0;
        real shift = largest;
        UNROLL for (int j = CHUNK - 1; j >= 0; j--) top = stored[j] == largest ? j : top;
        if (transforms(call)) EACH(j) shift = j == top ? z[j] : shift;
        // The old peak joins the sum in place of the new one.
        EACH(j) terms[j] = j == top ? lane->shift : z[j];
        lane->peak = peak_of(largest, first_class + top);
        lane->shift = shift;
        follow_shift(call, lane);
    }
    real base = centre(lane->base);
    EACH(j) terms[j] = exponential(call, terms[j] - base);
    lane->rest.rough += chunk_sum(terms);
}

DEVICE Distribution team_distribution(Call call, Team team, Distribution lane) {
    if (call.lanes == 1) return lane;
    Distribution row = empty_distribution();
    Peak peak = team_peak(team, lane.peak);
    row.base = row.shift = logit(call, row, peak.value);
    row.peak = peak;
    real rest = lane.rest.rough * exponential(call, lane.base - centre(row.base));
    if (lane.peak.index != peak.index) rest += exponential(call, lane.shift - centre(row.base));
    row.rest = sum_of(team_sum(team, rest));
    return row;
}

DEVICE void merge_tile(Call call, Distribution *row, Distribution tile) {
    real lower = tile.shift;
    if (tile.peak.value > row->peak.value) {
        lower = row->shift;
        row->peak = tile.peak, row->shift = tile.shift;
        follow_shift(call, row);
    }
    real base = centre(row->base);
    row->rest = plus(row->rest, tile.rest.rough * exponential(call, tile.base - base) + exponential(call, lower - base));
}

// What follows once all of a row's classes are merged; `rest` is NaN in a non-finite row.
typedef struct {
    real rest, log_sum, top_probability;
    int predicted;
} Normaliser;

DEVICE Normaliser normaliser_of(Call call, Distribution row) {
    real rest = total(row.rest) * exponential(call, row.base - row.shift);
    bool finite = isfinite(row.shift) && isfinite(rest);
    rest = finite ? rest : NAN;
    Normaliser normaliser = {rest, log1p(rest), 1 / (1 + rest), finite ? row.peak.index : -1};
    return normaliser;
}

DEVICE real label_gap(Call call, Distribution row) { return row.shift - logit(call, row, row.at_label); }

DEVICE real negative_log_likelihood(Call call, Distribution row, Normaliser normaliser) {
    return normaliser.log_sum + label_gap(call, row) * call.inverse_temperature;
}
