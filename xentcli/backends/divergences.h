// The divergences of schema.DIVERGENCES, between the reference's p and the model's q. It follows formulas.h,
// in the same C, and numpy/divergences.py states the same formulas.
//
// A divergence is the sum of NAME_term over a row's classes. No term is negative, so the sum cannot cancel.
// One without a chain rule also has NAME_pull, the term's derivative with respect to log q, which gives its gradient.
// One with a chain rule has NAME_gradient instead, which may use the row's value.

// ---- A pair: what the two sides give one class, or several classes that count as one

typedef struct {
    reals p, q;
    // u = log(p / q) is in_nats(halved) + offset. It means nothing if either side masks the class.
    reals halved, offset;
    // Set if that side masks the class. A probability that has merely underflowed does not count.
    flags no_p, no_q;
} Pair;

FORMULA Pair swapped(Pair c) {
    Pair other_way = {c.q, c.p, -c.halved, -c.offset, c.no_q, c.no_p};
    return other_way;
}

FORMULA reals log_ratio(const Constants *k, Pair c) { return mul_add(c.halved, all_reals(2 * k->inverse_temperature), c.offset); }

// Whether p and q agree in so many digits that formulas must use a series in u.
FORMULA flags is_near(reals u) { return u * u < (real)1 / 64; }

// (exp(-u) - 1 + u) / u^2, for u that `is_near`.
FORMULA reals exp_remainder(reals u) {
    reals series = all_reals((real)1 / 24);
    if (sizeof(real) == 8) {
        series = all_reals(1);
        for (int n = 11; n > 4; n--) series = mul_add(u * ((real)-1 / n), series, all_reals(1));
        series *= (real)1 / 24;
    }
    return mul_add(mul_add(series, u, all_reals((real)-1 / 6)), u, all_reals(HALF));
}

FORMULA reals p_minus_q(const Constants *k, Pair c) {
    reals u = log_ratio(k, c);
    return is_near(u) ? c.p * u * mul_add(-u, exp_remainder(u), all_reals(1)) : c.p - c.q;
}

// ---- kl: p * u - p + q. Over a row -p and q sum to 0, and they make an error in a normaliser enter only squared.

FORMULA reals kl_term(const Constants *k, Pair c) {
    reals u = log_ratio(k, c);
    reals direct = mul_add(c.p * c.halved, all_reals(2 * k->inverse_temperature), mul_add(c.p, c.offset - 1, c.q));
    reals term = is_near(u) ? c.p * (u * u) * exp_remainder(u) : direct;
    return c.no_p ? c.q : c.no_q ? all_reals(INFINITY) : term;
}

// q - p. At the model's top class that would cancel, so there it is computed from the other classes' sums.
FORMULA reals kl_gradient(const Constants *k, const Row *row, Pair c, flags is_top) {
    reals mass = 1 + row->surplus, rest = row->model.rest, at_top = mass - c.p - c.p * rest;
    if (HAS(REFERENCE)) at_top = row->other.top == row->model.top ? (row->other.rest - rest) * c.p : at_top;
    return is_top ? at_top * top_probability(&row->model) : c.q * mass - c.p;
}

// ---- reverse_kl

FORMULA reals reverse_kl_term(const Constants *k, Pair c) { return kl_term(k, swapped(c)); }

// q * (log(q / p) - value). An infinite value has no gradient.
FORMULA reals reverse_kl_gradient(const Constants *k, const Row *row, Pair c, flags is_top) {
    reals mean = is_finite(row->compared.value) ? row->compared.value - row->surplus : all_reals(NAN);
    return -times(c.q, log_ratio(k, c)) - c.q * mean;
}

// ---- js: beta * p * log(p / m) + (1 - beta) * q * log(q / m), with m = beta * p + (1 - beta) * q
//
// The two logarithms differ by u, so one is enough. It is that of the side which gives most of m: the other's
// can be huge, and would then cancel against u.

typedef struct {
    flags p_leads;
    reals m, minor;  // the other side's part of m
    reals log_lead;  // log(p / m) if p leads, else log(q / m)
} Mixture;

