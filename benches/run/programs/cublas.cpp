// Matrix products into stream-ordered temporaries, from two threads on their default streams.
#include <cublas_v2.h>

#include <future>

#include "rounds.hpp"

constexpr int SIDE = 4096, LAYERS = 4;
constexpr size_t MATRIX = size_t{SIDE} * SIDE;

static double multiply(cublasHandle_t blas, const float* weights, int first) {
    const float one = 1, zero = 0;
    double total = 0;
    CHECK(cudaSetDevice(0));
    CHECK(cublasSetStream(blas, cudaStreamPerThread));
    for (int layer = first; layer < LAYERS; layer += 2) {
        int columns = SIDE >> layer / 2;
        void* block;
        CHECK(cudaMallocAsync(&block, sizeof(float) * SIDE * columns, nullptr));
        auto product = static_cast<float*>(block);
        CHECK(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, SIDE, columns, SIDE, &one,
                          weights + layer * MATRIX, SIDE, weights, SIDE, &zero, product, SIDE));
        float sum;
        CHECK(cublasSasum(blas, SIDE * columns, product, 1, &sum));
        CHECK(cudaFreeAsync(block, nullptr));
        total += sum;
    }
    CHECK(cudaStreamSynchronize(nullptr));
    return total;
}

struct Job {
    float* weights = upload_pattern(LAYERS * MATRIX);
    cublasHandle_t handles[2];

    Job() {
        for (auto& handle : handles) CHECK(cublasCreate(&handle));
    }

    // One after the other, so that the peak is the same in every run.
    double round() {
        double other = std::async(std::launch::async, multiply, handles[1], weights, 1).get();
        return other + multiply(handles[0], weights, 0);
    }
};

int main() { return serve<Job>(); }
