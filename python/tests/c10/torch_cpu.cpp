// As much of libtorch_cpu as the allocator needs, which is hundreds of megabytes whole: the slot for
// the allocator of pinned memory, and something in it.

#include <ATen/core/CachingHostAllocator.h>

namespace {

struct Plain final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = std::malloc(size);
    return {block, block, std::free, c10::kCPU};
  }
  void copy_data(void*, const void*, size_t) const override {}
  bool record_event(void*, void*, c10::Stream) override { return false; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

at::HostAllocator* current = new Plain;

}  // namespace

void at::setHostAllocator(DeviceType, HostAllocator* allocator, uint8_t) { current = allocator; }
at::HostAllocator* at::getHostAllocator(DeviceType) { return current; }
