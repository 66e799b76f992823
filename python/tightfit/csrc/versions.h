// All that differs between versions of PyTorch. The other files are written as if for the newest.
// TIGHTFIT_TORCH is the version, such as 208 for 2.8.

#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <optional>

namespace tightfit {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using c10::cuda::MempoolId_t;
using caching::CUDAAllocator;
using caching::RecordContext;
using caching::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;

constexpr MempoolId_t kNoPool{0, 0};

struct Memory {
  size_t free, total;
};

inline Memory memory_of(DeviceIndex device) {
  c10::cuda::CUDAGuard guard(device);
  Memory memory{};
  C10_CUDA_CHECK(cudaMemGetInfo(&memory.free, &memory.total));
  return memory;
}

[[noreturn]] inline void refuse(const char* feature) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("tightfit does not support ", feature,
                           ". Turn that off, or run with PyTorch's own allocator."));
}

#if TIGHTFIT_TORCH >= 210
inline double configured_fraction() {
  return caching::CUDAAllocatorConfig::per_process_memory_fraction();
}
inline void set_metadata(TraceEntry& entry, const std::string& text) { entry.user_metadata_ = text; }
inline void no_split_in(CUDAAllocator& in, DeviceIndex device, MempoolId_t id) {
  in.setNoSplit(device, id);
}
// Those of blocks, of their bytes, of regions, and of reserved bytes.
inline auto host_stats_of(at::HostStats& all) {
  return std::tie(all.active_requests, all.active_bytes, all.allocations, all.allocated_bytes);
}
#else
inline double configured_fraction() { return 1; }
inline void set_metadata(TraceEntry&, const std::string&) {}
inline void no_split_in(CUDAAllocator&, DeviceIndex, MempoolId_t) {}
inline auto host_stats_of(at::HostStats& all) {
  return std::tie(all.allocation, all.allocated_bytes, all.segment, all.reserved_bytes);
}
#endif

#if TIGHTFIT_TORCH >= 211
using c10::CachingDeviceAllocator::AnnotationEntry;
inline unsigned action_bit(const std::string& name) {
  return 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(name);
}
inline auto snapshot_of(CUDAAllocator& of, MempoolId_t pool, bool include_traces) {
  return of.snapshot(pool, include_traces);
}
inline void create_pool_in(CUDAAllocator& in, DeviceIndex device, MempoolId_t id,
                           std::shared_ptr<CUDAAllocator> source) {
  in.createOrIncrefPool(device, id, std::move(source));
}
inline void use_on_oom_in(CUDAAllocator& in, DeviceIndex device, MempoolId_t id, bool value) {
  in.setUseOnOOM(device, id, value);
}
template <typename... Settings>
void record_history_in(CUDAAllocator& in, const Settings&... settings) {
  in.recordHistory(settings...);
}
#else
using caching::AnnotationEntry;
inline unsigned action_bit(const std::string&) { return 0; }
inline auto snapshot_of(CUDAAllocator& of, MempoolId_t pool, bool) { return of.snapshot(pool); }
inline void create_pool_in(CUDAAllocator& in, DeviceIndex device, MempoolId_t id,
                           std::shared_ptr<CUDAAllocator> source) {
  in.createOrIncrefPool(device, id, source.get());
}
inline void use_on_oom_in(CUDAAllocator& in, DeviceIndex device, MempoolId_t id, bool) {
  in.setUseOnOOM(device, id);
}
inline void record_history_in(CUDAAllocator& in, bool enabled, caching::CreateContextFn recorder,
                              size_t capacity, RecordContext when, bool clear,
                              const std::vector<std::string>&) {
  in.recordHistory(enabled, recorder, capacity, when, clear);
}
#endif

#if TIGHTFIT_TORCH >= 213
inline void mark_capture_in(CUDAAllocator* in, DeviceIndex device, bool begins) {
  if (in) begins ? in->markCaptureBegin(device) : in->markCaptureEnd(device);
}
#else
inline void mark_capture_in(CUDAAllocator*, DeviceIndex, bool) {}
#endif

#if TIGHTFIT_TORCH >= 214
constexpr std::optional<TraceEntry::Action> kAnnotate = TraceEntry::ANNOTATE;
inline void annotate_in(CUDAAllocator& in, const void* block, const std::string& text) {
  in.annotateMemory(block, text);
}
#else
constexpr std::optional<TraceEntry::Action> kAnnotate;
inline void annotate_in(CUDAAllocator&, const void*, const std::string&) {}
#endif

