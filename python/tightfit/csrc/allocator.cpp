// PyTorch's CUDA allocator, served by tightfit. It translates calls and keeps PyTorch's figures;
// where memory goes is decided behind the C ABI. `tightfit.torch.install` builds and loads it.

#include <c10/core/Event.h>
#include <pthread.h>

#include <cstdio>

#include "backend.h"
#include "segments.h"

namespace tightfit {
namespace {

void release(void* address) noexcept;

constexpr const char* kIpc = "CUDA IPC (sending CUDA tensors to another process)";
constexpr const char* kCheckpoints =
    "pool checkpoints, which torch.compile's CUDA graphs (mode=\"reduce-overhead\" and "
    "\"max-autotune\") need";

tightfit_stats pool_stats(DeviceIndex device) {
  tightfit_stats stats;
  call(tightfit_get_stats, device, &stats);
  return stats;
}

class Allocator final : public Interface {
 public:
  std::string name() override { return backend_.name_for(__builtin_return_address(0)); }
  bool initialized() override { return device_count_ > 0; }

  void init(int device_count) override {
    if (device_count_.exchange(device_count) > 0) return;
    Backend::announce();
    fractions_.fill(configured_fraction());
  }

  // Allocation.

  c10::DataPtr allocate(size_t size) override {
    auto stream = c10::cuda::getCurrentCUDAStream();
    void* address = allocate_on(stream, size);
    return {address, address, release, stream.device()};
  }

  void* raw_alloc(size_t size) override {
    return allocate_on(c10::cuda::getCurrentCUDAStream(), size);
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t handle) override {
    auto stream = c10::cuda::getCurrentCUDAStream();
    if (stream.stream() != handle) {
      stream = c10::cuda::getStreamFromExternal(handle, stream.device_index());
    }
    return allocate_on(stream, size);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void raw_delete(void* address) override {
    if (!address) return;
    auto block = ledger_.remove(address);
    TORCH_CHECK(block, "tightfit: ", address, " is not a live allocation of PyTorch's");
    auto home = block->home.cuda;
    auto device = home.device_index();
    if (history_.is_enabled()) {
      auto context = history_.gather(RecordContext::ALL);
      for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
        history_.record(action, device, uintptr_t(address), block->requested, home, block->pool,
                        context ? context : block->context);
      }
    }
    // A graph's output is used where the graph is replayed, and not on the stream that captured it.
    if (block->pool != kNoPool && !ledger_.is_routing(device)) {
      block->users.push_back(ledger_.open(c10::cuda::getCurrentCUDAStream(device)));
    }
    for (const auto& user : block->users) {
      if (user.cuda.device_index() == device) {
        call(tightfit_mark_use, user.open.get(), uint64_t(address));
      } else {
        // A pool knows only the streams of its own device.
        c10::Event used(c10::kCUDA);
        used.record(user.cuda);
        used.block(home);
      }
    }
    call(tightfit_free, device, uint64_t(address));
    profile(address, -int64_t(block->size()), device);
  }

  void recordStream(const c10::DataPtr& pointer, CUDAStream stream) override {
    if (pointer.get() && pointer.get_deleter() == release) {
      ledger_.add_user(pointer.get(), ledger_.open(stream));
    }
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    auto block = ledger_.find(address);
    TORCH_CHECK(block, "tightfit: ", address, " is not a live allocation of PyTorch's");
    if (size) *size = block->size();
    return address;
  }

  // The pool as a whole.

  void emptyCache(MempoolId_t pool) override {
    // A private pool asks this as it ends. Its memory rejoins the rest by itself.
    if (pool != kNoPool) return;
    for (DeviceIndex device = 0; device < device_count_; ++device) {
      if (pool_stats(device).reserved == 0) continue;
      // cudaFree waits for the device, and programs that omit a record_stream get by on that.
      if (!ledger_.is_routing(device)) {
        c10::cuda::CUDAGuard guard(device);
        C10_CUDA_CHECK(cudaDeviceSynchronize());
      }
      call(tightfit_trim, device);
    }
  }

  // cuDNN takes this as the largest workspace worth trying.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    auto stats = pool_stats(device);
    uint64_t most = stats.reserved + getMemoryInfo(device).first;
    if (stats.limit > 0) most = std::min(most, stats.limit);
    *largest = std::max<uint64_t>(*largest, most - std::min(most, stats.in_use + stats.pending));
  }

  double getMemoryFraction(DeviceIndex device) override { return fractions_.at(device); }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    call(tightfit_set_fraction, device, fraction);
    fractions_.at(device) = fraction;
  }

  bool isEnabled() const override { return true; }

