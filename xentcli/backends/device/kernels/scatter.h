// Finishes the rows of a product and puts them where they belong. `scatter` in products/kernels.py has the formula.
#include "numbers.h"

typedef struct {
    u64 target, source, seats, units, bias;
    int source_kind, source_size, adds;
    i64 width, stretch;  // a group takes `stretch` columns of one row
    real scale, cap;
} Call;

KERNEL(scatter) {
    i64 in_row = (call.width + call.stretch - 1) / call.stretch;
    i64 row = group_index() / in_row, start = group_index() % in_row * call.stretch;
    i64 seat = call.seats ? POINTER(i64, call.seats)[row] : row, end = min(start + call.stretch, call.width);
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
