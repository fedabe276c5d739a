// A stand-in with cuBLAS's C interface: column-major, and as strict about leading dimensions.
#include <cstddef>

enum { SUCCESS = 0, NOT_INITIALIZED = 1, INVALID_VALUE = 7, NOT_SUPPORTED = 15 };

struct Handle {
    void* workspace = nullptr;
};

extern "C" {

int cublasCreate_v2(Handle** handle) { return *handle = new Handle, SUCCESS; }
int cublasDestroy_v2(Handle* handle) { return delete handle, SUCCESS; }
int cublasSetStream_v2(Handle* handle, void*) { return handle->workspace = nullptr, SUCCESS; }
int cublasSetWorkspace_v2(Handle* handle, void* workspace, size_t) {
    return size_t(workspace) % 256 ? INVALID_VALUE : (handle->workspace = workspace, SUCCESS);
}

int cublasGemmStridedBatchedEx(Handle* handle, int transa, int transb, int m, int n, int k, const float* alpha,
                               const float* A, int Atype, int lda, long long strideA, const float* B, int Btype,
                               int ldb, long long strideB, const float* beta, float* C, int Ctype, int ldc,
                               long long strideC, int batchCount, int computeType, int algo) {
    if (!handle->workspace) return NOT_INITIALIZED;  // the real one would allocate, which a graph cannot
    if (Atype || Btype || Ctype || (computeType != 68 && computeType != 77) || algo != -1) return NOT_SUPPORTED;
    if (lda < (transa ? k : m) || ldb < (transb ? n : k) || ldc < m) return INVALID_VALUE;
    for (int batch = 0; batch < batchCount; ++batch, A += strideA, B += strideB, C += strideC)
        for (long j = 0; j < n; ++j)
            for (long i = 0; i < m; ++i) {
                double sum = 0;
                for (long p = 0; p < k; ++p)
                    sum += A[transa ? p + i * lda : i + p * lda] * B[transb ? j + p * ldb : p + j * ldb];
                C[i + j * ldc] = *alpha * sum + (*beta ? *beta * C[i + j * ldc] : 0);
            }
    return SUCCESS;
}

int cublasGemmEx(Handle* handle, int transa, int transb, int m, int n, int k, const float* alpha, const float* A,
                 int Atype, int lda, const float* B, int Btype, int ldb, const float* beta, float* C, int Ctype,
                 int ldc, int computeType, int algo) {
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta,
                                      C, Ctype, ldc, 0, 1, computeType, algo);
}
}