  void enable(bool value) override {
    if (!value) refuse("caching_allocator_enable(False); TIGHTFIT=allocator=cuda-malloc is like it");
  }

  // Private pools.

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> source) override {
    if (source) refuse("a MemPool with an allocator of its own");
    ledger_.retain_pool(device, id);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                           std::function<bool(cudaStream_t)> filter) override {
    ledger_.begin_route(device, id, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    ledger_.end_route(device, id);
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    if (!is_forked_) ledger_.release_pool(device, id);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    return ledger_.pool_users(device, id);
  }

  void setUseOnOOM(DeviceIndex, MempoolId_t, bool use_on_oom) override {
    if (use_on_oom) refuse("MemPool(use_on_oom=True)");
  }

  void setNoSplit(DeviceIndex, MempoolId_t) override { refuse("MemPool(no_split=True)"); }

  bool checkPoolLiveAllocations(DeviceIndex, MempoolId_t,
                                const std::unordered_set<void*>&) override {
    refuse(kCheckpoints);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) override {
    refuse(kCheckpoints);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex, std::shared_ptr<caching::AllocatorState>) override {
    refuse(kCheckpoints);
  }

  // Figures and history.

  caching::DeviceStats getDeviceStats(DeviceIndex device) override {
    auto pool = pool_stats(device);
    auto stats = ledger_.with_stats(device, [](const auto& own) { return own; });
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    stats.max_split_size = -1;
    // The ledger holds the totals as they were at the last reset.
    auto& [all, small, large] = stats.reserved_bytes;
    all.current = pool.reserved;
    all.peak = pool.peak_reserved;
    all.allocated = pool.total_reserved - all.allocated;
    all.freed = pool.total_reserved - pool.reserved - all.freed;
    large = all;
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    auto pool = pool_stats(device);
    ledger_.with_stats(device, [&](auto& stats) {
      for_each_own(stats, [](auto& stat) { stat.reset_accumulated(); });
      stats.num_ooms = 0;
      stats.reserved_bytes[0].allocated = pool.total_reserved;
      stats.reserved_bytes[0].freed = pool.total_reserved - pool.reserved;
    });
  }

  void resetPeakStats(DeviceIndex device) override {
    call(tightfit_reset_peaks, device);
    ledger_.with_stats(device, [](auto& stats) {
      for_each_own(stats, [](auto& stat) { stat.reset_peak(); });
    });
  }

  caching::SnapshotInfo snapshot(MempoolId_t pool, bool include_traces) override {
    caching::SnapshotInfo info{};
    info.config_metadata.max_split_size = SIZE_MAX;
    // An entry for each power of two from 1 MiB. No size is rounded to a division of one.
    info.config_metadata.roundup_power2_divisions.assign(16, 0);
    for (DeviceIndex device = 0; device < device_count_; ++device) {
      for (auto& segment : segments_of(ledger_, device)) {
        if (pool != kNoPool && pool != segment.owner_private_pool_id) continue;
        info.segments.push_back(std::move(segment));
      }
      history_.record(TraceEntry::SNAPSHOT, device, 0, pool_stats(device).in_use, nullptr, pool, {});
    }
    info.device_traces.resize(device_count_);
    if (include_traces) history_.copy_to(info);
    return info;
  }

  bool isHistoryEnabled() override { return history_.is_enabled(); }

  void recordHistory(bool enabled, caching::CreateContextFn recorder, size_t capacity,
                     RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    history_.configure(enabled, recorder, capacity, when, clear, skipped);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& pairs) override {
    history_.annotate(pairs);
  }

  void pushCompileContext(std::string& text) override { History::compile_contexts.push_back(text); }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  bool supportsUserMetadata() override { return true; }
  void setUserMetadata(const std::string& text) override { History::user_metadata = text; }
  std::string getUserMetadata() override { return History::user_metadata; }

  void annotateMemory(const void* address, const std::string& text) override {
    auto block = ledger_.find(const_cast<void*>(address));
    TORCH_CHECK(block, "tightfit: ", address, " is not a live allocation of PyTorch's");
    if (!kAnnotate) return;
    auto home = block->home.cuda;
    history_.record(*kAnnotate, home.device_index(), uintptr_t(address), block->requested, home,
                    block->pool, history_.gather(RecordContext::ALLOC), text);
  }

  Context getContextForPointer(const void* address) override {
    auto block = ledger_.find(const_cast<void*>(address));
    return block ? block->context : nullptr;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
    refuse("allocator trace trackers, which NCCL's registration of tensors needs");
  }

  // Other devices and processes.

  void enablePeerAccess(DeviceIndex reader, DeviceIndex owner) override {
    call(tightfit_allow_peer, owner, reader);
  }

  // Without peer access, only the call for peers can copy mapped memory between devices.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool are_peers) override {
    return are_peers || to_device == from_device
               ? cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    auto stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream));
  }

  caching::ShareableHandle shareIpcHandle(void*) override { refuse(kIpc); }
  std::shared_ptr<void> getIpcDevPtr(std::string) override { refuse(kIpc); }

  // A child that inherits blocks cannot use CUDA, and must touch no lock: the thread that held it is
  // not there. One that inherits none may start CUDA, and is then like any other process.
  void enter_child() { is_forked_ = ledger_.was_used(); }
  bool is_forked() const { return is_forked_; }

 private:
  template <typename Visit>
  static void for_each_own(caching::DeviceStats& stats, Visit visit) {
    for (auto* array : {&stats.allocation, &stats.allocated_bytes, &stats.requested_bytes}) {
      std::for_each(array->begin(), array->end(), visit);
    }
  }

  void* allocate_on(CUDAStream stream, size_t size) {
    if (size == 0) return nullptr;
    auto device = stream.device_index();
    std::call_once(limited_.at(device), [&] {
      if (fractions_[device] < 1) setMemoryFraction(fractions_[device], device);
    });
    auto pool = ledger_.route(stream);
    Block block{size, ledger_.open(stream), pool.id, history_.gather(RecordContext::STATE), {}};
    uint64_t start = 0;
    tightfit_error error;
    auto status = tightfit_allocate(block.home.open.get(), pool.open.get(), size, &start, &error);
    if (status == TIGHTFIT_OUT_OF_MEMORY) out_of_memory(block, error.message);
    TORCH_CHECK(status == TIGHTFIT_OK, "tightfit: ", error.message);

    history_.record(TraceEntry::ALLOC, device, start, size, stream, pool.id, block.context);
    auto address = reinterpret_cast<void*>(start);
    auto rounded = block.size();
    ledger_.add(address, std::move(block));
    profile(address, rounded, device);
    return address;
  }

  [[noreturn]] void out_of_memory(const Block& block, const char* why) {
    auto stream = block.home.cuda;
    auto device = stream.device_index();
    auto pool = pool_stats(device);
    size_t free = getMemoryInfo(device).first;
    ledger_.with_stats(device, [](auto& stats) { stats.num_ooms += 1; });
    history_.record(TraceEntry::OOM, device, free, block.requested, stream, block.pool,
                    block.context);
    c10::reportOutOfMemoryToProfiler(block.requested, pool.in_use, pool.reserved, stream.device());
    auto observers = (std::lock_guard(observers_mutex_), observers_);
    for (const auto& observer : observers) observer(device, block.requested, pool.limit, free);
    // Libraries that retry with a smaller batch look for the first sentence.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. tightfit on GPU ", int(device), ": ", why));
  }

  void profile(void* address, int64_t change, DeviceIndex device) {
    if (!c10::memoryProfilingEnabled()) return;
    auto stats = getDeviceStats(device);
    c10::reportMemoryUsageToProfiler(address, change, stats.allocated_bytes[0].current,
                                     stats.reserved_bytes[0].current, {c10::kCUDA, device});
  }

  Backend backend_;
  Ledger ledger_;
  History history_;
  bool is_forked_ = false;
  std::atomic<int> device_count_{0};
  std::array<double, C10_COMPILE_TIME_MAX_GPUS> fractions_{};
  std::array<std::once_flag, C10_COMPILE_TIME_MAX_GPUS> limited_;
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

// Never destroyed, since static destructors may still free tensors.
Allocator* instance = nullptr;

// It runs in destructors. A block that cannot be freed is left alone, which is safe.
void release(void* address) noexcept {
  try {
    if (!instance->is_forked()) instance->raw_delete(address);
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "%s; the block at %p is not reused\n", error.what_without_backtrace(),
                 address);
  }
}

}  // namespace
}  // namespace tightfit

// Returns 0, or 1 if PyTorch's allocator has started already.
extern "C" __attribute__((visibility("default"))) int tightfit_torch_install() noexcept {
  using namespace tightfit;
  if (instance) return 0;
  if (caching::get()->initialized()) return 1;
  instance = new Allocator;
  pthread_atfork(nullptr, nullptr, [] { instance->enter_child(); });
  caching::allocator.store(instance);
  // The lowest priority that displaces PyTorch's own, which differs by version.
  for (uint8_t priority = 0; c10::GetAllocator(c10::kCUDA) != instance; ++priority) {
    c10::SetAllocator(c10::kCUDA, instance, priority);
  }
  return 0;
}
