// The histogram of a column's values that are not 0, and for each group's share of them their count, mean,
// sum of squared distances from that, and peak.

// The group counts the WINDOW likeliest bins, from 2^-48 up, in shared memory.
#define FIRST_IN_WINDOW ((127 - 48) << (23 - BIN_SHIFT))

// NaN wins, as in NumPy.
DEVICE double larger(double a, double b) { return a > b || isnan(a) ? a : b; }

DEVICE double over_group(double *shared, double value, const bool sums) {
    int thread = thread_index();
    sync_group();
    shared[thread] = value;
    for (int distance = thread_count() / 2; distance > 0; distance /= 2) {
        sync_group();
        if (thread < distance) {
            double ours = shared[thread], theirs = shared[thread + distance];
            shared[thread] = sums ? ours + theirs : larger(ours, theirs);
        }
    }
    sync_group();
    return shared[0];
}

DEVICE double value_at(Call call, i64 row) { return load_number(call.values + row * call.value_size, 'f', call.value_size); }

KERNEL(spread) {
    u32 *window = (u32 *)SHARED_MEMORY;
    double *shared = (double *)(window + WINDOW);
    for (int at = thread_index(); at < WINDOW; at += thread_count()) window[at] = 0;
    sync_group();
    i64 first = group_index() * thread_count() + thread_index(), step = group_count() * thread_count();
    double count = 0, sum = 0, squares = 0, peak = -INFINITY;
    for (i64 row = first; row < call.rows; row += step) {
        double value = value_at(call, row);
        if (value == 0) continue;
        count += 1, sum += value, peak = larger(peak, value);
        u32 bin = value > 0 ? bits_of_float((float)value) >> BIN_SHIFT : 0;
        if (bin - FIRST_IN_WINDOW < WINDOW) atomic_increase_shared(window + (bin - FIRST_IN_WINDOW), 1u);
        else atomic_increase(call.histogram + 4 * bin, 1u);
    }
    count = over_group(shared, count, true);
    double mean = over_group(shared, sum, true) / fmax(count, 1.0);
    for (i64 row = first; row < call.rows; row += step) {
        double value = value_at(call, row);
        if (value != 0) squares += (value - mean) * (value - mean);
    }
    squares = over_group(shared, squares, true), peak = over_group(shared, peak, false);
    for (int at = thread_index(); at < WINDOW; at += thread_count())
        if (window[at]) atomic_increase(call.histogram + 4 * (FIRST_IN_WINDOW + at), window[at]);
    if (thread_index() == 0) {
        double *part = POINTER(double, call.parts) + 4 * group_index();
        part[0] = count, part[1] = mean, part[2] = squares, part[3] = peak;
    }
}
