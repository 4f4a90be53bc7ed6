// The formulas of a row, for the CPU core and the devices. numpy/ states the same ones readably, and
// schema.py declares the structs.
//
// This is the C that GCC's vector types, CUDA and OpenCL C all compile. Nothing may branch on a row's
// values, because on the CPU one `reals` holds several rows: choose with ?:, and combine flags with &, |
// and !. Whoever includes this file defines:
//
//   FORMULA                             what goes before a function
//   real; reals, ints, flags            the arithmetic's type; a real, an integer, a comparison for each row
//   all_reals(x), all_ints(x)           a constant for each row
//   exponential(x)                      exp(x) for x < 8: exactly 1 at 0, and 0 at -inf
//   logarithm(x), log_one_plus(x)       for x >= 0
//   magnitude(x), is_finite(x), mul_add(a, b, c)

#define HAS(what) HAS_ALL(HAS_##what)
#define HAS_ALL(mask) ((k->has & (mask)) == (mask))
#define ZEROS all_reals(0)
#define HALF ((real)0.5f)

// ---- Gaps: how far a logit lies below the largest

// The product, with 0 * inf = 0.
FORMULA reals times(reals weight, reals value) { return weight == 0 ? ZEROS : weight * value; }

// What to measure gaps from. With nothing but -inf, it must not be -inf, or they would be NaN.
FORMULA reals centre(reals shift) { return shift == -INFINITY ? ZEROS : shift; }

// Gaps are carried as halves, because the difference of two finite logits can overflow.
FORMULA reals half_gap(reals high, reals low) { return high * HALF - low * HALF; }
FORMULA reals in_nats(const Constants *k, reals halved) { return halved * (2 * k->inverse_temperature); }
FORMULA reals gap_of(const Constants *k, reals high, reals low) { return in_nats(k, half_gap(high, low)); }

// ---- A distribution

// False with NaN, +inf, or nothing but -inf.
FORMULA flags is_valid(const Distribution *d) { return is_finite(d->shift + d->rest); }
FORMULA reals if_valid(const Distribution *d, reals value) { return is_valid(d) ? value : all_reals(NAN); }
FORMULA reals top_probability(const Distribution *d) { return if_valid(d, 1 / (1 + d->rest)); }
FORMULA ints argmax(const Distribution *d) { return is_valid(d) ? d->top : all_ints(-1); }

// Every formula that reads `log_sum` needs this first.
FORMULA void take_logs(const Constants *k, Row *row) {
    row->model.log_sum = if_valid(&row->model, log_one_plus(row->model.rest));
    if (HAS(KL)) row->other.log_sum = if_valid(&row->other, log_one_plus(row->other.rest));
}

FORMULA reals log_probability(const Constants *k, const Distribution *d, reals logit) {
    return -gap_of(k, d->shift, logit) - d->log_sum;
}

FORMULA reals probability(const Constants *k, const Distribution *d, reals logit) {
    return exponential(-gap_of(k, d->shift, logit)) * top_probability(d);
}

// ---- Class sums
//
// A class with `gap` = (shift - logit) / temperature and `e` = exp(-gap) adds NAME_term. The gap is
// finite: where e is 0 it is merely large. When the shift rises by `rise` nats, every gap grows by that and
// every e is multiplied by `factor`; NAME_moved is the sum after that, given the sums and `rest` before.

FORMULA reals gaps_term(reals gap, reals e) { return e * gap; }
FORMULA reals gaps_moved(const ClassSums *sums, reals rest, reals rise, reals factor) {
    return factor * (sums->gaps + rise * rest);
}

FORMULA reals squared_gaps_term(reals gap, reals e) { return e * gap * gap; }
FORMULA reals squared_gaps_moved(const ClassSums *sums, reals rest, reals rise, reals factor) {
    return factor * (sums->squared_gaps + rise * (2 * sums->gaps + rise * rest));
}

FORMULA reals squares_term(reals gap, reals e) { return e * e; }
FORMULA reals squares_moved(const ClassSums *sums, reals rest, reals rise, reals factor) {
    return factor * factor * sums->squares;
}

