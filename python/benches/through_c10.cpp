// One pass of a trace through the process's CUDA allocator, as tensors reach it. See through_c10.py.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <chrono>

// A size of 0 frees the slot's block.
struct Operation {
  int64_t size, slot, stream;
};

// Returns the seconds that it took.
extern "C" __attribute__((visibility("default"))) double replay(const Operation* operations,
                                                                size_t count) {
  static std::vector<c10::cuda::CUDAStream> streams;
  std::vector<c10::DataPtr> blocks;
  for (const auto* operation = operations; operation < operations + count; ++operation) {
    blocks.resize(std::max<size_t>(blocks.size(), operation->slot + 1));
    while (streams.size() <= size_t(operation->stream)) {
      streams.push_back(c10::cuda::getStreamFromPool());
    }
  }
  auto& allocator = *c10::GetAllocator(c10::kCUDA);
  c10::cuda::CUDAStreamGuard guard(streams.at(0));
  int64_t current = 0;
  auto start = std::chrono::steady_clock::now();
  for (const auto* operation = operations; operation < operations + count; ++operation) {
    if (operation->size == 0) {
      blocks[operation->slot].clear();
      continue;
    }
    if (operation->stream != current) guard.reset_stream(streams[current = operation->stream]);
    blocks[operation->slot] = allocator.allocate(operation->size);
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
