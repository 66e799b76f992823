// What torch.cuda.memory._record_memory_history() asks for: the latest events, and the stacks of the
// live blocks. Trackers, such as NCCL's, hear of the same events.

#pragma once

#include <c10/util/ScopeExit.h>

#include <cstdio>
#include <deque>
#include <unordered_map>
#include <utility>

#include "versions.h"

namespace tightfit {

struct Event {
  TraceEntry::Action action;
  DeviceIndex device;
  size_t address, size;
  cudaStream_t stream = nullptr;
  MempoolId_t pool = kNoPool;
  Context context = nullptr;
};

class History {
 public:
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;
  // The stack of the call in which this thread may gain or lose segments. Their observer cannot gather
  // one, as it runs inside tightfit.
  static inline thread_local Context cause;

  [[nodiscard]] static auto with_cause(Context context) {
    auto outer = std::exchange(cause, std::move(context));
    return c10::make_scope_exit([outer] { cause = outer; });
  }

  bool is_enabled() const { return enabled_.load(std::memory_order_relaxed); }
  // Whether it must hear of allocations and frees at all.
  bool is_listening() const { return is_listening_.load(std::memory_order_relaxed); }

  void configure(bool enabled, caching::CreateContextFn recorder, size_t capacity,
                 RecordContext when, bool clear, const std::vector<std::string>& skipped) {
    TORCH_CHECK(recorder || when == RecordContext::NEVER, "recording stacks needs a recorder");
    unsigned mask = 0;
    for (const auto& name : skipped) mask |= action_bit(name);
    std::lock_guard lock(mutex_);
    recorder_ = recorder;
    when_ = enabled ? when : RecordContext::NEVER;
    capacity_ = std::max<size_t>(capacity, 1);
    skipped_ = mask;
    enabled_ = enabled;
    if (clear || !enabled) {
      traces_.clear();
      annotations_.clear();
    }
    review();
  }

  void add_tracker(caching::AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    auto more = *trackers_;
    more.push_back(std::move(tracker));
    trackers_ = std::make_shared<Trackers>(std::move(more));
    review();
  }

  bool has_trackers() {
    std::lock_guard lock(mutex_);
    return !trackers_->empty();
  }

  // The caller's stack, if stacks are kept at this level. It may take the GIL, so hold no lock.
  Context gather(RecordContext level) const {
    auto recorder = when_ >= level ? recorder_.load() : nullptr;
    return recorder ? recorder() : nullptr;
  }

  // Sets the stack of a live block, which may be null, and returns the one before.
  Context exchange_context(const void* block, Context context) {
    std::lock_guard lock(mutex_);
    auto old = contexts_.extract(block);
    if (context) contexts_.emplace(block, std::move(context));
    review();
    return old ? std::move(old.mapped()) : nullptr;
  }

  Context context_of(const void* block) {
    std::lock_guard lock(mutex_);
    return contexts_.count(block) ? contexts_.at(block) : nullptr;
  }

  void record(const Event& event, const std::string& metadata = user_metadata) {
    if (!is_listening()) return;
    auto entry = entry_of(event, metadata);
    auto trackers = (std::lock_guard(mutex_), trackers_);
    for (const auto& tracker : *trackers) {
      // An event may come from a destructor, or from inside tightfit.
      try {
        tracker(entry);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "tightfit: an allocator trace tracker failed: %s\n", error.what());
      }
    }
    keep(std::move(entry));
  }

  // For the trace alone.
  void record_quietly(const Event& event) { keep(entry_of(event, user_metadata)); }

  void annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
    if (!is_enabled()) return;
    AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
    for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
    std::lock_guard lock(mutex_);
    push(annotations_, std::move(entry));
  }

  // Merges the events into a snapshot of PyTorch's own allocator that has a list for each device.
  void merge_into(caching::SnapshotInfo& snapshot) {
    auto to_nanoseconds = clock_.makeConverter();
    auto merge = [&](const auto& from, auto& to) {
      auto theirs = to.size();
      for (auto entry : from) {
        entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
        to.push_back(std::move(entry));
      }
      auto is_earlier = [](const auto& a, const auto& b) { return a.time_.t_ < b.time_.t_; };
      std::inplace_merge(to.begin(), to.begin() + theirs, to.end(), is_earlier);
    };
    // Each snapshot is an event here too.
    auto is_snapshot = [](const TraceEntry& entry) { return entry.action_ == TraceEntry::SNAPSHOT; };
    for (auto& trace : snapshot.device_traces) {
      trace.erase(std::remove_if(trace.begin(), trace.end(), is_snapshot), trace.end());
    }
    std::lock_guard lock(mutex_);
    for (size_t i = 0; i < traces_.size(); ++i) merge(traces_[i], snapshot.device_traces.at(i));
    merge(annotations_, snapshot.external_annotations);
  }

 private:
  using Trackers = std::vector<caching::AllocatorTraceTracker>;

  TraceEntry entry_of(const Event& event, const std::string& metadata) const {
    TraceEntry entry(event.action, event.device, event.address, event.size, event.stream, event.pool,
                     c10::getApproximateTime(), when_ >= RecordContext::ALLOC ? event.context : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back());
    set_metadata(entry, metadata);
    return entry;
  }

  void keep(TraceEntry entry) {
    std::lock_guard lock(mutex_);
    if (!enabled_ || skipped_ & (1u << entry.action_)) return;
    traces_.resize(std::max<size_t>(traces_.size(), entry.device_ + 1));
    auto& trace = traces_[entry.device_];
    push(trace, std::move(entry));
  }

  template <typename Entry>
  void push(std::deque<Entry>& ring, Entry entry) {
    while (ring.size() >= capacity_) ring.pop_front();
    ring.push_back(std::move(entry));
  }

  void review() { is_listening_ = enabled_ || !trackers_->empty() || !contexts_.empty(); }

  std::atomic<bool> is_listening_{false}, enabled_{false};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::atomic<caching::CreateContextFn> recorder_{nullptr};
  c10::ApproximateClockToUnixTimeConverter clock_;

  std::mutex mutex_;
  size_t capacity_ = 1;
  unsigned skipped_ = 0;
  std::shared_ptr<const Trackers> trackers_ = std::make_shared<Trackers>();
  std::unordered_map<const void*, Context> contexts_;
  std::vector<std::deque<TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
};

}  // namespace tightfit
