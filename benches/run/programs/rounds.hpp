// How check.py drives a program, as preload/examples/job/rounds.rs does it for Rust.
#pragma once
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <vector>

// Every CUDA library reports success as 0.
#define CHECK(call) check(static_cast<int>(call), #call)

inline void check(int status, const char* call) {
    if (status != 0) {
        std::fprintf(stderr, "%s gave %d\n", call, status);
        std::exit(3);
    }
}

// Small whole numbers, whose sums and products are exact in any order.
inline float* upload_pattern(size_t count) {
    std::vector<float> numbers(count);
    for (size_t at = 0; at < count; at++) numbers[at] = float(at * at % 1009 % 5) - 2;
    void* block;
    CHECK(cudaMalloc(&block, count * sizeof(float)));
    CHECK(cudaMemcpy(block, numbers.data(), count * sizeof(float), cudaMemcpyHostToDevice));
    CHECK(cudaDeviceSynchronize());
    return static_cast<float*>(block);
}

// For each number on standard input, runs that many rounds, and prints the seconds of one and the
// result of the last. The GPU is not touched before the first round.
template <class Job>
int serve() {
    std::optional<Job> job;
    for (int count; std::scanf("%d", &count) == 1; std::fflush(stdout)) {
        if (count > 0 && !job) job.emplace();
        double result = 0;
        auto start = std::chrono::steady_clock::now();
        for (int round = 0; round < count; round++) result = job->round();
        std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
        std::printf("rounds %.9g %.17g\n", time.count() / count, result);
    }
    return 0;
}
