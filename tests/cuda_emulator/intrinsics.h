// What NVRTC gives a kernel without any header, for g++. threads.cpp has the `emulated_` functions.

#include <math.h>
#include <stdint.h>
#include <string.h>
#undef INFINITY
#undef NAN

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct Index {
    unsigned x;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern uint4 *shared_words;
void emulated_barrier();
uint64_t emulated_shuffle(uint64_t value, int mask, int size);
void emulated_fetch(void *to, const void *from);
void emulated_await();
}

// A device address is a host address with one bit set, so that using either for the other faults.
#define ON_HOST(address) ((uint64_t)(address) ^ 1ull << 62)
#define __cvta_global_to_generic ON_HOST

template <class To, class From> static inline To bits_as(From from) {
    To to{};
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

#define __int_as_float bits_as<float, int>
#define __uint_as_float bits_as<float, unsigned>
#define __float_as_uint bits_as<unsigned, float>
#define __longlong_as_double bits_as<double, long long>
#define __double_as_longlong bits_as<long long, double>
#define __syncthreads emulated_barrier

template <class T> static inline T __shfl_xor_sync(unsigned, T value, int mask) {
    return bits_as<T>(emulated_shuffle(bits_as<uint64_t>(value), mask, sizeof value));
}

template <class T> static inline T min(T a, T b) { return a < b ? a : b; }
template <class T> static inline T max(T a, T b) { return a > b ? a : b; }

// Only one thread runs at a time.
template <class T, class Amount> static inline T atomicAdd(T *counter, Amount amount) {
    T before = *counter;
    *counter += amount;
    return before;
}

static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned bits) {
    return ((uint64_t)high << 32 | low) >> (bits & 31);
}

// ---- For the PTX instructions that kernels.py replaces

static inline unsigned rounded_to_half(float x) { return x != x ? 0x7FFF : bits_as<uint16_t>((_Float16)x); }

static inline unsigned rounded_to_bfloat(float x) {
    unsigned bits = bits_as<unsigned>(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Like the GPU's, it flushes subnormal results. It is put off by up to one unit, so no test can rely on more.
static inline float approximate_exp2(float x) {
    if (x != x) return bits_as<float>(0x7FFFFFFFu);
    float power = exp2f(x);
    if (power < 0x1p-126f) return 0;
    if (x == rintf(x) || isinf(power)) return power;
    return bits_as<float>(bits_as<unsigned>(power) + bits_as<unsigned>(x) % 3 - 1);
}
