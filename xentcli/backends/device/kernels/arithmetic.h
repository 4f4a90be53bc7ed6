// The types and functions that formulas.h needs. On a device a thread holds one row, so all are scalars.

#define FORMULA DEVICE
typedef real reals;
typedef int ints;
typedef bool flags;

#define all_reals(x) ((real)(x))
#define all_ints(x) (x)
#define logarithm log
#define log_one_plus log1p
#define magnitude fabs
#define mul_add fma

DEVICE bool is_finite(real x) { return isfinite(x); }

#if REAL_TYPE == FLOAT64
#define REAL_MAX 1.7976931348623157e308
#define LOG2_E 1.4426950408889634
OUTLINED real exponential(real x) { return exp(x); }
#else
#define REAL_MAX 3.40282347e38f
#define LOG2_E 1.44269504f
DEVICE real exponential(real x) { return power_of_two(x * LOG2_E); }
#endif

DEVICE real chunk_sum(const real *x) { return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])); }

DEVICE real chunk_max(const real *x) {
    return fmax(fmax(fmax(x[0], x[1]), fmax(x[2], x[3])), fmax(fmax(x[4], x[5]), fmax(x[6], x[7])));
}
