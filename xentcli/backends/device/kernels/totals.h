// Float64 sums of the per-row terms: `call.sums` is `(4, SLOTS)`, and each group fills one column.

DEVICE void sum_terms(Call call, u64 terms, int index, double *shared) {
    if (!terms) return;
    int thread = thread_index();
    double sum = 0;
    for (i64 row = group_index() * thread_count() + thread; row < call.rows; row += group_count() * thread_count())
        sum += POINTER(real, terms)[row];
    shared[thread] = sum;
    for (int distance = thread_count() / 2; distance > 0; distance /= 2) {
        sync_group();
        if (thread < distance) shared[thread] += shared[thread + distance];
    }
    if (thread == 0) POINTER(double, call.sums)[index * SLOTS + group_index()] = shared[0];
    sync_group();
}

// In the order of SUMS in call.py.
KERNEL(totals) {
    double *shared = (double *)SHARED_MEMORY;
    sum_terms(call, call.values, 0, shared);
    sum_terms(call, call.dense_weight, 1, shared);
    sum_terms(call, call.nll, 2, shared);
    sum_terms(call, call.other_nll, 3, shared);
}
