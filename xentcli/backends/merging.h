// How the tiles of a row merge, for the CPU core and the devices. It follows divergences.h, in the same C.
//
//   start_merging(first tile)  ->  merge_tile(each later one)  ->  settle  ->  take_logs, and any formula
//
// A tile's Row is what a row of those classes alone would have; with a reference, that includes `log_sum`
// and the value of a divergence that has a chain rule. Any other divergence is summed once the row is settled,
// through `add_compared`. Between tiles only the fields of EACH_KEPT need be kept.

// Scaling the sums whenever the shift rises would compound the rounding along an ascending row. So until
// `settle` they are relative to a base, which catches up only once it is this many nats behind.
#define BASE_SLACK 5

// Kahan's summation.
FORMULA void add_carefully(reals *sum, reals *lost, reals term) {
    reals corrected = term + *lost, next = *sum + corrected;
    *lost = is_finite(next) ? corrected - (next - *sum) : ZEROS;
    *sum = next;
}

// A change of the base to which sums are relative.
typedef struct {
    reals rise, factor;
} Move;

FORMULA Move move_between(const Constants *k, reals from, reals to) {
    reals rise = finite_gap(gap_of(k, centre(to), from));
    Move move = {rise, exponential(-rise)};
    return move;
}

FORMULA Move move_if(flags needed, Move move) {
    Move chosen = {needed ? move.rise : ZEROS, needed ? move.factor : all_reals(1)};
    return chosen;
}

FORMULA ClassSums moved_sums(const ClassSums *sums, reals rest, Move move) {
    ClassSums moved;
#define MOVE(name) moved.name = name##_moved(sums, rest, move.rise, move.factor);
    EACH_CLASS_SUM(MOVE)
#undef MOVE
    return moved;
}

// How a merge brings its three sums to the new base.
typedef struct {
    Move earlier, tile, lower_peak;
} Moves;

FORMULA Moves merge_distribution(const Constants *k, Distribution *all, reals *base, reals *lost, const Distribution *tile) {
    flags rises = tile->peak > all->peak;
    reals lower_shift = rises ? all->shift : tile->shift, old_base = *base;
    if (HAS(FROM_PROBS)) all->stored_sum += tile->stored_sum;
    all->peak = rises ? tile->peak : all->peak;
    all->top = rises ? tile->top : all->top;
    all->shift = rises ? tile->shift : all->shift;
    flags catches_up = gap_of(k, all->shift, old_base) > BASE_SLACK;
    *base = catches_up ? all->shift : old_base;
    // Either the earlier sums or the tile's are at that base already.
    Move move = move_between(k, catches_up ? old_base : tile->shift, *base);
    Moves moves = {move_if(catches_up, move), move_if(!catches_up, move), move_between(k, lower_shift, *base)};
    all->rest *= moves.earlier.factor, *lost *= moves.earlier.factor;
    add_carefully(&all->rest, lost, tile->rest * moves.tile.factor + moves.lower_peak.factor);
    return moves;
}

// How much the sum of t * (shift - logit) / 2 over some classes grows when the shift rises.
FORMULA reals half_gap_growth(reals mass, reals from, reals to) { return from == -INFINITY ? ZEROS : times(mass, half_gap(to, from)); }

FORMULA void settle(const Constants *k, Row *row, const Carry *carry) {
    Move move = move_between(k, carry->model_base, row->model.shift);
    if (HAS(CLASS_SUMS)) row->sums = moved_sums(&row->sums, row->model.rest, move);
    row->model.rest *= move.factor;
    if (HAS(DIVERGENCE)) row->other.rest *= move_between(k, carry->other_base, row->other.shift).factor;
}

// What some of the row's classes, whose own divergence is `within`, add to a divergence with a chain rule.
FORMULA reals term_of_classes(const Constants *k, const Row *whole, const Distribution *reference, const Distribution *model, reals within) {
    reals x = reference->shift, z = model->shift;
    reals log_p = (reference->log_sum - whole->other.log_sum) - gap_of(k, whole->other.shift, x);
    reals log_q = (model->log_sum - whole->model.log_sum) - gap_of(k, whole->model.shift, z);
    reals p = x == -INFINITY ? ZEROS : exponential(log_p), q = z == -INFINITY ? ZEROS : exponential(log_q);
    Pair c = reference_pair(normalisers_of(whole), x, z, p, q);
    c.offset += reference->log_sum - model->log_sum;
    return chained_term(k, c, within);
}

