// cuBLAS's entry points, compiled against NVIDIA's header so that signatures and constants are the real ones.
// They check what its manual requires, and leave the product to cublas.py.

#include <cublas_v2.h>
#include <math.h>
#include <string.h>

#include <algorithm>

struct cublasContext {
    cudaStream_t stream;
};

// By columns, as it is stored. cublas.py has the same struct.
struct Matrix {
    const void *address;
    int rows, columns, step;
    const char *type;
    bool transposed;
};

extern "C" {
void (*queue_product)(cudaStream_t, Matrix, Matrix, Matrix, double alpha, double beta);
}

static const char *name_of(cudaDataType type) {
    switch (type) {
    case CUDA_R_64F: return "float64";
    case CUDA_R_32F: return "float32";
    case CUDA_R_16F: return "float16";
    case CUDA_R_16BF: return "bfloat16";
    default: return nullptr;
    }
}

// `rows` and `columns` are those after the operation.
static Matrix matrix(const void *address, cudaDataType type, cublasOperation_t operation, int rows, int columns, int step) {
    bool transposed = operation != CUBLAS_OP_N;
    if (transposed) std::swap(rows, columns);
    return {address, rows, columns, step, name_of(type), transposed};
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

// Any other mode allows roundings that are not emulated.
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
    return mode == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation,
                            int m, int n, int k, const void *alpha,
                            const void *a, cudaDataType a_type, int a_step,
                            const void *b, cudaDataType b_type, int b_step, const void *beta,
                            void *c, cudaDataType c_type, int c_step,
                            cublasComputeType_t arithmetic, cublasGemmAlgo_t algorithm) {
    Matrix left = matrix(a, a_type, a_operation, m, k, a_step), right = matrix(b, b_type, b_operation, k, n, b_step);
    Matrix out = matrix(c, c_type, CUBLAS_OP_N, m, n, c_step);
    for (Matrix each : {left, right, out})
        if (each.rows < 0 || each.columns < 0 || each.step < std::max(1, each.rows)) return CUBLAS_STATUS_INVALID_VALUE;
    if (algorithm != CUBLAS_GEMM_DEFAULT) return CUBLAS_STATUS_INVALID_VALUE;

    bool wide = arithmetic == CUBLAS_COMPUTE_64F || arithmetic == CUBLAS_COMPUTE_64F_PEDANTIC;
    bool single = arithmetic == CUBLAS_COMPUTE_32F || arithmetic == CUBLAS_COMPUTE_32F_PEDANTIC;
    bool fits = a_type == CUDA_R_64F ? wide && c_type == CUDA_R_64F : single && c_type == CUDA_R_32F;
    if (a_type != b_type || !left.type || !fits) return CUBLAS_STATUS_NOT_SUPPORTED;

    auto scalar = [wide](const void *at) { return wide ? *(const double *)at : *(const float *)at; };
    queue_product(handle->stream, left, right, out, scalar(alpha), scalar(beta));
    return CUBLAS_STATUS_SUCCESS;
}

// ---- Hopper's tensor cores, by the parameters that the MATLAB-tensor-core project publishes

constexpr int PRODUCTS_AT_ONCE = 16, KEPT_BITS = 25, NO_EXPONENT = -999;

static int exponent_of(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return (int)(bits >> 23 & 255) - 127;
}

// The exact products and the sum so far are each cut to KEPT_BITS below the largest exponent among them.
// Their sum is then rounded towards 0.
static float accumulated(float sum, const float *x, const float *y, int count) {
    double terms[PRODUCTS_AT_ONCE + 1] = {sum}, exact = sum;
    int largest = sum ? ilogbf(sum) : NO_EXPONENT;
    for (int i = 0; i < count; i++) {
        terms[i + 1] = (double)x[i] * y[i];
        exact += terms[i + 1];
        if (x[i] && y[i]) largest = std::max(largest, exponent_of(x[i]) + exponent_of(y[i]));
    }
    if (!isfinite(exact) || largest == NO_EXPONENT) return exact;

    double scale = ldexp(1, KEPT_BITS - largest), total = 0;
    for (double term : terms) total += trunc(term * scale);
    total /= scale;
    float nearest = total;
    return fabs(nearest) > fabs(total) && isfinite(nearest) ? nextafterf(nearest, 0) : nearest;
}

// out = left @ right.T, all in C order.
extern "C" void multiply_on_tensor_cores(const float *left, const float *right, float *out, int rows, int columns, int depth) {
    for (long row = 0; row < rows; row++)
        for (long column = 0; column < columns; column++) {
            const float *x = left + row * depth, *y = right + column * depth;
            float sum = 0;
            for (int done = 0; done < depth; done += PRODUCTS_AT_ONCE)
                sum = accumulated(sum, x + done, y + done, std::min(PRODUCTS_AT_ONCE, depth - done));
            out[row * columns + column] = sum;
        }
}
