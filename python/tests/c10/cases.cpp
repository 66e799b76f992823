// Drives the installed allocator as PyTorch does, through c10 alone. Each case has a process to
// itself, and returns its exit status. The other files are included, since c10's headers take most
// of the time to compile.

#include "pools.h"
#include "sharing.h"
#include "support.h"

namespace {

// There is room for one block, so the second takes the memory that `side` writes late.
void reuse_behind(CUDAStream side) {
  auto first = allocate(40 * kMiB);
  {
    CUDAStreamGuard guard(side);
    C10_CUDA_CHECK(cudaLaunchHostFunc(side, [](void*) { usleep(200'000); }, nullptr));
    fill(first, 40 * kMiB, 1);
  }
  caching::recordStream(first, side);
  first.clear();
  auto second = allocate(40 * kMiB);
  fill(second, 40 * kMiB, 2);
  EXPECT(holds(second, 40 * kMiB, 2));
}

}  // namespace

CASE(blocks_keep_their_bytes_and_are_freed) {
  start();
  EXPECT(caching::name() == "tightfit" && !allocate(0).get());
  const std::vector<size_t> sizes{1, 513, kMiB, 5 * kMiB + 1};
  std::vector<DataPtr> blocks;
  for (size_t i = 0; i < sizes.size(); ++i) {
    fill(blocks.emplace_back(allocate(sizes[i])), sizes[i], i + 1);
    EXPECT(uintptr_t(blocks[i].get()) % 512 == 0 && blocks[i].device().is_cuda());
  }
  for (size_t i = 0; i < sizes.size(); ++i) EXPECT(holds(blocks[i], sizes[i], i + 1));
  blocks.clear();
  caching::raw_delete(caching::raw_alloc(100));
  EXPECT(allocated() == 0);
}

CASE(a_recorded_stream_finishes_before_its_block_is_reused) {
  start();
  reuse_behind(c10::cuda::getStreamFromPool());
}

CASE(so_does_an_external_stream) {
  start();
  cudaStream_t external;
  C10_CUDA_CHECK(cudaStreamCreateWithPriority(&external, cudaStreamNonBlocking, 0));
  reuse_behind(c10::cuda::getStreamFromExternal(external, 0));
}

CASE(statistics_follow_blocks_and_empty_cache) {
  start();
  auto small = allocate(100), large = allocate(32 * kMiB);
  EXPECT(allocated() == 32 * kMiB + 512 && reserved() == 34 * kMiB);
  large.clear();
  auto stats = caching::getDeviceStats(0);
  EXPECT(stats.requested_bytes[0].peak == 32 * kMiB + 100 && stats.allocation[0].freed == 1);
  caching::emptyCache();
  caching::resetPeakStats(0);
  caching::resetAccumulatedStats(0);
  stats = caching::getDeviceStats(0);
  EXPECT(stats.allocated_bytes[0].peak == 512 && stats.reserved_bytes[0].peak == 2 * kMiB);
  EXPECT(stats.allocation[0].freed == 0 && caching::getMemoryFraction(0) == 1);
  EXPECT(stats.segment[0].current == 1 && stats.num_device_alloc == 0);
  allocate(2 * kMiB);
  caching::emptyCache();
  stats = caching::getDeviceStats(0);
  EXPECT(stats.segment[0].peak == 2 && stats.num_device_alloc == 1 && stats.num_device_free == 1);
  EXPECT(stats.allocation[1].current == 1 && stats.allocated_bytes[2].freed == 2 * kMiB);
}

CASE(a_fraction_of_zero_serves_nothing_and_none_lifts_the_limit) {
  start();
  caching::setMemoryFraction(0, 0);
  EXPECT(throws<c10::OutOfMemoryError>("Tried to allocate 1 bytes.", [] { allocate(1); }));
  EXPECT(throws<c10::Error>("1.5", [] { caching::setMemoryFraction(1.5, 0); }));
  caching::setMemoryFraction(1, 0);
  EXPECT(allocate(64 * kMiB).get());
  EXPECT(throws<c10::OutOfMemoryError>("can never fit", [] { allocate(65 * kMiB); }));
  EXPECT(throws<c10::OutOfMemoryError>("allocate more than 1EB", [] { allocate(1ul << 62); }));
}

CASE(caching_can_be_turned_off_and_on) {
  start();
  auto cached = allocate(100);
  caching::enable(false);
  auto uncached = allocate(100 * kMiB);
  caching::recordStream(uncached, c10::cuda::getStreamFromPool());
  EXPECT(!caching::isEnabled() && uncached.get() && allocated() == 512);
  cached.clear();
  caching::enable(true);
  void* address = uncached.get();
  uncached.clear();
  EXPECT(allocate(100).get() && caching::getDeviceStats(0).allocation[0].allocated == 2);
  EXPECT(throws<c10::Error>("invalid device pointer", [&] { caching::raw_delete(address); }));
}

CASE(so_can_a_variable) {
  setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", 1);
  start();
  for (int i = 0; i < 2; ++i) caching::raw_delete(caching::raw_alloc(100 * kMiB));
  EXPECT(allocate(100).get() && caching::getDeviceStats(0).reserved_bytes[0].peak == 0);
}

CASE(running_out_throws_pytorchs_error_and_is_survived) {
  start();
  static int observed = 0;
  caching::attachOutOfMemoryObserver([](auto...) { observed += 1; });
  auto kept = allocate(40 * kMiB);
  EXPECT(throws<c10::OutOfMemoryError>("CUDA out of memory.", [] { allocate(40 * kMiB); }));
  EXPECT(observed == 1 && caching::getDeviceStats(0).num_ooms == 1);
  kept.clear();
  EXPECT(allocate(40 * kMiB).get());
}

CASE(a_snapshot_has_segments_and_history) {
  start();
  record_history();
  auto kept = allocate(1000);
  allocate(3000);
  auto snapshot = caching::snapshot();
  size_t total = 0, requested = 0;
  for (const auto& segment : snapshot.segments) {
    for (const auto& block : segment.blocks) {
      total += block.size;
      if (block.allocated && block.context_when_allocated) requested += block.requested_size;
    }
  }
  EXPECT(int64_t(total) == reserved() && requested == 1000);
  std::vector<TraceEntry::Action> actions;
  for (const auto& entry : snapshot.device_traces.at(0)) actions.push_back(entry.action_);
  std::vector expected{TraceEntry::SEGMENT_MAP, TraceEntry::ALLOC, TraceEntry::ALLOC,
                       TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED};
  EXPECT(actions == expected && snapshot.device_traces[0][1].addr_ == uintptr_t(kept.get()));
  EXPECT(caching::snapshot().device_traces.at(0).back().action_ == TraceEntry::SNAPSHOT);
}

CASE(segments_come_and_go_with_a_stack) {
  start();
  record_history();
  allocate(1000);
  caching::emptyCache();
  auto trace = caching::snapshot().device_traces.at(0);
  EXPECT(trace.front().action_ == TraceEntry::SEGMENT_MAP && trace.front().context_);
  EXPECT(trace.back().action_ == TraceEntry::SEGMENT_UNMAP && trace.back().context_);
}

#if TIGHTFIT_TORCH >= 210
CASE(methods_that_differ_by_version_answer_or_refuse) {
  start();
  record_history();
  auto& allocator = *caching::get();
  auto refuses = [](auto body) { return throws<c10::NotImplementedError>("tightfit does not", body); };
  auto block = allocate(100);
  EXPECT(refuses([&] { allocator.getExpandableSegmentSizes(0); }));
  allocator.setUserMetadata("step 1");
  allocate(1);
  EXPECT(allocator.snapshot().device_traces[0].at(2).user_metadata_ == "step 1");
#if TIGHTFIT_TORCH >= 212
  allocator.attachOomRejectionObserver([](auto...) {});
  EXPECT(allocator.getContextForPointer(block.get()) && !allocator.getContextForPointer(&block));
#endif
#if TIGHTFIT_TORCH >= 213
  EXPECT(refuses([&] { allocator.allocateWithAddress(100, block.get()); }));
#endif
#if TIGHTFIT_TORCH >= 214
  allocator.annotateMemory(block.get(), "weights");
  auto note = allocator.snapshot().device_traces[0].back();
  EXPECT(allocator.supportsUserMetadata() && note.action_ == TraceEntry::ANNOTATE);
  EXPECT(note.addr_ == uintptr_t(block.get()) && note.user_metadata_ == "weights");
#endif
#if TIGHTFIT_TORCH >= 216
  EXPECT(!allocator.isCaptureContext(0) && !allocator.allocation_stream_info(block.get()));
  EXPECT(refuses([&] { allocator.restoreExpandableSegment(0, {}, kPool, false, 0, 0, 0, {}, {}); }));
#endif
}
#endif

CASE(a_child_that_starts_cuda_itself_frees_its_blocks) {
  EXPECT(passes_in_child([] {
    start();
    for (int i = 0; i < 4; ++i) allocate(40 * kMiB);
    caching::createOrIncrefPool(0, kPool);
    caching::releasePool(0, kPool);
    EXPECT(allocated() == 0 && caching::getPoolUseCount(0, kPool) == 0);
  }));
}

CASE(a_child_forked_after_the_start_touches_no_lock) {
  start();
  auto inherited = allocate(kMiB);
  bool has_passed = false;
  // A filter runs under the allocator's lock, so the child inherits that held.
  caching::beginAllocateToPool(0, kPool, [&](cudaStream_t) {
    has_passed = passes_in_child([&] {
      inherited.clear();
      caching::releasePool(0, kPool);
    });
    return false;
  });
  allocate(1);
  caching::endAllocateToPool(0, kPool);
  EXPECT(has_passed);
}

// PyTorch parses its settings when one is first asked for.
CASE(settings_are_read_after_the_start) {
  start();
  EXPECT(caching::CUDAAllocatorConfig::pinned_num_register_threads() == 2);
  auto block = allocate(1);
  EXPECT(allocated() == 512 && caching::name() == "tightfit");
}

CASE(settings_are_read_before_the_start) {
  EXPECT(caching::CUDAAllocatorConfig::pinned_num_register_threads() == 2);
  settings_are_read_after_the_start_body();
}

CASE(settings_are_made_after_the_install) {
  setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:native,pinned_num_register_threads:2", 1);
  settings_are_read_after_the_start_body();
}
