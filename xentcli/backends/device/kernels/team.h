// A team is the `call->lanes` threads that share a row; a group holds one team or many.
// Every thread of a group must reach each call here, also those past the last row.

typedef struct {
    i64 row;  // a team past the end gets the last row
    i64 outer, inner;
    bool active;
    int lane;
    int neighbours;  // lanes that lie side by side in a warp, and exchange by shuffles
    int parts;       // how many such sets of lanes there are; they exchange through shared memory
    int first_part, part_spacing;  // the threads that start those sets
    real *shared_values;
    int *shared_classes;
} Team;

DEVICE int rows_in_group(const Call *call) { return call->threads >> call->lane_bits; }

// Adjacent threads take adjacent memory: the next classes, or the next rows where those are strided.
DEVICE Team join_team(const Call *call, u8 *shared) {
    Team team;
    int thread = thread_index(), rows = rows_in_group(call), member;
    if (call->k.strided) {
        member = thread & (rows - 1);
        team.lane = thread / rows;
        team.neighbours = 1, team.parts = call->lanes;
        team.first_part = member, team.part_spacing = rows;
    } else {
        member = thread >> call->lane_bits;
        team.lane = thread & (call->lanes - 1);
        team.neighbours = min(call->lanes, WARP), team.parts = call->lanes / WARP;
        team.first_part = thread - team.lane, team.part_spacing = WARP;
    }
    i64 row = group_index() * rows + member;
    team.active = row < call->rows;
    team.row = team.active ? row : call->rows - 1;
    team.outer = call->inner > 1 ? team.row / call->inner : team.row;
    team.inner = team.row - team.outer * call->inner;
    team.shared_values = (real *)shared;
    team.shared_classes = (int *)(team.shared_values + call->threads);
    return team;
}

// Where the team's row starts in an `(outer, width, inner)` array.
DEVICE i64 row_offset(const Call *call, Team team, i64 width) { return team.outer * width * call->inner + team.inner; }

// The classes of the team's row that this launch covers.
DEVICE Span row_span(const Call *call, Team team, u64 address, int type) {
    i64 offset = row_offset(call, team, call->tile_width) + call->tile_offset * call->inner;
    Span span = span_at(address, type, offset, call->inner, call->width);
    span.aligned = call->aligned;
    return span;
}

// How many neighbouring lanes share the work of reading the team's parts.
DEVICE int readers(Team team) { return min(team.parts, team.neighbours); }
DEVICE int start_of_part(Team team, int part) { return team.first_part + part * team.part_spacing; }
#define EACH_PART(team, part) \
    for (int part = (team).lane & (readers(team) - 1); part < (team).parts; part += readers(team))

DEVICE real shuffled_sum(real value, int lanes) {
    for (int mask = 1; mask < lanes; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

// Every lane gets the same bits.
DEVICE real team_sum(Team team, real value) {
    value = shuffled_sum(value, team.neighbours);
    if (team.parts <= 1) return value;
    sync_group();
    team.shared_values[thread_index()] = value;
    sync_group();
    value = 0;
    EACH_PART(team, part) value += team.shared_values[start_of_part(team, part)];
    return shuffled_sum(value, readers(team));
}

typedef struct {
    real value;
    int index;
} Peak;

DEVICE Peak peak_of(real value, int index) {
    Peak peak = {value, index};
    return peak;
}

DEVICE bool outranks(Peak a, Peak b) { return a.value > b.value || (a.value == b.value && a.index < b.index); }

DEVICE Peak higher(Peak a, Peak b) {
    bool first = outranks(a, b);
    return peak_of(first ? a.value : b.value, first ? a.index : b.index);
}

DEVICE Peak shuffled_peak(Peak peak, int lanes) {
    real value = peak.value;
    for (int mask = 1; mask < lanes; mask *= 2) value = fmax(value, shuffle_xor(value, mask));
    int index = peak.value == value ? peak.index : NO_CLASS;
    for (int mask = 1; mask < lanes; mask *= 2) index = min(index, shuffle_xor(index, mask));
    return peak_of(value, index);
}

DEVICE Peak team_peak(Team team, Peak peak) {
    peak = shuffled_peak(peak, team.neighbours);
    if (team.parts <= 1) return peak;
    sync_group();
    team.shared_values[thread_index()] = peak.value;
    team.shared_classes[thread_index()] = peak.index;
    sync_group();
    EACH_PART(team, part) {
        int thread = start_of_part(team, part);
        peak = higher(peak, peak_of(team.shared_values[thread], team.shared_classes[thread]));
    }
    return shuffled_peak(peak, readers(team));
}
