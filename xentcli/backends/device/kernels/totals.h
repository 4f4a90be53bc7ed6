// Adds up the `(sums, rows)` terms in float64, to `(sums, PARTS)` parts. Each group makes one part.
// Further groups fill a table like that of backends/segments.py, which follows the parts.

typedef struct {
    u64 terms, parts, stops;
    i64 rows, stretches;
    int sums, segment_sums;
    int team;  // how many threads share a stretch
} Call;

// A thread starts this many loads before it uses the first, to keep the memory busy.
#define IN_FLIGHT 8

// Sums over `team` neighbouring threads, each of which gets the result.
DEVICE double sum_over_team(double *shared, double value, int team) {
    int thread = thread_index(), place = thread % team;
    sync_group();
    shared[thread] = value;
    for (int distance = team / 2; distance > 0; distance /= 2) {
        sync_group();
        if (place < distance) shared[thread] += shared[thread + distance];
    }
    sync_group();
    return shared[thread - place];
}

// A team takes one stretch: first its sum, then the squared distances from its mean. An ignored row has -0.
DEVICE void sum_stretches(Call call, double *shared) {
    int place = thread_index() % call.team;
    i64 stretch = ((i64)(group_index() - call.sums * PARTS) * thread_count() + thread_index()) / call.team;
    bool exists = stretch < call.stretches;
    i64 start = exists && stretch ? POINTER(i64, call.stops)[stretch - 1] : 0, stop = exists ? POINTER(i64, call.stops)[stretch] : 0;
    for (int term = 0; term < call.segment_sums; term++) {
        const real *terms = POINTER(real, call.terms) + (call.sums + term) * call.rows;
        double rows = 0, sum = 0, squares = 0;
        for (i64 row = start + place; row < stop; row += call.team) rows += terms[row] != 0 || !signbit(terms[row]), sum += terms[row];
        rows = sum_over_team(shared, rows, call.team), sum = sum_over_team(shared, sum, call.team);
        double mean = sum / rows;
        for (i64 row = start + place; row < stop; row += call.team)
            if (terms[row] != 0 || !signbit(terms[row])) squares += (terms[row] - mean) * (terms[row] - mean);
        squares = sum_over_team(shared, squares, call.team);
        if (exists && place == 0) {
            double *column = POINTER(double, call.parts) + call.sums * PARTS + stretch;
            column[0] = rows, column[(1 + 2 * term) * call.stretches] = sum, column[(2 + 2 * term) * call.stretches] = squares;
        }
    }
}

KERNEL(totals) {
    double *shared = (double *)SHARED_MEMORY, sum = 0;
    if (group_index() >= call.sums * PARTS) {
        sum_stretches(call, shared);
        return;
    }
    const real *terms = POINTER(real, call.terms) + group_index() / PARTS * call.rows;
    int thread = thread_index(), stride = PARTS * thread_count();
    for (i64 row = group_index() % PARTS * thread_count() + thread; row < call.rows; row += IN_FLIGHT * stride) {
        real loaded[IN_FLIGHT];
        _Pragma("unroll") for (int i = 0; i < IN_FLIGHT; i++) loaded[i] = row + i * stride < call.rows ? terms[row + i * stride] : 0;
        _Pragma("unroll") for (int i = 0; i < IN_FLIGHT; i++) sum += loaded[i];
    }
    sum = sum_over_team(shared, sum, thread_count());
    if (thread == 0) POINTER(double, call.parts)[group_index()] = sum;
}
