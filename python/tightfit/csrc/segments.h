// The pool's layout in the form of PyTorch's memory snapshots.

#pragma once

#include "history.h"
#include "pools.h"

namespace tightfit {

// A segment is a run of neighbouring extents of one pool, within one plain region if there are no
// pages. Together they hold all reserved memory but the guards in front of blocks, and the quarantine.
inline std::vector<caching::SegmentInfo> segments_of(DeviceIndex device, Pools& pools,
                                                     History& history) {
  std::vector<tightfit_extent> extents;
  check(tightfit_framework_visit_extents(device, append<tightfit_extent>, &extents));

  std::vector<caching::SegmentInfo> segments;
  uint64_t end = 0;
  for (const auto& extent : extents) {
    auto pool = pools.id_of(extent.pool);
    if (extent.address != end || extent.starts_region ||
        segments.back().owner_private_pool_id != pool) {
      auto& fresh = segments.emplace_back();
      fresh.device = device;
      fresh.address = extent.address;
      fresh.is_large = true;
      fresh.is_expandable = extent.is_paged;
      fresh.owner_private_pool_id = pool;
    }
    end = extent.address + extent.size;

    auto& segment = segments.back();
    auto& info = segment.blocks.emplace_back();
    info.size = extent.size;
    info.allocated = extent.state == TIGHTFIT_LIVE;
    info.active = extent.state != TIGHTFIT_FREE;
    info.requested_size = extent.state == TIGHTFIT_PENDING ? extent.size : extent.requested;
    if (info.allocated) {
      info.context_when_allocated = history.context_of(reinterpret_cast<void*>(extent.address));
    }
    segment.total_size += info.size;
    segment.requested_size += info.requested_size;
    segment.allocated_size += info.allocated ? info.size : 0;
    segment.active_size += info.active ? info.size : 0;
  }
  return segments;
}

// A snapshot shows moved pages where their block is, so the history moves them there and back.
inline void record_move(History& history, DeviceIndex device, void* block, bool is_back) {
  std::vector<tightfit_span> homes;
  if (history.is_enabled()) {
    check(tightfit_framework_visit_homes(device, block, append<tightfit_span>, &homes));
  }
  if (homes.empty()) return;
  tightfit_span view{uintptr_t(block), 0};
  for (auto home : homes) view.size += home.size;
  auto record = [&](TraceEntry::Action action, const std::vector<tightfit_span>& spans) {
    for (auto span : spans) history.record_quietly({action, device, span.address, span.size});
  };
  record(TraceEntry::SEGMENT_UNMAP, is_back ? std::vector{view} : homes);
  record(TraceEntry::SEGMENT_MAP, is_back ? homes : std::vector{view});
}

}  // namespace tightfit
