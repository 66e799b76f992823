// Private pools: graphs, checkpoints and the options of MemPool.

#pragma once

#include "support.h"

namespace {

DataPtr allocate_in(c10::cuda::MempoolId_t pool, size_t size) {
  caching::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
  auto end = c10::make_scope_exit([&] {
    caching::endAllocateToPool(0, pool);
    caching::releasePool(0, pool);
  });
  return allocate(size);
}

void use_on_oom(c10::cuda::MempoolId_t pool) {
#if TIGHTFIT_TORCH >= 211
  caching::setUseOnOOM(0, pool, true);
#else
  caching::setUseOnOOM(0, pool);
#endif
}

void restore_and_check(c10::cuda::MempoolId_t pool) {
  auto first = allocate_in(pool, 3 * kMiB), second = allocate_in(pool, 1000);
  std::unordered_set<void*> then{first.get(), second.get()};
  auto checkpoint = caching::getCheckpointState(0, pool);
  auto stale = allocate_in(pool, 2 * kMiB);
  first.clear();
  EXPECT(!caching::checkPoolLiveAllocations(0, pool, then));
  EXPECT(caching::checkPoolLiveAllocations(0, pool, {second.get(), stale.get()}));

  auto delta = caching::setCheckpointPoolState(0, checkpoint);
  std::unordered_set<void*> freed(delta.ptrs_freed.begin(), delta.ptrs_freed.end());
  EXPECT((freed == std::unordered_set<void*>{second.release_context(), stale.release_context()}));
  EXPECT(caching::checkPoolLiveAllocations(0, pool, then) && delta.dataptrs_allocd.size() == 2);
  for (const auto& block : delta.dataptrs_allocd) {
    EXPECT(then.count(block.get()) && block.get_deleter() == caching::get()->raw_deleter());
  }
  EXPECT(allocated() >= int64_t(3 * kMiB + 1024) && !then.count(allocate_in(pool, 3 * kMiB).get()));
  delta.dataptrs_allocd.clear();
  EXPECT(allocated() == 0);
}

}  // namespace

CASE(a_private_pool_keeps_its_memory_until_it_is_released) {
  start();
  caching::createOrIncrefPool(0, kPool);
  caching::beginAllocateToPool(0, kPool, [](cudaStream_t) { return true; });
  auto inside = allocate(8 * kMiB);
  caching::endAllocateToPool(0, kPool);
  EXPECT(caching::getPoolUseCount(0, kPool) == 2);
  caching::releasePool(0, kPool);
  auto segments = caching::snapshot(kPool).segments;
  EXPECT(segments.size() == 1 && segments[0].allocated_size == 8 * kMiB);

  void* address = inside.get();
  inside.clear();
  caching::emptyCache();
  EXPECT(reserved() >= int64_t(8 * kMiB) && allocate(8 * kMiB).get() != address);
  caching::releasePool(0, kPool);
  caching::emptyCache();
  EXPECT(reserved() == 0);
}

CASE(a_graph_replays_into_its_pool) {
  start();
  auto stream = c10::cuda::getStreamFromPool();
  CUDAStreamGuard guard(stream);
  cudaGraph_t graph;
  cudaGraphExec_t runnable;
  caching::beginAllocateToPool(0, kPool, [=](cudaStream_t asked) { return asked == stream; });
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  fill(allocate(4 * kMiB), 4 * kMiB, 1);
  auto output = allocate(kMiB);
  fill(output, kMiB, 2);
#if TIGHTFIT_TORCH >= 216
  EXPECT(caching::get()->isCaptureContext(0));
#endif
  C10_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
  caching::endAllocateToPool(0, kPool);
  C10_CUDA_CHECK(cudaGraphInstantiate(&runnable, graph, 0));
  caching::emptyCache();
  auto bystander = allocate(4 * kMiB);
  fill(bystander, 4 * kMiB, 3);
  C10_CUDA_CHECK(cudaGraphLaunch(runnable, stream));
  EXPECT(holds(output, kMiB, 2) && holds(bystander, 4 * kMiB, 3));
}

CASE(a_checkpoint_takes_a_pool_back) {
  start();
  record_history();
  EXPECT(throws<c10::Error>("could not find", [] { caching::getCheckpointState(0, kPool); }));
  caching::createOrIncrefPool(0, kPool);
  restore_and_check(kPool);
}

CASE(a_thousand_pools_leave_nothing_reserved) {
  start();
  for (unsigned long long number = 1; number <= 1000; ++number) {
    caching::createOrIncrefPool(0, {0, number});
    fill(allocate_in({0, number}, number * 20'000), number * 20'000, 1);
    caching::releasePool(0, {0, number});
    caching::emptyCache({0, number});
    EXPECT(reserved() == 0);
  }
}

CASE(a_pool_may_be_the_last_resort) {
  start();
  caching::createOrIncrefPool(0, kPool);
  void* address = allocate_in(kPool, 40 * kMiB).get();
  EXPECT(throws<c10::OutOfMemoryError>("out of memory", [] { allocate(40 * kMiB); }));
  use_on_oom(kPool);
  EXPECT(allocate(40 * kMiB).get() == address && allocate(kMiB).get() != address);
}

// PyTorch's own allocator serves this one, as it does a pool with an allocator.
#if TIGHTFIT_TORCH >= 210
CASE(a_pool_may_keep_its_segments_whole) {
  start();
  caching::createOrIncrefPool(0, kPool);
  caching::setNoSplit(0, kPool);
  restore_and_check(kPool);
  static std::vector<TraceEntry> heard;
  caching::attachAllocatorTraceTracker([](const TraceEntry& entry) { heard.push_back(entry); });
  auto first = allocate_in(kPool, 24 * kMiB), second = allocate_in(kPool, 4 * kMiB);
  caching::recordStream(first, c10::cuda::getCurrentCUDAStream());
  auto segments = caching::snapshot(kPool).segments;
  EXPECT(segments.size() >= 2 && first.get_deleter() == caching::get()->raw_deleter());
  for (const auto& segment : segments) EXPECT(segment.blocks.size() == 1);
  EXPECT(heard.at(0).action_ == TraceEntry::SEGMENT_ALLOC && heard[0].mempool_ == kPool);

  // As the last resort it serves a request that tightfit's limit leaves no room for.
  auto all = allocate(64 * kMiB);
  void* address = first.get();
  first.clear();
  use_on_oom(kPool);
  EXPECT(allocate(24 * kMiB).get() == address);
}

CASE(the_fraction_counts_such_a_pool_too) {
  start();
  size_t free, total;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  caching::setMemoryFraction(61.0 * kMiB / total, 0);
  caching::createOrIncrefPool(0, kPool);
  caching::setNoSplit(0, kPool);
  auto ours = allocate(20 * kMiB), theirs = allocate_in(kPool, 30 * kMiB);
  EXPECT(throws<c10::OutOfMemoryError>("has a total capacity of", [] { allocate(20 * kMiB); }));
  EXPECT(throws<c10::OutOfMemoryError>("out of memory", [] { allocate_in(kPool, 20 * kMiB); }));
  theirs.clear();
  caching::releasePool(0, kPool);
  EXPECT(allocate(40 * kMiB).get());
}
#endif
