// `torch torch` is PyTorch's caching allocator, as PYTORCH_CUDA_ALLOC_CONF sets it.
// `torch driver` is the driver's own pool, behind cudaMallocAsync.
#include <c10/cuda/CUDACachingAllocator.h>

#include "harness.hpp"

namespace caching = c10::cuda::CUDACachingAllocator;

struct Torch {
  explicit Torch(std::uint64_t limit) {
    caching::init(1);
    std::size_t unused, capacity;
    check(cudaMemGetInfo(&unused, &capacity), "cudaMemGetInfo");
    caching::setMemoryFraction(limit ? std::min(1.0, static_cast<double>(limit) / capacity) : 1.0, 0);
    if (reserved() != 0) throw std::runtime_error("PyTorch's pool is not empty");
    caching::resetPeakStats(0);
  }
  ~Torch() { trim(); }

  void* allocate(std::size_t size, cudaStream_t stream) {
    try {
      return caching::raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError&) {
      throw OutOfMemory{};
    }
  }
  void free(void* block, std::size_t, cudaStream_t) { caching::raw_delete(block); }
  void trim() { caching::emptyCache(); }
  std::uint64_t reserved() { return caching::getDeviceStats(0).reserved_bytes[0].current; }
  std::uint64_t peak_reserved() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }
};

// It takes no limit.
class DriverPool {
 public:
  explicit DriverPool(std::uint64_t) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    check(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate");
    // Its best setting: by default it gives all free memory back at every synchronization.
    std::uint64_t keep_everything = UINT64_MAX;
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep_everything), "cudaMemPoolSetAttribute");
  }
  ~DriverPool() {
    trim();
    cudaMemPoolDestroy(pool_);
  }

  void* allocate(std::size_t size, cudaStream_t stream) {
    void* block;
    const cudaError_t status = cudaMallocFromPoolAsync(&block, size, pool_, stream);
    if (status == cudaErrorMemoryAllocation) throw OutOfMemory{};
    check(status, "cudaMallocFromPoolAsync");
    return block;
  }
  void free(void* block, std::size_t, cudaStream_t stream) {
    check(cudaFreeAsync(block, stream), "cudaFreeAsync");
  }
  // The pool gives back only what the host has seen to be free.
  void trim() {
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    check(cudaMemPoolTrimTo(pool_, 0), "cudaMemPoolTrimTo");
  }
  std::uint64_t reserved() { return attribute(cudaMemPoolAttrReservedMemCurrent); }
  std::uint64_t peak_reserved() { return attribute(cudaMemPoolAttrReservedMemHigh); }

 private:
  std::uint64_t attribute(cudaMemPoolAttr which) {
    std::uint64_t bytes;
    check(cudaMemPoolGetAttribute(pool_, which, &bytes), "cudaMemPoolGetAttribute");
    return bytes;
  }

  cudaMemPool_t pool_;
};

int main(int count, char** arguments) {
  count > 1 && arguments[1] == std::string("driver") ? serve<DriverPool>() : serve<Torch>();
}