// `row` is the first tile's.
FORMULA void start_merging(const Constants *k, const Row *row, Carry *carry) {
    Targets none = {ZEROS, ZEROS, ZEROS, ZEROS};
    carry->model_base = row->model.shift, carry->model_lost = ZEROS;
    if (HAS(DIVERGENCE)) carry->other_base = row->other.shift, carry->other_lost = ZEROS;
    Compared nothing = {ZEROS, ZEROS, ZEROS};
    if (HAS(SOFT)) carry->targets_lost = none;
    if (HAS(PULLS)) carry->compared_lost = nothing;
#define CLEAR(name) carry->sums_lost.name = ZEROS;
    if (HAS(CLASS_SUMS)) { EACH_CLASS_SUM(CLEAR) }
#undef CLEAR
}

// Tiles come in the order of their classes; this one's first is `start`.
FORMULA void merge_tile(const Constants *k, Row *row, Carry *carry, const Row *tile, int start) {
    Distribution model = row->model, other = row->other;
    Moves moves = merge_distribution(k, &row->model, &carry->model_base, &carry->model_lost, &tile->model);
    if (HAS(DIVERGENCE)) merge_distribution(k, &row->other, &carry->other_base, &carry->other_lost, &tile->other);

    flags has_label = tile->label >= start;  // if the label is in a later tile, that overwrites this
    if (HAS(LABELS)) row->model.label_logit = has_label ? tile->model.label_logit : model.label_logit;
    if (HAS(LABELS) && HAS(REFERENCE)) row->other.label_logit = has_label ? tile->other.label_logit : other.label_logit;
    if (HAS(RANK)) row->stored_label = has_label ? tile->stored_label : row->stored_label;

    if (HAS(CLASS_SUMS)) {
        ClassSums added = moved_sums(&tile->sums, tile->model.rest, moves.tile);
        row->sums = moved_sums(&row->sums, model.rest, moves.earlier);
        carry->sums_lost = moved_sums(&carry->sums_lost, ZEROS, moves.earlier);
#define ADD(name) \
    add_carefully(&row->sums.name, &carry->sums_lost.name, added.name + name##_term(moves.lower_peak.rise, moves.lower_peak.factor));
        EACH_CLASS_SUM(ADD)
#undef ADD
    }
    if (HAS(SOFT)) {
        Targets *all = &row->targets, *lost = &carry->targets_lost;
        reals growth = half_gap_growth(all->mass, model.shift, row->model.shift) +
                       half_gap_growth(tile->targets.mass, tile->model.shift, row->model.shift);
        add_carefully(&all->half_gap, &lost->half_gap, tile->targets.half_gap + growth);
        add_carefully(&all->mass, &lost->mass, tile->targets.mass);
        if (HAS(DENSE)) add_carefully(&all->label_sum, &lost->label_sum, tile->targets.label_sum);
        if (HAS(DENSE)) add_carefully(&all->label_weight, &lost->label_weight, tile->targets.label_weight);
    }
    if (HAS(REFERENCE) && !HAS(PULLS)) {
        Row whole = *row;
        settle(k, &whole, carry);
        take_logs(k, &whole);
        row->model.log_sum = whole.model.log_sum, row->other.log_sum = whole.other.log_sum;
        row->compared.value = term_of_classes(k, &whole, &other, &model, row->compared.value) +
                              term_of_classes(k, &whole, &tile->other, &tile->model, tile->compared.value);
    }
}

// Adds a tile's sums to the divergence. A top k's sums are already complete, and replace it.
FORMULA void add_compared(const Constants *k, Row *row, Carry *carry, Compared sums) {
#define ADD(name) add_carefully(&row->compared.name, &carry->compared_lost.name, sums.name);
    if (HAS(LISTED)) row->compared = sums;
    else { EACH_COMPARED(ADD) }
#undef ADD
}
