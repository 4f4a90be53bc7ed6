// OpenCL C's spelling of what the shared kernel source needs. Plain pointers are generic, as in CUDA.

#pragma OPENCL FP_CONTRACT OFF
#if HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#else
// Makes a stray use fail to build on devices that do have float64, too.
#define double this_device_has_no_float64
#endif

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef long i64;

#define DEVICE static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline))

#if WARP > 1
#define EXECUTION intel_reqd_sub_group_size(WARP)
#define shuffle_xor intel_sub_group_shuffle_xor
#else
// The hint stops a CPU's compiler from vectorising across threads, which turns each load into a gather.
#define EXECUTION vec_type_hint(float8)
#define shuffle_xor(value, mask) (value)
#endif
#define KERNEL(name) kernel __attribute__((EXECUTION)) void name(const Call call, local u8 *local_bytes)

// A local argument is only as aligned as its element type; the adapter adds room for this.
#define SHARED_MEMORY ((u8 *)(local_bytes + (-(size_t)local_bytes & 15)))
#define POINTER(type, address) ((type *)(global type *)(address))

DEVICE int thread_index() { return get_local_id(0); }
DEVICE int thread_count() { return get_local_size(0); }
DEVICE i64 group_index() { return get_group_id(0); }
DEVICE i64 group_count() { return get_num_groups(0); }
DEVICE void sync_group() { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }
#define atomic_increase(address, amount) atomic_add((volatile global u32 *)(address), amount)
#define atomic_increase_shared(counter, amount) atomic_add((volatile local u32 *)(counter), amount)

DEVICE void atomic_increase_float(u64 address, float amount) {
    volatile global u32 *sum = (volatile global u32 *)address;
    u32 before;
    do before = *sum;
    while (atomic_cmpxchg(sum, before, as_uint(as_float(before) + amount)) != before);
}

#define float_from_bits as_float
#define bits_of_float as_uint
#define double_from_bits as_double
#define bits_of_double as_ulong

DEVICE float float_from_half(u32 bits) {
    u16 stored = bits;
    return vload_half(0, (const private half *)&stored);
}

DEVICE u32 half_from_float(float value) {
    u16 stored;
    vstore_half_rte(value, 0, (private half *)&stored);
    return stored;
}

#define power_of_two exp2
#define funnel_right(low, high, bits) ((u32)(upsample(high, low) >> (bits)))
#define prefetch_line(at)
#define fetch_vector(to, from) (*(uint4 *)(to) = *(const uint4 *)(from))
#define await_fetches()
