// Drives the installed allocator as PyTorch does, through c10 alone. Each case has a process to
// itself, and returns its exit status.

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

// No header declares it. libtorch_cuda calls it as it loads.
namespace c10::cuda::_internal {
C10_CUDA_API void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::cuda::CUDAStream;
using c10::cuda::CUDAStreamGuard;
using caching::TraceEntry;

constexpr size_t kMiB = 1 << 20;
constexpr c10::cuda::MempoolId_t kPool{0, 7};

#define EXPECT(condition) TORCH_CHECK(condition, "line ", __LINE__, ": expected ", #condition)

#define CASE(name)                                                        \
  void name##_body();                                                     \
  extern "C" __attribute__((visibility("default"))) int name() {          \
    return status_of(name##_body);                                        \
  }                                                                       \
  void name##_body()

int status_of(const std::function<void()>& body) {
  try {
    body();
    return 0;
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "%s\n", error.what_without_backtrace());
    return 1;
  }
}

template <typename Error>
bool throws(const char* words, const std::function<void()>& body) {
  try {
    body();
    return false;
  } catch (const Error& error) {
    return std::strstr(error.what_without_backtrace(), words);
  }
}

// A child that hangs is killed by its alarm.
bool passes_in_child(const std::function<void()>& body) {
  pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(status_of(body));
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

void start() {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  caching::init(c10::cuda::device_count_ensure_non_zero());
}

DataPtr allocate(size_t size) { return c10::GetAllocator(c10::kCUDA)->allocate(size); }
int64_t allocated() { return caching::getDeviceStats(0).allocated_bytes[0].current; }
int64_t reserved() { return caching::getDeviceStats(0).reserved_bytes[0].current; }

void fill(const DataPtr& block, size_t size, int byte) {
  C10_CUDA_CHECK(cudaMemsetAsync(block.get(), byte, size, c10::cuda::getCurrentCUDAStream()));
}

bool holds(const DataPtr& block, size_t size, char byte) {
  std::string bytes(size, ~byte);
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  C10_CUDA_CHECK(cudaMemcpy(bytes.data(), block.get(), size, cudaMemcpyDeviceToHost));
  return bytes.find_first_not_of(byte) == std::string::npos;
}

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

void record_history() {
  auto recorder = +[] { return std::make_shared<c10::GatheredContext>(); };
#if TIGHTFIT_TORCH >= 211
  caching::recordHistory(true, recorder, 100, caching::RecordContext::ALL, false, {});
#else
  caching::recordHistory(true, recorder, 100, caching::RecordContext::ALL, false);
#endif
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
  allocate(3 * kMiB);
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
  std::vector expected{TraceEntry::ALLOC, TraceEntry::ALLOC, TraceEntry::FREE_REQUESTED,
                       TraceEntry::FREE_COMPLETED, TraceEntry::SNAPSHOT};
  EXPECT(actions == expected && snapshot.device_traces[0][0].addr_ == uintptr_t(kept.get()));
}

CASE(methods_that_differ_by_version_answer_or_refuse) {
  start();
  record_history();
  auto& allocator = *caching::get();
  auto refuses = [](auto body) { return throws<c10::NotImplementedError>("tightfit does not", body); };
  auto block = allocate(100);
#if TIGHTFIT_TORCH >= 211
  EXPECT(refuses([&] { allocator.setUseOnOOM(0, kPool, true); }));
  EXPECT(refuses([&] { allocator.createOrIncrefPool(0, kPool, {&allocator, [](auto*) {}}); }));
#else
  EXPECT(refuses([&] { allocator.setUseOnOOM(0, kPool); }));
  EXPECT(refuses([&] { allocator.createOrIncrefPool(0, kPool, &allocator); }));
#endif
#if TIGHTFIT_TORCH >= 210
  EXPECT(refuses([&] { allocator.setNoSplit(0, kPool); }));
  allocator.setUserMetadata("step 1");
  allocate(1);
  EXPECT(allocator.snapshot().device_traces[0].at(1).user_metadata_ == "step 1");
#endif
#if TIGHTFIT_TORCH >= 212
  allocator.attachOomRejectionObserver([](auto...) {});
  EXPECT(allocator.getContextForPointer(block.get()) && !allocator.getContextForPointer(&block));
#endif
#if TIGHTFIT_TORCH >= 213
  EXPECT(refuses([&] { allocator.allocateWithAddress(100, block.get()); }));
#endif
#if TIGHTFIT_TORCH >= 214
  allocator.annotateMemory(block.get(), "weights");
  auto note = allocator.snapshot().device_traces[0].end()[-2];
  EXPECT(allocator.supportsUserMetadata() && note.action_ == TraceEntry::ANNOTATE);
  EXPECT(note.addr_ == uintptr_t(block.get()) && note.user_metadata_ == "weights");
#endif
#if TIGHTFIT_TORCH >= 216
  EXPECT(!allocator.isCaptureContext(0) && !allocator.allocation_stream_info(block.get()));
  EXPECT(refuses([&] { allocator.restoreExpandableSegment(0, {}, kPool, false, 0, 0, 0, {}, {}); }));
#endif
}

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
