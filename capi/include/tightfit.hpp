// tightfit for C++17: a stream, an RMM memory resource and a Thrust allocator. See docs/c.md.
// Each of the last two is there if its library's headers are.

#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <new>
#include <stdexcept>
#include <string>

#include "tightfit.h"

#if __has_include(<rmm/resource_ref.hpp>)
#include <rmm/error.hpp>
#include <rmm/resource_ref.hpp>
#endif
#if __has_include(<thrust/device_malloc_allocator.h>)
#include <thrust/device_malloc_allocator.h>
#endif

namespace tightfit {

class error : public std::runtime_error {
 public:
  explicit error(tightfit_status status) : runtime_error(tightfit_last_error()), status_(status) {}
  tightfit_status status() const noexcept { return status_; }

 private:
  tightfit_status status_;
};

class out_of_memory : public std::bad_alloc {
 public:
  const char* what() const noexcept override { return why_.what(); }

 private:
  error why_{TIGHTFIT_OUT_OF_MEMORY};
};

inline void check(tightfit_status status) {
  if (status == TIGHTFIT_OUT_OF_MEMORY) throw out_of_memory();
  if (status != TIGHTFIT_OK) throw error(status);
}

inline int current_device() {
  int device = 0;
  // Without a GPU, the first use of device 0 says what is missing.
  if (cudaGetDevice(&device) != cudaSuccess) cudaGetLastError();
  return device;
}

// An open stream. Copies share it, and the CUDA stream must outlive the last of them.
class stream {
 public:
  explicit stream(cudaStream_t cuda_stream = nullptr, int device = current_device()) {
    tightfit_stream* opened = nullptr;
    check(tightfit_stream_open(device, cuda_stream, &opened));
    open_.reset(opened, tightfit_stream_close);
  }

  tightfit_stream* get() const noexcept { return open_.get(); }

  void* allocate(std::size_t bytes, std::size_t alignment = 256) const {
    void* block = nullptr;
    check(tightfit_allocate_aligned(get(), bytes, alignment < 256 ? 256 : alignment, &block));
    return block;
  }

  // Frees a block of any stream behind this one's work too. One that cannot be is left alone.
  void deallocate(void* block) const noexcept {
    if (tightfit_mark_use(get(), block) == TIGHTFIT_OK) tightfit_free(block);
  }

 private:
  std::shared_ptr<tightfit_stream> open_;
};

#if __has_include(<rmm/resource_ref.hpp>)
// A device's pool, wherever RMM takes a resource. RMM may destroy a stream after any call, so each
// call ends with an event, unless it is the default stream or a tightfit::stream keeps it open.
class memory_resource {
 public:
  explicit memory_resource(int device = current_device()) : device_(device) {}

  void* allocate(cuda::stream_ref on, std::size_t bytes, std::size_t alignment = 256) try {
    return stream(on.get(), device_).allocate(bytes, alignment);
  } catch (const out_of_memory& failure) {
    throw rmm::out_of_memory(failure.what());
  }

  void deallocate(cuda::stream_ref on, void* block, std::size_t, std::size_t = 256) noexcept try {
    stream(on.get(), device_).deallocate(block);
  } catch (const std::exception&) {
    // Without its stream the block is left alone, which is safe.
  }

  void* allocate_sync(std::size_t bytes, std::size_t alignment = 256) {
    void* block = allocate(cuda::stream_ref(cudaStreamLegacy), bytes, alignment);
    auto status = tightfit_stream_synchronize(stream(nullptr, device_).get());
    if (status != TIGHTFIT_OK) tightfit_free(block);
    check(status);
    return block;
  }

  void deallocate_sync(void* block, std::size_t, std::size_t = 256) noexcept { tightfit_free(block); }

  bool operator==(const memory_resource& other) const noexcept { return device_ == other.device_; }
  bool operator!=(const memory_resource& other) const noexcept { return device_ != other.device_; }
  friend void get_property(const memory_resource&, cuda::mr::device_accessible) noexcept {}

 private:
  int device_;
};
#endif

#if __has_include(<thrust/device_malloc_allocator.h>)
// For thrust::device_vector, and for the temporaries of thrust::cuda::par(allocator). Unlike
// cudaFree, a free does not wait for the device: use the memory on the allocator's own stream.
template <typename T>
class thrust_allocator : public thrust::device_malloc_allocator<T> {
 public:
  using pointer = thrust::device_ptr<T>;

  template <typename U>
  struct rebind {
    using other = thrust_allocator<U>;
  };

  thrust_allocator() = default;
  explicit thrust_allocator(tightfit::stream on) : stream_(std::move(on)) {}
  // Declared so that a move copies too, since a container that was moved from may allocate again.
  thrust_allocator(const thrust_allocator& other) : thrust_allocator(other.stream()) {}
  thrust_allocator& operator=(const thrust_allocator&) = default;
  // Written out, or nvcc would compile it for the device too.
  ~thrust_allocator() {}
  template <typename U>
  thrust_allocator(const thrust_allocator<U>& other) : thrust_allocator(other.stream()) {}

  const tightfit::stream& stream() const noexcept { return stream_; }

  pointer allocate(std::size_t count) {
    if (count > SIZE_MAX / sizeof(T)) throw std::bad_array_new_length();
    return pointer(static_cast<T*>(stream_.allocate(count * sizeof(T), alignof(T))));
  }

  void deallocate(pointer block, std::size_t) noexcept { stream_.deallocate(block.get()); }

 private:
  tightfit::stream stream_;
};
#endif

}  // namespace tightfit
