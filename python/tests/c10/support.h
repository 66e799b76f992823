// What the cases share.

#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <map>
#include <set>

// No header declares it. libtorch_cuda calls it as it loads.
namespace c10::cuda::_internal {
C10_CUDA_API void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::cuda::CUDAStream;
using c10::cuda::CUDAStreamGuard;
using caching::TraceEntry;

constexpr size_t kMiB = 1 << 20;
constexpr c10::cuda::MempoolId_t kPool{0, 7};

#define EXPECT(condition) TORCH_CHECK(condition, "line ", __LINE__, ": expected ", #condition)

#define CASE(name)                                                        \
  void name##_body();                                                     \
  extern "C" __attribute__((visibility("default"))) int name() {          \
    return status_of(name##_body);                                        \
  }                                                                       \
  void name##_body()

int status_of(const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "%s\n", error.what_without_backtrace());
    return 1;
  }
}

template <typename Error>
bool throws(const char* words, const std::function<void()>& body) {
  try {
    body();
    return false;
  } catch (const Error& error) {
    return std::strstr(error.what_without_backtrace(), words);
  }
}

// A child that hangs is killed by its alarm.
bool passes_in_child(const std::function<void()>& body) {
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(status_of(body));
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

void start() {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  caching::init(c10::cuda::device_count_ensure_non_zero());
}

DataPtr allocate(size_t size) { return c10::GetAllocator(c10::kCUDA)->allocate(size); }
int64_t allocated() { return caching::getDeviceStats(0).allocated_bytes[0].current; }
int64_t reserved() { return caching::getDeviceStats(0).reserved_bytes[0].current; }

void fill(const DataPtr& block, size_t size, int byte) {
  C10_CUDA_CHECK(cudaMemsetAsync(block.get(), byte, size, c10::cuda::getCurrentCUDAStream()));
}

bool holds(const DataPtr& block, size_t size, char byte) {
  std::string bytes(size, ~byte);
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  C10_CUDA_CHECK(cudaMemcpy(bytes.data(), block.get(), size, cudaMemcpyDeviceToHost));
  return bytes.find_first_not_of(byte) == std::string::npos;
}

void record_history() {
  auto recorder = +[] { return std::make_shared<c10::GatheredContext>(); };
#if TIGHTFIT_TORCH >= 211
  caching::recordHistory(true, recorder, 100, caching::RecordContext::ALL, false, {});
#else
  caching::recordHistory(true, recorder, 100, caching::RecordContext::ALL, false);
#endif
}

}  // namespace
