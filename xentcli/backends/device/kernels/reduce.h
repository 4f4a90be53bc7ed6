// Phase 1: from a tile's classes to statistics of the row, which wait in `call.state` between tiles.

// What a team knows of its row before it reads a class.
typedef struct {
    Team team;
    Span logits, other, output, class_weights;
    int label;  // negative if there is none
    real weight;
    bool live;
} Row;

typedef struct {
    Distribution first, second;
    // Sums over classes of t, t * (max - z), y and w * y, and of the KL's terms.
    Sum mass, gap, label_sum, label_weight, kl;
} Statistics;

DEVICE bool dense(Call call) { return OP == LOSS && GENERAL && !call.labels; }
// Whether classes other than one label can have a target.
DEVICE bool soft(Call call) { return dense(call) || (OP == LOSS && GENERAL && call.smoothing_share != 0); }

DEVICE Statistics empty_statistics() {
    Statistics empty;
    empty.first = empty.second = empty_distribution();
    empty.mass = empty.gap = empty.label_sum = empty.label_weight = empty.kl = sum_of(0);
    return empty;
}

// y, w * y and t, which are 0 outside the span.
DEVICE void load_targets(Call call, Row row, int first, real *y, real *weighted, real *t) {
    real w[CHUNK];
    if (dense(call)) load_chunk(row.other, first, y);
    else EACH(j) y[j] = call.start + first + j == row.label ? 1 : 0;
    pad_chunk(row.logits, first, 0, y);
    EACH(j) {
        bool inside = holds(row.logits, first + j);
        w[j] = inside && call.class_weights ? load_value(row.class_weights, first + j) : inside ? 1 : 0;
        weighted[j] = w[j] * y[j];
        t[j] = w[j] * (call.label_share * y[j] + call.smoothing_share);
    }
}

DEVICE Statistics reduce_lane(Call call, Row row) {
    Statistics lane = empty_statistics();
    int stride = call.lanes * CHUNK;
    for (int first = row.team.lane * CHUNK; first < row.logits.width; first += stride) {
        real stored[CHUNK], z[CHUNK], old_shift = lane.first.shift;
        if (!call.logits_room && first + 2 * stride < row.logits.width)
            prefetch_line(row.logits.start + (first + 2 * stride) * row.logits.step);
        load_logits(call, lane.first, row.logits, first, stored, z);
        add_chunk(call, &lane.first, call.start + first, stored, z);
        if (OP == COMPARE) {
            load_logits(call, lane.second, row.other, first, stored, z);
            add_chunk(call, &lane.second, call.start + first, stored, z);
        }
        if (soft(call)) {
            real y[CHUNK], weighted[CHUNK], t[CHUNK], gaps[CHUNK];
            load_targets(call, row, first, y, weighted, t);
            EACH(j) gaps[j] = times(t[j], centre(lane.first.shift) - z[j]);
            lane.gap.rough += times(lane.mass.rough, rise_between(old_shift, lane.first.shift)) + chunk_sum(gaps);
            lane.mass.rough += chunk_sum(t);
            lane.label_sum.rough += chunk_sum(y);
            lane.label_weight.rough += chunk_sum(weighted);
        }
    }
    return lane;
}

// The part's sum of t * (max - z), once the maximum is `shift`.
DEVICE real gap_below(Statistics part, real shift) {
    return part.gap.rough + times(part.mass.rough, rise_between(part.first.shift, shift));
}

DEVICE Statistics reduce_tile(Call call, Row row) {
    Statistics lane = reduce_lane(call, row), tile = lane;
    tile.first = team_distribution(call, row.team, lane.first);
    if (OP == COMPARE) tile.second = team_distribution(call, row.team, lane.second);
    if (soft(call)) {
        tile.gap.rough = team_sum(row.team, gap_below(lane, tile.first.shift));
        tile.mass.rough = team_sum(row.team, lane.mass.rough);
        tile.label_sum.rough = team_sum(row.team, lane.label_sum.rough);
        tile.label_weight.rough = team_sum(row.team, lane.label_weight.rough);
    }
    if (OP != SOFTMAX && holds(row.logits, row.label - call.start)) {
        tile.first.at_label = load_value(row.logits, row.label - call.start);
        if (OP == COMPARE) tile.second.at_label = load_value(row.other, row.label - call.start);
    }
    return tile;
}

DEVICE void merge_statistics(Call call, Row row, Statistics *all, Statistics tile) {
    real old_shift = all->first.shift;
    merge_tile(call, &all->first, tile.first);
    if (OP == COMPARE) merge_tile(call, &all->second, tile.second);
    if (holds(row.logits, row.label - call.start))
        all->first.at_label = tile.first.at_label, all->second.at_label = tile.second.at_label;
    if (soft(call)) {
        real shift = all->first.shift;
        all->gap = plus(all->gap, times(total(all->mass), rise_between(old_shift, shift)) + gap_below(tile, shift));
        all->mass = plus(all->mass, tile.mass.rough);
        all->label_sum = plus(all->label_sum, tile.label_sum.rough);
        all->label_weight = plus(all->label_weight, tile.label_weight.rough);
    }
}

// The state is `(fields, rows)` reals; STATE_FIELDS in rows.py counts the fields.
#define TRANSFER(type, field) \
    if (saving) *(type *)at = field; \
    else field = *(type *)at; \
    at += call.rows
#define TRANSFER_SUM(sum) TRANSFER(real, sum.rough); TRANSFER(real, sum.lost)

DEVICE real *transfer_distribution(Call call, real *at, Distribution *row, const bool saving) {
    TRANSFER(real, row->peak.value);
    TRANSFER(int, row->peak.index);
    TRANSFER(real, row->shift);
    TRANSFER(real, row->base);
    TRANSFER(real, row->at_label);
    TRANSFER_SUM(row->rest);
    return at;
}

DEVICE void transfer_state(Call call, Row row, Statistics *all, const bool saving) {
    real *at = transfer_distribution(call, POINTER(real, call.state) + row.team.row, &all->first, saving);
    if (OP == COMPARE) {
        at = transfer_distribution(call, at, &all->second, saving);
        TRANSFER_SUM(all->kl);
    } else if (soft(call)) {
        TRANSFER_SUM(all->mass);
        TRANSFER_SUM(all->gap);
        TRANSFER_SUM(all->label_sum);
        TRANSFER_SUM(all->label_weight);
    }
}
