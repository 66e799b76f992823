// Counts the distinct keys of a new vector. Thrust takes each temporary from cudaMalloc.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>
#include <thrust/unique.h>

#include "rounds.hpp"

struct Scatter {
    __device__ int operator()(unsigned at) const { return at % 99991 * 40503 % 99991; }
};

struct Job {
    int rounds = 0;

    // The length varies, but every key is there in any case.
    double round() {
        thrust::device_vector<int> keys(KEY_COUNT + rounds++ % 200 * 1000);
        thrust::tabulate(keys.begin(), keys.end(), Scatter{});
        thrust::sort(keys.begin(), keys.end());
        return thrust::reduce(keys.begin(), thrust::unique(keys.begin(), keys.end()), 0LL);
    }
};

int main() { return serve<Job>(); }