// Declares the methods that an older version lacks, forwards its signatures to the newest, and
// answers the methods whose types only later versions have.
//
// Some defaults are right as they are. `isCaptureContext` asks the driver, and without
// `allocation_stream_info` a lazy clone is copied at once.
class Interface : public caching::CUDAAllocator {
 public:
#if TIGHTFIT_TORCH >= 210
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override {
    refuse("getExpandableSegmentSizes");
  }
#else
  virtual void setNoSplit(DeviceIndex, MempoolId_t) = 0;
  virtual void setUserMetadata(const std::string&) = 0;
  virtual std::string getUserMetadata() = 0;
#endif

#if TIGHTFIT_TORCH < 211
  virtual caching::SnapshotInfo snapshot(MempoolId_t, bool include_traces) = 0;
  caching::SnapshotInfo snapshot(MempoolId_t pool) override { return snapshot(pool, true); }

  virtual void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) = 0;
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator* source) override {
    createOrIncrefPool(device, id, {std::shared_ptr<void>(), source});
  }

  virtual void setUseOnOOM(DeviceIndex, MempoolId_t, bool) = 0;
  void setUseOnOOM(DeviceIndex device, MempoolId_t id) override { setUseOnOOM(device, id, true); }

  virtual void recordHistory(bool, caching::CreateContextFn, size_t, RecordContext, bool,
                             const std::vector<std::string>& skipped) = 0;
  void recordHistory(bool enabled, caching::CreateContextFn recorder, size_t capacity,
                     RecordContext when, bool clear) override {
    recordHistory(enabled, recorder, capacity, when, clear, {});
  }
#endif

#if TIGHTFIT_TORCH >= 212
  // Only `throw_on_cudamalloc_oom` rejects a request, and that tunes PyTorch's own allocator.
  void attachOomRejectionObserver(caching::OomRejectionObserver) override {}
#else
  virtual Context getContextForPointer(const void*) = 0;
#endif

#if TIGHTFIT_TORCH >= 213
  c10::DataPtr allocateWithAddress(size_t, void*) override {
    refuse("allocating at a given address");
  }
#else
  virtual void markCaptureBegin(DeviceIndex) = 0;
  virtual void markCaptureEnd(DeviceIndex) = 0;
#endif

#if TIGHTFIT_TORCH < 214
  virtual bool supportsUserMetadata() = 0;
  virtual void annotateMemory(const void*, const std::string&) = 0;
#endif

#if TIGHTFIT_TORCH >= 216
  void restoreExpandableSegment(DeviceIndex, cudaStream_t, MempoolId_t, bool, size_t, size_t, size_t,
                                caching::Expandable_Segments_Handle_Type,
                                const std::vector<std::pair<size_t, size_t>>&) override {
    refuse("restoring expandable segments at their addresses");
  }
#endif
};

// Passes on to PyTorch's own allocator of pinned memory what only later versions ask: all that is about
// its pools and its history.
class HostInterface : public at::HostAllocator {
 public:
  explicit HostInterface(at::HostAllocator* native) : native_(native) {}

#if TIGHTFIT_TORCH >= 211
  void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
    native_->begin_allocate_to_pool(id, std::move(filter));
    routes_ += 1;
  }
  void end_allocate_to_pool(MempoolId_t id) override {
    native_->end_allocate_to_pool(id);
    routes_ -= 1;
  }
  void release_pool(MempoolId_t id) override { native_->release_pool(id); }
#endif

#if TIGHTFIT_TORCH >= 214
  void record_history(bool enabled, caching::CreateContextFn recorder, size_t capacity,
                      RecordContext when, bool clear) override {
    native_->record_history(enabled, recorder, capacity, when, clear);
  }
  bool is_history_enabled() const override { return native_->is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return native_->get_segments(); }
  std::vector<TraceEntry> get_traces() override { return native_->get_traces(); }
  void record_external_register(void* start, size_t size) override {
    native_->record_external_register(start, size);
  }
  void record_external_unregister(void* start) override { native_->record_external_unregister(start); }
#endif

#if TIGHTFIT_TORCH >= 216
  void create_pool(MempoolId_t id) override { native_->create_pool(id); }
  void begin_allocate_current_thread_to_pool(MempoolId_t id) override {
    native_->begin_allocate_current_thread_to_pool(id);
    routes_ += 1;
  }
  void end_allocate_current_thread_to_pool(MempoolId_t id) override {
    native_->end_allocate_current_thread_to_pool(id);
    routes_ -= 1;
  }
  int get_pool_use_count(MempoolId_t id) override { return native_->get_pool_use_count(id); }
  bool retain_pool(MempoolId_t id) override { return native_->retain_pool(id); }
  bool is_host_mem_pool(MempoolId_t id) override { return native_->is_host_mem_pool(id); }
#endif

 protected:
  bool is_routing() const { return routes_ > 0; }

  at::HostAllocator* const native_;

 private:
  std::atomic<int> routes_{0};
};

}  // namespace tightfit
