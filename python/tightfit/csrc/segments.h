// The pool's layout in the form of PyTorch's memory snapshots.

#pragma once

#include "ledger.h"

namespace tightfit {

// A segment is a run of neighbouring extents of one pool. Together they hold all reserved memory
// but the guards in front of blocks, and the quarantine.
inline std::vector<caching::SegmentInfo> segments_of(Ledger& ledger, DeviceIndex device) {
  std::vector<tightfit_extent> extents;
  auto collect = [](void* list, const tightfit_extent* extent) noexcept {
    static_cast<decltype(extents)*>(list)->push_back(*extent);
  };
  call(tightfit_visit_extents, device, +collect, &extents);
  auto blocks = ledger.blocks_on(device);
  auto pools = ledger.pool_ids(device);

  std::vector<caching::SegmentInfo> segments;
  uint64_t end = 0;
  for (const auto& extent : extents) {
    auto pool = pools.count(extent.pool) ? pools.at(extent.pool) : kNoPool;
    if (extent.address != end || segments.back().owner_private_pool_id != pool) {
      auto& fresh = segments.emplace_back();
      fresh.device = device;
      fresh.address = extent.address;
      fresh.is_large = fresh.is_expandable = true;
      fresh.owner_private_pool_id = pool;
    }
    end = extent.address + extent.size;

    auto& segment = segments.back();
    auto& info = segment.blocks.emplace_back();
    info.size = extent.size;
    info.allocated = extent.state == TIGHTFIT_LIVE;
    info.active = extent.state != TIGHTFIT_FREE;
    // Blocks of CuPy's are not in the ledger.
    info.requested_size = info.active ? extent.size : 0;
    auto own = blocks.find(extent.address);
    if (info.allocated && own != blocks.end()) {
      info.requested_size = own->second.requested;
      info.context_when_allocated = own->second.context;
    }
    segment.total_size += info.size;
    segment.requested_size += info.requested_size;
    segment.allocated_size += info.allocated ? info.size : 0;
    segment.active_size += info.active ? info.size : 0;
  }
  return segments;
}

}  // namespace tightfit
