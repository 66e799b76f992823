// RMM's two suballocators. `rmm pool` grows from nothing. `rmm arena` takes half of the free memory
// up front, which is then its peak. Neither takes a limit or trims.
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "harness.hpp"

template <class Resource>
class Rmm {
 public:
  explicit Rmm(std::uint64_t) : initial_(initial_size()), resource_(rmm::mr::cuda_memory_resource{}, initial_) {}

  void* allocate(std::size_t size, cudaStream_t stream) {
    try {
      return resource_.allocate(cuda::stream_ref{stream}, size, alignment);
    } catch (const rmm::out_of_memory&) {
      throw OutOfMemory{};
    }
  }
  void free(void* block, std::size_t size, cudaStream_t stream) {
    resource_.deallocate(cuda::stream_ref{stream}, block, size, alignment);
  }
  void trim() {}
  std::uint64_t reserved() {
    if constexpr (grows) return resource_.pool_size();
    return initial_;
  }
  std::uint64_t peak_reserved() { return reserved(); }

 private:
  static constexpr std::size_t alignment = 256;
  static constexpr bool grows = requires(Resource resource) { resource.pool_size(); };

  static std::size_t initial_size() {
    std::size_t available, capacity;
    check(cudaMemGetInfo(&available, &capacity), "cudaMemGetInfo");
    return grows ? 0 : available / 2 >> 30 << 30;
  }

  std::size_t initial_;
  Resource resource_;
};

int main(int count, char** arguments) {
  using namespace rmm::mr;
  count > 1 && arguments[1] == std::string("arena") ? serve<Rmm<arena_memory_resource>>()
                                                    : serve<Rmm<pool_memory_resource>>();
}
