// A team is the `call.lanes` threads that share a row; a group holds one team or many.
// Every thread of a group must reach each call here, also those past the last row.

#define NO_CLASS 0x7FFFFFFF

typedef struct {
    i64 row;  // the last row, for a team past it
    i64 outer, inner;
    bool active;
    int lane;
    int neighbours;  // lanes that lie side by side in a warp, and exchange by shuffles
    int parts;       // such runs of lanes, which exchange through shared memory...
    int first_part, part_spacing;  // ...and the threads that start them
    real *shared_values;
    int *shared_classes;
} Team;

DEVICE int rows_in_group(Call call) { return thread_count() >> call.lane_bits; }

// Adjacent threads take adjacent memory: the next classes, or the next rows where those are strided.
DEVICE Team join_team(Call call, u8 *shared) {
    Team team;
    int thread = thread_index(), rows = rows_in_group(call), member;
    if (call.strided) {
        member = thread & (rows - 1);
        team.lane = thread / rows;
        team.neighbours = 1, team.parts = call.lanes;
        team.first_part = member, team.part_spacing = rows;
    } else {
        member = thread >> call.lane_bits;
        team.lane = thread & (call.lanes - 1);
        team.neighbours = min(call.lanes, WARP), team.parts = call.lanes / WARP;
        team.first_part = thread - team.lane, team.part_spacing = WARP;
    }
    i64 row = group_index() * rows + member;
    team.active = row < call.rows;
    team.row = team.active ? row : call.rows - 1;
    team.outer = call.inner > 1 ? team.row / call.inner : team.row;
    team.inner = team.row - team.outer * call.inner;
    team.shared_values = (real *)shared;
    team.shared_classes = (int *)(team.shared_values + thread_count());
    return team;
}

// Where the team's row starts in an `(outer, width, inner)` array.
DEVICE i64 row_offset(Call call, Team team, i64 width) { return team.outer * width * call.inner + team.inner; }

// The classes of the team's row that this launch covers.
DEVICE Span row_span(Call call, Team team, u64 address, int type) {
    i64 offset = row_offset(call, team, call.tile_width) + call.tile_offset * call.inner;
    return span_at(address, type, offset, call.inner, team.active ? call.width : 0);
}

// Every lane gets the same bits.
DEVICE real team_sum(Team team, real value) {
    for (int mask = 1; mask < team.neighbours; mask *= 2) value += shuffle_xor(value, mask);
    if (team.parts > 1) {
        sync_group();
        team.shared_values[thread_index()] = value;
        sync_group();
        value = 0;
        for (int part = 0; part < team.parts; part++)
            value += team.shared_values[team.first_part + part * team.part_spacing];
    }
    return value;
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

DEVICE Peak team_peak(Team team, Peak peak) {
    for (int mask = 1; mask < team.neighbours; mask *= 2)
        peak = higher(peak, peak_of(shuffle_xor(peak.value, mask), shuffle_xor(peak.index, mask)));
    if (team.parts > 1) {
        sync_group();
        team.shared_values[thread_index()] = peak.value;
        team.shared_classes[thread_index()] = peak.index;
        sync_group();
        for (int part = 0; part < team.parts; part++) {
            int thread = team.first_part + part * team.part_spacing;
            peak = higher(peak, peak_of(team.shared_values[thread], team.shared_classes[thread]));
        }
    }
    return peak;
}

// A group's whole, contiguous rows, and their copy in shared memory, which is aligned alike.
typedef struct {
    u8 *original, *copy;
    int bytes;
} Stage;

DEVICE Stage stage_of(Call call, u64 address, int type, u8 *room) {
    i64 first_row = group_index() * rows_in_group(call);
    int row_bytes = call.width * size_of(type), rows = (int)min((i64)rows_in_group(call), call.rows - first_row);
    u8 *original = POINTER(u8, address) + first_row * row_bytes;
    Stage stage = {original, room + misalignment(original), rows * row_bytes};
    return stage;
}

DEVICE u8 *staged(Stage stage, const u8 *at) { return stage.copy + (at - stage.original); }

DEVICE void copy_stage(Stage stage, const bool fetching) {
    u8 *to = fetching ? stage.copy : stage.original, *from = fetching ? stage.original : stage.copy;
    int head = min(-misalignment(from) & 15, stage.bytes), tail = head + ((stage.bytes - head) & ~15);
    for (int at = head + 16 * thread_index(); at < tail; at += 16 * thread_count()) {
        if (fetching) fetch_vector(to + at, from + at);
        else *(uint4 *)(to + at) = *(const uint4 *)(from + at);
    }
    int edge = 2 * thread_index();
    if (edge >= head) edge += tail - head;
    if (edge < stage.bytes) *(u16 *)(to + edge) = *(const u16 *)(from + edge);
}
