// A norm or an activation of hidden states, as row_steps.py states them. Each group takes one row.
#include "numbers.h"

typedef struct {
    u64 target, source;
    u64 constants;  // of a norm: its weights, then its biases, then its epsilon
    i64 width;
    int target_size, source_kind, source_size, function;
} Call;

// Every thread adds up the same parts in the same order, and so gets the same bits.
DEVICE widest group_sum(widest *parts, widest part) {
    sync_group();
    parts[thread_index()] = part;
    sync_group();
    widest sum = 0;
    for (int thread = 0; thread < thread_count(); thread++) sum += parts[thread];
    return sum;
}

// The share of x that an activation lets through.
DEVICE widest gate(int function, widest x) {
    if (function == RELU) return x > 0 ? 1 : 0;
    if (function == GELU) return erfc(-x / sqrt((widest)2)) / 2;
    // The square root of 8 / pi, and 0.044715, without a literal that needs float64.
    if (function == GELU_TANH) x *= (widest)1595769121605731 / 1000000000000000 * (1 + (widest)44715 / 1000000 * x * x);
    return 1 / (1 + exp(-x));
}

#define EACH_FEATURE for (i64 at = thread_index(); at < call.width; at += thread_count())
#define FEATURE load_number(call.source + (first + at) * call.source_size, call.source_kind, call.source_size)
#define STORE(value) store_number(call.target + (first + at) * call.target_size, 'f', call.target_size, value)

KERNEL(row_steps) {
    i64 first = group_index() * call.width;
    if (!call.constants) {
        EACH_FEATURE STORE(FEATURE * gate(call.function, FEATURE));
        return;
    }
    widest *parts = (widest *)SHARED_MEMORY, sum = 0, squares = 0;
    const widest *weight = POINTER(widest, call.constants), *bias = weight + call.width;
    if (call.function == LAYER_NORM) EACH_FEATURE sum += FEATURE;
    widest mean = group_sum(parts, sum) / call.width;
    EACH_FEATURE squares += (FEATURE - mean) * (FEATURE - mean);
    widest factor = 1 / sqrt(group_sum(parts, squares) / call.width + bias[call.width]);
    EACH_FEATURE STORE((FEATURE - mean) * factor * weight[at] + bias[at]);
}
