// Ten thousand stream-ordered pairs a round, with a pool that keeps all it has. They are the driver's
// calls if THROUGH_DRIVER is defined, and otherwise the runtime's.
#include <cuda.h>

#include <cstdint>

#include "rounds.hpp"

struct Job {
    cudaStream_t stream;

    Job() {
        cudaMemPool_t pool;
        uint64_t threshold = UINT64_MAX;
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        CHECK(cudaDeviceGetDefaultMemPool(&pool, 0));
        CHECK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    }

    // Returns how many blocks it got.
    double round() {
        int count = 0;
        for (int pair = 0; pair < 10'000; pair++) {
            size_t bytes = size_t{1024} << pair % 12;
#ifdef THROUGH_DRIVER
            CUdeviceptr block = 0;
            CHECK(cuMemAllocAsync(&block, bytes, stream));
            CHECK(cuMemFreeAsync(block, stream));
#else
            void* block = nullptr;
            CHECK(cudaMallocAsync(&block, bytes, stream));
            CHECK(cudaFreeAsync(block, stream));
#endif
            count += block ? 1 : 0;
        }
        CHECK(cudaStreamSynchronize(stream));
        return count;
    }
};

int main() { return serve<Job>(); }
