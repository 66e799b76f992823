// All that differs between versions of PyTorch. The other files are written as if for the newest.
// TIGHTFIT_TORCH is the version, such as 208 for 2.8.

#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <optional>

namespace tightfit {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::MempoolId_t;
using caching::RecordContext;
using caching::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;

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
#else
inline double configured_fraction() { return 1; }
inline void set_metadata(TraceEntry&, const std::string&) {}
#endif

#if TIGHTFIT_TORCH >= 211
using c10::CachingDeviceAllocator::AnnotationEntry;
inline unsigned action_bit(const std::string& name) {
  return 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(name);
}
#else
using caching::AnnotationEntry;
inline unsigned action_bit(const std::string&) { return 0; }
#endif

#if TIGHTFIT_TORCH >= 214
constexpr std::optional<TraceEntry::Action> kAnnotate = TraceEntry::ANNOTATE;
#else
constexpr std::optional<TraceEntry::Action> kAnnotate;
#endif

// Declares the methods that an older version lacks, forwards its signatures to the newest, and
// answers the methods whose types only later versions have.
//
// Some defaults are right as they are. `isCaptureContext` asks the driver, so `markCaptureBegin` and
// `markCaptureEnd` have nothing to count. Without `allocation_stream_info`, a lazy clone is copied
// at once.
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

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) {
    c10::cuda::CUDAGuard guard(device);
    size_t free = 0, total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    return {free, total};
  }
#endif

#if TIGHTFIT_TORCH < 211
  virtual caching::SnapshotInfo snapshot(MempoolId_t, bool include_traces) = 0;
  caching::SnapshotInfo snapshot(MempoolId_t pool) override { return snapshot(pool, true); }

  virtual void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) = 0;
  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator* source) override {
    createOrIncrefPool(device, id, {source, [](CUDAAllocator*) {}});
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

}  // namespace tightfit