// Makes a gap fit for the functions above. Its exponential is 0 in float64 too.
FORMULA reals finite_gap(reals gap) { return gap > 1000 ? all_reals(1000) : gap; }

FORMULA reals mean_gap(const Row *row) { return row->sums.gaps * top_probability(&row->model); }

// ---- The loss

// The target t of a class with label y and class weight w.
FORMULA reals soft_target(const Constants *k, reals y, reals w) { return w * (k->label_share * y + k->smoothing_share); }

FORMULA reals target_mass(const Constants *k, const Row *row) { return HAS(SOFT) ? row->targets.mass : row->class_weight; }

// The sum over classes of t * (shift - logit) / 2.
FORMULA reals target_half_gap(const Constants *k, const Row *row) {
    if (HAS(SOFT)) return row->targets.half_gap;
    return times(row->class_weight, half_gap(row->model.shift, row->model.label_logit));
}

FORMULA reals logsumexp_of(const Constants *k, const Row *row) {
    return row->model.shift * k->inverse_temperature + row->model.log_sum;
}

FORMULA reals row_loss(const Constants *k, const Row *row) {
    reals loss = target_mass(k, row) * row->model.log_sum + in_nats(k, target_half_gap(k, row));
    if (k->z_loss != 0) loss += k->z_loss * logsumexp_of(k, row) * logsumexp_of(k, row);
    return loss;
}

// ---- The KL of the reference's p from the model's q
//
// It is summed as p * u - p + q with u = log(p / q). No such term is negative, and an error in either
// normaliser enters only squared.

// (a - b) / 2, and what rounding took from it.
typedef struct {
    reals rough, lost;
} HalfDifference;

FORMULA HalfDifference half_difference(reals a, reals b) {
    reals half_a = a * HALF, rough = mul_add(b, all_reals(-HALF), half_a), taken = half_a - rough;
    HalfDifference difference = {rough, (half_a - (rough + taken)) + mul_add(b, all_reals(-HALF), taken)};
    return difference;
}

// One term, where u = in_nats(halved) + offset is finite but for overflow.
FORMULA reals kl_term(const Constants *k, reals p, reals q, reals halved, reals offset) {
    reals u = mul_add(halved, all_reals(2 * k->inverse_temperature), offset);
    reals direct = mul_add(p * halved, all_reals(2 * k->inverse_temperature), mul_add(p, offset - 1, q));
    // That cancels for |u| < 1/8, where the series of (exp(-u) - 1 + u) / u^2 takes over.
    reals series = all_reals((real)1 / 24);
    if (sizeof(real) == 8) {
        series = all_reals(1);
        for (int n = 11; n > 4; n--) series = mul_add(u * ((real)-1 / n), series, all_reals(1));
        series *= (real)1 / 24;
    }
    series = mul_add(mul_add(series, u, all_reals((real)-1 / 6)), u, all_reals(HALF));
    return u * u < (real)1 / 64 ? p * (u * u) * series : direct;
}

// What the terms of a row's classes share.
typedef struct {
    HalfDifference shifts;
    reals offset;
} LogRatio;

FORMULA LogRatio log_ratio_of(const Row *row) {
    LogRatio ratio = {half_difference(row->other.shift, row->model.shift), row->model.log_sum - row->other.log_sum};
    return ratio;
}

// `halved` for a class that has logit x in the reference and z in the model. Where one model's logits are
// offset from the other's, u can be smaller than the rounding of their difference.
FORMULA reals half_ratio(LogRatio ratio, reals x, reals z) {
    HalfDifference logits = half_difference(x, z);
    return (logits.rough - ratio.shifts.rough) + (logits.lost - ratio.shifts.lost);
}

// Where the offset is this small, so is that rounding, and a loop may leave it out.
FORMULA flags shifts_are_close(const Constants *k, LogRatio ratio) { return magnitude(in_nats(k, ratio.shifts.rough)) < 8; }
FORMULA reals rough_half_ratio(LogRatio ratio, reals x, reals z) { return half_difference(x, z).rough - ratio.shifts.rough; }

FORMULA reals reference_kl_term(const Constants *k, LogRatio ratio, reals x, reals z, reals p, reals q) {
    reals term = kl_term(k, p, q, half_ratio(ratio, x, z), ratio.offset);
    return x == -INFINITY ? q : z == -INFINITY ? all_reals(INFINITY) : term;
}

