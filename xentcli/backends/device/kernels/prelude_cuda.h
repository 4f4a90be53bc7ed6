// CUDA's spelling of what the shared kernel source needs. It includes no header, so NVRTC alone builds it.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)

#define DEVICE static __device__ __forceinline__
// For long, rare functions that would otherwise be copied into every unrolled step.
#define OUTLINED static __device__ __noinline__
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_GROUPS) name(const Call call)

extern __shared__ uint4 shared_words[];
#define SHARED_MEMORY ((u8 *)shared_words)
#define POINTER(type, address) ((type *)(address))

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int thread_count() { return blockDim.x; }
DEVICE i64 group_index() { return blockIdx.x; }
DEVICE i64 group_count() { return gridDim.x; }
DEVICE void sync_group() { __syncthreads(); }
#define shuffle_xor(value, mask) __shfl_xor_sync(0xFFFFFFFFu, value, mask)
// Both return the counter's old value.
#define atomic_increase(address, amount) atomicAdd((u32 *)__cvta_global_to_generic(address), amount)
#define atomic_increase_shared(counter, amount) atomicAdd(counter, amount)
DEVICE void atomic_increase_float(u64 address, float amount) { atomicAdd((float *)__cvta_global_to_generic(address), amount); }

// The low 32 bits of `high:low >> bits`.
DEVICE u32 funnel_right(u32 low, u32 high, int bits) { return __funnelshift_r(low, high, bits); }

DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 bits_of_float(float value) { return __float_as_uint(value); }
DEVICE double double_from_bits(u64 bits) { return __longlong_as_double((i64)bits); }
DEVICE u64 bits_of_double(double value) { return (u64)__double_as_longlong(value); }

DEVICE float float_from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

DEVICE u32 half_from_float(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_BFLOAT_PAIR
DEVICE u32 bfloat_pair(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
#endif

// One instruction, within 2 units in the last place; subnormal results become 0.
DEVICE float power_of_two(float exponent) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

OUTLINED double power_of_two(double exponent) { return exp2(exponent); }

DEVICE void prefetch_line(const u8 *at) { asm volatile("prefetch.L2 [%0];" ::"l"(at)); }

// Starts a 16-byte copy from global to shared memory, which `await_fetches` completes.
DEVICE void fetch_vector(u8 *to, const u8 *from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to)),
                 "l"(__cvta_generic_to_global(from))
                 : "memory");
#else
    *(uint4 *)to = *(const uint4 *)from;
#endif
}

DEVICE void await_fetches() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