FORMULA Mixture mixture_of(const Constants *k, Pair c) {
    reals of_p = k->beta * c.p, of_q = k->one_minus_beta * c.q, m = of_p + of_q;
    flags p_leads = of_p > of_q;
    reals lead_minus_m = (p_leads ? all_reals(k->one_minus_beta) : all_reals(-k->beta)) * p_minus_q(k, c);
    Mixture mixture = {p_leads, m, p_leads ? of_q : of_p, m == 0 ? ZEROS : log_one_plus(lead_minus_m / m)};
    return mixture;
}

FORMULA reals js_term(const Constants *k, Pair c) {
    Mixture mixture = mixture_of(k, c);
    reals u = log_ratio(k, c), direct = mixture.m * mixture.log_lead + times(mixture.minor, mixture.p_leads ? -u : u);
    // The direct form loses as many digits as u has leading zeros, so a small u takes three terms of the series.
    real b = k->beta, limit = sizeof(real) == 8 ? (real)1 / (1 << 28) : (real)1 / 1024;
    reals series = mul_add(mul_add(all_reals((3 - 4 * b + 2 * b * b) / 24), u, all_reals((2 - b) / 6)), u, all_reals(HALF));
    return u * u < limit ? b * k->one_minus_beta * c.q * (u * u) * series : direct < 0 ? ZEROS : direct;
}

// (1 - beta) * q * log(q / m)
FORMULA reals js_pull(const Constants *k, Pair c) {
    Mixture mixture = mixture_of(k, c);
    return times(k->one_minus_beta * c.q, mixture.p_leads ? mixture.log_lead - log_ratio(k, c) : mixture.log_lead);
}

// ---- tv

FORMULA reals tv_term(const Constants *k, Pair c) { return magnitude(p_minus_q(k, c)) * HALF; }

FORMULA reals tv_pull(const Constants *k, Pair c) {
    reals difference = p_minus_q(k, c);
    return difference == 0 ? ZEROS : c.q * (difference < 0 ? all_reals(HALF) : all_reals(-HALF));
}

// ---- The job's own divergence

// The gradient is pull - q * (the sum of all pulls). At the top class, 1 - q is rest * q, which does not cancel.
FORMULA reals gradient_from_pull(const Row *row, Pair c, flags is_top, reals pull) {
    reals others = is_finite(row->compared.value) ? row->compared.other_pulls : all_reals(NAN);
    return is_top ? c.q * (pull * row->model.rest - others) : pull - c.q * (row->compared.top_pull + others);
}

FORMULA Compared terms_of_pull(flags is_top, reals term, reals pull) {
    Compared terms = {term, is_top ? pull : ZEROS, is_top ? ZEROS : pull};
    return terms;
}

#define IS(name) (k->divergence == DIVERGENCE_##name)

// What the pair adds to each of the row's sums.
FORMULA Compared compared_terms(const Constants *k, Pair c, flags is_top) {
    Compared terms = {ZEROS, ZEROS, ZEROS};
#define CHAINED(name, weight) if (IS(name)) terms.value = name##_term(k, c);
#define PULLED(name) if (IS(name)) terms = terms_of_pull(is_top, name##_term(k, c), name##_pull(k, c));
    EACH_CHAINED_DIVERGENCE(CHAINED) EACH_PULLED_DIVERGENCE(PULLED)
#undef CHAINED
#undef PULLED
    return terms;
}

// The gradient with respect to logit / temperature.
FORMULA reals divergence_gradient(const Constants *k, const Row *row, Pair c, flags is_top) {
#define CHAINED(name, weight) if (IS(name)) return name##_gradient(k, row, c, is_top);
#define PULLED(name) if (IS(name)) return gradient_from_pull(row, c, is_top, name##_pull(k, c));
    EACH_CHAINED_DIVERGENCE(CHAINED) EACH_PULLED_DIVERGENCE(PULLED)
#undef CHAINED
#undef PULLED
    return ZEROS;
}

// What several classes add to a divergence by its chain rule, given the divergence `within` them alone.
FORMULA reals chained_term(const Constants *k, Pair c, reals within) {
#define CHAINED(name, weight) \
    if (IS(name)) return name##_term(k, c) + (c.no_p | c.no_q ? ZEROS : within == INFINITY ? within : c.weight * within);
    EACH_CHAINED_DIVERGENCE(CHAINED)
#undef CHAINED
    return ZEROS;
}

