// PyTorch's streams as tightfit's.

#pragma once

#include "calls.h"

namespace tightfit {

class Streams {
 public:
  // Null unless the stream is PyTorch's own, and has been used.
  const tightfit_framework_stream* known(CUDAStream stream) {
    if (!is_permanent(stream)) return nullptr;
    return open_[stream.device_index()][stream.id()].load(std::memory_order_acquire);
  }

  // Returns what `use` makes of the stream. One that the user lent PyTorch is open only meanwhile.
  template <typename Use>
  auto with(CUDAStream stream, Use use) {
    if (auto* open = known(stream)) return use(open);
    was_used_ = true;
    Owner open(get<tightfit_framework_stream*>(tightfit_framework_stream_open, stream.device_index(),
                                               stream.stream(), is_permanent(stream)),
               tightfit_framework_stream_close);
    tightfit_framework_stream* none = nullptr;
    bool is_kept = is_permanent(stream) &&
                   open_[stream.device_index()][stream.id()].compare_exchange_strong(none, open.get());
    return use(is_kept ? open.release() : open.get());
  }

  // Whether this process may hold something of tightfit's. It takes no lock.
  bool was_used() const { return was_used_; }

 private:
  using Owner = std::unique_ptr<tightfit_framework_stream, void (*)(tightfit_framework_stream*)>;
  static constexpr size_t kIds = 1024;

  // PyTorch never destroys its own streams. Their ids are 0, or small and odd.
  static bool is_permanent(CUDAStream stream) {
    return stream.id() == 0 || (stream.id() % 2 == 1 && size_t(stream.id()) < kIds);
  }

  PerDevice<std::array<std::atomic<tightfit_framework_stream*>, kIds>> open_;
  std::atomic<bool> was_used_{false};
};

}  // namespace tightfit
