// Finishes the rows of a product and puts them where they belong. `scatter` in products/kernels.py has the formula.

KERNEL(scatter) {
    i64 runs = (call.width + call.run_length - 1) / call.run_length;
    i64 row = group_index() / runs, start = group_index() % runs * call.run_length;
    i64 seat = call.seats ? POINTER(i64, call.seats)[row] : row, end = min(start + call.run_length, call.width);
    real *to = POINTER(real, call.target) + row * call.width;
    for (i64 column = start + thread_index(); column < end; column += thread_count()) {
        real value = 0;
        if (seat >= 0) {
            u64 at = call.source + (seat * call.width + column) * call.source_size;
            value = (real)load_number(at, call.source_kind, call.source_size) * call.scale;
            if (call.units) value *= POINTER(real, call.units)[seat];
            if (call.bias) value += POINTER(real, call.bias)[column];
            if (call.cap != 0 && !isinf(value)) value = call.cap * tanh(value / call.cap);
        }
        to[column] = call.adds ? to[column] + value : value;
    }
}
