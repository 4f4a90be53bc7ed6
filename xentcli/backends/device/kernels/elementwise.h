// One of NumPy's elementwise functions, in int64 or float64. An operand at address 0 is one number.
#include "numbers.h"

typedef struct {
    u64 result, first, second;
    int result_kind, result_size, first_kind, first_size, second_kind, second_size;
    int function, is_whole;
    i64 count, first_whole, second_whole;
    double first_number, second_number;
} Call;

#define APPLIED(a, b) \
    (call.function == SUBTRACT ? a - b : call.function == MULTIPLY ? a * b \
     : call.function == NOT_EQUAL ? a != b : call.function == LESS ? a < b : a >= b)

#define WHOLE(name) (call.name ? load_whole(call.name + at * call.name##_size, call.name##_kind, call.name##_size) : call.name##_whole)
#define NUMBER(name) (call.name ? load_number(call.name + at * call.name##_size, call.name##_kind, call.name##_size) : call.name##_number)

KERNEL(elementwise) {
    for (i64 at = group_index() * thread_count() + thread_index(); at < call.count; at += group_count() * thread_count()) {
        u64 to = call.result + at * call.result_size;
        if (call.is_whole) {
            i64 a = WHOLE(first), b = WHOLE(second);
            store_whole(to, call.result_size, call.function == BITWISE_AND ? a & b : APPLIED(a, b));
        } else {
            double a = NUMBER(first), b = NUMBER(second);
            double value = call.function == FMAX ? fmax(a, b) : call.function == CEIL ? ceil(a)
                         : call.function == ISFINITE ? isfinite(a) != 0 : APPLIED(a, b);
            store_number(to, call.result_kind, call.result_size, value);
        }
    }
}
