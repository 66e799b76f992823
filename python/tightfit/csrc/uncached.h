// Blocks straight from the driver, for PYTORCH_NO_CUDA_MEMORY_CACHING and
// caching_allocator_enable(False). As under PyTorch, no statistic and no limit counts them.

#pragma once

#include <c10/util/env.h>

#include <unordered_set>

#include "versions.h"

namespace tightfit {

class Uncached {
 public:
  // PyTorch reads it at its first allocation, and scripts set it as late as that.
  static bool is_forced() {
    static const bool is_set = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    return is_set;
  }

  void* allocate(size_t size) {
    void* block = nullptr;
    C10_CUDA_CHECK(cudaMalloc(&block, size));
    std::lock_guard lock(mutex_);
    blocks_.insert(block);
    return block;
  }

  bool holds(void* block) {
    std::lock_guard lock(mutex_);
    return blocks_.count(block);
  }

  void free(void* block) {
    {
      std::lock_guard lock(mutex_);
      blocks_.erase(block);
    }
    C10_CUDA_CHECK(cudaFree(block));
  }

 private:
  std::mutex mutex_;
  std::unordered_set<void*> blocks_;
};

}  // namespace tightfit
