// Planted faults, a known peak and a clean run, for profile.py. It finds lines by their `@` marks.
#include <thrust/device_vector.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

constexpr size_t MIB = 1 << 20;

static void check(cudaError_t status) {
    if (status != cudaSuccess) {
        std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
        std::exit(3);
    }
}

__global__ void fill(int* values, int count) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < count) values[at] = at;  // @store
}

static void launch(int* values, int count, cudaStream_t stream = nullptr) {
    fill<<<(count + 255) / 256, 256, 0, stream>>>(values, count);
}

static void leak() {
    for (int step = 0; step < 20; step++) {
        int *scratch, *kept;
        check(cudaMalloc(&scratch, 64 * MIB));
        check(cudaMalloc(&kept, 4 * MIB));  // @leak
        launch(scratch, 1000);
        check(cudaFree(scratch));
    }
    new thrust::device_vector<int>(MIB / 4);  // @vector
}

static void overrun() {
    int *before, *values, *after;
    check(cudaMalloc(&before, 1000));
    check(cudaMalloc(&values, 1000));  // @overrun
    check(cudaMalloc(&after, 1000));
    launch(values, 251);
    check(cudaDeviceSynchronize());
    for (int* block : {before, values, after}) check(cudaFree(block));
}

// Every block is filled to its last byte, and memory is reused while kernels are still queued.
static void clean() {
    cudaStream_t stream;
    check(cudaStreamCreate(&stream));
    for (int count : {250, 1 << 20, 77, 5'000'001, 250}) {
        int *plain, *ordered;
        check(cudaMalloc(&plain, count * sizeof(int)));
        for (int again = 0; again < 2; again++) {
            check(cudaMallocAsync(&ordered, count * sizeof(int), stream));
            launch(ordered, count, stream);
            check(cudaMemcpyAsync(plain, ordered, count * sizeof(int), cudaMemcpyDefault, stream));
            check(cudaFreeAsync(ordered, stream));
        }
        int last = 0;
        check(cudaMemcpy(&last, plain + count - 1, sizeof last, cudaMemcpyDeviceToHost));
        if (last != count - 1) std::exit(4);
        check(cudaFree(plain));
    }
    check(cudaStreamDestroy(stream));
    std::puts("right results");
}

// Lets the benchmark ask the driver, from outside.
static void stand_still() {
    std::puts("waiting");
    std::fflush(stdout);
    std::getchar();
}

static void peak() {
    stand_still();
    std::vector<void*> blocks;
    for (size_t mib : {1024, 6, 300, 2, 2048, 50}) check(cudaMalloc(&blocks.emplace_back(), mib * MIB));
    stand_still();
    for (void* block : blocks) check(cudaFree(block));
}

static void pairs() {
    constexpr int COUNT = 100'000;
    auto start = std::chrono::steady_clock::now();
    for (int pair = -1000; pair < COUNT; pair++) {
        if (pair == 0) start = std::chrono::steady_clock::now();
        void* block;
        check(cudaMallocAsync(&block, 4096, nullptr));
        check(cudaFreeAsync(block, nullptr));
    }
    std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    std::printf("%.0f\n", time.count() / COUNT);
}

int main(int count, char** arguments) {
    std::string mode = count > 1 ? arguments[1] : "";
    check(cudaFree(nullptr));
    if (mode == "leak") leak();
    else if (mode == "overrun") overrun();
    else if (mode == "clean") clean();
    else if (mode == "peak") peak();
    else if (mode == "pairs") pairs();
    else return 2;
    check(cudaDeviceSynchronize());
}
