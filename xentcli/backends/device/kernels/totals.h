// Adds up the `(sums, rows)` terms in float64, to `(sums, PARTS)` parts. Each group makes one part.

// Loads that a thread starts before it needs the first: one at a time would leave the memory idle.
#define IN_FLIGHT 8

KERNEL(sum_terms) {
    double *shared = (double *)SHARED_MEMORY, sum = 0;
    const real *terms = POINTER(real, call.terms) + group_index() / PARTS * call.rows;
    int thread = thread_index(), stride = PARTS * thread_count();
    for (i64 row = group_index() % PARTS * thread_count() + thread; row < call.rows; row += IN_FLIGHT * stride) {
        real loaded[IN_FLIGHT];
        _Pragma("unroll") for (int i = 0; i < IN_FLIGHT; i++) loaded[i] = row + i * stride < call.rows ? terms[row + i * stride] : 0;
        _Pragma("unroll") for (int i = 0; i < IN_FLIGHT; i++) sum += loaded[i];
    }
    shared[thread] = sum;
    for (int distance = thread_count() / 2; distance > 0; distance /= 2) {
        sync_group();
        if (thread < distance) shared[thread] += shared[thread + distance];
    }
    if (thread == 0) POINTER(double, call.parts)[group_index()] = shared[0];
}
