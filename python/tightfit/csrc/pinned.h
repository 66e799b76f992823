// PyTorch's allocator of pinned tensors, served by tightfit's host pool.
//
// PyTorch's own still serves what is allocated for a graph or a host pool of its own, and everything
// where tightfit may not pin.

#pragma once

#include <cstdio>

#include "stats.h"
#include "streams.h"

namespace tightfit {

class Pinned final : public HostInterface {
 public:
  Pinned(at::HostAllocator* native, Streams& streams) : HostInterface(native), streams_(streams) {}

  c10::DataPtr allocate(size_t size) override {
    if (size == 0 || is_routing()) return native_->allocate(size);
    // Any device will do, and one that is in use needs no new context.
    auto device = c10::cuda::getDeviceIndexWithPrimaryContext();
    void* block = nullptr;
    auto status = tightfit_pinned_allocate(device ? *device : c10::cuda::current_device(), size, &block);
    if (status == TIGHTFIT_FAILED) return native_->allocate(size);
    TORCH_CHECK_WITH(OutOfMemoryError, status != TIGHTFIT_OUT_OF_MEMORY, "tightfit: ",
                     tightfit_last_error());
    check(status);
    return {block, block, release, c10::kCPU};
  }

  // `context` is that of the tensor's storage, which may be any allocator's.
  bool record_event(void* address, void* context, c10::Stream stream) override {
    auto record = [&](auto* open) { return tightfit_pinned_record_stream(open, context); };
    return check_if_ours(streams_.with(CUDAStream(stream), record)) ||
           native_->record_event(address, context, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  void empty_cache() override {
    check(tightfit_pinned_trim());
    native_->empty_cache();
  }

  at::HostStats get_stats() override {
    auto stats = native_->get_stats();
    auto zero = (std::lock_guard(mutex_), zero_);
    auto now = get<tightfit_pinned_figures>(tightfit_pinned_get_figures);
    auto [blocks, bytes, regions, reserved] = host_stats_of(stats);
    add(blocks, stat_of(now.blocks, zero.blocks));
    add(bytes, stat_of(now.bytes, zero.bytes));
    add(reserved, stat_of(now.reserved, zero.reserved));
    auto ours = stat_of(now.regions, zero.regions);
    add(regions, ours);
    stats.num_host_alloc += ours.allocated;
    stats.num_host_free += ours.freed;
    return stats;
  }

  void reset_accumulated_stats() override {
    native_->reset_accumulated_stats();
    auto now = get<tightfit_pinned_figures>(tightfit_pinned_get_figures);
    std::lock_guard lock(mutex_);
    zero_ = now;
  }

  void reset_peak_stats() override {
    native_->reset_peak_stats();
    check(tightfit_pinned_reset_peaks());
  }

 private:
  static void release(void* block) noexcept {
    if (tightfit_pinned_free(block) == TIGHTFIT_OK) return;
    std::fprintf(stderr, "tightfit: %s; the pinned block at %p is not reused\n",
                 tightfit_last_error(), block);
  }

  Streams& streams_;
  std::mutex mutex_;
  tightfit_pinned_figures zero_{};
};

}  // namespace tightfit
