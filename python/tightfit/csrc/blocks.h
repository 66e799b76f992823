// The way of a request to tightfit, to PyTorch's own allocator or to the driver, and of its free back.
// On the way, whoever listens is told.
//
// PyTorch's own allocator serves the pools whose point is its own segments: a MemPool with an
// allocator, or with no_split. It knows of every pool and route, so that it picks the same one.

#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/ScopeExit.h>

#include "fraction.h"
#include "segments.h"
#include "stats.h"
#include "streams.h"
#include "uncached.h"

namespace tightfit {

struct Device {
  Pools pools;
  Stats stats;
  Fraction fraction;
  std::once_flag start;
  std::atomic<bool> has_started{false};
};

class Blocks {
 public:
  // Null if PyTorch was set to cudaMallocAsync.
  caching::CUDAAllocator* const native = caching::name() == "native" ? caching::get() : nullptr;
  std::atomic<bool> is_caching{true};
  static inline History& history = *new History;
  Streams streams;
  PerDevice<Device> devices;

  C10_ALWAYS_INLINE void* allocate(CUDAStream stream, size_t size) {
    if (size == 0) return nullptr;
    auto* open = streams.known(stream);
    auto& device = devices[stream.device_index()];
    void* block = nullptr;
    if (C10_LIKELY(open && device.has_started.load(std::memory_order_acquire) &&
                   !device.pools.is_routing() && is_caching.load(std::memory_order_relaxed) &&
                   !is_watched())) {
      auto status = tightfit_framework_allocate(open, nullptr, size, &block);
      if (C10_LIKELY(status == TIGHTFIT_OK)) return block;
      return allocate_slowly(stream, size, status);
    }
    return allocate_slowly(stream, size, std::nullopt);
  }

  C10_ALWAYS_INLINE void free(void* block) {
    if (block) C10_UNLIKELY(is_watched()) ? free_watched(block) : free_quietly(block);
  }

  void record_stream(void* block, c10::Device device, CUDAStream stream) {
    auto record = [&](auto* open) { return tightfit_framework_record_stream(open, block); };
    if (check_if_ours(streams.with(stream, record)) || uncached_.holds(block)) return;
    c10::DataPtr theirs(block, block, native_owner(block).raw_deleter(), device);
    auto disown = c10::make_scope_exit([&] { theirs.release_context(); });
    native->recordStream(theirs, stream);
  }

  // For a block that is not tightfit's.
  caching::CUDAAllocator& native_owner(const void* block) {
    TORCH_CHECK(has_native_blocks_, "tightfit: invalid device pointer: ", block,
                " is not a live allocation of PyTorch's");
    return *native;
  }

  void announce_allocation(void* block, Context context) {
    if (!is_watched()) return;
    auto facts = get<tightfit_block>(tightfit_framework_find, block);
    record_move(history, facts.device, block, false);
    history.record(event_of(TraceEntry::ALLOC, block, facts, context));
    history.exchange_context(block, std::move(context));
    profile(block, facts.size, facts.device);
    tell_sanitizer(block, true);
  }

  Event event_of(TraceEntry::Action action, const void* block, const tightfit_block& facts,
                 Context context) {
    DeviceIndex device = facts.device;
    auto pool = devices[device].pools.id_of(facts.pool);
    return {action, device, uintptr_t(block), facts.requested, facts.stream, pool, context};
  }

  caching::DeviceStats stats(DeviceIndex device) {
    caching::DeviceStats stats{};
    stats.max_split_size = -1;
    auto& own = devices[device].stats;
    if (has_native_blocks_) stats = native->getDeviceStats(device);
    own.add_to(stats, device);
    return stats;
  }