// ---- The pairs of a whole reference

// (a - b) / 2, and its rounding error.
typedef struct {
    reals rough, lost;
} HalfDifference;

FORMULA HalfDifference half_difference(reals a, reals b) {
    reals half_a = a * HALF, rough = mul_add(b, all_reals(-HALF), half_a), taken = half_a - rough;
    HalfDifference difference = {rough, (half_a - (rough + taken)) + mul_add(b, all_reals(-HALF), taken)};
    return difference;
}

// What the pairs of a row share.
typedef struct {
    HalfDifference shifts;
    reals offset;
    reals p_top, q_top;  // each side's largest probability
} Normalisers;

FORMULA Normalisers normalisers_of(const Row *row) {
    Normalisers n = {half_difference(row->other.shift, row->model.shift), row->model.log_sum - row->other.log_sum,
                     top_probability(&row->other), top_probability(&row->model)};
    return n;
}

// The pair of a class that has logit x in the reference and z in the model. Where one model's logits are offset from
// the other's, u can be smaller than the rounding error of their difference, so that is put back.
FORMULA Pair reference_pair(Normalisers n, reals x, reals z, reals p, reals q) {
    HalfDifference logits = half_difference(x, z);
    Pair c = {p, q, (logits.rough - n.shifts.rough) + (logits.lost - n.shifts.lost), n.offset, x == -INFINITY, z == -INFINITY};
    return c;
}

// If the shifts are this close, that rounding error is negligible, and a loop may use `roughly_halved`.
FORMULA flags shifts_are_close(const Constants *k, Normalisers n) { return magnitude(in_nats(k, n.shifts.rough)) < 8; }
FORMULA reals roughly_halved(Normalisers n, reals x, reals z) { return half_difference(x, z).rough - n.shifts.rough; }

// ---- The pairs of a top k: its listed classes, and one bucket of all the others
//
// A listed probability that is too small for the arithmetic is given as its logarithm, which is never -1.

#define UNLISTED ((real)-1)
#define NEVER (ZEROS != ZEROS)

// The pair of a listed class or the bucket. The model gives it exp(log_sum) times the probability of logit z.
FORMULA Pair listed_pair(const Constants *k, const Row *row, reals given, reals z, reals log_sum) {
    reals halved = half_gap(row->model.shift, z), log_share = log_sum - row->model.log_sum;
    reals p = given < 0 ? ZEROS : given, log_p = given < 0 ? given : logarithm(given);
    Pair c = {p, exponential(log_share - in_nats(k, halved)), halved, log_p - log_share, given == 0, z == -INFINITY};
    return c;
}

// The reference's share of the bucket is known only to within the rounding of its listed values. So if a small
// bucket would make the divergence infinite, that share is taken to be the model's. This also sets `surplus`.
FORMULA Pair take_bucket(const Constants *k, Row *row) {
    Pair c = listed_pair(k, row, row->tail, row->other.shift, row->other.shift == -INFINITY ? ZEROS : row->other.log_sum);
    flags is_rounding = (compared_terms(k, c, NEVER).value == INFINITY) & (c.p + c.q < (real)1 / 100);
    row->surplus = row->excess + (is_rounding ? c.q - c.p : ZEROS);
    Pair bucket = {is_rounding ? c.q : c.p, c.q, is_rounding ? ZEROS : c.halved, is_rounding ? ZEROS : c.offset, c.no_p & !is_rounding, c.no_q & !is_rounding};
    return bucket;
}

// `row->compared` comes in with the sums over the listed classes.
FORMULA void add_bucket(const Constants *k, Row *row) {
    Compared bucket = compared_terms(k, take_bucket(k, row), NEVER);
    row->compared.value += bucket.value, row->compared.other_pulls += bucket.other_pulls;
    // The KL against a top k is defined without the q - p of its terms, which here need not sum to 0.
    if (IS(kl)) row->compared.value += row->surplus;
}

// An unlisted class has this gradient times its exponential, relative to `other.shift`. This also sets `surplus`.
FORMULA reals take_unlisted_gradient(const Constants *k, Row *row) {
    Pair bucket = take_bucket(k, row);
    return divergence_gradient(k, row, bucket, NEVER) / (1 + row->other.rest);
}
