// A plain tiled matrix product, for devices that have no library for it. Steps are in bytes.
#include "numbers.h"

typedef struct {
    u64 left, right, out;
    int left_kind, left_size;  // the right factor's too
    i64 rows, columns, depth;
    i64 left_step, term_step, right_step, column_step, out_step;
    real scale;
    int adds;
} Call;

// A group of SIDE * SIDE threads fills a square of the product, each thread PATCH * PATCH values of it.
#define SQUARE (SIDE * PATCH)
#define EACH_OF_PATCH(i) _Pragma("unroll") for (int i = 0; i < PATCH; i++)

// Copies DEPTH terms of SQUARE lines of a factor to shared memory, with zeros beyond its edges.
DEVICE void stage(Call call, real *staged, u64 factor, i64 line_step, i64 term_step, i64 lines, i64 terms) {
    for (int at = thread_index(); at < SQUARE * DEPTH; at += SIDE * SIDE) {
        int line = at / DEPTH, term = at % DEPTH;
        u64 from = factor + line * line_step + term * term_step;
        staged[term * SQUARE + line] = line < lines && term < terms ? (real)load_number(from, call.left_kind, call.left_size) : 0;
    }
}

// out = scale * left @ right, or with `call.adds` out += that.
KERNEL(multiply) {
    real *left = (real *)SHARED_MEMORY, *right = left + SQUARE * DEPTH;
    i64 squares = (call.columns + SQUARE - 1) / SQUARE;
    i64 top = group_index() / squares * SQUARE, first = group_index() % squares * SQUARE;
    int down = thread_index() / SIDE * PATCH, across = thread_index() % SIDE * PATCH;
    real sums[PATCH][PATCH] = {{0}};
    for (i64 done = 0; done < call.depth; done += DEPTH) {
        stage(call, left, call.left + top * call.left_step + done * call.term_step, call.left_step, call.term_step,
              call.rows - top, call.depth - done);
        stage(call, right, call.right + first * call.column_step + done * call.right_step, call.column_step,
              call.right_step, call.columns - first, call.depth - done);
        sync_group();
        // Each stretch is summed separately, so that rounding errors grow more slowly with the depth.
        real part[PATCH][PATCH] = {{0}};
        for (int term = 0; term < DEPTH; term++)
            EACH_OF_PATCH(i) EACH_OF_PATCH(j)
                part[i][j] = fma(left[term * SQUARE + down + i], right[term * SQUARE + across + j], part[i][j]);
        EACH_OF_PATCH(i) EACH_OF_PATCH(j) sums[i][j] += part[i][j];
        sync_group();
    }
    EACH_OF_PATCH(i) EACH_OF_PATCH(j) {
        i64 row = top + down + i, column = first + across + j;
        real *to = POINTER(real, call.out + row * call.out_step) + column;
        real value = call.scale * sums[i][j];
        if (row < call.rows && column < call.columns) *to = call.adds ? *to + value : value;
    }
}
