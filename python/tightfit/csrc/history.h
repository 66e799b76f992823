// What torch.cuda.memory._record_memory_history() asks for: the latest events, with their stacks.

#pragma once

#include <deque>

#include "versions.h"

namespace tightfit {

class History {
 public:
  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  bool is_enabled() const { return enabled_.load(std::memory_order_relaxed); }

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
  }

  // The caller's stack, if stacks are kept at this level. It may take the GIL, so hold no lock.
  Context gather(RecordContext level) const {
    auto recorder = when_ >= level ? recorder_.load() : nullptr;
    return recorder ? recorder() : nullptr;
  }

  void record(TraceEntry::Action action, c10::DeviceIndex device, size_t address, size_t size,
              cudaStream_t stream, MempoolId_t pool, const Context& context,
              const std::string& metadata = user_metadata) {
    if (!is_enabled()) return;
    std::lock_guard lock(mutex_);
    if (skipped_ & (1u << action)) return;
    traces_.resize(std::max<size_t>(traces_.size(), device + 1));
    TraceEntry entry(action, device, address, size, stream, pool, c10::getApproximateTime(),
                     when_ >= RecordContext::ALLOC ? context : nullptr,
                     compile_contexts.empty() ? "N/A" : compile_contexts.back());
    set_metadata(entry, metadata);
    append(traces_[device], std::move(entry));
  }

  void annotate(const std::vector<std::pair<std::string, std::string>>& metadata) {
    if (!is_enabled()) return;
    AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
    for (const auto& [name, value] : metadata) entry.recordUserMetadata(name, value);
    std::lock_guard lock(mutex_);
    append(annotations_, std::move(entry));
  }

  // Copies the events into a snapshot that has a list for each device.
  void copy_to(caching::SnapshotInfo& snapshot) {
    auto to_nanoseconds = clock_.makeConverter();
    auto copy = [&](const auto& from, auto& to) {
      for (auto entry : from) {
        entry.time_.t_ = to_nanoseconds(entry.time_.approx_t_) / 1000;
        to.push_back(std::move(entry));
      }
    };
    std::lock_guard lock(mutex_);
    for (size_t i = 0; i < traces_.size(); ++i) copy(traces_[i], snapshot.device_traces.at(i));
    copy(annotations_, snapshot.external_annotations);
  }

 private:
  template <typename Entry>
  void append(std::deque<Entry>& ring, Entry entry) {
    while (ring.size() >= capacity_) ring.pop_front();
    ring.push_back(std::move(entry));
  }

  std::atomic<bool> enabled_{false};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::atomic<caching::CreateContextFn> recorder_{nullptr};
  c10::ApproximateClockToUnixTimeConverter clock_;

  std::mutex mutex_;
  size_t capacity_ = 1;
  unsigned skipped_ = 0;
  std::vector<std::deque<TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
};

}  // namespace tightfit
