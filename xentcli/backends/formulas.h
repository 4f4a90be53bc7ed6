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
//   logarithm(x), log_one_plus(x)       for x >= 0, and for x > -1
//   magnitude(x), is_finite(x), mul_add(a, b, c)

#define HAS(what) HAS_ALL(HAS_##what)
#define HAS_ALL(mask) ((k->has & (mask)) == (mask))
#define ZEROS all_reals(0)
#define HALF ((real)0.5f)

// ---- Gaps: how far a logit lies below the largest

// The product, with 0 * inf = 0.
FORMULA reals times(reals weight, reals value) { return weight == 0 ? ZEROS : weight * value; }

// The logit from which gaps are measured. If the row has only -inf it is 0, or the gaps would be NaN.
FORMULA reals centre(reals shift) { return shift == -INFINITY ? ZEROS : shift; }

// Gaps are carried as halves, because the difference of two finite logits can overflow.
FORMULA reals half_gap(reals high, reals low) { return high * HALF - low * HALF; }
FORMULA reals in_nats(const Constants *k, reals halved) { return halved * (2 * k->inverse_temperature); }
FORMULA reals gap_of(const Constants *k, reals high, reals low) { return in_nats(k, half_gap(high, low)); }

// ---- A distribution

// False for a row that holds NaN, +inf, or nothing but -inf.
FORMULA flags is_valid(const Distribution *d) { return is_finite(d->shift + d->rest); }
FORMULA reals if_valid(const Distribution *d, reals value) { return is_valid(d) ? value : all_reals(NAN); }
FORMULA reals top_probability(const Distribution *d) { return if_valid(d, 1 / (1 + d->rest)); }
FORMULA ints argmax(const Distribution *d) { return is_valid(d) ? d->top : all_ints(-1); }

// Call this before any formula that reads `log_sum`.
FORMULA void take_logs(const Constants *k, Row *row) {
    row->model.log_sum = if_valid(&row->model, log_one_plus(row->model.rest));
    if (HAS(DIVERGENCE)) row->other.log_sum = if_valid(&row->other, log_one_plus(row->other.rest));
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

// Caps a gap, since the functions above need a finite one. The cap's exponential is 0 in float64 too.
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

// ---- The loss's gradient with respect to the logits
//
// For a class with exponential e and target t it is `gradient_scale(row) * (e * pull - t)`, times the softcap's
// slope. In an ignored row it is 0.

FORMULA reals gradient_scale(const Constants *k, const Row *row) { return row->weight * k->gradient_scale; }

typedef struct {
    reals pull, mass, z_term, top_probability;
} Gradient;

FORMULA Gradient gradient_of(const Constants *k, const Row *row) {
    Gradient g = {ZEROS, target_mass(k, row), ZEROS, top_probability(&row->model)};
    if (k->z_loss != 0) g.z_term = 2 * k->z_loss * logsumexp_of(k, row);
    g.pull = (g.mass + g.z_term) * g.top_probability;
    return g;
}

// Replaces `e * pull - t` at the top class, where that cancels. It uses q - 1 = -rest / (1 + rest).
FORMULA reals gradient_at_top(const Row *row, Gradient g, reals t) {
    return (g.mass - t + g.z_term - t * row->model.rest) * g.top_probability;
}

// ---- Columns. The kernels put 0 or -1 in an ignored row.

// Call this after `take_logs`, and before any column or total.
FORMULA void take_value(const Constants *k, Row *row) {
    reals value = HAS(LOSS) ? row->weight * row_loss(k, row) : HAS(DIVERGENCE) ? row->compared.value : ZEROS;
    if (HAS(REFERENCE)) value = if_valid(&row->other, value);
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
    return is_valid(&row->model) & (row->model.top == (HAS(DIVERGENCE) ? reference_predicted_of(k, row) : row->label));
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

// ---- What a row adds to each total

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

// ---- What a row adds to the sums over its segment. An ignored row's is never used.

FORMULA reals unweighted_loss_term(const Constants *k, const Row *row) { return HAS(DENSE) ? row_loss(k, row) : nll_of(k, row); }
FORMULA reals divergence_term(const Constants *k, const Row *row) { return row->value; }
FORMULA reals agreement_term(const Constants *k, const Row *row) { return is_match(k, row) ? all_reals(1) : ZEROS; }
FORMULA reals nll_gap_term(const Constants *k, const Row *row) { return nll_of(k, row) - reference_nll_of(k, row); }
