// Reading a row: its label and weights, and a chunk of its logits or targets.

// The classes that a reference's top k lists for a row, in ascending order, and their probabilities.
typedef struct {
    const int *classes;
    const widest *probabilities;
} Listing;

// Where the team finds its row in the arrays of this launch.
typedef struct {
    Team team;
    Input logits, other;
    Span output, class_weights;
    Listing listing;
} Place;

DEVICE Place place_of(const Call *call, u8 *shared) {
    Place place;
    place.team = join_team(call, shared);
    place.logits = input_at(call, place.team, call->logits, call->logits_type, call->logits_seats, call->logits_bias);
    place.other = input_at(call, place.team, call->other, call->other_type, call->other_seats, call->other_bias);
    place.output = row_span(call, place.team, call->output, call->output_type);
    place.class_weights = span_at(call->class_weights, REAL_TYPE, call->start, 1, call->width);
    place.listing.classes = POINTER(int, call->listed_classes) + place.team.row * call->listed;
    place.listing.probabilities = POINTER(widest, call->listed_probabilities) + place.team.row * call->listed;
    return place;
}

DEVICE bool has_other(const Call *call) { return (call->k.has & (HAS_DENSE | HAS_REFERENCE)) != 0; }

// Loops over this lane's chunks of the row, in ascending order. An ignored row is not read.
#define EACH_CHUNK(first, call, team, live) \
    if (live) for (int first = (team).lane * CHUNK; first < (call)->width; first += (call)->lanes * CHUNK)

// ---- What is given for each row

DEVICE i64 integer_at(u64 address, int type, i64 index) {
    if (type == INT64 || type == UINT64) return POINTER(i64, address)[index];
    if (type == INT32) return POINTER(int, address)[index];
    if (type == UINT32) return POINTER(u32, address)[index];
    if (type == INT16) return POINTER(short, address)[index];
    if (type == UINT16) return POINTER(u16, address)[index];
    return type == INT8 ? POINTER(signed char, address)[index] : POINTER(u8, address)[index];
}

DEVICE real excess_of(const Call *call, Listing listing) {
    widest sum = 0;
    for (int entry = 0; entry < call->listed && listing.classes[entry] != NO_CLASS; entry++) sum += listing.probabilities[entry];
    return sum > 1 ? (real)(sum - 1) : 0;
}

OUTLINED real wide_logarithm(widest p) { return (real)log(p); }

// A listed probability too small for the arithmetic becomes its logarithm, as divergences.h expects.
DEVICE real as_given(widest p) { return sizeof(real) == 4 && p > 0 && p < 1.2e-38f ? wide_logarithm(p) : (real)p; }

DEVICE Row open_row(const Call *call, const Place *place) {
    const Constants *k = &call->k;
    i64 index = place->team.row;
    Row row = {0};
    widest weight = call->weights ? POINTER(widest, call->weights)[index] : 1;
    row.weight = (real)weight, row.class_weight = 1, row.label = -1;
    row.live = place->team.active && weight != 0;
    if (HAS(LABELS)) {
        i64 label = integer_at(call->labels, call->labels_type, index);
        bool ignored = call->ignores_label && (u64)label == call->ignored_label, is_class = (u64)label < (u64)k->classes;
        row.stray = !ignored && !is_class;
        if (is_class && !ignored) row.label = (int)label;
        else row.live = false;
        if (call->class_weights && row.live) row.class_weight = POINTER(real, call->class_weights)[row.label];
    }
    if (HAS(LISTED)) {
        row.tail = as_given(POINTER(widest, call->tail)[index]);
        row.reference_top = POINTER(int, call->reference_top)[index];
        if (call->steps & (COMPARE | EMIT)) row.excess = excess_of(call, place->listing);
    }
    return row;
}

// ---- Logits

DEVICE bool from_probs(const Call *call) { return (call->k.has & HAS_FROM_PROBS) != 0; }
DEVICE bool transforms(const Call *call) { return from_probs(call) || call->k.softcap != 0; }

OUTLINED real transformed(real stored, bool takes_log, real cap) {
    real x = takes_log ? log(stored) : stored;
    return cap == 0 || isinf(x) ? x : cap * tanh(x / cap);
}

DEVICE real logit_of(const Call *call, real stored) {
    return transforms(call) ? transformed(stored, from_probs(call), call->k.softcap) : stored;
}

// Inlined copies of tanh may differ. The peak's gap must be exactly 0, so the peak gets `shift` itself.
DEVICE real logit_in(const Call *call, const Distribution *d, real stored) {
    return transforms(call) && stored == d->peak ? d->shift : logit_of(call, stored);
}

// The stored value of a class that has no probability.
DEVICE real stored_nothing(const Call *call) { return from_probs(call) ? 0 : -INFINITY; }

DEVICE real load_class(const Call *call, Input input, int index) {
    real value = load_value(span_for(call, input, index), index);
    return input.has_bias ? value + load_value(input.bias, index) : value;
}

typedef struct {
    real values[CHUNK];
} Chunk;

// A general build has code for every type here, and inlining it would double the build time.
INLINED_IF_HOT Chunk chunk_at(Span span, int first, real padding) {
    Chunk chunk;
    load_padded(span, first, padding, chunk.values);
    return chunk;
}

DEVICE void load_input(const Call *call, Input input, int first, real padding, real *stored) {
    Chunk chunk = chunk_at(span_for(call, input, first), first, padding);
    EACH(j) stored[j] = chunk.values[j];
    if (!input.has_bias) return;
    chunk = chunk_at(input.bias, first, 0);
    EACH(j) stored[j] += chunk.values[j];
}

DEVICE void load_stored(const Call *call, Input input, int first, real *stored) { load_input(call, input, first, stored_nothing(call), stored); }

DEVICE void logits_in(const Call *call, const Distribution *d, const real *stored, real *z) {
    EACH(j) z[j] = stored[j];
    if (transforms(call)) EACH(j) z[j] = logit_in(call, d, stored[j]);
}

DEVICE real exponent_scale(const Call *call) { return call->k.inverse_temperature * LOG2_E; }

// exp((z - base) / temperature), with the constant factors folded into one.
DEVICE real exp_above(const Call *call, real base, real z) { return power_of_two((z - base) * exponent_scale(call)); }

// ---- Targets

// The listed probability of each class of a chunk, `as_given`, or UNLISTED.
DEVICE void load_listed(const Call *call, Listing listing, int first, real *p) {
    int first_class = call->start + first, low = 0, high = call->listed;
    while (low < high) {
        int middle = (low + high) / 2;
        if (listing.classes[middle] < first_class) low = middle + 1;
        else high = middle;
    }
    EACH(j) p[j] = UNLISTED;
    for (int entry = low; entry < call->listed && listing.classes[entry] - CHUNK < first_class; entry++) {
        int position = listing.classes[entry] - first_class;
        EACH(j) if (j == position) p[j] = as_given(listing.probabilities[entry]);
    }
}

// A chunk's labels y, class weights w and targets t. Outside the tile w and t are 0. With dense labels,
// `y` comes in holding them.
DEVICE void soft_targets(const Call *call, const Place *place, const Row *row, int first, real *y, real *w, real *t) {
    const Constants *k = &call->k;
    EACH(j) {
        bool inside = holds(place->class_weights, first + j);
        y[j] = !inside ? 0 : HAS(DENSE) ? y[j] : call->start + first + j == row->label ? 1 : 0;
        w[j] = !inside ? 0 : call->class_weights ? load_value(place->class_weights, first + j) : 1;
        t[j] = soft_target(k, y[j], w[j]);
    }
}
