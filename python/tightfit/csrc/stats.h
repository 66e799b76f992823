// tightfit's figures as PyTorch's statistics.

#pragma once

#include "calls.h"

namespace tightfit {

using c10::CachingAllocator::Stat;

// Totals count from `zero`, which is the tally as it stood at their last reset.
inline Stat stat_of(tightfit_tally tally, tightfit_tally zero) {
  Stat stat;
  stat.current = tally.now;
  stat.peak = tally.peak;
  stat.allocated = tally.total - zero.total;
  stat.freed = (tally.total - tally.now) - (zero.total - zero.now);
  return stat;
}

// The peaks need not have come at once, so their sum is an upper bound.
inline void add(Stat& to, const Stat& more) {
  to.current += more.current;
  to.peak += more.peak;
  to.allocated += more.allocated;
  to.freed += more.freed;
}

// Of one device.
class Stats {
 public:
  // Adds them to `stats`, which are those of PyTorch's own allocator.
  void add_to(caching::DeviceStats& stats, DeviceIndex device) {
    constexpr size_t kAll = 0, kLarge = 2;
    auto zero = (std::lock_guard(mutex_), zero_);
    auto now = get<tightfit_figures>(tightfit_framework_get_figures, device);
    for (size_t size = 0; size < 3; ++size) {
      const auto &usage = now.usage[size], &before = zero.usage[size];
      add(stats.allocation[size], stat_of(usage.blocks, before.blocks));
      add(stats.active[size], stat_of(usage.blocks, before.blocks));
      add(stats.allocated_bytes[size], stat_of(usage.in_use, before.in_use));
      add(stats.active_bytes[size], stat_of(usage.in_use, before.in_use));
      add(stats.requested_bytes[size], stat_of(usage.requested, before.requested));
    }
    auto segments = stat_of(now.regions, zero.regions);
    int64_t pending = pool_stats(device).pending;
    for (size_t size : {kAll, kLarge}) {
      add(stats.reserved_bytes[size], stat_of(now.reserved, zero.reserved));
      add(stats.segment[size], segments);
      auto& active = stats.active_bytes[size];
      active.current += pending;
      active.peak = std::max(active.peak, active.current);
    }
    stats.num_device_alloc += segments.allocated;
    stats.num_device_free += segments.freed;
    stats.num_alloc_retries += now.retries - zero.retries;
    stats.num_sync_all_streams = now.barriers - zero.barriers;
    stats.num_ooms = failures_;
  }

  void count_failure() { failures_ += 1; }

  void reset_totals(DeviceIndex device) {
    auto now = get<tightfit_figures>(tightfit_framework_get_figures, device);
    std::lock_guard lock(mutex_);
    zero_ = now;
    failures_ = 0;
  }

 private:
  std::mutex mutex_;
  tightfit_figures zero_{};
  std::atomic<int64_t> failures_{0};
};

}  // namespace tightfit
