// Merges a tile into each row's sorted list of its K largest stored values.

// The highest of this lane's classes that ranks below `bound`.
DEVICE Peak lane_peak_below(Call call, Team team, Span logits, Peak bound) {
    Peak best = peak_of(-INFINITY, NO_CLASS);
    for (int first = team.lane * CHUNK; first < logits.width; first += call.lanes * CHUNK) {
        real stored[CHUNK];
        load_chunk(logits, first, stored);
        EACH(j) {
            // NaN ranks as -inf; its row gives NaN whatever is picked.
            Peak entry = peak_of(fmax(stored[j], (real)-INFINITY), call.start + first + j);
            if (holds(logits, first + j) && outranks(bound, entry)) best = higher(best, entry);
        }
    }
    return best;
}

// Each lane offers its best class. Only the lane whose offer is taken reads its classes again.
KERNEL(top_k) {
    Team team = join_team(call, SHARED_MEMORY);
    Span logits = row_span(call, team, call.logits, call.logits_type);
    i64 list = row_offset(call, team, call.top_k);
    int earlier = min(call.top_k, call.start), wanted = min(call.top_k, call.start + call.width), used = 0;
    Peak offer = peak_of(INFINITY, -1), taken = offer;
    for (int k = 0; k < wanted; k++) {
        if (offer.index == taken.index) offer = lane_peak_below(call, team, logits, offer);
        taken = team_peak(team, offer);
        if (used < earlier) {
            i64 at = list + used * call.inner;
            Peak old = peak_of(POINTER(real, call.earlier_logits)[at], POINTER(int, call.earlier_indices)[at]);
            used += outranks(old, taken);
            taken = higher(old, taken);
        }
        if (team.active && team.lane == 0) {
            POINTER(real, call.top_logits)[list + k * call.inner] = taken.value;
            POINTER(int, call.top_indices)[list + k * call.inner] = taken.index;
        }
    }
}