// The term of classes to which a top k gives the probability p, and the model exp(log_sum) times that of logit z.
FORMULA reals listed_kl_term(const Constants *k, const Row *row, reals p, reals z, reals log_sum) {
    reals halved = half_gap(row->model.shift, z), log_share = log_sum - row->model.log_sum;
    reals q = exponential(log_share - in_nats(k, halved));
    return p == 0 ? q : z == -INFINITY ? all_reals(INFINITY) : kl_term(k, p, q, halved, logarithm(p) - log_share);
}

// A small tail is put down to the reference's rounding if the model has no class left for it.
FORMULA reals dropped_tail(const Row *row) {
    return (row->other.shift == -INFINITY) & (row->tail < (real)1 / 100) ? row->tail : ZEROS;
}

// `row->kl` is the sum of listed_kl_term(p, z, 0) over the listed classes.
FORMULA reals top_k_kl(const Constants *k, const Row *row) {
    reals dropped = dropped_tail(row), log_sum = row->other.shift == -INFINITY ? ZEROS : row->other.log_sum;
    return row->kl + listed_kl_term(k, row, row->tail - dropped, row->other.shift, log_sum) + (row->excess - dropped);
}

// ---- The gradient with respect to the model's logits
//
// For a class with exponential e and target t it is `scale * (e * pull - t)`, times the softcap's slope.
// With a reference, t is its p. With a top k that holds for the listed classes; the others get
// `scale * e * unlisted_pull`, with e relative to `other.shift`. In an ignored row it is 0.

typedef struct {
    reals scale, pull, unlisted_pull, mass, z_term, top_probability;
} Gradient;

FORMULA Gradient gradient_of(const Constants *k, const Row *row) {
    Gradient g = {row->weight * k->gradient_scale, ZEROS, ZEROS, all_reals(1), ZEROS, top_probability(&row->model)};
    if (HAS(LOSS)) g.mass = target_mass(k, row);
    if (HAS(LISTED)) g.mass += row->excess - dropped_tail(row);
    if (k->z_loss != 0) g.z_term = 2 * k->z_loss * logsumexp_of(k, row);
    g.pull = (g.mass + g.z_term) * g.top_probability;
    if (HAS(LISTED))
        g.unlisted_pull = g.pull * exponential(-gap_of(k, row->model.shift, row->other.shift)) - row->tail / (1 + row->other.rest);
    return g;
}

// Stands for `e * pull - t` at the top class, where that cancels: there q - 1 is -rest / (1 + rest).
FORMULA reals gradient_at_top(const Constants *k, const Row *row, Gradient g, reals t) {
    reals at_top = (g.mass - t + g.z_term - t * row->model.rest) * g.top_probability;
    if (!HAS(REFERENCE)) return at_top;
    return row->other.top == row->model.top ? (row->other.rest - row->model.rest) * t * g.top_probability : at_top;
}

// ---- Columns. The kernels put 0 or -1 in an ignored row.

// The columns and totals need this, after `take_logs`.
FORMULA void take_value(const Constants *k, Row *row) {
    reals value = ZEROS;
    if (HAS(LOSS)) value = row->weight * row_loss(k, row);
    if (HAS(REFERENCE)) value = if_valid(&row->other, row->kl);
    if (HAS(LISTED)) value = top_k_kl(k, row);
    row->value = if_valid(&row->model, value);
}

FORMULA reals value_of(const Constants *k, const Row *row) { return row->value; }
FORMULA ints predicted_of(const Constants *k, const Row *row) { return argmax(&row->model); }
FORMULA reals confidence_of(const Constants *k, const Row *row) { return top_probability(&row->model); }
FORMULA reals entropy_of(const Constants *k, const Row *row) { return row->model.log_sum + mean_gap(row); }
FORMULA reals nll_of(const Constants *k, const Row *row) { return -log_probability(k, &row->model, row->model.label_logit); }
FORMULA reals dense_weight_of(const Constants *k, const Row *row) { return row->weight * row->targets.label_weight; }
FORMULA ints rank_of(const Constants *k, const Row *row) { return is_valid(&row->model) ? row->rank : all_ints(-1); }