  void observe_failures(caching::OutOfMemoryObserver observer) {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  // The first use of a device. Before that, nothing may open it, since that makes a CUDA context.
  void start(DeviceIndex index) {
    auto& device = devices[index];
    std::call_once(device.start, [&] {
      device.fraction.limit_ours(index);
      check(tightfit_framework_observe(index, announce_segment));
      device.has_started = true;
      if (history.has_trackers()) check(tightfit_framework_stop_moves(index));
    });
  }

  void set_fraction(DeviceIndex device, double fraction) {
    devices[device].fraction.set(device, fraction);
    if (has_native_blocks_) devices[device].fraction.count(device, *native);
  }

  // Has PyTorch's own allocator release what is free, which leaves tightfit more of the fraction.
  void empty_native(MempoolId_t pool) {
    if (native) native->emptyCache(pool);
    for (DeviceIndex device = 0; has_native_blocks_ && device < c10::cuda::device_count(); ++device) {
      if (devices[device].has_started) devices[device].fraction.count(device, *native);
    }
  }

 private:
  static bool is_watched() {
    return history.is_listening() || c10::impl::GPUTrace::get_trace() || c10::memoryProfilingEnabled();
  }

  // `status` is what the plain request has come to, if it was made.
  C10_NOINLINE void* allocate_slowly(CUDAStream stream, size_t size,
                                     std::optional<tightfit_status> status) {
    if (!is_caching || Uncached::is_forced()) return tell_sanitizer(uncached_.allocate(size), true);
    auto device = stream.device_index();
    start(device);
    auto pool = devices[device].pools.route(stream);
    if (pool.is_native) return allocate_natively(stream, size);

    auto context = history.gather(RecordContext::STATE);
    auto scope = History::with_cause(context);
    void* block = nullptr;
    auto take_from = [&](const Pool& from) {
      return streams.with(stream, [&](auto* open) {
        return tightfit_framework_allocate(open, from.open.get(), size, &block);
      });
    };
    if (!status) status = take_from(pool);
    if (status == TIGHTFIT_OUT_OF_MEMORY) {
      std::string why = tightfit_last_error();
      if (free_elsewhere()) status = take_from(pool);
      for (const auto& other : devices[device].pools.all()) {
        if (status != TIGHTFIT_OUT_OF_MEMORY || pool.open || !other.is_last_resort) continue;
        if (!other.is_native) status = take_from(other);
        if (other.is_native && (block = borrow_natively(stream, size))) return block;
      }
      if (status == TIGHTFIT_OUT_OF_MEMORY) out_of_memory(stream, size, pool.id, context, why);
    }
    check(*status);
    announce_allocation(block, std::move(context));
    return block;
  }

  void* allocate_natively(CUDAStream stream, size_t size) {
    auto device = stream.device_index();
    has_native_blocks_ = true;
    devices[device].fraction.limit_theirs(device, *native, true);
    try {
      void* block = native->raw_alloc_with_stream(size, stream);
      devices[device].fraction.count(device, *native);
      return block;
    } catch (const c10::OutOfMemoryError&) {
      // What tightfit keeps free may be what is missing.
      if (get<uint64_t>(tightfit_trim, device) > 0) return allocate_natively(stream, size);
      devices[device].stats.count_failure();
      throw;
    }
  }

  // With no room for a new segment, PyTorch's allocator turns to its own use_on_oom pools. Null if
  // they have none either.
  void* borrow_natively(CUDAStream stream, size_t size) {
    devices[stream.device_index()].fraction.limit_theirs(stream.device_index(), *native, false);
    try {
      has_native_blocks_ = true;
      return native->raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  // Has others give up what they keep, such as tensors that another process is done with. Returns
  // whether there may have been any.
  bool free_elsewhere() {
    bool has_freed = has_native_blocks_;
    for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      has_freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    if (has_native_blocks_) empty_native(kNoPool);
    return has_freed;
  }

  C10_ALWAYS_INLINE void free_quietly(void* block) {
    auto status = tightfit_framework_free(block);
    if (C10_UNLIKELY(status != TIGHTFIT_OK) && !check_if_ours(status)) free_foreign(block);
  }

  C10_NOINLINE void free_watched(void* block) {
    auto facts = find_block(block);
    if (facts) announce_free(block, *facts);
    free_quietly(block);
    if (facts) profile(block, -int64_t(facts->size), facts->device);
  }

  C10_NOINLINE void free_foreign(void* block) {
    if (!uncached_.holds(block)) return native_owner(block).raw_delete(block);
    uncached_.free(tell_sanitizer(block, false));
  }

  void announce_free(void* block, const tightfit_block& facts) {
    tell_sanitizer(block, false);
    auto context = history.gather(RecordContext::ALL);
    auto born = history.exchange_context(block, nullptr);
    for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
      history.record(event_of(action, block, facts, context ? context : born));
    }
    record_move(history, facts.device, block, true);
  }

  static void announce_segment(int device, tightfit_span span, bool is_page, bool is_gained) noexcept {
    auto action = is_page ? (is_gained ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP)
                          : (is_gained ? TraceEntry::SEGMENT_ALLOC : TraceEntry::SEGMENT_FREE);
    history.record({action, DeviceIndex(device), span.address, span.size, {}, kNoPool, History::cause});
  }

  // PyTorch's CUDA sanitizer, which looks for races between streams.
  static void* tell_sanitizer(void* block, bool is_new) {
    if (const auto* python = c10::impl::GPUTrace::get_trace()) {
      is_new ? (*python)->trace_gpu_memory_allocation(c10::kCUDA, uintptr_t(block))
             : (*python)->trace_gpu_memory_deallocation(c10::kCUDA, uintptr_t(block));
    }
    return block;
  }

  void profile(void* block, int64_t change, DeviceIndex device) {
    if (!c10::memoryProfilingEnabled()) return;
    auto now = stats(device);
    c10::reportMemoryUsageToProfiler(block, change, now.allocated_bytes[0].current,
                                     now.reserved_bytes[0].current, {c10::kCUDA, device});
  }

  [[noreturn]] void out_of_memory(CUDAStream stream, size_t size, MempoolId_t pool,
                                  const Context& context, const std::string& why) {
    auto device = stream.device_index();
    auto now = pool_stats(device);
    auto [free, total] = memory_of(device);
    devices[device].stats.count_failure();
    history.record({TraceEntry::OOM, device, free, size, stream, pool, context});
    c10::reportOutOfMemoryToProfiler(size, now.in_use, now.reserved, stream.device());
    auto observers = (std::lock_guard(observers_mutex_), observers_);
    for (const auto& observer : observers) observer(device, size, now.limit, free);
    // It begins as PyTorch's does, which libraries that retry with a smaller batch look for.
    using c10::CachingAllocator::format_size;
    auto asked = size >> 60 ? "more than 1EB memory" : format_size(size);
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", asked, ". GPU ",
                             int(device), " has a total capacity of ", format_size(total),
                             ". tightfit: ", why));
  }

  Uncached uncached_;
  std::atomic<bool> has_native_blocks_{false};
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace tightfit
