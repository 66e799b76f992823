// tightfit.hpp under the real RMM and Thrust. Built by g++ it runs on the mock, whose memory no kernel
// can reach. Built by nvcc it also computes on a GPU.

#include <rmm/resource_ref.hpp>
#include <tightfit.hpp>
#ifdef __CUDACC__
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <rmm/device_uvector.hpp>
#endif

#include <cstdio>
#include <cstring>

#define CHECK(condition) \
  if (!(condition)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #condition)

static_assert(cuda::mr::resource_with<tightfit::memory_resource, cuda::mr::device_accessible>);

constexpr size_t kMiB = 1 << 20;

tightfit_stats stats() {
  tightfit_stats stats;
  tightfit::check(tightfit_get_stats(0, &stats, sizeof stats));
  return stats;
}

template <typename Error, typename Body>
bool throws(const char* words, Body body) {
  try {
    body();
    return false;
  } catch (const Error& error) {
    return std::strstr(error.what(), words);
  }
}

void as_a_resource() {
  tightfit::memory_resource own;
  rmm::device_async_resource_ref resource = own;
  cuda::stream_ref first(cudaStreamPerThread), second(cudaStreamLegacy);
  void* block = resource.allocate(first, 48 * kMiB, 4096);
  CHECK(uintptr_t(block) % 4096 == 0 && stats().in_use == 48 * kMiB);
  CHECK(throws<rmm::out_of_memory>("the pool is full", [&] { (void)resource.allocate(first, 32 * kMiB, 256); }));
  resource.deallocate(second, block, 48 * kMiB, 4096);
  tightfit::check(tightfit_trim(0, nullptr));
  // So small that nobody asks at once whether the other stream is done.
  resource.deallocate(second, resource.allocate(first, 256, 256), 256, 256);
  CHECK(stats().pending == 256);
  resource.deallocate_sync(resource.allocate_sync(64 * kMiB, 256), 64 * kMiB, 256);
  CHECK(stats().in_use == 0 && own == tightfit::memory_resource(0) && own != tightfit::memory_resource(1));
}

void as_an_allocator() {
  tightfit::thrust_allocator<char> bytes{tightfit::stream(cudaStreamPerThread)};
  tightfit::thrust_allocator<char>::rebind<double>::other numbers = std::move(bytes);
  auto block = numbers.allocate(1000);
  CHECK(stats().requested == 8000 && numbers.stream().get() == bytes.stream().get());
  CHECK(throws<std::bad_alloc>("can never fit", [&] { numbers.allocate(100 * kMiB); }));
  CHECK(throws<std::bad_array_new_length>("", [&] { numbers.allocate(SIZE_MAX / 8 + 2); }));
  numbers.deallocate(block, 1000);
  CHECK(stats().in_use == 0 && throws<tightfit::error>("no GPU", [] { tightfit::stream(nullptr, -1); }));
}

#ifdef __CUDACC__
void under_kernels() {
  constexpr int kCount = 1 << 20;
  thrust::device_vector<int, tightfit::thrust_allocator<int>> numbers(kCount);
  thrust::sequence(numbers.rbegin(), numbers.rend());
  tightfit::thrust_allocator<char> temporaries;
  auto before = stats().allocations;
  thrust::sort(thrust::cuda::par(temporaries), numbers.begin(), numbers.end());
  CHECK(numbers.front() == 0 && numbers.back() == kCount - 1 && stats().allocations > before);

  tightfit::memory_resource resource;
  rmm::device_uvector<int> ones(kCount, cuda::stream_ref(cudaStreamPerThread), resource);
  auto policy = thrust::cuda::par(temporaries).on(cudaStreamPerThread);
  thrust::fill(policy, ones.begin(), ones.end(), 1);
  CHECK(thrust::reduce(policy, ones.begin(), ones.end()) == kCount && stats().in_use == 8 * kMiB);
}
#endif

int main() try {
  tightfit::check(tightfit_configure("limit=64MiB"));
  as_a_resource();
  as_an_allocator();
#ifdef __CUDACC__
  under_kernels();
#endif
  CHECK(stats().live_allocations == 0);
  std::puts("RMM and Thrust work");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