FORMULA ints reference_predicted_of(const Constants *k, const Row *row) {
    return HAS(LISTED) ? row->reference_top : argmax(&row->other);
}

FORMULA reals reference_nll_of(const Constants *k, const Row *row) {
    return -log_probability(k, &row->other, row->other.label_logit);
}

FORMULA flags is_match(const Constants *k, const Row *row) {
    return is_valid(&row->model) & (row->model.top == (HAS(KL) ? reference_predicted_of(k, row) : row->label));
}

FORMULA ints match_of(const Constants *k, const Row *row) { return is_match(k, row) ? all_ints(1) : all_ints(0); }

FORMULA reals delta_p_of(const Constants *k, const Row *row) {
    return probability(k, &row->model, row->model.label_logit) - probability(k, &row->other, row->other.label_logit);
}

// Where the label is the top class, 1 - p is taken as rest / (1 + rest). Elsewhere p <= 1/2, and little cancels.
FORMULA reals brier_of(const Constants *k, const Row *row) {
    reals p_top = top_probability(&row->model), rest = row->model.rest;
    reals right = (row->sums.squares + rest * rest) * p_top * p_top;
    reals wrong = (row->sums.squares + 1) * p_top * p_top + (1 - 2 * probability(k, &row->model, row->model.label_logit));
    return row->label == row->model.top ? right : wrong;
}

FORMULA reals slope_of(const Constants *k, const Row *row) {
    return row->weight * (2 * target_half_gap(k, row) - target_mass(k, row) * mean_gap(row) * k->temperature);
}

FORMULA reals curvature_of(const Constants *k, const Row *row) {
    reals variance = row->sums.squared_gaps * top_probability(&row->model) - mean_gap(row) * mean_gap(row);
    return row->weight * target_mass(k, row) * (variance < 0 ? ZEROS : variance) * k->temperature * k->temperature;
}

// ---- One row's part in each total

FORMULA reals if_live(const Row *row, reals value) { return row->live ? value : ZEROS; }

FORMULA reals value_sum_term(const Constants *k, const Row *row) { return if_live(row, row->value); }
FORMULA reals nll_sum_term(const Constants *k, const Row *row) { return if_live(row, nll_of(k, row)); }
FORMULA reals reference_nll_sum_term(const Constants *k, const Row *row) { return if_live(row, reference_nll_of(k, row)); }

FORMULA reals dense_weight_sum_term(const Constants *k, const Row *row) { return if_live(row, dense_weight_of(k, row)); }

FORMULA flags matches_term(const Constants *k, const Row *row) { return row->live & is_match(k, row); }
FORMULA flags ignored_term(const Constants *k, const Row *row) { return !row->live; }
FORMULA flags nonfinite_term(const Constants *k, const Row *row) { return row->live & !is_finite(row->value); }
FORMULA flags stray_labels_term(const Constants *k, const Row *row) { return row->stray; }

FORMULA flags unnormalised_term(const Constants *k, const Row *row) {
    return row->live & (row->targets.label_sum != 0) & (magnitude(row->targets.label_sum - 1) > k->sum_tolerance);
}

FORMULA flags improper_term(const Constants *k, const Row *row) {
    return row->live & is_valid(&row->model) & (magnitude(row->model.stored_sum - 1) > k->sum_tolerance);
}

FORMULA flags reference_improper_term(const Constants *k, const Row *row) {
    return row->live & is_valid(&row->other) & (magnitude(row->other.stored_sum - 1) > k->sum_tolerance);
}

// ---- One row's part in the sums over its run. An ignored row's is never used.

FORMULA reals unweighted_loss_term(const Constants *k, const Row *row) { return HAS(DENSE) ? row_loss(k, row) : nll_of(k, row); }
FORMULA reals divergence_term(const Constants *k, const Row *row) { return row->value; }
FORMULA reals agreement_term(const Constants *k, const Row *row) { return is_match(k, row) ? all_reals(1) : ZEROS; }
FORMULA reals nll_gap_term(const Constants *k, const Row *row) { return nll_of(k, row) - reference_nll_of(k, row); }
